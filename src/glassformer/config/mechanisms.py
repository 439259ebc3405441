"""The mechanisms that take several numbers. Each is one field of a `ModelConfig`."""

from dataclasses import dataclass

from glassformer.config.fields import Count, Positive, Size, normalize
from glassformer.errors import UserError


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3's way to a longer context: slow rotations slow down further, fast ones stay."""

    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_context: Size

    def __post_init__(self) -> None:
        normalize(self)
        if self.high_freq_factor <= self.low_freq_factor:
            raise UserError("high_freq_factor must be greater than low_freq_factor.")


@dataclass(frozen=True)
class Experts:
    """Many feed-forward networks, of which a router picks a few for each token."""

    count: Size
    active: Size
    d_ff: Size
    shared: Count = 0  # experts that every token visits
    dense_layers: tuple[Count, ...] = ()  # these keep one ordinary network

    def __post_init__(self) -> None:
        normalize(self)
        if self.active > self.count:
            raise UserError(f"A token cannot visit {self.active} of {self.count} experts.")


@dataclass(frozen=True)
class Latent:
    """Keys and values are unpacked from one short vector a token, which is all that is cached."""

    query_rank: Size | None
    rank: Size
    d_rotary: Size  # the channels of a key that carry its position, shared by all heads
    d_value: Size

    def __post_init__(self) -> None:
        normalize(self)


@dataclass(frozen=True)
class RelativeBias:
    """A learned score for each head and distance. Long distances share their buckets."""

    buckets: Size
    max_distance: Size  # from here on, all distances fall in the last bucket

    def __post_init__(self) -> None:
        normalize(self)


@dataclass(frozen=True)
class GateClamp:
    """A gate g and its partner u, both cut off at `limit`, give (u + 1) · g · σ(sharpness · g)."""

    limit: Positive
    sharpness: Positive

    def __post_init__(self) -> None:
        normalize(self)
