"""Sentences are written in English where they are used, and `zh/*.toml` has their Chinese.

A sentence is a literal template with named facts, as for `str.format`. `{n:step|steps}` is the
word that suits the count. Mark whole sentences, since another language orders its words otherwise.
"""

import re
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from functools import cache
from string import Formatter
from typing import Any, Literal, Self

Language = Literal["en", "zh"]

# A new thread starts in English. Hand it a Phrase, or enter `language.speaking` there.
LANGUAGE: ContextVar[Language] = ContextVar("language", default="en")

_SEPARATORS = {" ": "", ", ": "、", "; ": "；"}  # in Chinese
_CHINESE = "[\u3000-\u9fff\uff00-\uffef]"


class Phrase(str):
    """An English string, as JSON and saved files need, which `localize` can put into Chinese."""

    __slots__ = ("facts", "template")
    template: str
    facts: dict[str, Any]

    def __new__(cls, template: str, /, **facts: Any) -> Self:
        # Keeping an error would keep its traceback, and all which that holds.
        facts = {name: str(x) if isinstance(x, BaseException) else x for name, x in facts.items()}
        phrase = super().__new__(cls, _filled(template, facts))
        phrase.template, phrase.facts = template, facts
        return phrase

    def __getnewargs_ex__(self) -> tuple[tuple[str], dict[str, Any]]:
        return (self.template,), self.facts

    def __str__(self) -> Self:
        return self  # so that `str(error)` is still a phrase


class Joined(str):
    """Like `separator.join(parts)` with no empty part, but its phrases can still be translated."""

    separator: str
    parts: list[str]

    def __new__(cls, separator: str, parts: Iterable[str]) -> Self:
        parts = list(filter(None, parts))
        joined = super().__new__(cls, separator.join(parts))
        joined.separator, joined.parts = separator, parts
        return joined

    def __getnewargs_ex__(self) -> tuple[tuple[str, list[str]], dict[str, Any]]:
        return (self.separator, self.parts), {}

    def __str__(self) -> Self:
        return self


def first_few(names: Sequence[str], limit: int) -> str:
    """As in "a, b and 7 more"."""
    shown, n_more = Joined(", ", names[:limit]), len(names) - limit
    return Phrase("{names} and {n:,} more", names=shown, n=n_more) if n_more > 0 else shown


def recalled(text: str) -> str:
    """A phrase with no facts, which was saved in a file and has been read back."""
    return text if isinstance(text, Phrase) else Phrase(text)


def say(template: str, /, **facts: Any) -> str:
    """A sentence in the present language, for text that is only shown."""
    return localize(Phrase(template, **facts))


def localize(text: str) -> str:
    """A phrase in the present language. Any other text, such as a user's, stays as it is."""
    if (language := LANGUAGE.get()) == "en":
        return plain(text)
    if isinstance(text, Joined):
        return _SEPARATORS.get(text.separator, text.separator).join(map(localize, text.parts))
    if not isinstance(text, Phrase) or not (template := catalogue(language).get(text.template)):
        return plain(text)
    facts = dict(text.facts)
    for name, fact in text.facts.items():
        if isinstance(words := str(fact), Phrase | Joined):
            facts[name] = words = localize(words)
            # A space sets numbers and Latin letters apart, but none goes between Chinese words.
            if re.match(_CHINESE, words):
                template = template.replace(f" {{{name}}}", f"{{{name}}}")
            if re.match(_CHINESE, words[-1:]):
                template = template.replace(f"{{{name}}} ", f"{{{name}}}")
    return _filled(template, facts)


def plain(value: Any) -> Any:
    """With ordinary strings for its phrases, since YAML and the like refuse a subclass."""
    if type(value) is dict:
        return {plain(key): plain(item) for key, item in value.items()}
    if type(value) is list:
        return list(map(plain, value))
    return value[:] if isinstance(value, Phrase | Joined) else value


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


def _filled(template: str, facts: dict[str, Any]) -> str:
    if not facts:  # then it may be any text, with braces of its own
        return template
    return _WithPlurals().format(template, **facts) if "|" in template else template.format(**facts)
