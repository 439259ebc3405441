"""What an explanation found. The terminal, the page and the JSON all show these records."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from math import hypot
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from glassformer.config.model import ModelConfig, StackName
from glassformer.config.optimizer import OptimizerConfig
from glassformer.errors import UserError
from glassformer.explanation.checks.verdicts import Check
from glassformer.explanation.growth import Growth
from glassformer.explanation.interventions.head_maps import HeadMaps
from glassformer.explanation.interventions.outcome import Intervention

if TYPE_CHECKING:
    from glassformer.edits.departures import Departure
    from glassformer.explanation.beam_tree import BeamTree
    from glassformer.explanation.choosing import Choosing
    from glassformer.explanation.gradients import Backward
    from glassformer.explanation.tokens.chapter import Tokenizing

Array = NDArray[Any]

MAX_DRAWN = 256  # rows and columns that are kept of a weight, or of its gradient

# Why a step is not one of the textbook's.
StepOrigin = Literal[
    "replaced",  # a module of another class
    "whole",  # a module whose code does not take the textbook's steps
    "weights",  # the attention weights that such a core returns
    "handed",  # what such a residual connection gives its sublayer
    "added",  # a module where the textbook has none
    "code",  # what a module's own code does between the steps
    "pre_hook",
    "hook",
]

_COMPONENTS = {"norm": "norm", "learned_positions": "positions", "distance_bias": "positions"}


@dataclass(frozen=True)
class Step:
    """One operation of the forward pass."""

    name: str
    operation: str  # the arithmetic, which the check repeats
    topic: str  # the job that it does here, which picks the wording
    formula: str
    axes: tuple[str, ...]
    inputs: Mapping[str, str]  # a symbol of the formula -> the step that made it
    weights: Mapping[str, str]  # a symbol of the formula -> the model's tensor
    asides: Mapping[str, Mapping[str, Any]]  # keys of the wording that join its text, with facts
    stack: str  # "encoder", "decoder" or "output"
    layer: int | None
    part: str  # its box in the model's diagram
    variant: str = ""  # of its topic's wording
    code: str = ""  # the lines that the check runs for it. A step of the user's has none
    shape: tuple[int, ...] = ()
    parameters: int = 0  # a shared matrix counts at its first use
    flops: int = 0
    parameter_sum: str = ""  # such as "50 × 16 = 800"
    flop_sum: str = ""  # empty where the FLOPs were measured, and no formula gives them
    head_flop_sum: str = ""  # for one of its heads
    saved_bytes: int = 0  # kept for the backward pass
    tensors: tuple[str, ...] = ()  # the names of the parameters that count here
    origin: StepOrigin | None = None
    module: str = ""  # the class whose code it is, if it has an origin


class Tokens(NamedTuple):
    ids: list[int]
    names: list[str]


class LessonNote(NamedTuple):
    """Something that was assumed or left out: a key of the wording, and its facts."""

    key: str
    facts: Mapping[str, Any] = {}


class ModelSize(NamedTuple):
    parameters: int
    flops: int  # of one forward pass over the example


@dataclass(frozen=True)
class Example:
    """What the model reads, and what it should answer. A negative label is not scored."""

    text: str
    target: str | None
    source: Tokens | None
    inputs: Tokens
    labels: Tokens
    masks: tuple[int, ...] = ()  # the places whose tokens an encoder alone is to fill in
    place: int = -1  # whose guesses are the model's answer


class Guesses(NamedTuple):
    """The likeliest tokens. Both arrays end in the axes (position, rank)."""

    ids: Array
    probabilities: Array


class Routing(NamedTuple):
    """Where one layer's router sent the tokens."""

    chosen: Array  # (position, rank): the experts' numbers
    shares: Array  # (position, rank)
    loads: Array  # how many tokens each expert got


