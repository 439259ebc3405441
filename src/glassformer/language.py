"""Choosing a language. A long report keeps its words in a TOML file for each; see `phrases` too."""

import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, get_args

from glassformer.config.fields import convert
from glassformer.errors import UserError
from glassformer.phrases import LANGUAGE, localize, message_of
from glassformer.phrases import Language as Language

LANGUAGES: tuple[Language, ...] = get_args(Language)


def as_language(name: str | None) -> Language:
    """None is the present language: English, unless a command or a caller has chosen another."""
    return LANGUAGE.get() if name is None else convert("language", name, Language)


@contextmanager
def speaking(name: str | None) -> Iterator[Language]:
    """What is shown inside is in this language, and so is a user's error that comes out."""
    token = LANGUAGE.set(as_language(name))
    try:
        yield LANGUAGE.get()
    except UserError as error:
        error.args = (localize(message_of(error)),)
        raise
    finally:
        LANGUAGE.reset(token)


@cache
def read_wording(folder: Path, language: Language) -> dict[str, Any]:
    return tomllib.loads((folder / f"{language}.toml").read_text("utf-8"))
