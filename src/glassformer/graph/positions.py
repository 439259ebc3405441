"""The operations that tell a model where each token stands."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from glassformer.graph.node import Node

if TYPE_CHECKING:
    from torch import Tensor

    from glassformer.costing.walk.glassformer import GlassformerWalk as Walk
    from glassformer.costing.walk.tape import Tensor as Sized


class LearnedPositions(Node):
    operation, reads_positions = "learned_positions", True

    @property
    def formula(self) -> str:
        offset = self.config.position_offset
        return f"P[t] = W[t + {offset}]" if offset else "P[t] = W[t]"

    def compute(self, W: Tensor, t: Tensor) -> Tensor:
        return W[t.long() + self.config.position_offset][None]

    def walk(self, walk: Walk, W: Sized) -> Sized:
        return walk.embed(walk.positions(self.stack), W)


class Waves(Node):
    operation, reads_positions = "waves", True

    @property
    def formula(self) -> str:
        interleaved = self.config.positions == "sinusoidal"
        pair = "P[t, 2i], P[t, 2i+1]" if interleaved else "P[t, i], P[t, i+D/2]"
        return f"{pair} = sin ωᵢt, cos ωᵢt;  ωᵢ = 10000^(−2i/D)"

    def compute(self, t: Tensor) -> Tensor:
        D = self.config.d_model
        angles = t[:, None] * 10_000 ** (-t.new_tensor(range(0, D, 2)) / D)
        sines, cosines = angles.sin(), angles.cos()[:, : D // 2]
        P = t.new_empty(len(t), D)
        if self.config.positions == "sinusoidal":
            P[:, 0::2], P[:, 1::2] = sines, cosines
        else:
            P[:, : D - D // 2], P[:, D - D // 2 :] = sines, cosines
        return P[None]

    def walk(self, walk: Walk) -> Sized:
        return walk.by_position(self.stack, "D", walk.stored)


class Rotate(Node):
    """It turns the first R channels of each head, which are usually all E of them."""

    operation, reads_positions = "rotate", True

    @property
    def is_partial(self) -> bool:
        return self.config.d_rotary < self.config.d_head

    @property
    def formula(self) -> str:
        R = "R" if self.is_partial else "E"
        lines = [
            f"Y[i] = X[i] cos ωᵢt − X[i+{R}/2] sin ωᵢt",
            f"Y[i+{R}/2] = X[i+{R}/2] cos ωᵢt + X[i] sin ωᵢt",
            f"ωᵢ = {self.config.rope_theta:.10g}^(−2i/{R})",
        ]
        if self.is_partial:
            lines.append(f"Y[j] = X[j]  (j ≥ R = {self.config.d_rotary})")
        return "\n".join(lines)

    @property
    def asides(self) -> Mapping[str, Mapping[str, Any]]:
        asides: dict[str, Mapping[str, Any]] = {}
        if self.is_partial:
            asides["partial_rope"] = {"R": self.config.d_rotary}
        if self.config.rope_scaling:
            asides["rope_scaling"] = {"factor": self.config.rope_scaling.factor}
        return asides

    def speed(self, pair: int) -> float:
        """ωᵢ, in radians a position."""
        config, scaling = self.config, self.config.rope_scaling
        speed = config.rope_theta ** (-2 * pair / config.d_rotary)
        if scaling is None:
            return speed
        turns = scaling.original_context * speed / math.tau
        low, high = scaling.low_freq_factor, scaling.high_freq_factor
        kept = min(1.0, max(0.0, (turns - low) / (high - low)))
        return kept * speed + (1 - kept) * speed / scaling.factor

    def compute(self, X: Tensor, t: Tensor) -> Tensor:
        R = self.config.d_rotary
        angles = t[:, None] * t.new_tensor([self.speed(i) for i in range(R // 2)])
        a, b, Y = X[..., : R // 2], X[..., R // 2 : R], X.clone()
        Y[..., : R // 2] = a * angles.cos() - b * angles.sin()
        Y[..., R // 2 : R] = b * angles.cos() + a * angles.sin()
        return Y

    def tables(self, walk: Walk) -> tuple[Sized, Sized]:
        """The cosines and sines, which a stack makes once for all of its layers."""
        columns, width = ("Eh", walk.stored) if self.is_partial else ("E", walk.computed)
        cos, sin = (walk.by_position(self.stack, columns, width) for _ in range(2))
        return cos, sin

    def walk(self, walk: Walk, X: Sized) -> Sized:
        """The trainer has a faster equal for whole heads only."""
        Y = self._walk_textbook(walk, X) if self.is_partial else self._walk_faster_equal(walk, X)
        Y.interleaved = X.interleaved
        return Y

    def _walk_textbook(self, walk: Walk, X: Sized) -> Sized:
        cos, sin = (walk.cast(table, X.spec.width) for table in walk.context.rotation)
        a, b, unturned = walk.split(X, [(X.spec.rows, width) for width in ("Eh", "Eh", "Ep")])
        first = walk.add(walk.multiply(a, cos), walk.multiply(b, sin))
        second = walk.add(walk.multiply(b, cos), walk.multiply(a, sin))
        return walk.concatenate([first, second, unturned], X.spec.rows, "E")

    def _walk_faster_equal(self, walk: Walk, X: Sized) -> Sized:
        cos, sin = walk.context.rotation
        partners, turned = walk.map(X), walk.multiply(X, cos)
        if walk.cuda and walk.autocast:
            sin = walk.cast(sin, X.spec.width)
        both = walk.run((turned, partners), X.spec, ("same", X.spec), (sin,), scratch=(sin.spec,))
        return walk.cast(both, cos.spec.width)
