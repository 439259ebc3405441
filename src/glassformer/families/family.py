"""A family is one description, which import, export and the cost formulas all run."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from glassformer.config.fields import MAX_SIZE
from glassformer.config.model import DEFAULTS, ModelConfig
from glassformer.errors import UserError
from glassformer.families.behaviour import behaviour
from glassformer.families.settings import Setting, Values
from glassformer.families.source import Source
from glassformer.families.weights import Rule

Misfits = dict[str, tuple[Any, Any]]  # field -> (its value, what it would become)

_ABOUT_THEIR_CODE = ("activation_name", "unused_embedding")  # read beside our fields, for `cost`


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str  # the class that transformers makes of it
    settings: tuple[Setting, ...]
    weights: tuple[Rule, ...]
    fixed: Mapping[str, Any] = field(default_factory=dict)  # our fields that its code settles
    fused: tuple[Rule, ...] = ()  # used in place of `weights` if a checkpoint has such names
    base_prefix: str = "model."  # which a checkpoint of the model without its head leaves out
    respelled: Mapping[str, str] = field(default_factory=dict)  # a pattern -> as the rules spell it
    copies: Mapping[str, str] = field(default_factory=dict)  # a tensor -> a second name that it has
    derived: str = r"(?!)"  # a pattern for tensors that checkpoints hold but the config implies
    optional: str = r"(?!)"  # and one for tensors that are zero where a checkpoint has none
    shared: str | None = None  # their name for an embedding that the encoder and decoder share
    # Parts that are not run: a pattern for how the names of their tensors begin -> what they are.
    left_out: Mapping[str, str] = field(default_factory=dict)

    def usual_name(self, stored: str) -> str:
        """One spelling for all that checkpoints have for a tensor or a module."""
        for pattern, spelling in self.respelled.items():
            stored = re.sub(pattern, spelling, stored)
        return stored.removeprefix(self.base_prefix)

    def read(self, values: Mapping[str, Any]) -> "Reading":
        source = Source(values)
        found = self.fields_in(source)
        ignored = tuple(source.leftovers())
        about_code = {key: found.pop(key) for key in _ABOUT_THEIR_CODE if key in found}
        config = ModelConfig.from_dict(found)
        obstacles = tuple(dict.fromkeys(source.obstacles))
        return Reading(self, config, obstacles, ignored, **about_code)

    def fields_in(self, source: Source) -> Values:
        found = dict(self.fixed)
        for setting in self.settings:
            found |= setting.read(source, found)
        for path in [key for key in found if "." in key]:
            record, _, name = path.partition(".")
            found.setdefault(record, {})[name] = found.pop(path)
        if found.get("experts"):
            experts = {"d_ff": found["d_ff"]} | found["experts"]
            is_dense = len(experts.get("dense_layers", ())) == found["n_layers"]
            found["experts"] = experts if experts["count"] and not is_dense else None
        if found.get("embedding_dropout") == found.get("dropout", 0.0):
            found["embedding_dropout"] = None
        return found

    def write(self, config: ModelConfig) -> Values:
        """The nearest config.json. `misfits` says what it fails to express."""
        values: Values = {"architectures": [self.architecture], "model_type": self.model_type}
        for setting in self.settings:
            values |= setting.write(config)
        return values

    def misfits(self, config: ModelConfig) -> Misfits:
        """Every field that a round trip would change, but for the rates of dropout."""
        found = self.fields_in(Source(self.write(config)))
        wanted, got = behaviour(vars(config)), behaviour(DEFAULTS | found)
        if got["context"] == MAX_SIZE:  # the family has no limit
            got["context"] = wanted["context"]
        return {key: (wanted[key], got[key]) for key in wanted if wanted[key] != got[key]}


@dataclass(frozen=True)
class Reading:
    """What a config.json says."""

    family: Family
    config: ModelConfig
    obstacles: tuple[str, ...]  # settings that the blocks cannot run
    ignored: tuple[str, ...]  # keys that transformers does not read for this family
    activation_name: str | None = None  # transformers writes some functions in several ways
    unused_embedding: bool = False  # its model holds a table that nothing is tied to or reads

    def runnable(self) -> ModelConfig:
        """The config, if the blocks compute just what transformers would, outside training."""
        if self.obstacles:
            raise UserError(
                f"This model cannot be run, because {' and '.join(self.obstacles)} is not "
                "supported. It can still be costed."
            )
        return self.config.without_unbuilt()
