"""An optimizer's numbers. They change what is learned, but not what a step costs."""

from dataclasses import dataclass
from typing import Annotated

from glassformer.config.fields import NonNegative, Range, normalize

_BelowOne = Annotated[float, Range(0, 0.99999)]


@dataclass(frozen=True)
class OptimizerConfig:
    rate: NonNegative = 1e-3  # of AdamW or SGD
    embedding_rate: NonNegative | None = None  # unset, the same
    muon_rate: NonNegative = 0.02
    momentum: _BelowOne = 0.95  # Muon's
    beta1: _BelowOne = 0.9
    beta2: _BelowOne = 0.999
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0  # every matrix shrinks by this times the blocks' rate
    clip: NonNegative | None = None  # the largest gradient norm that a step uses
    label_smoothing: _BelowOne = 0.0

    def __post_init__(self) -> None:
        normalize(self)
