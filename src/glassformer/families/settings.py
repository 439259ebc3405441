"""Two-way links between the keys of a Hugging Face config and the fields of ours."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from glassformer.config.fields import kind_of
from glassformer.config.model import GATES, ModelConfig, Nonlinearity
from glassformer.families.source import Source, unsupported

Values = dict[str, Any]


class Setting(Protocol):
    def read(self, source: Source, ours: Values, /) -> Values:
        """Our fields, given their config and the fields that earlier settings have read."""

    def write(self, config: ModelConfig, /) -> Values:
        """Their keys, as near to `config` as they can come."""


@dataclass(frozen=True)
class Same:
    """One value under two names.

    `theirs` may go on to list aliases, which are not written, and which overrule the first key.
    """

    theirs: str
    ours: str  # a field, or a field of one, as in "experts.count"
    default: Any  # transformers' own
    kind: Any = None  # unset, that of our field, with its range; a null then means the default

    @property
    def names(self) -> tuple[str, ...]:
        return (self.ours.replace(".", "_"), *self.theirs.split())

    def read(self, source: Source, ours: Values) -> Values:
        keys = " ".join(reversed(self.theirs.split()))
        kind = self.kind or kind_of(ModelConfig, self.ours)
        return {self.ours: source.get(keys, kind, self.default)}

    def write(self, config: ModelConfig) -> Values:
        resolved = {
            "n_kv_heads": config.kv_heads,
            "head_dim": config.d_head,
            "n_encoder_layers": config.n_encoder_layers or 1,
            "encoder_d_ff": config.encoder_d_ff or config.d_ff,
            "encoder_heads": config.encoder_heads or config.n_heads,
            "embedding_dropout": config.dropout_on_embeddings,
        }
        if "." in self.ours and config.value_of(self.ours.partition(".")[0]) is None:
            return {}
        return {self.theirs.split()[0]: resolved.get(self.ours, config.value_of(self.ours))}


@dataclass(frozen=True)
class Choice:
    """Their words for ours. Where several mean the same, the first is written."""

    theirs: str
    ours: str
    default: Any
    meanings: Mapping[Any, Any]

    def read(self, source: Source, ours: Values) -> Values:
        word = source.get(self.theirs, type(self.default), self.default)
        word = word.strip().lower() if isinstance(word, str) else word
        if word not in self.meanings:
            choices = ", ".join(map(str, self.meanings))
            raise unsupported(self.theirs.split()[0], word, f"These are: {choices}.")
        return {self.ours: self.meanings[word]}

    def write(self, config: ModelConfig) -> Values:
        wanted = getattr(config, self.ours)
        words = (word for word, meaning in self.meanings.items() if meaning == wanted)
        return {self.theirs.split()[0]: next(words, self.default)}


@dataclass(frozen=True)
class Only:
    """A key with one value that the blocks can run. With `same_cost`, others can be costed."""

    theirs: str
    value: Any
    same_cost: bool = False

    def read(self, source: Source, ours: Values) -> Values:
        kind = bool | None if self.value is True else Any  # their code takes a null for false
        found = source.get(self.theirs, kind, self.value)
        if found != self.value:
            if not self.same_cost:
                raise unsupported(self.theirs, found, f"Only {self.value!r} is.")
            source.cannot_run(self.theirs, found)
        return {}

    def write(self, config: ModelConfig) -> Values:
        return {}


@dataclass(frozen=True)
class Ignored:
    """Space-separated keys that this family's configs carry and its code never uses."""

    theirs: str

    def read(self, source: Source, ours: Values) -> Values:
        source.get(self.theirs, Any)
        return {}

    def write(self, config: ModelConfig) -> Values:
        return {}


@dataclass(frozen=True)
class Custom:
    """A link that needs code."""

    read: Callable[[Source, Values], Values]
    write: Callable[[ModelConfig], Values]


@dataclass(frozen=True)
class Written:
    """Corrects what an earlier setting writes."""

    write: Callable[[ModelConfig], Values]

    def read(self, source: Source, ours: Values) -> Values:
        return {}


NONLINEARITIES: dict[str, Nonlinearity] = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}


@dataclass(frozen=True)
class Activation:
    """Their key names the nonlinearity, and the family's code decides whether there is a gate."""

    theirs: str
    default: str
    gated: bool = False

    def read(self, source: Source, ours: Values) -> Values:
        name = source.get(self.theirs, str, self.default).strip().lower()
        if name not in NONLINEARITIES:
            raise unsupported(self.theirs, name, f"These are: {', '.join(NONLINEARITIES)}.")
        gates = {nonlinearity: gate for gate, nonlinearity in GATES.items()}
        activation = gates[NONLINEARITIES[name]] if self.gated else NONLINEARITIES[name]
        return {"activation": activation, "activation_name": name}

    def write(self, config: ModelConfig) -> Values:
        names = self.default, *NONLINEARITIES
        return {self.theirs: next(x for x in names if NONLINEARITIES[x] == config.nonlinearity)}
