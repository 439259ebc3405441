"""The operations that act on one position at a time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from glassformer.graph.code import gradient_variable, variable
from glassformer.graph.node import Constants, Lines, Node, Weight

if TYPE_CHECKING:
    from glassformer.costing.walk.glassformer import GlassformerWalk as Walk
    from glassformer.costing.walk.tape import Tensor as Sized


class Ids(Node):
    """What the model is given."""

    operation, formula = "ids", "ids = id(token)"
    symbol = "ids"

    def walk(self, walk: Walk) -> Sized:
        return walk.ids(self.axes[1])


class Lookup(Node):
    operation, formula = "lookup", "X = W[ids]"
    symbol, lines = "X", ("X = W[ids]",)
    backward_formula = "dW[v] = Σₜ dX[t]  (ids[t] = v)"
    backward_lines = ("dW = torch.zeros_like(W).index_add(0, ids.flatten(), dX.flatten(0, 1))",)

    @property
    def asides(self) -> Mapping[str, Mapping[str, Any]]:
        shared = [] if self.weights["W"].is_counted else ["shared_table"]
        unplaced = {"rotary": ["rotary"], "none": ["no_positions"]}.get(self.config.positions, [])
        return {key: {} for key in shared + unplaced}

    def walk(self, walk: Walk, ids: Sized, W: Sized) -> Sized:
        return walk.embed(ids, W)


class FirstSegment(Node):
    operation, formula, reads_positions = "segment", "X_segment[t] = W[0]", True
    symbol, lines = "X_segment", ("X_segment = W[torch.zeros_like(t)]",)
    backward_formula = "dW[0] = Σₜ dX_segment[t]"
    backward_lines = ("dW = torch.zeros_like(W)", "dW[0] = dX_segment.sum((0, 1))")

    def walk(self, walk: Walk, W: Sized) -> Sized:
        return walk.embed(walk.indices(f"B·{self.axes[1]}"), W)


class Scale(Node):
    operation = "scale"

    @property
    def formula(self) -> str:
        return f"Y = X · √{self.axes[-1]}"

    @property
    def lines(self) -> Lines:
        return [f"Y = X * math.sqrt({{{self.axes[-1]}}})"]

    @property
    def constants(self) -> Constants:
        return {"D": self.config.d_model, "De": self.config.d_embedding or 0}

    @property
    def backward_formula(self) -> str:
        return f"dX = dY · √{self.axes[-1]}"

    @property
    def backward_lines(self) -> Lines:
        return [f"dX = dY * math.sqrt({{{self.axes[-1]}}})"]

    def walk(self, walk: Walk, X: Sized) -> Sized:
        return walk.scale(X)


class ScaleDown(Scale):
    formula = "Y = X / √D"
    lines = ("Y = X / math.sqrt({D})",)
    backward_formula = "dX = dY / √D"
    backward_lines = ("dX = dY / math.sqrt({D})",)


class SoftCap(Node):
    """It bounds the scores or the logits, which keep their symbol."""

    operation = "cap"
    cap = 1.0

    @property
    def symbol(self) -> str:  # type: ignore[override]
        return next(iter(self.inputs))

    @property
    def formula(self) -> str:
        return f"{self.symbol} ← c · tanh({self.symbol} / c)"

    @property
    def asides(self) -> Mapping[str, Mapping[str, Any]]:
        return {"cap": {"cap": self.cap}}

    @property
    def lines(self) -> Lines:
        return [f"{self.symbol} = {{cap}} * torch.tanh({self.symbol} / {{cap}})"]

    @property
    def constants(self) -> Constants:
        return {"cap": self.cap}

    @property
    def backward_formula(self) -> str:
        Z = self.symbol
        return f"d{Z} ← d{Z} ⊙ (1 − tanh²({Z} / c))"

    @property
    def backward_lines(self) -> Lines:
        Z = self.symbol
        return [f"d{Z} = d{Z} * (1 - torch.tanh({Z} / {{cap}}) ** 2)"]

    def walk(self, walk: Walk, Z: Sized) -> Sized:
        return walk.scale(walk.map(walk.scale(Z), keeps="result"))


class Add(Node):
    operation = "add"

    @property
    def formula(self) -> str:
        return f"Y = {' + '.join(self.inputs)}"

    @property
    def lines(self) -> Lines:
        return [f"Y = {' + '.join(map(variable, self.inputs))}"]

    @property
    def backward_formula(self) -> str:
        return "\n".join(f"d{X} = dY" for X in self.inputs)

    @property
    def backward_lines(self) -> Lines:
        return [f"{gradient_variable(X)} = dY" for X in self.inputs]

    def walk(self, walk: Walk, X: Sized, Y: Sized) -> Sized:
        return walk.add(X, Y)


class Multiply(Node):
    operation, formula = "multiply", "Y = X ⊙ U"
    lines: Lines = ("Y = X * U",)
    backward_formula = "dX = dY ⊙ U\ndU = dY ⊙ X"
    backward_lines: Lines = ("dX = dY * U", "dU = dY * X")

    def walk(self, walk: Walk, X: Sized, U: Sized) -> Sized:
        return walk.multiply(X, U)


class Linear(Node):
    operation = "linear"

    @property
    def formula(self) -> str:
        X, W, *b = self.reads
        return " + ".join([f"{self.symbol} = {X} {W}ᵀ", *b])

    @property
    def lines(self) -> Lines:
        X, W, *b = self.reads
        return [" + ".join([f"{variable(self.symbol)} = {X} @ {W}.T", *b])]

    @property
    def matrix(self) -> Weight:
        return next(iter(self.weights.values()))

    @property
    def rows(self) -> str:
        """How many vectors it reads."""
        return "·".join(self.axes[:-1])

    @property
    def flops(self) -> str:
        n_out, n_in = self.matrix.shape[-2:]
        return f"2·{self.rows}·{n_in}·{n_out}"

    @property
    def asides(self) -> Mapping[str, Mapping[str, Any]]:
        return {} if self.matrix.is_counted else {"tied": {}}

    @property
    def backward_formula(self) -> str:
        (X, W, *bias), dY = self.reads, f"d{self.symbol}"
        sums = [f"d{b} = Σₜ {dY}[t]" for b in bias]
        return "\n".join([f"d{X} = {dY} {W}", f"d{W} = {dY}ᵀ {X}", *sums])

    @property
    def backward_lines(self) -> Lines:
        (X, W, *bias), dY = self.reads, gradient_variable(self.symbol)
        return [
            f"d{X} = {dY} @ {W}",
            f"d{W} = {dY}.flatten(0, -2).T @ {X}.flatten(0, -2)",
            *(f"d{b} = {dY}.flatten(0, -2).sum(0)" for b in bias),
        ]

    def walk(self, walk: Walk, X: Sized, W: Sized, b: Sized | None = None) -> Sized:
        return walk.layer(X, W, b)


class Norm(Node):
    operation = "norm"
    eps, is_offset = 1e-5, False

    @property
    def gain(self) -> str:
        return "(1 + γ)" if self.is_offset else "γ"

    @property
    def constants(self) -> Constants:
        return {"eps": self.eps}

    @property
    def asides(self) -> Mapping[str, Mapping[str, Any]]:
        kind = "layernorm" if "β" in self.weights else "rmsnorm"
        return {kind: {}, "offset_gain": {}} if self.is_offset else {kind: {}}

    def as_used(self, walk: Walk, gain: Sized, X: Sized) -> Sized:
        return walk.cast(walk.shift(walk.cast(gain, 4)) if self.is_offset else gain, X.spec.width)


class LayerNorm(Norm):
    @property
    def formula(self) -> str:
        return f"Y = {self.gain} ⊙ (X − mean X) / √(var X + ε) + β"

    @property
    def lines(self) -> Lines:
        gain = self.gain.replace("γ", "gamma")
        return [
            "mean = X.mean(-1, keepdim=True)",
            "var = ((X - mean) ** 2).mean(-1, keepdim=True)",
            f"Y = {gain} * (X - mean) / torch.sqrt(var + {{eps}}) + beta",
        ]

    @property
    def backward_formula(self) -> str:
        return (
            f"σ = √(var X + ε);  X̂ = (X − mean X) / σ;  g = {self.gain} ⊙ dY\n"
            "dX = (g − mean g − X̂ · mean(g ⊙ X̂)) / σ\n"
            "dγ = Σₜ dY[t] ⊙ X̂[t]\n"
            "dβ = Σₜ dY[t]"
        )

    @property
    def backward_lines(self) -> Lines:
        return [
            "mean = X.mean(-1, keepdim=True)",
            "sigma = torch.sqrt(((X - mean) ** 2).mean(-1, keepdim=True) + {eps})",
            "X_hat = (X - mean) / sigma",
            f"g = {self.gain.replace('γ', 'gamma')} * dY",
            "g_mean = g.mean(-1, keepdim=True)",
            "along = (g * X_hat).mean(-1, keepdim=True)",
            "dX = (g - g_mean - X_hat * along) / sigma",
            "d_gamma = (dY * X_hat).flatten(0, -2).sum(0)",
            "d_beta = dY.flatten(0, -2).sum(0)",
        ]

    def walk(self, walk: Walk, X: Sized, gain: Sized, shift: Sized) -> Sized:
        return walk.layer_norm(X, self.as_used(walk, gain, X), walk.cast(shift, X.spec.width))


class RMSNorm(Norm):
    @property
    def formula(self) -> str:
        return f"Y = {self.gain} ⊙ X / √(mean X² + ε)"

    @property
    def lines(self) -> Lines:
        gain = self.gain.replace("γ", "gamma")
        return [f"Y = {gain} * X / torch.sqrt((X**2).mean(-1, keepdim=True) + {{eps}})"]

    @property
    def backward_formula(self) -> str:
        return (
            f"σ = √(mean X² + ε);  X̂ = X / σ;  g = {self.gain} ⊙ dY\n"
            "dX = (g − X̂ · mean(g ⊙ X̂)) / σ\n"
            "dγ = Σₜ dY[t] ⊙ X̂[t]"
        )

    @property
    def backward_lines(self) -> Lines:
        return [
            "sigma = torch.sqrt((X**2).mean(-1, keepdim=True) + {eps})",
            "X_hat = X / sigma",
            f"g = {self.gain.replace('γ', 'gamma')} * dY",
            "along = (g * X_hat).mean(-1, keepdim=True)",
            "dX = (g - X_hat * along) / sigma",
            "d_gamma = (dY * X_hat).flatten(0, -2).sum(0)",
        ]

    def walk(self, walk: Walk, X: Sized, gain: Sized) -> Sized:
        stays_in_block = self.part not in ("embedding", "final_norm", "head")
        is_lean = self.config.is_lean and stays_in_block and self.config.norm_placement != "post"
        return walk.rms_norm(X, self.as_used(walk, gain, X), is_lean)


class Activation(Node):
    operation = "activation"

    @property
    def asides(self) -> Mapping[str, Mapping[str, Any]]:
        return {} if self.topic == "gate_activation" else {self.config.nonlinearity: {}}

    def walk(self, walk: Walk, X: Sized) -> Sized:
        return walk.map(X, keeps="input")


class ReLU(Activation):
    formula = "Y = max(0, X)"
    lines = ("Y = X.clamp(min=0)",)
    backward_formula = "dX = dY ⊙ (X > 0)"
    backward_lines = ("dX = dY * (X > 0)",)

    def walk(self, walk: Walk, X: Sized) -> Sized:
        return walk.map(X, keeps="result")


class GELU(Activation):
    formula = "Y = X (1 + erf(X / √2)) / 2"
    lines = ("Y = X * (1 + torch.erf(X / math.sqrt(2))) / 2",)
    backward_formula = "dX = dY ⊙ ((1 + erf(X / √2)) / 2 + X exp(−X² / 2) / √(2π))"
    backward_lines = (
        "cdf = (1 + torch.erf(X / math.sqrt(2))) / 2",
        "pdf = torch.exp(-(X**2) / 2) / math.sqrt(2 * math.pi)",
        "dX = dY * (cdf + X * pdf)",
    )


class TanhGELU(Activation):
    formula = "Y = X (1 + tanh(√(2/π) (X + 0.044715 X³))) / 2"
    lines = ("Y = X * (1 + torch.tanh(math.sqrt(2 / math.pi) * (X + 0.044715 * X**3))) / 2",)
    backward_formula = (
        "u = tanh(√(2/π) (X + 0.044715 X³))\n"
        "dX = dY ⊙ (1 + u + X (1 − u²) √(2/π) (1 + 3 · 0.044715 X²)) / 2"
    )
    backward_lines = (
        "u = torch.tanh(math.sqrt(2 / math.pi) * (X + 0.044715 * X**3))",
        "slope = (1 - u**2) * math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * X**2)",
        "dX = dY * (1 + u + X * slope) / 2",
    )


class SiLU(Activation):
    formula = "Y = X / (1 + exp(−X))"
    lines = ("Y = X * torch.sigmoid(X)",)
    backward_formula = "s = 1 / (1 + exp(−X))\ndX = dY ⊙ s (1 + X (1 − s))"
    backward_lines = ("s = torch.sigmoid(X)", "dX = dY * s * (1 + X * (1 - s))")


class ClampedSiLU(Activation):
    lines = ("g = X.clamp(max={limit})", "Y = g * torch.sigmoid({sharpness} * g)")
    backward_lines = (
        "s = torch.sigmoid({sharpness} * X)",
        "dX = dY * s * (1 + {sharpness} * X * (1 - s)) * (X <= {limit})",
    )

    @property
    def formula(self) -> str:
        clamp = self.config.gate_clamp
        assert clamp
        return f"Y = g / (1 + exp(−{clamp.sharpness:g} g));  g = min(X, {clamp.limit:g})"

    @property
    def constants(self) -> Constants:
        clamp = self.config.gate_clamp
        assert clamp
        return {"limit": clamp.limit, "sharpness": clamp.sharpness}

    @property
    def backward_formula(self) -> str:
        return (
            "s = 1 / (1 + exp(−{sharpness:g} X))\n"
            "dX = dY ⊙ s (1 + {sharpness:g} X (1 − s)) ⊙ (X ≤ {limit:g})"
        ).format_map(self.constants)

    def walk(self, walk: Walk, X: Sized) -> Sized:
        g = walk.map(X, keeps="input")
        return walk.multiply(g, walk.map(walk.scale(g), keeps="result"))


class ClampedMultiply(Multiply):
    lines = ("Y = X * (U.clamp(-{limit}, {limit}) + 1)",)
    backward_lines = (
        "dX = dY * (U.clamp(-{limit}, {limit}) + 1)",
        "dU = dY * X * (U.abs() <= {limit})",
    )

    @property
    def formula(self) -> str:  # type: ignore[override]
        limit = self.config.value_of("gate_clamp.limit")
        return f"Y = X ⊙ (clamp(U, −{limit:g}, {limit:g}) + 1)"

    @property
    def constants(self) -> Constants:
        return {"limit": self.config.value_of("gate_clamp.limit")}

    @property
    def backward_formula(self) -> str:  # type: ignore[override]
        return (
            "dX = dY ⊙ (clamp(U, −{limit:g}, {limit:g}) + 1)\ndU = dY ⊙ X ⊙ (|U| ≤ {limit:g})"
        ).format_map(self.constants)

    def walk(self, walk: Walk, X: Sized, U: Sized) -> Sized:
        return walk.multiply(X, walk.shift(walk.map(U, keeps="input")))


class LeanGate(Node):
    """The activation and the product in one, as a wide model's training step runs them."""

    operation, formula = "gate", "Y = activation(X) ⊙ U"

    def walk(self, walk: Walk, X: Sized, U: Sized) -> Sized:
        opened = walk.new(X.spec)
        Y = walk.run((X, U), X.spec, None, (X, U), by_hand=True)
        del opened
        Y.recipe = (X, U)
        return Y