class Update(NamedTuple):
    """Adam's first step for one weight, worked out by hand."""

    name: str
    before: float
    gradient: float
    mean: float
    mean_square: float
    corrected_mean: float
    corrected_square: float
    after: float
    optimizer_after: float  # what the real optimizer made of it


@dataclass(frozen=True)
class Training:
    """One training step, taken by a copy of the model."""

    tuning: OptimizerConfig
    loss_before: float
    loss_after: float
    gradients: Mapping[str, float]  # the norm for each parameter tensor
    flow: Mapping[str, Array]  # for each stack, the norm at (embedding + layers, position)
    update: Update


@dataclass(frozen=True)
class Decoding:
    """One token, read with a cache of what those before it left behind."""

    n_cached: int
    token: int
    following: int  # the likeliest token after it
    attention: Array  # (layer, position), the mean of the heads
    layers: list[int]  # of its rows: those whose cores return their weights
    cache_shapes: Mapping[str, tuple[int, ...]]  # of a layer's keys, state, latent or position
    cache_bytes: int  # with the new token
    state_bytes: int  # the part of those that linear attention keeps
    latent_bytes: int  # and the part that latent attention keeps
    unpacked_bytes: int  # what plain keys and values would take in place of that
    rereads: bool  # RoPE's speeds change at this length, so the cache is made anew
    flops: int
    uncached_flops: int
    difference: float  # from the logits of reading everything again
    agrees: bool  # whether that is only rounding


