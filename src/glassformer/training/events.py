"""What a run tells its listeners: the progress display, the metrics file and TensorBoard."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

from glassformer.errors import UserError
from glassformer.training.recipe import Recipe

if TYPE_CHECKING:
    from glassformer.store.bundle import Bundle


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class Preparing:
    what: str
    n_bytes: int
    total_bytes: int | None = None


@dataclass(frozen=True)
class Counted:
    what: str
    done: int
    total: int


@dataclass(frozen=True)
class Planned:
    recipe: Recipe
    parameters: int
    epochs: float
    processes: int
    is_timed: bool  # so the number of steps is an estimate
    learned_parameters: int  # under LoRA, the adapter's


@dataclass(frozen=True, kw_only=True)
class Point:
    """A moment of a run, and what its steps have taken so far. An older run did not count that."""

    tokens: int | None = None  # that the decoder has read, padding included
    flops: int | None = None
    training_seconds: float | None = None  # without getting ready, validating and saving

    @cached_property
    def bundle(self) -> "Bundle":
        """A copy of the model as it is now, on the CPU. Nothing done to it disturbs the run."""
        if "_copy_model" not in vars(self):
            raise UserError(
                "The run has gone on since this event. Take its bundle inside the listener."
            )
        return vars(self)["_copy_model"]()

    @contextmanager
    def reaching(self, copy_model: "Callable[[], Bundle]") -> Iterator[Self]:
        """A twin for the listeners, so that the run's history holds on to no model."""
        vars(twin := copy(self))["_copy_model"] = copy_model
        try:
            yield twin
        finally:
            del vars(twin)["_copy_model"]


@dataclass(frozen=True)
class Stepped(Point):
    step: int
    steps: int
    loss: float  # in nats a token, as the optimizer saw it: with dropout, noise and smoothing
    rate: float  # the learning rate of this step, of the weights that the setting `rate` is for
    seconds: float
    seconds_left: float
    tokens_per_second: float
    utilization: float | None = None  # of the device's peak FLOPs, where that is known
    embedding_rate: float | None = None  # where the embeddings have a rate of their own
    muon_rate: float | None = None  # under Muon


@dataclass(frozen=True)
class Validated(Point):
    step: int
    validation_loss: float  # in nats a token, or DPO's for each preference record
    nats_per_byte: float
    win_rate: float | None = None  # the share of records whose chosen answer is the likelier
    reward_accuracy: float | None = None  # or has gained more, against the starting model
    # By each mixture's path, its experts' shares of the visits in the steps since the last one.
    expert_loads: dict[str, list[float]] | None = None


Event = Note | Preparing | Counted | Planned | Stepped | Validated
Listener = Callable[[Event], None]
