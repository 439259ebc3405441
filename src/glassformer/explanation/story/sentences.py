"""Read a language's wording, and fill its sentences with facts. See wording/README.md."""

import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from string import Formatter
from typing import Any

from glassformer.language import Language


@cache
def wording(language: Language) -> dict[str, Any]:
    return read_chapters(Path(__file__).parents[1] / "wording" / language)


def read_chapters(folder: Path) -> dict[str, Any]:
    """The tables of all the folder's files, merged."""

    def merge(into: dict[str, Any], table: Mapping[str, Any], place: str) -> None:
        for key, value in table.items():
            if isinstance(value, dict) and isinstance(into.setdefault(key, {}), dict):
                merge(into[key], value, f"{place}{key}.")
            elif key in into:
                raise ValueError(f"{place}{key} is defined in another file too")
            else:
                into[key] = value

    words: dict[str, Any] = {}
    for file in sorted(folder.glob("*.toml")):
        merge(words, tomllib.loads(file.read_text("utf-8")), f"{file}: ")
    return words


def figure(value: float) -> str:
    """Three significant digits, with no exponent for everyday sizes."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else f"{100 * share:.2g}%"


class _Filler(Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if "|" in format_spec:
            return f"{value:,} {format_spec.split('|')[value != 1]}"
        own = {"#": figure, "%": percent}.get(format_spec)
        return own(value) if own else format(value, format_spec)


fill = _Filler().format
