"""JSON and JSON Lines as a stream of records, and the fields of a record."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from math import isnan
from pathlib import Path
from typing import Any

from glassformer.phrases import Phrase
from glassformer.text.account import Account
from glassformer.text.files import JSON_SUFFIXES, has_suffix
from glassformer.text.json_values import object_of, opens_with_record, read_values

MAX_FIELD_DEPTH = 8  # fields are looked for this deep inside a record
MESSAGE_LISTS = ("messages", "conversations", "conversation")


def holds_json(path: Path | str, opening: str) -> bool:
    """Whether a file is JSON, by its name or because it opens with a record."""
    return has_suffix(path, JSON_SUFFIXES) or opens_with_record(opening)


def read_records(chunks: Iterable[str], name: str, account: Account | None = None) -> Iterator[Any]:
    """The lines of JSON Lines, or the items of a JSON list, which one object may wrap."""
    values, are_items = read_values(chunks, name)
    first = [] if are_items else list(islice(values, 2))
    yield from _unwrap(first[0], account or Account()) if len(first) == 1 else chain(first, values)


def fields_of(record: Any, depth: int = MAX_FIELD_DEPTH) -> dict[str, Any]:
    """{"Meta": {"id": 1}} -> {"meta.id": 1}. A record that is no object is one field, "text"."""
    if not isinstance(record, dict):
        return {"text": record}
    fields = dict(zip(field_names(tuple(record)), record.values(), strict=True))
    if not depth or dict not in map(type, record.values()):
        return fields
    flat: list[tuple[str, Any]] = []
    for name, value in fields.items():
        if isinstance(value, dict):
            flat += [(f"{name}.{k}", v) for k, v in fields_of(value, depth - 1).items()]
        else:
            flat.append((name, value))
    return object_of(flat)


@lru_cache(maxsize=64)  # most records of a file have the same keys
def field_names(keys: tuple[str, ...]) -> list[str]:
    """In lower case. Of two that become equal, the last keeps the name; the other is "name (2)"."""
    places = object_of([(key.strip().lower(), index) for index, key in enumerate(keys)])
    return sorted(places, key=places.__getitem__)


def is_object_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def text_sizes(name: str, value: Any, depth: int = MAX_FIELD_DEPTH) -> Counter[str]:
    """The characters in a field, or in each field of the objects that it lists."""
    if not (depth and is_object_list(value)):
        return Counter({name: text_size(value)})
    sizes: Counter[str] = Counter()
    for item in value:
        for inner_name, inner in fields_of({name: item}).items():
            sizes.update(text_sizes(inner_name, inner, depth - 1))
    return sizes


def text_of(value: Any) -> str | None:
    """A string, or a list of them as lines. None for anything else."""
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        value = "\n".join(value)
    if not isinstance(value, str):
        return None
    try:
        value.isascii() or value.encode()
    except UnicodeEncodeError:  # JSON can spell half of a surrogate pair, which is no character
        return None
    return value


def cell_of(value: Any) -> str | None:
    """As `text_of`, but a number counts as its digits. NaN, which marks a gap, does not."""
    is_number = type(value) is int or (type(value) is float and not isnan(value))
    return str(value) if is_number else text_of(value)


def text_size(value: Any) -> int:
    """The characters in all the strings anywhere in a value, without the spaces around them."""
    waiting, size = [value], 0
    while waiting:
        value = waiting.pop()
        if isinstance(value, str | bytes):
            size += len(value.strip())
        elif isinstance(value, dict | list | tuple):
            waiting += value.values() if isinstance(value, dict) else value
    return size


def has_text(value: Any) -> bool:
    return text_size(value) > 0


def _unwrap(value: Any, account: Account) -> list[Any]:
    """The records in a file's only value: [...], {"data": [...]}, a table, or the value itself."""
    if isinstance(value, list):
        return value
    if not isinstance(value, dict) or _is_conversation(value):
        return [value]
    keys = [key for key, x in value.items() if is_object_list(x)]
    if len(keys) == 1:
        around = fields_of({key: x for key, x in value.items() if key != keys[0]})
        size = text_size(around)
        if not size or (size < 1_000 and "text" not in around) or size < text_size(value[keys[0]]):
            for name in around:
                reason = Phrase(
                    "the field {name!r} beside the list {key!r}", name=name, key=keys[0]
                )
                account.leave_out(reason, has_text(around[name]))
            return value[keys[0]]
    return _rows_of(value, account) or [value]


def _rows_of(table: dict[str, Any], account: Account) -> list[Any]:
    """The records in {"id": {...}, ...}, or in columns: {"en": [...], "de": [...]}."""
    parts = list(table.values())
    if parts and all(isinstance(part, dict) for part in parts):
        keys = dict.fromkeys(chain(*parts))
        if all(map(str.isdigit, keys)):  # pandas numbers a column's cells
            rows: dict[str, dict[str, Any]] = {key: {} for key in keys}
            for name, part in table.items():
                for key, cell in part.items():
                    rows[key][name] = cell
            return list(rows.values())
        if len(parts) < 2 or not any(all(key in part for part in parts) for key in parts[0]):
            return []
        names = [name for name in table if not name.isdigit()]
        if names:
            account.leave_out(
                Phrase("the keys that name the records, as {example!r}", example=names[0][:30]),
                len(names),
            )
        return parts
    if len(parts) < 2 or not all(isinstance(x, list) and len(x) == len(parts[0]) for x in parts):
        return []
    return [dict(zip(table, row, strict=True)) for row in zip(*parts, strict=True)]


def _is_conversation(record: dict[str, Any]) -> bool:
    for key, value in record.items():
        if is_object_list(value):
            names = fields_of(value[0]).keys()
            is_listed = key.lower() in MESSAGE_LISTS and names & {"role", "from", "input", "human"}
            if is_listed or names >= {"role", "content"}:
                return True
    return False
