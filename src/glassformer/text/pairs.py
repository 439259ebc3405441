"""Sources with their targets, from a table, from JSON or from two aligned files."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from glassformer.errors import UserError
from glassformer.text.account import Account
from glassformer.text.columns import guess_columns, parse_columns
from glassformer.text.files import read_text
from glassformer.text.parts import Source, as_source
from glassformer.text.records import cell_of, fields_of
from glassformer.text.tables import MAX_COLUMNS, SAMPLE_ROWS, Table, read_table, too_wide

EMPTY_SIDE = "no source or no target"
EXTRA_CELLS = "more columns than the other rows"


@dataclass
class Pairs:
    sources: list[str]
    targets: list[str]
    left_out: dict[str, int] = field(default_factory=dict)  # reason -> count
    layout: str = ""  # how the file was understood, in words

    def __len__(self) -> int:
        return len(self.sources)

    def take(self, rows: Sequence[int]) -> "Pairs":
        sources, targets = [self.sources[i] for i in rows], [self.targets[i] for i in rows]
        return Pairs(sources, targets, layout=self.layout)


def read_pairs(
    path: Path | Source,
    columns: str | None = None,
    encoding: str | None = None,
    account: Account | None = None,
    *,
    like: Pairs | None = None,
    keep_lines: bool = False,
) -> Pairs:
    """Read a table or records. `columns`, as "2,1" or "de,en", picks the two sides.

    Validation pairs are read `like` the training pairs: by the names of their columns.
    `keep_lines` keeps line breaks and indentation, for a model that can write them.
    `account` hears all that the result's `layout` and `left_out` say.
    """
    given, own = as_source(path, encoding), Account()
    if given.is_folder:
        raise UserError(f"{given.path} is a folder. Name one file.")
    part, guesses = given.parts[0], own.notes
    name = part.name
    if part.open().is_text:
        table = read_table("".join(part.read(own)), name)
    else:
        table = _tabulate(part.read(own), name)
    if not table.rows:
        raise UserError(f"{name} has no pairs.")
    header = table.header or ()
    usual_width = Counter(map(len, table.rows)).most_common(1)[0][0]
    width = max(len(header), usual_width, 2)
    if width > MAX_COLUMNS:
        raise too_wide(name)
    # A row with a cell too many has a separator inside a sentence, and nothing says in which.
    rows = [row + ("",) * (width - len(row)) for row in table.rows if len(row) <= width]
    if columns:
        source, target = parse_columns(columns, header, width)
    else:
        sample = rows[:: len(rows) // SAMPLE_ROWS + 1]
        source, target = guess_columns(sample, header, width, name)
    pairs = _collect(
        ((row[source], row[target]) for row in rows),
        Counter({EXTRA_CELLS: len(table.rows) - len(rows)}),
        "\n".join([*guesses, _describe(table, source, target)]),
        name,
    )
    if account:
        account.add(Account([pairs.layout], Counter(pairs.left_out)))
    return pairs


def read_aligned(source: Path, target: Path, encoding: str | None = None) -> Pairs:
    """Read two files, in which line n of one goes with line n of the other."""
    guesses: list[str] = []
    texts = (read_text(path, encoding, guesses.append) for path in (source, target))
    sides = [text.removesuffix("\n").split("\n") for text in texts]
    shorter = min(map(len, sides))
    if any(line.strip() for lines in sides for line in lines[shorter:]):
        raise UserError(
            f"{source} has {len(sides[0]):,} lines but {target} has {len(sides[1]):,}. "
            "Each line of one must go with the same line of the other."
        )
    roles = f"Two aligned files: sources in {Path(source).name}, targets in {Path(target).name}."
    layout = "\n".join([*guesses, roles])
    return _collect(zip(*sides, strict=False), Counter(), layout, f"{source} with {target}")


def split_pairs(pairs: Pairs, n_validation: int, seed: int) -> tuple[Pairs, Pairs]:
    """Shuffled training and validation pairs. Pairs that share a source stay on one side."""
    by_source: dict[str, list[int]] = {}
    for row, source in enumerate(pairs.sources):
        by_source.setdefault(" ".join(source.casefold().split()), []).append(row)
    if len(by_source) < 2:
        raise UserError("Every pair has the same source, so none can be held out. Add more pairs.")
    shuffler, groups = random.Random(seed), list(by_source.values())
    shuffler.shuffle(groups)
    validation: list[int] = []
    while len(validation) < n_validation and len(groups) > 1:
        validation += groups.pop()
    training = [row for group in groups for row in group]
    shuffler.shuffle(training)
    return pairs.take(training), pairs.take(validation)


def _tabulate(records: Iterable[Any], name: str) -> Table:
    """Objects become rows under their fields' names. Lists are rows already."""
    records = [record if isinstance(record, list) else fields_of(record) for record in records]
    if len(records) == 1 and isinstance(records[0], dict):
        _refuse_uneven_columns(records[0], name)
    # The fullest record gives the order, or one that lacks its source would swap the two sides.
    objects = sorted((x for x in records if isinstance(x, dict)), key=len, reverse=True)
    header = tuple(dict.fromkeys(key for fields in objects for key in fields))
    if len(header) > MAX_COLUMNS:
        raise too_wide(name)
    values = (map(x.get, header) if isinstance(x, dict) else x for x in records)
    rows = [tuple(cell_of(value) or "" for value in row) for row in values]
    return Table(rows, header or None, "JSON records")


def _refuse_uneven_columns(fields: dict[str, Any], name: str) -> None:
    lengths = [f"{key!r:.30} has {len(x):,}" for key, x in fields.items() if isinstance(x, list)]
    if len(lengths) > 1:
        raise UserError(
            f"{name} is one object of lists: {', '.join(lengths[:8])}. "
            "Keep only the sources and the targets, in lists of one length."
        )


def _collect(
    sides: Iterable[tuple[str, ...]], left_out: Counter[str], layout: str, name: str
) -> Pairs:
    sources, targets = [], []
    for source, target in sides:
        source, target = source.strip(), target.strip()
        if source and target:
            sources.append(source.replace("\n", " "))
            targets.append(target.replace("\n", " "))
        elif source or target:
            left_out[EMPTY_SIDE] += 1
    if not sources:
        raise UserError(f"{name} has no pair with both a source and a target.")
    return Pairs(sources, targets, dict(+left_out), layout)


def _describe(table: Table, source: int, target: int) -> str:
    names = {index: repr(name) for index, name in enumerate(table.header or []) if name}
    first, second = (names.get(index, f"column {index + 1}") for index in (source, target))
    titles = f" (title rows skipped: {table.n_title_rows})" if table.n_title_rows else ""
    header = "" if table.header else ", with no header"
    return f"{table.form}{header}{titles}: the source is {first} and the target is {second}."
