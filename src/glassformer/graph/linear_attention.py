"""Gated linear attention, with its state updated one token at a time."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from glassformer.config.mechanisms import LINEAR_CHUNK
from glassformer.graph.attention import Heads, Merge, Split
from glassformer.graph.layers import Multiply, RMSNorm, Sigmoid
from glassformer.graph.node import Constants, Lines, Node, Site, Weight, in_brief
from glassformer.graph.writer import Writer

if TYPE_CHECKING:
    from glassformer.costing.walk.glassformer import GlassformerWalk as Walk
    from glassformer.costing.walk.tape import Tensor as Sized


class ShortConvolution(Node):
    operation = "convolve"
    lines = (
        "padded = torch.nn.functional.pad(X, (0, 0, {taps} - 1, 0))",
        "U = (padded.unfold(1, {taps}, 1) * W[:, 0]).sum(-1)",
        "Y = U * torch.sigmoid(U)",
    )
    backward_lines = (
        "behind = torch.nn.functional.pad(X, (0, 0, {taps} - 1, 0)).unfold(1, {taps}, 1)",
        "U = (behind * W[:, 0]).sum(-1)",
        "s = torch.sigmoid(U)",
        "dU = dY * s * (1 + U * (1 - s))",
        "ahead = torch.nn.functional.pad(dU, (0, 0, 0, {taps} - 1)).unfold(1, {taps}, 1)",
        "dX = (ahead * W[:, 0].flip(-1)).sum(-1)",
        "dW = (dU[..., None] * behind).sum((0, 1))[:, None]",
    )

    @property
    def formula(self) -> str:
        last = self.config.value_of("linear_attention.conv_width") - 1
        return f"Y[t, c] = silu(Σᵢ W[c, {last} − i] X[t − i, c]),  i = 0 … {last}"

    @property
    def constants(self) -> Constants:
        return {"taps": self.config.value_of("linear_attention.conv_width")}

    @property
    def backward_formula(self) -> str:
        last = self.config.value_of("linear_attention.conv_width") - 1
        return (
            f"U[t, c] = Σᵢ W[c, {last} − i] X[t − i, c];  dU = dY ⊙ silu′(U)\n"
            f"dX[t, c] = Σᵢ W[c, {last} − i] dU[t + i, c]\n"
            f"dW[c, {last} − i] = Σₜ dU[t, c] X[t − i, c]"
        )

    def walk(self, walk: Walk, X: Sized, W: Sized) -> Sized:
        rows, channels, width = X.spec
        taps, padded = walk.cast(W, width), walk.map(X, result=X.spec._replace(rows="B·Tp"))

        def term() -> Sized:
            return walk.multiply(
                walk.slice(padded, rows, channels), walk.slice(taps, "1", channels)
            )

        Z = term()
        for _ in range(walk.sizes["Wc"] - 1):
            Z = walk.add(Z, term())
        return walk.map(Z, keeps="input")


class UnitLength(Node):
    operation, formula = "unit", "Y = X / √(Σ X² + ε)"
    lines = ("Y = X / torch.sqrt((X**2).sum(-1, keepdim=True) + 1e-6)",)
    backward_formula = "dX = (dY − Y · Σ (dY ⊙ Y)) / √(Σ X² + ε)"
    backward_lines = (
        "length = torch.sqrt((X**2).sum(-1, keepdim=True) + 1e-6)",
        "along = (dY * Y).sum(-1, keepdim=True)",
        "dX = (dY - Y * along) / length",
    )

    def walk(self, walk: Walk, X: Sized) -> Sized:
        X = walk.cast(X, 4)
        sums = walk.total(walk.map(X, keeps="input", n_scratch=2), X.spec.rows, "1")
        return walk.multiply(X, walk.map(walk.shift(sums), keeps="result"))


class LogDecay(Node):
    operation, formula = "decay", "ln α = −exp(a) · ln(1 + exp(U + b))"
    symbol, lines = "ln α", ("log_alpha = -a.exp() * torch.logaddexp(U + b, torch.zeros_like(U))",)
    backward_formula = (
        "dU = −d(ln α) ⊙ exp(a) / (1 + exp(−U − b))\nda = Σₜ d(ln α)[t] ⊙ ln α[t]\ndb = Σₜ dU[t]"
    )
    backward_lines = (
        "dU = -d_log_alpha * a.exp() * torch.sigmoid(U + b)",
        "da = (d_log_alpha * log_alpha).sum((0, 1))",
        "db = dU.sum((0, 1))",
    )

    def walk(self, walk: Walk, U: Sized, a: Sized, b: Sized) -> Sized:
        rate = walk.scale(walk.map(walk.cast(a, 4), keeps="result"))
        return walk.multiply(walk.map(walk.add(walk.cast(U, 4), b), keeps="input"), rate)


class DeltaRule(Node):
    operation, symbol = "recur", "O"
    formula = "S ← α[t] S\nS ← S + K[t] ⊗ β[t] (V[t] − K[t] S)\nO[t] = Q[t] S / √Ek"
    backward_formula = (
        "F = α[t] S[t − 1];  r = V[t] − K[t] F;  t = T − 1 … 0\n"
        "dQ[t] = dO[t] S[t]ᵀ / √Ek\n"
        "dS ← dS + Q[t] ⊗ dO[t] / √Ek\n"
        "dV[t] = β[t] K[t] dS\n"
        "dβ[t] = K[t] dS rᵀ\n"
        "dK[t] = β[t] r dSᵀ − dV[t] Fᵀ\n"
        "dS ← dS − K[t] ⊗ dV[t]\n"
        "d(ln α)[t] = Σ dS ⊙ F\n"
        "dS ← α[t] dS"
    )

    @property
    def flops(self) -> str:
        """The model works in chunks, and Tc is the sum of the squares of their lengths."""
        return "6·B·Hv·T·Ek·Ew + 4·B·Hv·Tc·Ek + 2·B·Hv·Tc·Ew"

    @property
    def constants(self) -> Constants:
        linear = self.config.linear_attention
        assert linear
        sizes = {"Hv": linear.value_heads, "Ek": linear.d_key, "Ew": linear.d_value}
        return sizes | {"sharing": linear.value_heads // linear.key_heads}

    @property
    def lines(self) -> Lines:
        """Each of q, k and v is one row for each head, (B, Hv, 1, E)."""
        return [
            *self._if_shared("{X} = {X}.repeat_interleave({{sharing}}, dim=1)"),
            "S = V.new_zeros(len(V), {Hv}, {Ek}, {Ew})",
            "O = torch.zeros_like(V)",
            "for t in range(V.shape[2]):",
            "    q, k, v = Q[:, :, t, None], K[:, :, t, None], V[:, :, t, None]",
            "    S = log_alpha[:, t, :, None, None].exp() * S",
            "    S = S + k.mT @ (beta[:, t, :, None, None] * (v - k @ S))",
            "    O[:, :, t, None] = q @ S / math.sqrt({Ek})",
        ]

    @property
    def backward_lines(self) -> Lines:
        """The states are made again, and then the tokens are gone through from last to first."""
        return [
            *self._if_shared("{X} = {X}.repeat_interleave({{sharing}}, dim=1)"),
            "alpha, strength = log_alpha.exp()[..., None, None], beta[..., None, None]",
            "S = [V.new_zeros(len(V), {Hv}, {Ek}, {Ew})]",
            "for t in range(V.shape[2]):",
            "    k, v, F = K[:, :, t, None], V[:, :, t, None], alpha[:, t] * S[t]",
            "    S.append(F + k.mT @ (strength[:, t] * (v - k @ F)))",
            "dQ, dK, dV, dS = map(torch.zeros_like, (Q, K, V, S[0]))",
            "d_beta, d_log_alpha = map(torch.zeros_like, (beta, log_alpha))",
            "for t in reversed(range(V.shape[2])):",
            "    q, k, v = Q[:, :, t, None], K[:, :, t, None], V[:, :, t, None]",
            "    do, F = dO[:, :, t, None] / math.sqrt({Ek}), alpha[:, t] * S[t]",
            "    r = v - k @ F",
            "    dQ[:, :, t, None] = do @ S[t + 1].mT",
            "    dS = dS + q.mT @ do",
            "    dV[:, :, t, None] = dv = strength[:, t] * (k @ dS)",
            "    d_beta[:, t] = (k @ dS * r).sum((-2, -1))",
            "    dK[:, :, t, None] = strength[:, t] * r @ dS.mT - dv @ F.mT",
            "    dS = dS - k.mT @ dv",
            "    d_log_alpha[:, t] = (dS * F).sum((-2, -1))",
            "    dS = alpha[:, t] * dS",
            *self._if_shared("d{X} = d{X}.unflatten(1, (-1, {{sharing}})).sum(2)"),
        ]

    def _if_shared(self, line: str) -> Lines:
        """For Q and for K, where several value heads read each."""
        return [line.format(X=X) for X in "QK"] if self.constants["sharing"] != 1 else []

    def walk(
        self, walk: Walk, Q: Sized, K: Sized, V: Sized, beta: Sized, log_alpha: Sized
    ) -> Sized:
        n_whole, rest = divmod(walk.sizes["T"], LINEAR_CHUNK)
        runs = in_brief([(str(LINEAR_CHUNK), n_whole), (str(rest), bool(rest))])
        shapes = ("Hk", "Ek"), ("Hk", "Ek"), ("Hv", "Ew"), ("Hv", "1"), ("Hv", "1")
        pieces = [
            walk.split(x, [(f"B·{heads}·{length}", columns) for length, _ in runs])
            for x, (heads, columns) in zip((Q, K, V, beta, log_alpha), shapes, strict=True)
        ]
        state, outputs = Q.spec._replace(rows="B·Hv·Ek", columns="Ew"), []
        for index, ((length, copies), *chunk) in enumerate(zip(runs, *pieces, strict=True)):
            with walk.alike(copies):
                # Each chunk is walked apart from the rest, so the state that it reads is made here.
                S = walk.run(chunk, state, [None] * len(chunk)) if index else walk.new(state)
                read = partial(_walk_chunk, walk, length, index == len(runs) - 1)
                outputs.append(walk.cast(walk.inner_checkpoint(read, [*chunk, S]), V.spec.width))
        return walk.concatenate(outputs, V.spec.rows, "Ew")


def _walk_chunk(walk: Walk, length: str, is_last: bool, *inputs: Sized) -> Sized:
    """As the model solves one chunk, line by line."""
    Q, K, V, beta, log_alpha, S = inputs
    rows, times = V.spec.rows, walk.multiply

    def exp(X: Sized) -> Sized:
        return walk.map(X, keeps="result")

    def product(A: Sized, B: Sized, columns: str) -> Sized:
        return walk.product(A, B, A.spec.rows, A.spec.columns, columns)

    Q, K = (walk.run((X,), X.spec._replace(rows=rows), ("same",)) for X in (Q, K))
    faded = walk.map(log_alpha)
    square = faded.spec._replace(columns=length)
    between = walk.map(exp(walk.map(walk.run((faded, faded), square, ("same", square)))))
    overlap = times(times(product(K, K, length), beta), between)
    wanted = times(walk.subtract(V, times(product(K, S, "Ew"), exp(faded))), beta)
    written = walk.solve(overlap, wanted)
    read = walk.add(
        times(product(Q, S, "Ew"), exp(faded)),
        product(times(product(Q, K, length), between), written, "Ew"),
    )
    kept = times(S, exp(walk.slice(faded, "B·Hv", "1")))
    keys = times(K, exp(walk.scale(faded))).view("B·Hv·Ek", length)
    S = walk.add(kept, product(keys, written, "Ew"))
    del kept, keys
    # Nothing reads the last state. Any other gets a gradient from the next chunk.
    return walk.scale(read) if is_last else walk.run((read, S), read.spec, (read.spec, S.spec))


class SiLUGate(Multiply):
    formula = "Y = X ⊙ U / (1 + exp(−U))"
    lines = ("Y = X * U * torch.sigmoid(U)",)
    backward_formula = "s = 1 / (1 + exp(−U))\ndX = dY ⊙ U s\ndU = dY ⊙ X ⊙ s (1 + U (1 − s))"
    backward_lines = (
        "s = torch.sigmoid(U)",
        "dX = dY * U * s",
        "dU = dY * X * s * (1 + U * (1 - s))",
    )

    def walk(self, walk: Walk, X: Sized, U: Sized) -> Sized:
        return walk.multiply(X, walk.map(U, keeps="input"))


def linear_attention(w: Writer, path: str, x: str) -> str:
    linear = w.config.linear_attention
    assert linear

    def project(name: str, topic: str, symbol: str, width: str) -> str:
        return w.linear(f"{path}.{name}", topic, symbol, {"X": x}, "D", f"T {width}")

    def convolve(x: str) -> str:
        taps = {"W": Weight(f"{x}_conv.weight", (w.nodes[x].axes[-1], "1", "Wc"))}
        return w.add(ShortConvolution, f"{x}_conv", "convolve", {"X": x}, weights=taps).name

    def unit_heads(letter: str, x: str) -> str:
        name = f"{path}.{letter}"
        split = w.add(Split, f"{name}_heads", "state_heads", {letter.upper(): x}, "Hk T Ek")
        split.width, split.site = linear.d_key, Site(f"{name}_norm", 0)
        return w.add(UnitLength, f"{name}_norm", "unit", {"X": split.name}).name

    q, k = project("q", "query", "Q", "Hk·Ek"), project("k", "key", "K", "Hk·Ek")
    v = project("v", "value", "V", "Hv·Ew")
    projected = q, k, v
    q, k, v = map(convolve, projected)
    w.nodes[v].holds = projected
    inputs = {"Q": unit_heads("q", q), "K": unit_heads("k", k)}
    values = w.add(Split, f"{path}.v_heads", "state_heads", {"V": v}, "Hv T Ew")
    values.width, values.site, inputs["V"] = linear.d_value, Site(f"{path}.core", 2), values.name
    write = {"U": project("write", "write", "U", "Hv")}
    strength = w.add(Sigmoid, f"{path}.strength", "strength", write)
    strength.symbol, inputs["β"] = "β", strength.name
    forget = {"U": project("forget", "forget", "U", "Hv")}
    names = {"a": "log_rate", "b": "bias"}
    rates = {key: Weight(f"{path}.decay.{name}", ("Hv",)) for key, name in names.items()}
    inputs["ln α"] = w.add(LogDecay, f"{path}.decay", "decay", forget, weights=rates).name
    read = w.add(DeltaRule, f"{path}.core", "delta_rule", inputs, "Hv T Ew").name
    gain = {"γ": Weight(f"{path}.head_norm.weight", ("Ew",))}
    norm = w.add(RMSNorm, f"{path}.head_norm", "read_norm", {"X": read}, weights=gain)
    norm.eps = w.config.norm_eps
    merged = w.add(Merge, f"{path}.merged", "merged", {"O": norm.name}, "T Hv·Ew")
    merged.heads = Heads(q_count="Hv", kv_count="Hk", width="Ew")
    factors = {"X": merged.name, "U": project("gate", "attention_gate", "U", "Hv·Ew")}
    gated = w.add(SiLUGate, f"{path}.gated", "attention_gated", factors)
    gated.site = Site(f"{path}.out", 0)
    out = w.linear(f"{path}.out", "out", "Δ", {"X": gated.name}, "Hv·Ew", "T D")
    w.nodes[out].holds = (*inputs.values(), read, merged.name)
    return out
