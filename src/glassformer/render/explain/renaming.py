"""The parts of the page's data that change with its language."""

from collections.abc import Callable
from typing import Any

from glassformer.explanation.records import Trace
from glassformer.explanation.story.renaming import renamed
from glassformer.language import LANGUAGES


def with_renamings(trace: Trace, data_of: Callable[[Trace], dict[str, Any]]) -> dict[str, Any]:
    """The data, and under "renamed" what each language puts in its place."""
    data = data_of(trace)
    traces = {language: renamed(trace, language) for language in LANGUAGES}
    own = {language: data if x is trace else data_of(x) for language, x in traces.items()}
    keys = [key for key in data if any(x is not data and x[key] != data[key] for x in own.values())]
    return data | {"renamed": {name: {key: x[key] for key in keys} for name, x in own.items()}}
