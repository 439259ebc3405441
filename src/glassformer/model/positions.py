"""Attention is blind to order. These give it the order: added to the input, or as a rotation."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from glassformer.config.model import ModelConfig
from glassformer.model.rope_scaling import scaled_speeds


def frequencies(width: int, base: float, device: torch.device) -> Tensor:
    """One speed for each pair of channels, falling from 1 toward 1/base radians a position."""
    return 1.0 / base ** (torch.arange(0, width, 2, device=device).float() / width)


class SinusoidalPositions(nn.Module):
    """Channel 2i is sin(position / 10000^(2i/D)), and channel 2i+1 the cosine of the same."""

    def __init__(self, width: int, interleaved: bool = True) -> None:
        super().__init__()
        self.width, self.interleaved = width, interleaved

    def forward(self, positions: Tensor) -> Tensor:
        angles = positions[..., None] * frequencies(self.width, 10_000.0, positions.device)
        waves = torch.stack([angles.sin(), angles.cos()], dim=-1 if self.interleaved else -2)
        return waves.flatten(-2)[..., : self.width]  # (B, T, D)


class LearnedPositions(nn.Embedding):
    """One trained vector for each position."""

    def __init__(self, context: int, width: int, offset: int = 0) -> None:
        super().__init__(offset + context, width)
        self.offset = offset

    def forward(self, positions: Tensor) -> Tensor:
        return super().forward(positions + self.offset)  # (B, T, D)


def make_added_positions(config: ModelConfig) -> nn.Module | None:
    if config.positions == "learned":
        return LearnedPositions(config.context, config.d_model, config.position_offset)
    if config.positions in ("sinusoidal", "sinusoidal_halves"):
        return SinusoidalPositions(config.d_model, interleaved=config.positions == "sinusoidal")
    return None


class Rotation(NamedTuple):
    """How far each position turns each pair of channels. Both are (B, T, 1, R/2)."""

    cos: Tensor
    sin: Tensor


class RotaryAngles(nn.Module):
    """Positions -> the rotation that every layer applies to its queries and keys."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.width = config.d_rotary  # R, which is E unless only a part of each head turns
        self.theta, self.scaling = config.rope_theta, config.rope_scaling

    def forward(self, positions: Tensor, dtype: torch.dtype = torch.float32) -> Rotation:
        speeds = frequencies(self.width, self.theta, positions.device)  # (R/2,)
        if self.scaling:
            speeds = scaled_speeds(speeds, self.scaling, self.theta, positions)
        angles = positions[..., None, None] * speeds  # (B, T, 1, R/2)
        gain = self.scaling.attention_factor if self.scaling else 1.0
        return Rotation((gain * angles.cos()).to(dtype), (gain * angles.sin()).to(dtype))


class Rotate(nn.Module):
    """RoPE takes channels i and i + R/2 as a point (a, b) in a plane, and turns it.

    The product of a turned query and a turned key then depends only on how far apart they are.
    """

    def forward(self, x: Tensor, rotation: Rotation) -> Tensor:
        cos, sin = (table.to(x.dtype) for table in rotation)
        half = cos.shape[-1]
        a, b, unturned = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, unturned], dim=-1)


class RotateNeighbours(nn.Module):
    """The same rotation, where the points are channels 2i and 2i + 1."""

    def forward(self, x: Tensor, rotation: Rotation) -> Tensor:
        cos, sin = (table.to(x.dtype) for table in rotation)
        pairs, unturned = x.split([2 * cos.shape[-1], x.shape[-1] - 2 * cos.shape[-1]], dim=-1)
        a, b = pairs.unflatten(-1, (-1, 2)).unbind(dim=-1)
        turned = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1)
        return torch.cat([turned.flatten(-2), unturned], dim=-1)


def make_rotate(config: ModelConfig) -> nn.Module:
    return RotateNeighbours() if config.rope_interleaved else Rotate()
