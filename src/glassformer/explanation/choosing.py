"""The chapter after the model: from its logits to one token, by the rule that `generate` uses."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from glassformer.decode.rules import Rules
from glassformer.decode.sample import Sampling, Vector, lightest_kept
from glassformer.errors import UserError
from glassformer.explanation.story.passage import Passage, true_keys

if TYPE_CHECKING:
    from glassformer.explanation.example import ExampleMaker
    from glassformer.explanation.records import Example, Trace
    from glassformer.store.bundle import Bundle

N_NAMED = 12  # of the likeliest tokens


class Setting(NamedTuple):
    """The defaults leave the model's probabilities alone."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


# Each changes one thing.
SETTINGS = (
    Setting(),
    Setting(temperature=0.5),
    Setting(top_k=3),
    Setting(top_p=0.5),
    Setting(temperature=2),
    Setting(top_p=0.9),
    Setting(min_p=0.1),
    Setting(temperature=0),
)


@dataclass(frozen=True)
class Choosing:
    place: int  # the position whose next token is chosen
    logits: Vector  # of the whole vocabulary
    ids: list[int]  # of the likeliest tokens
    names: list[str]
    usual: Setting | None  # what `generate` does with this model, unless it is told otherwise
    has_rules: bool  # its generation settings also penalise, forbid or force tokens

    def probabilities(
        self, temperature: float = 1, top_k: int = 0, top_p: float = 1, min_p: float = 0
    ) -> Vector:
        """Each token's chance of being drawn."""
        sampling = Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
        if temperature < 1e-5:
            return (np.arange(len(self.logits)) == self.ids[0]).astype(np.float32)
        weights = np.exp((self.logits - self.logits.max()) * np.float32(1 / temperature))
        weights[weights < lightest_kept(weights, sampling)] = 0
        return weights / weights.sum()

    def passages(self, trace: "Trace") -> Iterator[Passage]:
        said = {
            "choosing": True,
            "choosing_least_sure": trace.config.has_encoder,
            "choosing_rules": self.has_rules,
        }
        before = trace.example.inputs.names[: self.place + 1][-3:]
        facts = {"before": " ".join(before), "V": len(self.logits)}
        yield "choosing", true_keys(said), facts

    def outcome(self, setting: Setting) -> tuple[int, list[float]]:
        """How many tokens can still be drawn, and the chances of the likeliest."""
        chances = self.probabilities(*setting)
        return int(np.count_nonzero(chances)), chances[self.ids].tolist()

    def to_dict(self) -> dict[str, Any]:
        def tried(setting: Setting) -> dict[str, Any]:
            n_kept, chances = self.outcome(setting)
            return setting._asdict() | {"n_kept": n_kept, "probabilities": chances}

        found = {"place": self.place, "ids": self.ids, "names": self.names}
        usual = self.usual and tried(self.usual)
        return found | {"settings": list(map(tried, SETTINGS)), "usual": usual}


def choosing_from(logits: Vector, example: "Example", maker: "ExampleMaker") -> Choosing:
    """`logits` are (T, V). A translation is already whole, so its least certain place is shown."""
    place = len(logits) - 1
    if example.source:
        place = int(np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1).argmax())
    ids = np.argsort(-logits[place], kind="stable")[:N_NAMED].tolist()
    usual, has_rules = _usual_setting(maker.bundle) if maker.bundle else (None, False)
    return Choosing(
        place, logits[place].astype(np.float32), ids, maker.name_each(ids), usual, has_rules
    )


def _usual_setting(bundle: "Bundle") -> tuple[Setting | None, bool]:
    try:
        own = Sampling().with_defaults(bundle.generation, not bundle.model.config.has_encoder)
        rules = Rules.of(bundle, note=lambda message: None)
    except UserError:  # `generate` would refuse these settings, so it has no usual ones
        return None, False
    given = {name: value for name in Setting._fields if (value := getattr(own, name)) is not None}
    return Setting(**given), rules.change_scores
