"""The fields of one record. Each is taken out as it is read, so what remains was not read."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from math import isnan
from typing import Any

from glassformer.phrases import Phrase
from glassformer.text.records import cell_of

_PRINTED = re.compile(r"""\s*[\[{(]+['"]""")
_MAX_LITERAL = 1 << 22  # characters; Python's parser takes much memory for each

Unread = list[tuple[str, Any]]  # what a field is called in the account, and its value


class Malformed(Exception):
    """A record that cannot be read. The message follows "Record 7 of chats.json"."""


class LeftOut(Exception):
    """A sound record that is not learned from. The message names its kind, for the account."""


class Fields:
    """Names count in any letter case. A null counts as absent, as Parquet and pandas mean it."""

    def __init__(self, record: dict[Any, Any]) -> None:
        self.rest: dict[str, Any] = {}
        self.nulls: set[str] = set()
        for given, value in record.items():
            name = str(given).strip().lower()
            if value is None or (isinstance(value, float) and isnan(value)):
                self.nulls.add(name)
            else:
                self.rest[f"{given} (again)" if name in self.rest else name] = value

    def find(self, names: tuple[str, ...]) -> str | None:
        """The first of these fields that holds something, or else the first that is there."""
        rest, first = self.rest, None
        for name in names:
            if name in rest:
                if not is_empty(rest[name]):
                    return name
                first = first or name
        return first

    def take(self, *names: str) -> Any:
        if len(names) == 1:
            return self.rest.pop(names[0], None)
        name = self.find(names)
        return self.rest.pop(name) if name else None

    def unread(self, owner: str) -> Unread:
        return [(_name_field(name, owner), value) for name, value in self.rest.items()]


@lru_cache(maxsize=1024)  # most records of a file have the same fields
def _name_field(name: str, owner: str) -> str:
    """An unread field, as an account names it."""
    return {
        "records": Phrase("the field {name!r}", name=name),
        "messages": Phrase("the field {name!r} of messages", name=name),
        "content": Phrase("the field {name!r} of content", name=name),
        "tool calls": Phrase("the field {name!r} of tool calls", name=name),
    }[owner]


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return value in ("", "[]", "{}") or value.isspace()
    return value is None or value in ([], {})


def is_off(value: Any) -> bool:
    """Whether a weight or a flag says no, as JSON or a table's cell spells that."""
    if isinstance(value, str):
        with suppress(ValueError):
            return float(value) <= 0
        return value.strip().lower() in ("false", "no")
    return isinstance(value, int | float) and value <= 0


def is_on(value: Any) -> bool:
    return str(value).strip().lower() in ("1", "1.0", "true", "yes")


def decoded(value: Any) -> Any:
    """A list or an object that was saved in a string, as JSON or as pandas prints it."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
        if len(value) < _MAX_LITERAL and _PRINTED.match(value):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return json.loads(json.dumps(ast.literal_eval(value.strip())))
    return value


def as_text(value: Any) -> str:
    """A string, a number or a list of lines as it is, and any other value as JSON."""
    if value is None:
        return ""
    if isinstance(value, str) and value.isascii():
        return value
    text = cell_of(value)
    if text is None and not isinstance(value, str):
        text = cell_of(json.dumps(value, ensure_ascii=False, default=str))
    if text is None:
        raise Malformed(
            Phrase("has half of a surrogate pair, which is no character. Repair or remove it")
        )
    return text


def without_nulls(value: Any, but: tuple[str, ...] = ()) -> Any:
    """In a column, each object has the keys of all the others, as nulls."""
    if isinstance(value, list):
        return [without_nulls(item, but) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: item if key in but else without_nulls(item, but)
        for key, item in value.items()
        if item is not None or key in but
    }


def strings_in(value: Any) -> Iterator[str]:
    """Every string in a value, however deep it lies."""
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict):
            waiting += reversed(value.values())
        elif isinstance(value, list | tuple):
            waiting += reversed(value)
