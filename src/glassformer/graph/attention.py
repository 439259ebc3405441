"""The operations of attention, between its projections."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from glassformer.graph.layers import Softmax
from glassformer.graph.node import Constants, Lines, Node

if TYPE_CHECKING:
    from glassformer.costing.walk.glassformer import GlassformerWalk as Walk
    from glassformer.costing.walk.tape import Tensor as Sized


class Heads(NamedTuple):
    """The symbols for one attention's sizes."""

    queries: str = "T"
    keys: str = "T"
    q_count: str = "H"
    kv_count: str = "G"
    width: str = "E"

    @property
    def query_rows(self) -> str:
        return f"B·{self.q_count}·{self.queries}"

    @property
    def shared_rows(self) -> str:
        """Of the keys, once each query head has its own copy."""
        return f"B·{self.q_count}·{self.keys}"


class Split(Node):
    operation = "split"
    width = 0  # of a head; unset, the config's

    @property
    def symbol(self) -> str:  # type: ignore[override]
        return next(iter(self.inputs))

    @property
    def formula(self) -> str:
        X = self.symbol
        return f"{X}[h, t, i] ← {X}[t, h·{self.axes[-1] if self.width else 'E'} + i]"

    @property
    def lines(self) -> Lines:
        return [f"{self.symbol} = {self.symbol}.unflatten(-1, (-1, {{E}})).transpose(1, 2)"]

    @property
    def constants(self) -> Constants:
        return {"E": self.width or self.config.d_head}

    @property
    def backward_formula(self) -> str:
        return " ← ".join(f"d{side}" for side in reversed(self.formula.split(" ← ")))

    @property
    def backward_lines(self) -> Lines:
        return [f"d{self.symbol} = d{self.symbol}.transpose(1, 2).flatten(2)"]

    def walk(self, walk: Walk, X: Sized) -> Sized:
        return walk.split_heads(X, *self.axes[1:])


