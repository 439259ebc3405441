"""How long a model's sources were in training, so that it is given text of that length."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Annotated, Any

from glassformer.config.fields import Range, convert, normalize

_KEY = "source_lengths"


@dataclass(frozen=True)
class SourceLengths:
    sentences: Annotated[int, Range(1)] = 1  # the most in a source, rare ones aside
    tokens: Annotated[int, Range(1)] | None = None  # of the longest source
    # Whether a target follows its source sentence by sentence. A summary or an answer does not,
    # and cannot be put together from parts.
    divisible: bool = True

    def __post_init__(self) -> None:
        normalize(self)


def read_source_lengths(
    settings: Mapping[str, Any], default: SourceLengths | None = None
) -> SourceLengths | None:
    """`default` stands in for a key that is absent, and not for a null."""
    return convert(_KEY, settings.get(_KEY, default), SourceLengths | None)


def source_lengths_entry(lengths: SourceLengths | None) -> dict[str, Any]:
    return {_KEY: asdict(lengths) if lengths else None}