@dataclass(frozen=True, repr=False, eq=False)
class Trace:
    """A model at work on one example. `trace[name]` is the value of the step with that name."""

    model: str
    config: ModelConfig  # of the model that ran
    depths: Mapping[str, int]  # the blocks that each stack really has
    departures: Sequence["Departure"]  # how the model differs from its config
    example: Example
    notes: list[LessonNote]
    steps: list[Step]
    values: Mapping[str, Array]
    weights: Mapping[str, Array]  # each tensor's first rows and columns; the head's are `columns`
    columns: list[int]  # the part of the vocabulary that is worth drawing
    token_names: Mapping[int, str]  # of every id that these records mention
    check: Check
    guesses: Guesses
    lens: Guesses | None  # (embedding + layers, position, rank)
    decoding: Decoding | None = None
    backward: "Backward | None" = None
    training: Training | None = None
    intervention: Intervention | None = None
    tokenizing: "Tokenizing | None" = None
    choosing: "Choosing | None" = None
    beam: "BeamTree | None" = None
    growth: Growth | None = None
    heads: HeadMaps | None = None
    uncut: ModelSize | None = None  # of the model asked for, if a cut-down one ran in its place
    left_out: tuple[str, ...] = ()  # the chapters that were not asked for
    _by_name: dict[str, Step] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_by_name", {step.name: step for step in self.steps})

    def __getitem__(self, name: str) -> Array:
        return self.values[self.step(name).name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def step(self, name: str) -> Step:
        if name not in self._by_name:
            nearest = get_close_matches(name, self._by_name, cutoff=0)
            raise KeyError(f"No step is named {name!r}. The nearest are {', '.join(nearest)}.")
        return self._by_name[name]

    def gradient(self, name: str) -> Array:
        """Of the example's mean cross-entropy, with respect to the value `trace[name]`."""
        step = self.step(name)
        if self.backward is None:
            raise UserError(
                "This explanation has no backward pass. Its notes or `chapters` say why."
            )
        return self.backward.gradient(step)

    @property
    def differs(self) -> bool:
        """Whether a check failed, forward or backward."""
        return self.check.differs or bool(self.backward and self.backward.check.differs)

    @property
    def traced(self) -> ModelSize:
        """What the steps add up to."""
        return ModelSize(sum(s.parameters for s in self.steps), sum(s.flops for s in self.steps))

    @property
    def parameters(self) -> int:
        """Of the model asked for, as `flops` are, even if a cut-down one ran."""
        return (self.uncut or self.traced).parameters

    @property
    def flops(self) -> int:
        return (self.uncut or self.traced).flops

    @property
    def logits(self) -> Array:
        """The step "head", unless a cap, a hook or a subclass of the whole model follows it."""
        return self[self.step("probabilities").inputs["Z"]]

    def named_guesses(self, ids: Array, probabilities: Array) -> list[dict[str, Any]]:
        """The likeliest tokens at one position, as the JSON lists them."""
        return [
            {"id": int(token), "name": self.token_names[token], "probability": float(share)}
            for token, share in zip(ids, probabilities, strict=True)
        ]

    def config_at(self, step: Step) -> ModelConfig:
        """The switches as the step's own block has them."""
        if step.layer is None:
            return self.config
        return self.config.of_block(cast(StackName, step.stack), step.layer)

    def tokens_along(self, axis: str) -> list[str]:
        """The tokens that label the axis S (the source) or T (the decoder's input)."""
        source = self.example.source
        return source.names if source and axis == "S" else self.example.inputs.names

    def layers_with(self, topic: str) -> list[int | None]:
        """A core of the user's may return no weights, and a replaced block shows none."""
        return [step.layer for step in self.steps if step.topic == topic]

    def attention(self, topic: str) -> Array:
        """(layer, head, query, key) for "encoder_weights", "decoder_weights" or "cross_weights".

        Its layers are `layers_with(topic)`.
        """
        if not self.layers_with(topic):
            raise UserError(
                f"No layer of this model shows its {topic}. A core of your own does if it returns "
                "them after its result."
            )
        names = [step.name for step in self.steps if step.topic == topic]
        return np.concatenate([self.values.get(f"{name}.replaced", self[name]) for name in names])

    def alignment(self) -> Array:
        """(output token, source token): cross-attention, averaged over layers and heads."""
        return self.attention("cross_weights").mean(axis=(0, 1))

    def routing(self) -> dict[int, Routing]:
        """By layer, for each mixture of experts that takes the textbook's steps."""
        found = {}
        for step in self.steps:
            if step.operation == "mix_experts" and step.layer is not None:
                experts = self.step(step.inputs["Y"].removesuffix(".replaced"))
                chosen = self[experts.inputs["e"]][0]
                loads = np.bincount(
                    chosen.flatten(), minlength=self.config.value_of("experts.count")
                )
                found[step.layer] = Routing(chosen, self[step.inputs["w"]][0], loads)
        return found

    def label_losses(self) -> dict[int, float]:
        """The cross-entropy, −ln p(label), at each scored position."""
        logits = self.logits[0]
        peak = logits.max(axis=1)
        log_total = peak + np.log(np.exp(logits - peak[:, None]).sum(axis=1))
        return {
            position: max(0.0, float(log_total[position] - logits[position, label]))
            for position, label in enumerate(self.example.labels.ids)
            if label >= 0
        }

    def parameters_by_component(self) -> dict[tuple[str, str], int]:
        """(stack, component) -> count."""
        counts: Counter[tuple[str, str]] = Counter()
        for step in self.steps:
            counts[step.stack, _COMPONENTS.get(step.operation, step.part)] += step.parameters
        return +counts

    def flops_by_component(self) -> dict[tuple[str, str], int]:
        flops: Counter[tuple[str, str]] = Counter()
        for step in self.steps:
            flops[step.stack, step.part] += step.flops
        return +flops

    def gradients_by_layer(self) -> dict[tuple[str, int | str], float]:
        """(stack, layer or part) -> the norm of its weights' gradient, from the output down."""
        gradients = self.training.gradients if self.training else {}
        norms: dict[tuple[str, int | str], float] = {}
        for step in reversed(self.steps):
            place = (step.stack, step.part if step.layer is None else step.layer)
            for name in filter(gradients.__contains__, step.tensors):
                norms[place] = hypot(norms.get(place, 0.0), gradients[name])
        return norms
