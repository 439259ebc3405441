"""The operations that act on one position at a time."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from glassformer.graph.node import Node

if TYPE_CHECKING:
    from torch import Tensor

    from glassformer.costing.walk.glassformer import GlassformerWalk as Walk
    from glassformer.costing.walk.tape import Tensor as Sized


class Ids(Node):
    """What the model is given."""

    operation, formula = "ids", "ids = id(token)"

    def walk(self, walk: Walk) -> Sized:
        return walk.ids(self.axes[1])


class Lookup(Node):
    operation, formula = "lookup", "X = W[ids]"

    @property
    def asides(self) -> Mapping[str, Mapping[str, Any]]:
        shared = [] if self.weights["W"].is_counted else ["shared_table"]
        unplaced = {"rotary": ["rotary"], "none": ["no_positions"]}.get(self.config.positions, [])
        return {key: {} for key in shared + unplaced}

    def compute(self, ids: Tensor, W: Tensor) -> Tensor:
        return W[ids]

    def walk(self, walk: Walk, ids: Sized, W: Sized) -> Sized:
        return walk.embed(ids, W)


class Scale(Node):
    operation, formula = "scale", "Y = X · √D"

    def compute(self, X: Tensor) -> Tensor:
        return X * math.sqrt(X.shape[-1])

    def walk(self, walk: Walk, X: Sized) -> Sized:
        return walk.scale(X)


class Add(Node):
    operation = "add"

    @property
    def formula(self) -> str:
        return f"Y = {' + '.join(self.inputs)}"

    def compute(self, X: Tensor, Y: Tensor) -> Tensor:
        return X + Y

    def walk(self, walk: Walk, X: Sized, Y: Sized) -> Sized:
        return walk.add(X, Y)


class Multiply(Node):
    operation, formula = "multiply", "Y = X ⊙ U"

    def compute(self, X: Tensor, U: Tensor) -> Tensor:
        return X * U

    def walk(self, walk: Walk, X: Sized, U: Sized) -> Sized:
        return walk.multiply(X, U)


class Linear(Node):
    operation = "linear"
    symbol = "Y"  # of its result

    @property
    def formula(self) -> str:
        product = f"{self.symbol} = {next(iter(self.inputs))} Wᵀ"
        return f"{product} + b" if "b" in self.weights else product

    @property
    def rows(self) -> str:
        """How many vectors it reads."""
        return "·".join(self.axes[:-1])

    @property
    def flops(self) -> str:
        n_out, n_in = self.weights["W"].shape[-2:]
        return f"2·{self.rows}·{n_in}·{n_out}"

    @property
    def asides(self) -> Mapping[str, Mapping[str, Any]]:
        return {} if self.weights["W"].is_counted else {"tied": {}}

    def compute(self, X: Tensor, W: Tensor, b: Tensor | float = 0.0) -> Tensor:
        return X @ W.T + b

    def walk(self, walk: Walk, X: Sized, W: Sized, b: Sized | None = None) -> Sized:
        return walk.adapted(walk.linear(X, W, b), X)


class LayerNorm(Node):
    operation, formula = "norm", "Y = γ ⊙ (X − mean X) / √(var X + ε) + β"

    @property
    def asides(self) -> Mapping[str, Mapping[str, Any]]:
        return {"layernorm": {}}

    def compute(self, X: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
        mean, variance = X.mean(-1, keepdim=True), X.var(-1, keepdim=True, correction=0)
        return gain * (X - mean) / (variance + self.config.norm_eps).sqrt() + shift

    def walk(self, walk: Walk, X: Sized, gain: Sized, shift: Sized) -> Sized:
        return walk.layer_norm(X, walk.cast(gain, X.spec.width), walk.cast(shift, X.spec.width))


class RMSNorm(Node):
    operation, formula = "norm", "Y = γ ⊙ X / √(mean X² + ε)"

    @property
    def asides(self) -> Mapping[str, Mapping[str, Any]]:
        return {"rmsnorm": {}}

    def compute(self, X: Tensor, gain: Tensor) -> Tensor:
        return gain * X / ((X * X).mean(-1, keepdim=True) + self.config.norm_eps).sqrt()

    def walk(self, walk: Walk, X: Sized, gain: Sized) -> Sized:
        return walk.rms_norm(X, walk.cast(gain, X.spec.width))


class Activation(Node):
    operation = "activation"

    @property
    def asides(self) -> Mapping[str, Mapping[str, Any]]:
        return {} if self.config.is_gated else {self.config.nonlinearity: {}}

    def walk(self, walk: Walk, X: Sized) -> Sized:
        return walk.map(X, keeps="input")


class ReLU(Activation):
    formula = "Y = max(0, X)"

    def compute(self, X: Tensor) -> Tensor:
        return X.clamp(min=0)

    def walk(self, walk: Walk, X: Sized) -> Sized:
        return walk.map(X, keeps="result")


class GELU(Activation):
    formula = "Y = X (1 + erf(X / √2)) / 2"

    def compute(self, X: Tensor) -> Tensor:
        return X * (1 + (X / math.sqrt(2)).erf()) / 2


class TanhGELU(Activation):
    formula = "Y = X (1 + tanh(√(2/π) (X + 0.044715 X³))) / 2"

    def compute(self, X: Tensor) -> Tensor:
        return X * (1 + (math.sqrt(2 / math.pi) * (X + 0.044715 * X**3)).tanh()) / 2


class SiLU(Activation):
    formula = "Y = X / (1 + exp(−X))"

    def compute(self, X: Tensor) -> Tensor:
        return X / (1 + (-X).exp())


class Dropout(Node):
    """Only a training step has it."""

    operation, formula = "dropout", "Y = X ⊙ keep / (1 − p)"
    p = 0.0

    def walk(self, walk: Walk, X: Sized) -> Sized:
        return walk.dropout_by_dice(X, self.p)


class Softmax(Node):
    operation, formula = "softmax", "p[t, j] = exp Z[t, j] / Σₖ exp Z[t, k]"

    def compute(self, Z: Tensor) -> Tensor:
        powers = (Z - Z.amax(-1, keepdim=True)).exp()  # less the largest, so that none overflows
        return powers / powers.sum(-1, keepdim=True)


NORMS = {"layernorm": LayerNorm, "rmsnorm": RMSNorm}
ACTIVATIONS = {"relu": ReLU, "gelu": GELU, "gelu_tanh": TanhGELU, "silu": SiLU}
