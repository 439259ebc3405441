"""The operations of attention sinks, and of a bias for each distance."""

from __future__ import annotations

from typing import TYPE_CHECKING

from glassformer.graph.attention import Mask, Weights
from glassformer.graph.node import Constants, Lines, Node

if TYPE_CHECKING:
    from glassformer.costing.walk.glassformer import GlassformerWalk as Walk
    from glassformer.costing.walk.tape import Tensor as Sized


class Sinks(Node):
    operation, formula = "sinks", "s[h] = W[h]"
    symbol, lines = "s", ("s = W[None, :, None, None]",)
    backward_formula, backward_lines = "dW[h] = ds[h]", ("dW = ds.sum((0, 2, 3))",)

    def walk(self, walk: Walk, W: Sized) -> Sized:
        return W


class WeightsWithSinks(Weights):
    formula = "A[i, j] = exp R[i, j] / (exp s + Σₖ exp R[i, k])"
    lines = (
        "top = R.amax(-1, keepdim=True).maximum(s)",
        "powers = torch.exp(R - top)",
        "A = powers / (torch.exp(s - top) + powers.sum(-1, keepdim=True))",
    )
    backward_formula = (
        "m[i] = Σₖ A[i, k] dA[i, k]\n"
        "dR[i, j] = A[i, j] (dA[i, j] − m[i])\n"
        "ds = −Σᵢ (1 − Σₖ A[i, k]) m[i]"
    )
    backward_lines = (
        "m = (A * dA).sum(-1, keepdim=True)",
        "dR = A * (dA - m)",
        "ds = -((1 - A.sum(-1, keepdim=True)) * m).sum(-2, keepdim=True)",
    )

    def walk(self, walk: Walk, R: Sized, s: Sized) -> Sized:  # type: ignore[override]
        rows, keys, width = R.spec
        A = walk.softmax(walk.concatenate([R, walk.cast(s, width)], rows, f"{keys}k"))
        return self.zero_blind_rows(walk, walk.slice(A, rows, keys))


class DistanceBias(Node):
    operation, formula, reads_positions = "distance_bias", "P[h, i, j] = W[bucket(i − j), h]", True
    symbol = "P"
    backward_formula = "dW[n, h] = Σᵢⱼ dP[h, i, j]  (bucket(i − j) = n)"

    @property
    def lines(self) -> Lines:
        """The logarithm has 32 bits, whose rounding decides the bucket of a distance on an edge."""
        looks_ahead = self.stack == "encoder"
        return [
            "behind = t[:, :, None] - t[:, None, :]",
            "distance = behind.abs()" if looks_ahead else "distance = behind.clamp(min=0)",
            "growth = torch.log(distance.clamp(min={near}) / {near}) / math.log({reach} / {near})",
            "far = {near} + (growth * ({buckets} - {near})).long()",
            "bucket = torch.where(distance < {near}, distance, far.clamp(max={buckets} - 1))",
            *(["bucket = bucket + {buckets} * (behind < 0)"] if looks_ahead else []),
            "P = W[bucket].permute(0, 3, 1, 2)",
        ]

    @property
    def constants(self) -> Constants:
        """An encoder keeps half of its buckets for the keys that lie ahead."""
        bias = self.config.relative_bias
        assert bias
        buckets = bias.buckets // 2 if self.stack == "encoder" else bias.buckets
        return {"buckets": buckets, "near": buckets // 2, "reach": bias.max_distance}

    @property
    def backward_lines(self) -> Lines:
        *buckets, _ = self.lines
        return [
            *buckets,
            "by_pair = dP.permute(0, 2, 3, 1).flatten(0, 2)",
            "dW = torch.zeros_like(W).index_add(0, bucket.flatten(), by_pair)",
        ]

    def walk(self, walk: Walk, W: Sized) -> Sized:
        heads, T, _ = self.axes[1:]
        return walk.embed(walk.indices(f"{T}·{T}"), W).view(f"{heads}·{T}", T)


class Biased(Mask):
    """The bias comes with the mask, so one step adds both."""

    @property
    def formula(self) -> str:
        return f"R ← R + P\n{super().formula}" if self.is_causal else "R ← R + P"

    @property
    def lines(self) -> Lines:
        return ["R = R + P", *(super().lines if self.is_causal else ())]

    @property
    def backward_formula(self) -> str:
        return f"{super().backward_formula}\ndP = dR" if self.is_causal else "dR ← dR\ndP = dR"

    @property
    def backward_lines(self) -> Lines:
        return [*(super().backward_lines if self.is_causal else ()), "dP = dR"]
