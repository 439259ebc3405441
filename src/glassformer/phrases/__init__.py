"""Sentences are written in English where they are used, and `zh/*.toml` has their Chinese.

A sentence is a literal template with named facts, as for `str.format`. `{n:step|steps}` is the
word that suits the count. Mark whole sentences, since another language orders its words otherwise.
"""

from collections.abc import Iterable
from contextvars import ContextVar
from functools import cache
from string import Formatter
from typing import Any, Literal, Self

Language = Literal["en", "zh"]

# A new thread starts in English. Hand it a Phrase, or enter `language.speaking` there.
LANGUAGE: ContextVar[Language] = ContextVar("language", default="en")

_SEPARATORS = {"zh": {" ": "", ", ": "、", "; ": "；"}}


class Phrase(str):
    """An English string, as JSON and saved files need, which `localize` can put into Chinese."""

    template: str
    facts: dict[str, Any]

    def __new__(cls, template: str, /, **facts: Any) -> Self:
        # Keeping an error would keep its traceback, and all that this holds.
        facts = {k: message_of(x) if isinstance(x, BaseException) else x for k, x in facts.items()}
        phrase = super().__new__(cls, _FORMATTER.vformat(template, (), facts))
        phrase.template, phrase.facts = template, facts
        return phrase

    def __getnewargs_ex__(self) -> tuple[tuple[str], dict[str, Any]]:
        return (self.template,), self.facts


class Joined(str):
    """Like `separator.join(parts)`, but its phrases can still be translated."""

    separator: str
    parts: list[str]

    def __new__(cls, separator: str, parts: Iterable[str]) -> Self:
        parts = list(parts)
        joined = super().__new__(cls, separator.join(parts))
        joined.separator, joined.parts = separator, parts
        return joined

    def __getnewargs_ex__(self) -> tuple[tuple[str, list[str]], dict[str, Any]]:
        return (self.separator, self.parts), {}


def localize(text: str) -> str:
    """A phrase in the present language. Any other text, such as a user's, stays as it is."""
    if (language := LANGUAGE.get()) == "en":
        return text
    if isinstance(text, Joined):
        separator = _SEPARATORS[language].get(text.separator, text.separator)
        return separator.join(map(localize, text.parts))
    if isinstance(text, Phrase) and (template := catalogue(language).get(text.template)):
        return _FORMATTER.vformat(template, (), {k: localize(x) for k, x in text.facts.items()})
    return text


def say(template: str, /, **facts: Any) -> str:
    """A sentence in the present language, for text that is only shown."""
    return localize(Phrase(template, **facts))


def message_of(error: BaseException) -> str:
    """Like `str(error)`, but a phrase stays one."""
    is_marked = len(error.args) == 1 and isinstance(error.args[0], Phrase | Joined)
    return error.args[0] if is_marked else str(error)


@cache
def catalogue(language: Language) -> dict[str, str]:
    import tomllib
    from pathlib import Path

    files = sorted((Path(__file__).parent / language).glob("*.toml"))
    return {k: x for file in files for k, x in tomllib.loads(file.read_text("utf-8")).items()}


class _WithPlurals(Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        one, bar, many = format_spec.partition("|")
        return (one if value == 1 else many) if bar else format(value, format_spec)


_FORMATTER = _WithPlurals()
