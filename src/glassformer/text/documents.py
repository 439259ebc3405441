"""Records -> the documents in one of their fields, with a count of what the others hold."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from glassformer.errors import UserError, unknown_name
from glassformer.text.account import Account
from glassformer.text.columns import ASIDES, TEXTS, is_id
from glassformer.text.records import MAX_FIELD_DEPTH, fields_of, has_text, text_of

SAMPLE_RECORDS = 200  # the text field is chosen from these
SAMPLE_CHARACTERS = 1 << 23  # or from fewer, if they are long
MAX_FIELDS = 1_000  # that are named; some files make a key of every id

_ID_NAME = re.compile(r"(\b|_)(uu)?(id|url)$")
_FURTHER = "(further fields)"

Leaf = tuple[str, str | None]  # a field's name and its text; None for text that cannot be used


def read_documents(
    records: Iterable[Any], field: str | None, name: str, in_folder: bool, account: Account
) -> Iterator[str]:
    """An object in a list inside a record gives a document too, so a record may give several."""
    records, sample, size = iter(records), [], 0
    first_names: list[str] = []
    for record in records:
        first_names = first_names or list(fields_of(record))
        sample.append(leaves := _leaves_of(record))
        size += sum(len(text or "") for _, text in leaves)
        if len(sample) == SAMPLE_RECORDS or size > SAMPLE_CHARACTERS:
            break
    if not sample:
        return
    sizes: Counter[str] = Counter()
    for key, text in chain(*sample):
        if text:
            sizes[key] += _n_bytes(text)
    if not sizes:
        raise UserError(f"The records of {name} have no field that holds text.")
    ids = _find_ids(sample)
    if field:
        chosen = _find_field(field, sizes, first_names, name)
    else:
        # One object among other files is far more often a settings file than a document.
        chosen = [_guess_field(sizes, ids, name, may_guess=not in_folder or len(sample) > 1)]
        if not in_folder and len(sizes) > 1:
            account.note(f"Reading the field {chosen[0]!r} of {name}. --field chooses another.")
    unread: dict[str, int] = {}
    sizes, n_without = Counter(), 0
    is_guess = not field and chosen != ["text"]
    for leaves in chain(sample, map(_leaves_of, records)):
        is_without = True
        for key, text in leaves:
            if text and key in chosen:
                is_without = False
                yield text
            else:
                if key not in unread and len(unread) >= MAX_FIELDS:
                    key = _FURTHER
                unread[key] = unread.get(key, 0) + 1
            if is_guess and text:
                sizes[key] += _n_bytes(text)
        n_without += is_without
    if is_guess and not _holds_most(chosen[0], sizes, ids):
        raise _unclear(sizes, name)
    account.leave_out(f"records with no valid text in {chosen[0]!r}", n_without)
    for key, count in unread.items():
        if key in chosen:
            account.leave_out(f"the field {key!r}, where it is not valid text", count)
        else:
            account.leave_out(f"the field {key!r}", count)


def _leaves_of(record: Any, prefix: str = "", depth: int = MAX_FIELD_DEPTH) -> list[Leaf]:
    """All the text in a record, in its order."""
    leaves: list[Leaf] = []
    for key, value in fields_of(record).items():
        if type(value) is str and value.isascii():
            if value and not value.isspace():
                leaves.append((prefix + key, value))
        elif isinstance(value, str | list | dict | bytes):
            _add_leaves(leaves, prefix + key, value, depth)
    return leaves


def _add_leaves(leaves: list[Leaf], name: str, value: Any, depth: int) -> None:
    if (text := text_of(value)) is not None:
        if text and not text.isspace():
            leaves.append((name, text))
    elif not has_text(value):
        return
    elif depth and isinstance(value, list) and any(isinstance(x, dict | list) for x in value):
        for item in value:
            if isinstance(item, dict):
                leaves += _leaves_of(item, f"{name}.", depth - 1)
            else:
                _add_leaves(leaves, name, item, depth - 1)
    else:
        leaves.append((name, None))


def _n_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def _find_ids(sample: list[list[Leaf]]) -> set[str]:
    """The fields that hold nothing but numbers, ids or links."""
    leaves = [(key, text) for key, text in chain(*sample) if text]
    others = {key for key, text in leaves if len(text) > 2_000 or not is_id(text)}
    return {key for key, _ in leaves} - others


def _find_field(field: str, known: Iterable[str], in_order: list[str], name: str) -> list[str]:
    """By its name or its number; else those that end with the name, or that it ends with."""
    wanted = field.strip().lower()
    numbers = {str(number): key for number, key in enumerate(in_order, 1)}
    for candidate in (wanted, numbers.get(wanted)):
        if candidate and candidate in known:
            return [candidate]
    below = [key for key in known if key.endswith(f".{wanted}")]
    above = [key for key in known if wanted.partition(".")[2] == key]  # with the wrapping list
    if not (below or above):
        raise unknown_name(f"text field of {name}:", field, list(known)[:20])
    return below or above


def _guess_field(sizes: Counter[str], ids: set[str], name: str, may_guess: bool) -> str:
    if "text" in sizes:
        return "text"
    ranked = [key for key, _ in _without_ids(sizes, ids).most_common()]
    if ranked and _holds_most(ranked[0], sizes, ids):
        largest, *rivals = ranked
        if _last_name(largest) in TEXTS:
            return largest
        # Notes can outweigh the poem that they are about.
        is_doubtful = _last_name(largest) in ASIDES or TEXTS & set(map(_last_name, rivals))
        if may_guess and not is_doubtful and all(3 * sizes[x] <= sizes[largest] for x in rivals):
            return largest
    raise _unclear(sizes, name)


def _holds_most(key: str, sizes: Counter[str], ids: set[str]) -> bool:
    return 2 * sizes[key] > _without_ids(sizes, ids).total()


def _without_ids(sizes: Counter[str], ids: set[str]) -> Counter[str]:
    others = {key: n for key, n in sizes.items() if key not in ids and not _ID_NAME.search(key)}
    return Counter(others) or sizes


def _last_name(key: str) -> str:
    return key.rpartition(".")[2]


def _unclear(sizes: Counter[str], name: str) -> UserError:
    shares = [f"{key[:60]} ({n / sizes.total():.0%})" for key, n in sizes.most_common(8)]
    return UserError(
        f"It is not clear which field of {name} is the text: {', '.join(shares)}. "
        "Use --field, or --pairs for sources and targets."
    )
