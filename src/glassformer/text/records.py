"""JSON and JSON Lines as a stream of records, one in memory at a time."""

import json
import re
from collections.abc import Container, Iterable, Iterator
from itertools import chain, islice
from math import isnan
from pathlib import Path
from typing import Any

from glassformer.errors import UserError
from glassformer.text.account import Account
from glassformer.text.files import JSON_SUFFIXES, has_suffix

MAX_RECORD = 1 << 26  # characters
MAX_FIELD_DEPTH = 8  # fields are looked for this deep inside a record
MESSAGE_LISTS = ("messages", "conversations", "conversation")

_DECODER = json.JSONDecoder(strict=False)  # a raw tab inside a string is text
_SPACE = re.compile(r"[\s\ufeff]*")
_FIRST_RECORD = re.compile(r'\s*+\[?\s*?(?=[{\[]\s*")')
_LIST_OF_RECORDS = re.compile(r"\[(?: *\n|\s*[\[{])")
_MARGIN = 64  # a value or an error this near the end of the buffer may be due to the cut


def holds_json(path: Path, opening: str) -> bool:
    """Whether a file is JSON, by its name or because it opens with a record."""
    if has_suffix(path, JSON_SUFFIXES):
        return True
    if not (start := _FIRST_RECORD.match(opening)):
        return False
    try:
        _DECODER.raw_decode(opening, start.end())
    except (ValueError, RecursionError):
        return False
    return True


def read_records(chunks: Iterable[str], name: str) -> Iterator[Any]:
    """The lines of JSON Lines, or the items of a JSON list, which one object may wrap."""
    scanner = _Scanner(iter(chunks), name)
    if scanner.peek() and _LIST_OF_RECORDS.match(scanner.buffer, scanner.at):
        while scanner.peek() == "[":
            yield from scanner.items()
    values = scanner.values()
    first = list(islice(values, 2))
    yield from _unwrap(first[0]) if len(first) == 1 else chain(first, values)


def fields_of(record: Any, depth: int = MAX_FIELD_DEPTH) -> dict[str, Any]:
    """{"Meta": {"id": 1}} -> {"meta.id": 1}. A record that is no object is one field, "text"."""
    if not isinstance(record, dict):
        return {"text": record}
    fields: dict[str, Any] = {}
    for key, value in record.items():
        name = key.strip().lower()
        if isinstance(value, dict) and depth:
            fields |= {f"{name}.{k}": v for k, v in fields_of(value, depth - 1).items()}
        else:
            fields[name] = value
    return fields


def text_of(value: Any) -> str | None:
    """A string, or a list of them as lines. None for anything else."""
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        value = "\n".join(value)
    if not isinstance(value, str):
        return None
    try:
        value.encode()
    except UnicodeEncodeError:  # JSON can spell half of a surrogate pair, which is no character
        return None
    return value


def cell_of(value: Any) -> str | None:
    """As `text_of`, but a number counts as its digits. NaN, which marks a gap, does not."""
    is_number = type(value) is int or (type(value) is float and not isnan(value))
    return str(value) if is_number else text_of(value)


def has_text(value: Any) -> bool:
    """Whether there is a string that is not blank anywhere in a value."""
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            if value and not value.isspace():
                return True
        elif isinstance(value, dict | list):
            waiting += value.values() if isinstance(value, dict) else value
    return False


def leave_out_unread(fields: dict[str, Any], read: Container[str], account: Account) -> None:
    """Count one record for each of its fields that has text and is not among those `read`."""
    for name, value in fields.items():
        if name not in read and has_text(value):
            account.leave_out(f"the field {name!r}")


def _unwrap(value: Any) -> list[Any]:
    """The records in a file's only value: [...], {"data": [...]}, a table, or the value itself."""
    if isinstance(value, list):
        return value
    if isinstance(value, dict) and not _is_conversation(value):
        lists = [x for x in value.values() if x and isinstance(x, list) and isinstance(x[0], dict)]
        texts = [x for x in value.values() if isinstance(x, str)]
        if len(lists) == 1 and sum(map(len, texts)) < 1_000:
            return lists[0]
        return _rows_of(value) or [value]
    return [value]


def _rows_of(table: dict[str, Any]) -> list[Any]:
    """The records in {"id": {...}, ...}, or in columns: {"en": [...], "de": [...]}."""
    parts = list(table.values())
    if parts and all(isinstance(part, dict) for part in parts):
        keys = [key for key in parts[0] if all(key in part for part in parts)]
        if not all(map(str.isdigit, keys)):
            return parts if len(parts) > 1 else []
        parts = [[part[key] for key in keys] for part in parts]  # pandas numbers a column's cells
    elif len(parts) < 2 or not all(isinstance(x, list) and len(x) == len(parts[0]) for x in parts):
        return []
    return [dict(zip(table, row, strict=True)) for row in zip(*parts, strict=True)]


def _is_conversation(record: dict[str, Any]) -> bool:
    lists = [x for key in MESSAGE_LISTS if (x := record.get(key)) and isinstance(x, list)]
    return any(fields_of(messages[0]).keys() & {"role", "from"} for messages in lists)


class _Scanner:
    """Parses one JSON value after another from text that arrives in chunks."""

    def __init__(self, chunks: Iterator[str], name: str) -> None:
        self.chunks, self.name = chunks, name
        self.buffer, self.at = "", 0
        self.lines_dropped = 0

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            self.at = _SPACE.match(self.buffer, self.at).end()  # type: ignore[union-attr]
            if self.at < len(self.buffer) or not self._read_more():
                return self.buffer[self.at : self.at + 1]

    def values(self) -> Iterator[Any]:
        while self.peek():
            yield self._value()

    def items(self) -> Iterator[Any]:
        """The items of the list that opens here."""
        self.at += 1
        while self.peek() != "]":
            yield self._value()
            if self.peek() == ",":
                self.at += 1
            elif self.peek() != "]":
                raise self._invalid("Expecting ',' or ']'", self.at)
        self.at += 1

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - _MARGIN
                if not (cut and self._read_more()):
                    raise self._invalid(error.msg, error.pos) from error
            except RecursionError:
                raise self._invalid("It is nested too deeply", self.at) from None
            except ValueError as error:
                raise self._invalid("A number is too long", self.at) from error
            else:
                if end < len(self.buffer) - _MARGIN or not self._read_more():
                    self.at = end
                    return value

    def _read_more(self) -> bool:
        """Double the unread text, so that parsing a long record again stays linear."""
        unread = len(self.buffer) - self.at
        if unread > MAX_RECORD:
            raise UserError(
                f"{self.name} has a JSON record of over {MAX_RECORD:,} characters. "
                "Save it as JSON Lines with shorter records, or as plain text."
            )
        parts, size = [], 0
        for chunk in self.chunks:
            parts.append(chunk)
            if (size := size + len(chunk)) > min(unread, MAX_RECORD - unread):
                break
        if parts:
            self.lines_dropped += self.buffer.count("\n", 0, self.at)
            self.buffer, self.at = "".join([self.buffer[self.at :], *parts]), 0
        return bool(parts)

    def _invalid(self, cause: str, at: int) -> UserError:
        line = self.lines_dropped + self.buffer.count("\n", 0, at) + 1
        cause = cause.removesuffix(" at").removesuffix(" starting")
        return UserError(f"Line {line:,} of {self.name} is not valid JSON. {cause}.")
