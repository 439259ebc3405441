"""How a chapter brings its own passages to the story."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

if TYPE_CHECKING:
    from glassformer.explanation.records import Trace

# Its name in `Story.passages`, the keys of its pieces in the wording's [passages], and its facts.
Passage = tuple[str, list[str], Mapping[str, Any]]


@runtime_checkable
class Narrated(Protocol):
    """A field of a trace that picks its own sentences, and measures their facts."""

    def passages(self, trace: "Trace") -> Iterable[Passage]: ...


def true_keys(conditions: Mapping[str, object]) -> list[str]:
    """The pieces of wording whose conditions hold, in order."""
    return [key for key, holds in conditions.items() if holds]