class Attending(Node):
    """An operation that has both queries and keys in view."""

    heads = Heads()
    is_causal = False
    window: int | None = None

    @property
    def constants(self) -> Constants:
        config = self.config
        sizes = {"E": config.d_head, "group": config.n_heads // config.kv_heads}
        return {**sizes, "scale": config.attention_scale or 0, "window": self.window or 0}

    @property
    def is_grouped(self) -> bool:
        return self.config.kv_heads < self.config.n_heads

    @property
    def over_group(self) -> str:
        """The query heads h that read the key/value head g, if there are several."""
        return "  (⌊h / {group}⌋ = g)".format_map(self.constants) if self.is_grouped else ""

    def for_each_query_head(self, X: str) -> Lines:
        """(B, G, S, E) -> (B, H, S, E): consecutive query heads read one key/value head."""
        return [f"{X} = {X}.repeat_interleave({{group}}, dim=1)"] if self.is_grouped else []

    def sum_over_query_heads(self, X: str) -> Lines:
        """The way back: a key/value head collects the gradients of all its copies."""
        return [f"d{X} = d{X}.unflatten(1, (-1, {{group}})).sum(2)"] if self.is_grouped else []


class Scores(Attending):
    operation, symbol = "scores", "R"

    @property
    def formula(self) -> str:
        scale = self.config.attention_scale
        if scale is None:
            return "R = Q Kᵀ / √E"
        return "R = Q Kᵀ" if scale == 1 else f"R = Q Kᵀ · {scale:.6g}"

    @property
    def flops(self) -> str:
        return f"2·{self.heads.query_rows}·{self.heads.keys}·{self.heads.width}"

    @property
    def lines(self) -> Lines:
        return [*self.for_each_query_head("K"), f"R = Q @ K.mT{self._scaling}"]

    @property
    def backward_formula(self) -> str:
        scaling = self.formula.removeprefix("R = Q Kᵀ")
        dK = "dK[g] = Σₕ dR[h]ᵀ Q[h]" if self.is_grouped else "dK = dRᵀ Q"
        return f"dQ = dR K{scaling}\n{dK}{scaling}{self.over_group}"

    @property
    def backward_lines(self) -> Lines:
        return [
            *self.for_each_query_head("K"),
            f"dQ = dR @ K{self._scaling}",
            f"dK = dR.mT @ Q{self._scaling}",
            *self.sum_over_query_heads("K"),
        ]

    @property
    def _scaling(self) -> str:
        scalings = {None: " / math.sqrt({E})", 1.0: ""}
        return scalings.get(self.config.attention_scale, " * {scale}")

    def walk(self, walk: Walk, Q: Sized, K: Sized) -> Sized:
        K = walk.share(K, self.heads)
        return walk.matmul(walk.scale(Q), K, self.heads.width, self.heads.keys)


class Mask(Attending):
    """It hides the future. In a training step, one also hides a source's padding."""

    operation, symbol = "mask", "R"

    @property
    def formula(self) -> str:
        return f"R[i, j] ← −∞  ({self._hidden})"

    @property
    def asides(self) -> Mapping[str, Mapping[str, Any]]:
        return {"window": {"window": self.window}} if self.window else {}

    @property
    def lines(self) -> Lines:
        return self._filling("R", "-math.inf")

    @property
    def backward_formula(self) -> str:
        return f"dR[i, j] ← 0  ({self._hidden})"

    @property
    def backward_lines(self) -> Lines:
        return self._filling("dR", "0")

    @property
    def _hidden(self) -> str:
        return f"j > i  ∨  j ≤ i − {self.window}" if self.window else "j > i"

    def _filling(self, R: str, value: str) -> Lines:
        lines = [
            "j = torch.arange(R.shape[-1], device=R.device)",
            "i = j[:, None]",
            f"{R} = {R}.masked_fill(j > i, {value})",
        ]
        if self.window:
            lines.append(f"{R} = {R}.masked_fill(j <= i - {{window}}, {value})")
        return lines

    def walk(self, walk: Walk, R: Sized, P: Sized | None = None) -> Sized:
        masked = walk.add(R, penalty := walk.penalty(walk.mask(self)))
        masked.companion = penalty
        return masked


class Weights(Attending, Softmax):
    symbol, formula = "A", "A[i, j] = exp R[i, j] / Σₖ exp R[i, k]"
    backward_formula = "dR[i, j] = A[i, j] (dA[i, j] − Σₖ A[i, k] dA[i, k])"

    def walk(self, walk: Walk, R: Sized) -> Sized:
        return self.zero_blind_rows(walk, walk.softmax(R))

    def zero_blind_rows(self, walk: Walk, A: Sized) -> Sized:
        """Under a mask that is a tensor, a query may see nothing."""
        return walk.multiply(A, walk.row_flags(mask)) if (mask := walk.mask(self)) else A


class Mix(Attending):
    operation, symbol, formula = "mix", "O", "O = A V"

    @property
    def flops(self) -> str:
        return f"2·{self.heads.query_rows}·{self.heads.keys}·{self.axes[-1]}"

    @property
    def lines(self) -> Lines:
        return [*self.for_each_query_head("V"), "O = A @ V"]

    @property
    def backward_formula(self) -> str:
        dV = "dV[g] = Σₕ A[h]ᵀ dO[h]" if self.is_grouped else "dV = Aᵀ dO"
        return f"dA = dO Vᵀ\n{dV}{self.over_group}"

    @property
    def backward_lines(self) -> Lines:
        products = "dA = dO @ V.mT", "dV = A.mT @ dO"
        return [*self.for_each_query_head("V"), *products, *self.sum_over_query_heads("V")]

    def walk(self, walk: Walk, A: Sized, V: Sized) -> Sized:
        return walk.matmul(A, walk.share(V, self.heads), self.heads.keys, self.axes[-1])


class FusedCore(Attending):
    """All from the scores to the mix in one kernel, as a training step may run it."""

    operation, formula = "attend", "O = softmax(Q Kᵀ / √E) V"

    def walk(self, walk: Walk, Q: Sized, K: Sized, V: Sized, P: Sized | None = None) -> Sized:
        mask = walk.mask(self)
        # That kernel has no grouped heads.
        if walk.cuda and (mask or V.spec.width == 4 or not walk.has_bf16):
            K, V = walk.share(K, self.heads), walk.share(V, self.heads)
        return walk.fused_attention(Q, K, V, self.heads, mask, self.config.attention_dropout)


class Merge(Attending):
    operation, formula = "merge", "X = concat(O)"
    symbol, lines = "X", ("X = O.transpose(1, 2).flatten(2)",)
    backward_formula = "dO = split(dX)"
    backward_lines = ("dO = dX.unflatten(-1, (O.shape[1], -1)).transpose(1, 2)",)

    def walk(self, walk: Walk, O: Sized) -> Sized:  # noqa: E741
        return walk.merge_heads(O, self.heads)
