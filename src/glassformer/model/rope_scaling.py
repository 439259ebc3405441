"""Ways to a longer context, by slowing RoPE's rotations. A first reader can skip them."""

import math

import torch
from torch import Tensor

from glassformer.config.mechanisms import RopeScaling


def scaled_speeds(speeds: Tensor, scaling: RopeScaling, theta: float, positions: Tensor) -> Tensor:
    """(R/2,) -> the same, or (B, 1, 1, R/2) where they depend on the length of each row."""
    slowed, original = speeds / scaling.factor, scaling.original_context
    pairs = torch.arange(len(speeds), device=speeds.device, dtype=speeds.dtype)
    if scaling.kind == "linear":
        return slowed
    if scaling.kind == "llama3":
        low, high = scaling.low_freq_factor, scaling.high_freq_factor
        turns = speeds * original / (2 * math.pi)
        return torch.lerp(slowed, speeds, ((turns - low) / (high - low)).clamp(0, 1))
    if scaling.kind == "yarn":
        first, last = _yarn_blend(scaling, theta, len(speeds))
        return torch.lerp(speeds, slowed, ((pairs - first) / (last - first)).clamp(0, 1))
    lengths = positions.amax(dim=-1)[..., None, None, None] + 1
    if scaling.kind == "longrope":
        short, long = map(speeds.new_tensor, (scaling.short_factors, scaling.long_factors))
        return speeds / torch.where(lengths > original, long, short)
    # "dynamic" raises θ, so that the slowest pair is slowed by `growth` and the fastest not at all.
    growth = 1 + scaling.factor * (lengths.to(speeds) / original - 1).clamp(min=0)
    return speeds / growth ** (pairs / max(1, len(speeds) - 1))


def _yarn_blend(scaling: RopeScaling, theta: float, n_pairs: int) -> tuple[float, float]:
    """The last pair that keeps its speed, and the first that is slowed in full."""

    def pair_that_makes(turns: float) -> float:
        return n_pairs * math.log(scaling.original_context / (2 * math.pi * turns), theta)

    first, last = map(pair_that_makes, (scaling.high_freq_factor, scaling.low_freq_factor))
    if scaling.whole_pairs:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * n_pairs - 1)
    return first, last + 0.001 * (first == last)


def speeds_change(scaling: RopeScaling, before: Tensor, after: Tensor) -> bool:
    """Whether any row turns at other speeds, now that it has grown from one length to another."""
    is_beyond = after > scaling.original_context
    was_beyond = before > scaling.original_context
    return bool((is_beyond if scaling.kind == "dynamic" else is_beyond & ~was_beyond).any())
