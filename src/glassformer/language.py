"""Choosing a language. A long report keeps its words in a TOML file for each; see `phrases` too."""

import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast, get_args

from glassformer.config.fields import convert
from glassformer.errors import UserError
from glassformer.phrases import LANGUAGE, localize
from glassformer.phrases import Language as Language

LANGUAGES: tuple[Language, ...] = get_args(Language)

P = ParamSpec("P")
R = TypeVar("R")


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
        error.args = (localize(str(error)),)
        raise
    finally:
        LANGUAGE.reset(token)


def in_language(function: Callable[P, R]) -> Callable[P, R]:
    """Runs a public function in the language of its `lang=`."""

    @wraps(function)
    def spoken(*args: P.args, **kwargs: P.kwargs) -> R:
        with speaking(cast(str | None, kwargs.get("lang"))):
            return function(*args, **kwargs)

    return spoken


def localizing(note: Callable[[str], object], name: str | None) -> Callable[[str], None]:
    """A callback that hands `note` each sentence in this language, whenever it is called."""
    language = as_language(name)

    def pass_on(text: str) -> None:
        with speaking(language):
            note(localize(text))

    return pass_on


@cache
def read_wording(folder: Path, language: Language) -> dict[str, Any]:
    return tomllib.loads((folder / f"{language}.toml").read_text("utf-8"))
