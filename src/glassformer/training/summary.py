"""How a run ended, as its recipe.json says."""

from dataclasses import dataclass

from glassformer.config.fields import convert
from glassformer.training.shown import Sample


@dataclass(frozen=True)
class Summary:
    steps: int
    parameters: int
    seconds: float
    validation_loss: float  # of the weights that were kept, in nats a token
    nats_per_byte: float
    best_step: int
    sample: str
    starting_loss: float | None = None  # of the model that was fine-tuned
    ended_early: str | None = None  # the reason
    samples: tuple[Sample, ...] = ()  # what `sample` shows
    # On preference records, where the loss is DPO's and the bytes are the chosen answers':
    win_rate: float | None = None  # the share whose chosen answer is the likelier
    starting_win_rate: float | None = None
    reward_accuracy: float | None = None  # the share whose chosen answer has gained more
    expert_loads: dict[str, list[float]] | None = None  # in the steps that led to these weights
    starting_nats_per_byte: float | None = None
    # Digests, which an earlier release did not keep. Scores compare if the second is the same.
    trained_on: str | None = None
    scored_on: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "samples", convert("samples", self.samples, tuple[Sample, ...]))
