"""The languages that reports are written in. A report keeps its words in a TOML file for each."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args

from glassformer.config.fields import convert

Language = Literal["en", "zh"]
LANGUAGES: tuple[Language, ...] = get_args(Language)


def as_language(name: str) -> Language:
    return convert("language", name, Language)


@cache
def read_wording(folder: Path, language: Language) -> dict[str, Any]:
    return tomllib.loads((folder / f"{language}.toml").read_text("utf-8"))