class Sigmoid(Node):
    operation = "sigmoid"

    @property
    def formula(self) -> str:
        return f"{self.symbol} = 1 / (1 + exp(−U))"

    @property
    def lines(self) -> Lines:
        return [f"{variable(self.symbol)} = torch.sigmoid(U)"]

    @property
    def backward_formula(self) -> str:
        Y = self.symbol
        return f"dU = d{Y} ⊙ {Y} (1 − {Y})"

    @property
    def backward_lines(self) -> Lines:
        Y = variable(self.symbol)
        return [f"dU = {gradient_variable(self.symbol)} * {Y} * (1 - {Y})"]

    def walk(self, walk: Walk, U: Sized) -> Sized:
        return walk.map(U, keeps="result")


class SigmoidGate(Multiply):
    formula = "Y = X ⊙ 1 / (1 + exp(−U))"
    lines = ("Y = X * torch.sigmoid(U)",)
    backward_formula = "s = 1 / (1 + exp(−U))\ndX = dY ⊙ s\ndU = dY ⊙ X ⊙ s (1 − s)"
    backward_lines = ("s = torch.sigmoid(U)", "dX = dY * s", "dU = dY * X * s * (1 - s)")

    def walk(self, walk: Walk, X: Sized, U: Sized) -> Sized:
        return walk.multiply(X, walk.map(U, keeps="result"))


