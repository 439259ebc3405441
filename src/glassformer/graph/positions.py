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
    operation, reads_positions = "rotate", True

    @property
    def formula(self) -> str:
        return (
            "Y[i] = X[i] cos ωᵢt − X[i+E/2] sin ωᵢt\n"
            "Y[i+E/2] = X[i+E/2] cos ωᵢt + X[i] sin ωᵢt\n"
            f"ωᵢ = {self.config.rope_theta:.10g}^(−2i/E)"
        )

    @property
    def asides(self) -> Mapping[str, Mapping[str, Any]]:
        scaling = self.config.rope_scaling
        return {"rope_scaling": {"factor": scaling.factor}} if scaling else {}

    def speed(self, pair: int) -> float:
        """ωᵢ, in radians a position."""
        config, scaling = self.config, self.config.rope_scaling
        speed = config.rope_theta ** (-2 * pair / config.d_head)
        if scaling is None:
            return speed
        turns = scaling.original_context * speed / math.tau
        low, high = scaling.low_freq_factor, scaling.high_freq_factor
        kept = min(1.0, max(0.0, (turns - low) / (high - low)))
        return kept * speed + (1 - kept) * speed / scaling.factor

    def compute(self, X: Tensor, t: Tensor) -> Tensor:
        half = self.config.d_head // 2
        angles = t[:, None] * t.new_tensor([self.speed(i) for i in range(half)])
        a, b, Y = X[..., :half], X[..., half:], X.clone()
        Y[..., :half] = a * angles.cos() - b * angles.sin()
        Y[..., half:] = b * angles.cos() + a * angles.sin()
        return Y

    def tables(self, walk: Walk) -> tuple[Sized, Sized]:
        """The cosines and sines, which a stack makes once for all of its layers."""
        cos, sin = (walk.by_position(self.stack, "E", walk.computed) for _ in range(2))
        return cos, sin

    def walk(self, walk: Walk, X: Sized) -> Sized:
        """The trainer's form is X · cos + partners · sin, where partners has the halves swapped."""
        cos, sin = walk.context.rotation
        partners, turned = walk.map(X), walk.multiply(X, cos)
        if walk.cuda and walk.autocast:
            sin = walk.cast(sin, X.spec.width)
        both = walk.run((turned, partners), X.spec, ("same", X.spec), (sin,), scratch=(sin.spec,))
        both.interleaved = X.interleaved
        return walk.cast(both, cos.spec.width)
