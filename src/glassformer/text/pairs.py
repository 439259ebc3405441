"""Sources with their targets, from a table, from records or from two aligned files."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, filterfalse, product
from operator import itemgetter
from pathlib import Path

from glassformer.errors import UserError
from glassformer.phrases import Joined, Phrase
from glassformer.text.account import Account
from glassformer.text.archives import NotText
from glassformer.text.columns import (
    VERDICTS,
    guess_columns,
    match_columns,
    names_a_side,
    names_conflict,
    parse_columns,
    split_names,
    unclear_columns,
)
from glassformer.text.delimited import NotTable
from glassformer.text.files import MAX_WHOLE, Empty, read_text, too_large
from glassformer.text.messages import SPELLED_END, without_end
from glassformer.text.parts import Source, as_source
from glassformer.text.tables import (
    EXTRA_CELLS,
    SAMPLE_ROWS,
    Cells,
    Scalar,
    Table,
    join_tables,
    trim,
    width_of,
)

_VERDICT = re.compile(r"true|false|[\d.]*", re.IGNORECASE)
_README = re.compile(r"_?(about|readme|licen[cs]e|copying|dataset_infos?)\b", re.IGNORECASE)


@dataclass
class Pairs:
    sources: list[str]
    targets: list[str]
    left_out: dict[str, int] = field(default_factory=dict)  # reason -> count
    layout: str = ""  # how the file was understood, in words
    columns: dict[int, str] = field(default_factory=dict)  # those read, by index; the target last

    def __len__(self) -> int:
        return len(self.sources)

    def take(self, rows: Sequence[int]) -> "Pairs":
        sources, targets = [self.sources[i] for i in rows], [self.targets[i] for i in rows]
        return Pairs(sources, targets, layout=self.layout, columns=self.columns)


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
    source, own = as_source(path, encoding), Account()
    name, like_names = str(source.path), list(like.columns.values()) if like else []
    table = _read_tables(source, split_names(columns) if columns else [], own)
    rows, header = list(table.rows), table.header or ()
    if not rows:
        raise UserError("{name} has no pairs.", name=name)
    width, n_rows = max(width_of(header, rows, name), 2), len(rows)
    if set(map(len, rows)) != {width}:
        rows = [row + ("",) * (width - len(row)) for row in rows if len(row) <= width]
    own.leave_out(EXTRA_CELLS, n_rows - len(rows))
    verdicts = _find_verdicts(rows, header) if width > 2 else {}
    used = match_columns(like_names, header) if like_names else None
    if not used:
        used = _choose_columns(table, rows, columns, verdicts, name)
        if like:
            _check_like(table, used, like, bool(columns), name)
    for index, unwanted in verdicts.items():
        if index not in used:
            n_rows, rows = len(rows), [row for row in rows if not unwanted.fullmatch(row[index])]
            own.leave_out(
                Phrase("rows that their {column} rejects", column=table.name_of(index)),
                n_rows - len(rows),
            )
    _count_unread(table, rows, used, verdicts, own)
    own.note(_describe(table, used))
    sides: Iterable[Cells] = map(itemgetter(*used), rows)
    if len(used) == 3:
        gap = "\n\n" if keep_lines else " "
        sides = ((f"{task.rstrip()}{gap}{trim(detail)}", answer) for task, detail, answer in sides)
    pairs = _collect(sides, keep_lines, name, own)
    pairs.columns = {index: header[index] if index < len(header) else "" for index in used}
    if account:
        account.add(own)
    return pairs


def read_aligned(
    source: Path, target: Path, encoding: str | None = None, account: Account | None = None
) -> Pairs:
    """Read two files, in which line n of one goes with line n of the other."""
    own = Account()
    texts = (read_text(path, encoding, own.note) for path in (source, target))
    sides = [text.removesuffix("\n").split("\n") for text in texts]
    shorter = min(map(len, sides))
    if any(line.strip() for lines in sides for line in lines[shorter:]):
        raise UserError(
            "{source} has {n_sources:,} lines but {target} has {n_targets:,}. Each line of one "
            "must go with the same line of the other.",
            source=source,
            n_sources=len(sides[0]),
            target=target,
            n_targets=len(sides[1]),
        )
    own.note(
        Phrase(
            "Two aligned files: sources in {source}, targets in {target}.",
            source=Path(source).name,
            target=Path(target).name,
        )
    )
    name = Phrase("{first} with {second}", first=source, second=target)
    pairs = _collect(zip(*sides, strict=False), False, name, own)
    if account:
        account.add(own)
    return pairs


def _read_tables(source: Source, wanted: list[str], account: Account) -> Table:
    """The one table in a file, or the tables with like columns in a folder or a zip."""
    if not source.is_folder:
        source.report(account)
        return source.parts[0].table(account, wanted)
    tables, size, others = {}, 0, []
    for part in source.parts:
        if _README.match(Path(part.name).name):
            source.skip(part, Phrase("no data"))
            continue
        try:
            table = part.table(account, wanted)
        except NotTable as error:
            source.skip(part, Phrase("no table"))
            others.append((error.size, str(error)))
        except (NotText, Empty) as error:
            source.skip(part, Phrase("empty") if isinstance(error, Empty) else Phrase("binary"))
        else:
            tables[source.short_name(part.name)] = table
            if (size := size + table.hold()) > MAX_WHOLE:
                raise too_large(str(source.path))
    if size <= sum(other for other, _ in others):
        problem = max(others, default=(0, ""))[1]
        verdict = Phrase("{path} is not mostly tables of pairs.", path=source.path)
        raise UserError(Joined(" ", [verdict, problem]))
    source.report(account)
    return join_tables(tables, Phrase("file"), str(source.path), account, wanted)


def _find_verdicts(rows: list[Cells], header: Cells) -> dict[int, re.Pattern[str]]:
    """The columns that say whether to learn a row. A `label` of other words is plain text."""
    verdicts = {}
    for index, name in enumerate(header):
        if unwanted := VERDICTS.get(name.lower()):
            values = {value.lower() for value in map(itemgetter(index), rows)}
            says_no = re.compile(unwanted, re.IGNORECASE)
            if all(map(_VERDICT.fullmatch, values)) or any(map(says_no.fullmatch, values)):
                verdicts[index] = says_no
    return verdicts


def _choose_columns(
    table: Table, rows: list[Cells], columns: str | None, verdicts: Iterable[int], name: str
) -> list[int]:
    """The source and the target, and between them an Alpaca record's input."""
    header, width = table.header or (), len(rows[0])
    if columns:
        return list(parse_columns(columns, header, width))
    if table.noun == "language" and width > 2:
        raise unclear_columns(dict(enumerate(header)), name)
    for detail, answer in product(("input", "context"), ("output", "response")):
        if found := match_columns(["instruction", detail, answer], header):
            return found
    sample = [list(row) for row in rows[:: len(rows) // SAMPLE_ROWS + 1]]
    for row, index in product(sample, verdicts):
        row[index] = ""
    if table.nested and sum(map(names_a_side, header)) < 2:
        _refuse_mostly_nested(table, rows, name)
    return list(guess_columns(sample, header, width, name))


def _refuse_mostly_nested(table: Table, rows: list[Cells], name: str) -> None:
    """The plain fields beside a list that holds most of the text may only be its labels."""
    if table.nested.total() > sum(map(len, chain.from_iterable(rows))):
        largest = ", ".join(f"{field!r:.40}" for field, _ in table.nested.most_common(4))
        raise UserError(
            "Most of the text of {name} lies in lists inside its records: {largest}. Name the "
            "source and the target with --columns.",
            name=name,
            largest=largest,
        )


def _count_unread(
    table: Table, rows: list[Cells], used: list[int], verdicts: Container[int], account: Account
) -> None:
    for index in range(len(rows[0]) if rows else 0):
        if index in used:
            continue
        what = table.name_of(index)
        if not what.startswith("column"):
            what = Phrase("the {noun} {name}", noun=table.noun, name=what)
        cells: Iterable[str] = filter(None, map(itemgetter(index), rows))
        if index in verdicts:
            cells = filterfalse(_VERDICT.fullmatch, cells)
        kinds = Counter(map(type, filterfalse(str.isspace, cells)))
        account.leave_out(what, kinds.total() - kinds[Scalar])


def _check_like(table: Table, used: list[int], like: Pairs, is_chosen: bool, name: str) -> None:
    """Refuse validation pairs that may run the other way, or be in other languages."""
    (first, source), *_, (last, target) = like.columns.items() or [(0, ""), (1, "")]
    header = (table.header or ()) + ("",) * (max(used) + 1)
    theirs = header[used[0]], header[used[-1]]
    may_be_turned = first > last and not (is_chosen or any(theirs))
    if may_be_turned or names_conflict((source, target), theirs):
        raise UserError(
            "The training pairs go from {source!r} to {target!r}, but {name} would go from "
            "{first} to {second}. Give its columns the same names.",
            source=source,
            target=target,
            name=name,
            first=table.name_of(used[0]),
            second=table.name_of(used[-1]),
        )


def _collect(sides: Iterable[Cells], keep_lines: bool, name: str, account: Account) -> Pairs:
    sources, targets, n_flattened = [], [], 0
    for raw_source, raw_target in sides:
        if (shorter := without_end(raw_target)) is not None:
            raw_target = shorter
            account.leave_out(SPELLED_END)
        source, target = raw_source.strip(), raw_target.strip()
        if not (source and target):
            account.leave_out(Phrase("no source or no target"), bool(source or target))
            continue
        if "\n" in source or "\n" in target:
            if keep_lines:
                source, target = trim(raw_source), trim(raw_target)
            else:
                source, target = source.replace("\n", " "), target.replace("\n", " ")
                n_flattened += 1
        sources.append(source)
        targets.append(target)
    if not sources:
        raise UserError("{name} has no pair with both a source and a target.", name=name)
    if n_flattened:
        account.note(Phrase("Pairs in which line breaks become spaces: {n:,}.", n=n_flattened))
    return Pairs(sources, targets, dict(account.left_out), "\n".join(account.notes))


def _describe(table: Table, used: list[int]) -> str:
    source, *details, target = map(table.name_of, used)
    if details:
        source = Phrase("{first} with {second}", first=source, second=details[0])
    if table.header:
        return Phrase(
            "{form}: the source is {source} and the target is {target}.",
            form=table.form,
            source=source,
            target=target,
        )
    return Phrase(
        "{form}, with no header: the source is {source} and the target is {target}.",
        form=table.form,
        source=source,
        target=target,
    )
