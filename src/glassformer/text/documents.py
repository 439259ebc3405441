"""Records -> the documents in one of their fields, with a count of what the others hold."""

import re
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Iterator
from itertools import chain
from typing import Any

from glassformer.errors import UserError, unknown_name
from glassformer.phrases import Joined, Phrase
from glassformer.text.account import Account
from glassformer.text.columns import ASIDES, TEXTS, is_id
from glassformer.text.records import MAX_FIELD_DEPTH, field_names, fields_of, has_text

SAMPLE_RECORDS = 200  # the text field is chosen from these
SAMPLE_BYTES = 1 << 23  # or from fewer, if they are long
MAX_FIELDS = 10_000  # that are named; some files make a key of every id

_ID_NAME = re.compile(r"(\b|_)(uu)?(id|url)$")
_FURTHER = "(further fields)"

_MAY_HOLD_TEXT = (str, list, dict, bytes)

Leaf = tuple[str, str, int]  # a field's name, its text ("" if it cannot be used), and its bytes


def read_documents(
    records: Iterable[Any], field: str | None, name: str, in_folder: bool, account: Account
) -> Iterator[str]:
    """An object in a list inside a record gives a document too, so a record may give several."""
    records, sample, size = iter(records), [], 0
    first_names: list[str] = []
    for record in records:
        first_names = first_names or list(fields_of(record))
        sample.append(leaves := _leaves_of(record))
        size += sum(n_bytes for _, _, n_bytes in leaves)
        if len(sample) == SAMPLE_RECORDS or size > SAMPLE_BYTES:
            break
    if not sample:
        return
    sizes: Counter[str] = Counter()
    for key, text, n_bytes in chain(*sample):
        if text:
            sizes[key] += n_bytes
    if not sizes:
        raise UserError("The records of {name} have no field that holds text.", name=name)
    ids = _find_ids(sample)
    if field:
        chosen = _find_field(field, sizes, first_names, name)
    else:
        # One object among other files is far more often a settings file than a document.
        may_guess = not in_folder or len(sample) > 1
        # Where the field with the usual name is empty, the others are no stand-in for it.
        chosen = [_guess_field(sizes, ids, name, may_guess and not TEXTS & set(first_names))]
        if not in_folder and len(sizes) > 1:
            account.note(
                Phrase(
                    "Reading the field {field!r} of {name}. --field chooses another.",
                    field=chosen[0],
                    name=name,
                )
            )
    totals = yield from _take_field(chain(sample, map(_leaves_of, records)), chosen, account)
    if not field and chosen != ["text"] and not _holds_most(chosen[0], totals, ids):
        raise _unclear(totals, name)


def _take_field(
    records: Iterable[list[Leaf]], chosen: list[str], account: Account
) -> Generator[str, None, Counter[str]]:
    """The texts in the chosen fields. Returns the bytes that each field held."""
    sizes: dict[str, int] = defaultdict(int, dict.fromkeys(chosen, 0))
    unread: dict[str, int] = defaultdict(int)
    n_without = 0
    for leaves in records:
        is_without = True
        for key, text, n_bytes in leaves:
            if key not in sizes and len(sizes) >= MAX_FIELDS:
                key = _FURTHER
            sizes[key] += n_bytes
            if text and key in chosen:
                is_without = False
                yield text
            else:
                unread[key] += 1
        n_without += is_without
    account.leave_out(Phrase("records with no valid text in {field!r}", field=chosen[0]), n_without)
    for key, count in unread.items():
        invalid = Phrase("the field {name!r}, where it is not valid text", name=key)
        account.leave_out(
            invalid if key in chosen else Phrase("the field {name!r}", name=key), count
        )
    return Counter(sizes)


def _leaves_of(record: Any) -> list[Leaf]:
    """All the text in a record, in its order."""
    leaves: list[Leaf] = []
    _add_fields(leaves, "", record if isinstance(record, dict) else {"text": record}, 0)
    return leaves


def _add_fields(leaves: list[Leaf], prefix: str, record: dict[str, Any], depth: int) -> None:
    for key, value in zip(field_names(tuple(record)), record.values()):  # noqa: B905
        if value and isinstance(value, _MAY_HOLD_TEXT):
            _add_value(leaves, prefix + key, value, depth)


def _add_value(leaves: list[Leaf], name: str, value: Any, depth: int) -> None:
    if isinstance(value, str) or (isinstance(value, list) and value and type(value[0]) is str):
        try:
            text = value if isinstance(value, str) else "\n".join(value)
            if text and not text.isspace():
                leaves.append((name, text, len(text if text.isascii() else text.encode())))
            return
        except (TypeError, UnicodeEncodeError):
            pass  # a list of more than lines, or half of a surrogate pair, which is no character
    may_descend = depth < MAX_FIELD_DEPTH
    if may_descend and isinstance(value, dict):
        _add_fields(leaves, f"{name}.", value, depth + 1)
    elif may_descend and isinstance(value, list) and {dict, list} & set(map(type, value)):
        for item in value:
            _add_value(leaves, name, item, depth + 1)
    elif has_text(value):
        leaves.append((name, "", 0))


def _find_ids(sample: list[list[Leaf]]) -> set[str]:
    """The fields that hold nothing but numbers, ids or links."""
    leaves = [(key, text) for key, text, _ in chain(*sample) if text]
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
        raise unknown_name(Phrase("text field of {name}:", name=name), field, list(known)[:20])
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
        "It is not clear which field of {name} is the text: {names}. Use --field, or --pairs for "
        "sources and targets.",
        name=name,
        names=Joined(", ", shares),
    )