class Dropout(Node):
    """Only a training step has it."""

    operation, formula = "dropout", "Y = X ⊙ keep / (1 − p)"
    p = 0.0

    def walk(self, walk: Walk, X: Sized) -> Sized:
        return walk.dropout_by_dice(X, self.p)


class Softmax(Node):
    operation, symbol = "softmax", "p"

    @property
    def formula(self) -> str:
        (Z,) = self.inputs
        return f"p[t, j] = exp {Z}[t, j] / Σₖ exp {Z}[t, k]"

    @property
    def lines(self) -> Lines:
        (Z,) = self.inputs
        return [
            f"powers = torch.exp({Z} - {Z}.amax(-1, keepdim=True))",  # so that none overflows
            f"{self.symbol} = powers / powers.sum(-1, keepdim=True)",
        ]

    @property
    def backward_formula(self) -> str:
        (Z,) = self.inputs
        return f"d{Z}[t, j] = p[t, j] (dp[t, j] − Σₖ p[t, k] dp[t, k])"

    @property
    def backward_lines(self) -> Lines:
        Z, p = next(iter(self.inputs)), self.symbol
        return [f"m = ({p} * d{p}).sum(-1, keepdim=True)", f"d{Z} = {p} * (d{p} - m)"]

    def walk(self, walk: Walk, Z: Sized) -> Sized:
        return walk.softmax(Z, 4)


class Probabilities(Softmax):
    """The loss follows it, and the two go backward as one. A negative label is not scored."""

    backward_formula = (
        "loss = −Σₜ ln p[t, label[t]] / N\n"
        "dp[t] = −onehot(label[t]) / (N p[t])\n"
        "dZ[t] = (p[t] − onehot(label[t])) / N"
    )
    backward_lines = (
        "scored = (labels >= 0)[..., None]",
        "onehot = torch.arange(p.shape[-1]) == labels[..., None]",
        "dZ = (p - onehot.to(p)) * scored / scored.sum()",
    )


NORMS: dict[str, type[Norm]] = {"layernorm": LayerNorm, "rmsnorm": RMSNorm}
ACTIVATIONS = {"relu": ReLU, "gelu": GELU, "gelu_tanh": TanhGELU, "silu": SiLU}
