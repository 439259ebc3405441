"""How long a model's sources were in training, so that it is given text of that length."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Annotated, Any

from glassformer.config.fields import Range, convert, normalize
from glassformer.text.sentences import split_sentences

_KEY = "source_lengths"
# Sources of several sentences teach a model little while they are a smaller share than this.
_RARE = 0.05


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


def measure_sources(pairs: Sequence[tuple[str, str]], most_tokens: int) -> SourceLengths:
    counts = [[len(split_sentences(side)) for side in pair] for pair in pairs]
    several = [(source, target) for source, target in counts if source > 1]
    if len(several) <= _RARE * len(counts):
        return SourceLengths(1, most_tokens)
    usual = sorted(source for source, _ in counts)[len(counts) * 99 // 100]
    n_alike = sum(abs(source - target) <= source // 4 for source, target in several)
    return SourceLengths(usual, most_tokens, divisible=2 * n_alike >= len(several))
