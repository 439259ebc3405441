"""Rows of cells from any format: their header, rows as records and back, and several as one."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, count, islice
from typing import Any

from glassformer.errors import UserError
from glassformer.phrases import Joined, Phrase
from glassformer.text.account import Account
from glassformer.text.columns import (
    VERDICTS,
    is_known_header,
    is_sentence,
    is_text_name,
    stands_out,
)
from glassformer.text.files import MAX_LINE, MAX_WHOLE, too_large
from glassformer.text.json_values import object_of
from glassformer.text.records import (
    cell_of,
    fields_of,
    is_object_list,
    text_of,
    text_sizes,
)

SAMPLE_ROWS = 1_000
MAX_TITLE_ROWS = 10
MAX_COLUMNS = 1_000
EXTRA_CELLS = Phrase("more columns than the other rows")

Cells = tuple[str, ...]


class Scalar(str):
    """The cell of a number or a truth value, which is no text that could be lost."""


@dataclass
class Table:
    rows: Iterable[Cells]  # none is empty, or ends with an empty cell
    header: Cells | None
    form: str  # in words
    noun: str = Phrase("column")  # or "field", or "language"
    nested: Counter[str] = field(default_factory=Counter)  # characters in no cell, by field

    def hold(self) -> int:
        """Read all the rows into memory, and count their characters."""
        self.rows = list(self.rows)
        return sum(map(len, chain.from_iterable(self.rows)))

    def name_of(self, index: int) -> str:
        name = self.header[index] if self.header and index < len(self.header) else ""
        return repr(name) if name else Phrase("column {n}", n=index + 1)


def find_header(
    rows: Iterator[Cells], form: str, name: str, account: Account, wanted: Collection[str] = ()
) -> Table:
    """The table below any titles, which are counted."""
    first, size = [], 0
    for row in islice(rows, SAMPLE_ROWS):
        first.append(row)
        if (size := size + sum(map(len, row))) > 4 * MAX_LINE and len(first) > MAX_TITLE_ROWS:
            break
    if not any(first):
        first = list(islice(filter(None, rows), MAX_TITLE_ROWS + 3))
    start, has_header = _find_start(first, wanted)
    header = first[start] if has_header else None
    if titles := [row for row in first[:start] if row]:
        account.leave_out(
            Phrase("title rows of {name}, from {first}", name=name, first=_show(titles[0])),
            len(titles),
        )
    if header and not is_known_header(header):
        account.note(
            Phrase(
                "The row {header} of {name} is taken as its header.",
                header=_show(header),
                name=name,
            )
        )
    return Table(filter(None, chain(first[start + has_header :], rows)), header, form)


def as_row(cells: list[str]) -> Cells:
    while cells and not cells[-1].strip():
        cells.pop()
    return tuple(map(trim, cells))  # unlike lists, these cost the garbage collector nothing


def trim(cell: str) -> str:
    """Without the spaces around it, but a cell of several lines keeps its first indentation."""
    stripped = cell.strip()
    if "\n" not in stripped:
        return stripped
    return cell[: len(cell) - len(cell.lstrip())].rpartition("\n")[2] + stripped


def rows_as_records(table: Table, name: str, account: Account) -> Iterator[dict[str, str]]:
    """Each row under the names in the header, or under "column 1" and so on."""
    rows = iter(table.rows)
    first = list(islice(rows, MAX_TITLE_ROWS if table.header else SAMPLE_ROWS))
    header = table.header or ()
    width = width_of(header, first, name)
    names = [
        x or Phrase("column {n}", n=n)
        for n, x in enumerate(header + ("",) * (width - len(header)), 1)
    ]
    names = unique_names(names)
    for row in chain(first, rows):
        if len(row) > width:
            account.leave_out(EXTRA_CELLS)
        else:
            yield dict(zip(names, row + ("",) * (width - len(row)), strict=True))


def records_as_table(
    records: Iterable[Any], form: str, name: str, account: Account, wanted: Collection[str] = ()
) -> Table:
    """Objects become rows under their fields' names. Lists are rows already.

    Where a `wanted` field lies in a list of objects inside a record, each of those gives a row.
    """
    nested: Counter[str] = Counter()
    cell = partial(_cell, nested=nested, account=account)
    if sought := {word for word in wanted if not word.isdigit()}:
        records = chain.from_iterable(_open_lists(x, sought, cell) for x in records)
    kept: list[tuple[Cells | None, Cells]] = []
    shapes: dict[Cells, Cells] = {}  # records with the same names share one tuple of them
    size = 0
    for record in records:
        if isinstance(record, list):
            names, row = None, tuple(record)
        else:
            record = fields_of(record)
            names, row = shapes.setdefault(key := tuple(record), key), tuple(record.values())
        try:
            text = "".join(row)
            text.encode()
        except (TypeError, UnicodeEncodeError):  # most records have nothing but valid strings
            row = tuple(map(cell, names or count(1), row))
            text = "".join(row)
        kept.append((names, row))
        if (size := size + len(text) + 1) > MAX_WHOLE:
            raise too_large(name)
    if len(kept) == 1 and isinstance(record, dict):
        _refuse_uneven_columns(record, name)
    # The fullest record gives the order, or one that lacks its source would swap the two sides.
    header = tuple(dict.fromkeys(chain(*sorted(shapes, key=len, reverse=True))))
    if len(header) > MAX_COLUMNS:
        raise too_wide(name)
    rows = [
        row
        if names is None or names == header
        else _spread(dict(zip(names, row, strict=True)), header)
        for names, row in kept
    ]
    return Table(rows, header or None, form, noun=Phrase("field"), nested=nested)


def unique_names(names: Sequence[str]) -> list[str]:
    """In their order. The first of two equal names keeps it, and the other becomes "name (2)"."""
    places = object_of([(name, index) for index, name in enumerate(names)][::-1])
    return sorted(places, key=places.__getitem__)


def width_of(header: Cells, rows: Sequence[Cells], name: str) -> int:
    """A row with more cells than this has a separator inside one, and nothing says in which."""
    usual = Counter(map(len, rows)).most_common(1)[0][0] if rows else 0
    if max(len(header), usual) > MAX_COLUMNS:
        raise too_wide(name)
    return max(len(header), usual)


def join_tables(
    tables: dict[str, Table], kind: str, name: str, account: Account, wanted: Collection[str]
) -> Table:
    """As one, the tables with the columns that are `wanted`, or that hold most of the text."""
    groups: dict[Cells, dict[str, Table]] = {}
    sizes: Counter[Cells] = Counter()
    for title, table in tables.items():
        size = table.hold()
        if rows := list(table.rows):
            names = sorted(map(str.lower, table.header or ()))
            key = tuple(names) or ("",) * width_of((), rows, name)
            groups.setdefault(key, {})[title] = table
            sizes[key] += size
        elif table.header:
            account.leave_out(
                Phrase(
                    "the {kind} {title!r} of {name}, which has only a header",
                    kind=kind,
                    title=title,
                    name=name,
                )
            )
    if not groups:
        raise UserError("{name} has no rows.", name=name)
    named = {key: size for key, size in sizes.items() if wanted and set(wanted) <= set(key)}
    (best, size), *others = Counter(named or sizes).most_common()
    has_rival = any(len(key) >= len(best) and 3 * other > size for key, other in others)
    if has_rival or size <= sum(other for _, other in others):
        titles = ", ".join(repr(next(iter(group))) for group in islice(groups.values(), 8))
        raise UserError(
            "The {kind}s of {name} have different columns: {titles}. Name the columns with "
            "--columns or --field, or give one as a file of its own.",
            kind=kind,
            name=name,
            titles=titles,
        )
    used = groups.pop(best)
    for title, table in chain(*(group.items() for group in groups.values())):
        reason = Phrase(
            "rows of the {kind} {title!r} of {name}, which has other columns",
            kind=kind,
            title=title,
            name=name,
        )
        account.leave_out(reason, sum(1 for _ in table.rows))
    if len(tables) > 1:
        titles = Joined(", ", map(repr, islice(used, 8)))
        titles = Phrase("{titles} and more", titles=titles) if len(used) > 8 else titles
        account.note(
            Phrase(
                "The {kind}s of {name} that are read: {titles}.",
                kind=kind,
                name=name,
                titles=titles,
            )
        )
    first = next(iter(used.values()))
    rows = [*chain(*(_in_order(x, first.header) for x in used.values()))]
    return replace(first, rows=rows, nested=sum((x.nested for x in used.values()), Counter()))


def too_wide(name: str) -> UserError:
    return UserError(
        "{name} has over {limit:,} columns. Give each pair a row of its own.",
        name=name,
        limit=MAX_COLUMNS,
    )


def _show(row: Cells) -> str:
    text = ", ".join(cell for cell in row if cell)
    return repr(text if len(text) <= 80 else f"{text[:79]}…")


def _open_lists(record: Any, sought: set[str], cell: Callable[[str, Any], str]) -> Iterator[Any]:
    """{"a": 1, "b": [{"c": 2}, {"c": 3}]} -> {"a": 1, "b.c": 2} and {"a": 1, "b.c": 3}, for "c"."""
    if isinstance(record, dict):
        fields = fields_of(record)
        lists = {name: value for name, value in fields.items() if is_object_list(value)}
        missing = sought - _spellings(fields) if lists else set()
        for name, items in lists.items():
            if missing and missing & _spellings(text_sizes(name, items)):
                around = {key: cell(key, value) for key, value in fields.items() if key != name}
                for item in items:
                    yield from _open_lists(around | {name: item}, sought, cell)
                return
    yield record


def _spellings(names: Iterable[str]) -> set[str]:
    """A nested field is known by its whole name, and by the last part of that."""
    return {spelling for name in names for spelling in (name, name.rpartition(".")[2])}


def _cell(field: str | int, value: Any, nested: Counter[str], account: Account) -> str:
    if isinstance(value, str | list) and (text := text_of(value)) is not None:
        return text
    if sizes := +text_sizes(str(field), value):
        nested.update(sizes)
        if isinstance(field, int):
            what = Phrase("column {n}", n=field)
        else:
            what = Phrase("the field {name!r}", name=field)
        account.leave_out(Phrase("{what}, which is not plain text", what=what))
    is_verdict = isinstance(value, bool) and field in VERDICTS
    return Scalar(str(value).lower() if is_verdict else cell_of(value) or "")


def _spread(cells: dict[str, str], header: Cells) -> Cells:
    return tuple([cells.get(name, "") for name in header])


def _refuse_uneven_columns(fields: dict[str, Any], name: str) -> None:
    lengths = [f"{key!r:.30} has {len(x):,}" for key, x in fields.items() if isinstance(x, list)]
    if len(lengths) > 1:
        raise UserError(
            f"{name} is one object of lists: {', '.join(lengths[:8])}. "
            "Keep only the sources and the targets, in lists of one length."
        )


def _in_order(table: Table, header: Cells | None) -> Iterable[Cells]:
    """The rows of a table that has the same columns as `header`, perhaps in another order."""
    ours, theirs = (unique_names([x.lower() for x in row or ()]) for row in (table.header, header))
    if ours == theirs:
        return table.rows
    order, width = list(map(ours.index, theirs)), len(ours)
    padded = (row + ("",) * (width - len(row)) for row in table.rows)
    return (as_row([*(row[index] for index in order), *row[width:]]) for row in padded)


def _find_start(rows: list[Cells], wanted: Collection[str]) -> tuple[int, bool]:
    """The first row below any titles and comments, and whether it is a header."""
    names = {name for name in wanted if not name.isdigit()}
    for index, row in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        if names and names <= set(map(str.lower, row)):
            return index, True
    if all(len(row) < 2 for row in rows):
        start = next((index for index, row in enumerate(rows) if row), 0)
        return start, any(is_text_name(row[0]) for row in rows[start : start + 1] if row)
    full = [index for index, row in enumerate(rows[: MAX_TITLE_ROWS + 1]) if not _is_title(row)]
    for index in full:
        row, below = rows[index], rows[index + 1 :]
        if any(map(is_sentence, chain(*(rows[above] for above in full if above < index)))):
            break
        opens_block = index == full[0] or len(rows[index - 1]) != len(row)
        # A phrase book may name the two languages in every row.
        is_known = is_known_header(row) and sum(map(is_known_header, below[:2])) < 2
        if sum([opens_block, is_known, stands_out(row, below)]) >= 2:
            # Of two rows of names, the lower is the nearer to the columns.
            return index + any(map(is_known_header, below[:1])), True
    return min(full, default=0), False


def _is_title(row: Cells) -> bool:
    """Also an empty row, a comment, or a detail such as "Author:, Ann"."""
    cells = [cell for cell in row if cell]
    if len(cells) < 2 or cells[0].startswith("# "):
        return True
    return cells[0].endswith((":", "：")) and not cells[1].endswith((":", "："))
