"""TSV and CSV as spreadsheets and people write them -> rows of cells."""

import re
from collections import Counter
from collections.abc import Collection, Generator, Iterable, Iterator
from itertools import chain, islice

from glassformer.errors import UserError
from glassformer.phrases import Phrase
from glassformer.text.account import Account
from glassformer.text.columns import (
    is_known_header,
    is_text_name,
)
from glassformer.text.files import MAX_LINE, MAX_RECORD, end_at, take
from glassformer.text.tables import (
    MAX_COLUMNS,
    MAX_TITLE_ROWS,
    SAMPLE_ROWS,
    Cells,
    Table,
    find_header,
    too_wide,
    trim,
)

# In order of preference: the rarer a character is in sentences, the more its presence means.
SEPARATORS = {
    "\t": Phrase("tabs"),
    "|||": "|||",
    "|": Phrase("bars"),
    ";": Phrase("semicolons"),
    ",": Phrase("commas"),
}

_QUOTED = r'"((?:[^"]++|"")*+)"'
_OPEN_QUOTE = r'"(?:[^"]++|"")*+\Z'
_ONE_COLUMN = "\ud800"  # a separator that no text holds


class NotTable(UserError):
    """Text with no columns."""

    def __init__(self, name: str, size: int) -> None:
        super().__init__(
            Phrase(
                "{name} does not have two columns. Separate each source from its target with a "
                "tab, save it as CSV, or give two files with --source and --target.",
                name=name,
            )
        )
        self.size = size  # in characters


def read_table(
    chunks: Iterable[str],
    name: str,
    account: Account,
    wanted: Collection[str] = (),
    min_columns: int = 1,
) -> Table:
    """The rows come as they are read. A row with the names that are `wanted` is the header."""
    chunks = iter(chunks)
    text = take(chunks, MAX_LINE)[0].lstrip("\n")
    if declared := re.match(r'"?sep=([\t|;,])"?\n', text, re.IGNORECASE):  # Excel's own hint
        separator, text = declared[1], text[declared.end() :]
    else:
        separator = _find_separator(text, wanted, min_columns)
    if separator == _ONE_COLUMN and min_columns > 1:
        raise NotTable(name, len(text))
    if text[:MAX_LINE].partition("\n")[0].count(separator) > 10 * MAX_COLUMNS:
        raise too_wide(name)  # before a file that is one huge line is split
    word = SEPARATORS.get(separator)
    form = Phrase("Columns separated by {separator}", separator=word) if word else Phrase("Lines")
    rows = _split_stream(end_at("\n", chain([text], chunks), name), separator, len(text), name)
    return find_header(rows, form, name, account, wanted)


def _find_separator(text: str, wanted: Collection[str], min_columns: int) -> str:
    """The one that cuts the most rows into the same number of cells."""
    sample = text[: text.find("\n", 1 << 18, MAX_LINE) + 1 or MAX_LINE].removesuffix("\n") + "\n"
    first_line = sample.partition("\n")[0].strip('" ')
    if min_columns == 1 and (is_text_name(first_line) or first_line.lower() in wanted):
        return _ONE_COLUMN
    # The sample may end inside a quoted cell of many lines.
    if len(sample) < len(text):
        sample = re.sub(rf"(?<![^\n\t,;])(?:({_QUOTED})|{_OPEN_QUOTE})", r"\1", sample) + "\n"
    sample = re.sub(rf"(?<![^\n\t,;]) *+{_QUOTED}(?=[\n\t,;])", "quoted", sample)
    regularity = {}
    for separator in SEPARATORS:
        rows = list(islice(filter(None, _split(sample, separator)), SAMPLE_ROWS))
        if any(map(is_known_header, rows[:1])):
            return separator
        widths = [len(row) for row in rows]
        usual = Counter(width for width in widths if width > 1).most_common(1)
        if not usual:
            continue
        width, count = usual[0]
        n_rows = len(widths) - min(widths.index(width), MAX_TITLE_ROWS, count)
        if separator == "\t" and sum(width > 1 for width in widths) > n_rows / 2:
            return separator
        # A spreadsheet pads its rows, so a column with gaps still has a separator in each.
        padded = Counter(line.count(separator) for line in sample.split("\n")[:SAMPLE_ROWS] if line)
        if len(padded) == 1:
            count = sum(width > 1 for width in widths)
        regularity[separator] = min(count / n_rows, 1)
    best = max(regularity, key=regularity.__getitem__, default="")
    return best if regularity.get(best, 0) >= 2 / 3 else _ONE_COLUMN


def _split(text: str, separator: str) -> Iterator[Cells]:
    return _split_stream(iter([text]), separator, len(text), "The sample")


def _split_stream(batches: Iterator[str], separator: str, size: int, name: str) -> Iterator[Cells]:
    """Each batch but the last ends with a line, and at least `size` is split at a time."""
    has_quoting = True if separator in ",;" else None  # until the first quotes decide
    held, is_last = "", False
    while not is_last:
        # A long cell doubles the batch, so that reading it again stays linear.
        text, is_last = take(batches, max(min(len(held), MAX_RECORD - len(held)), size))
        text, held = held + text, ""
        if not text.endswith("\n"):
            text += "\n"
        if has_quoting is None and '"' in text:
            has_quoting = _quotes_are_syntax(text, separator, is_cut=not is_last)
        if has_quoting and '"' in text:
            held = text[(yield from _split_quoted(text, separator, may_go_on=not is_last)) :]
            if len(held) > MAX_RECORD:
                raise UserError(
                    "{name} has a quote that is not closed within {limit:,} characters, in the "
                    "row {row!r}. Close it, or save the text as a plain file.",
                    name=name,
                    limit=MAX_RECORD,
                    row=held[:40],
                )
            continue
        for line in text.split("\n")[:-1]:
            row = line.split(separator)
            while row and not row[-1].strip():
                row.pop()
            yield tuple(map(str.strip, row))


def _split_quoted(text: str, separator: str, may_go_on: bool) -> Generator[Cells, None, int]:
    """As `csv` does, except that a quote with no partner is text, and swallows no later rows.

    Returns where it stopped: before a row whose quote the text that follows may close.
    """
    end, unfinished = re.escape(separator), re.compile(f" *+{_OPEN_QUOTE}")
    row, start = [], 0
    for cell in re.finditer(rf"(?: *+{_QUOTED} *+|([^{end}\n]*+))(?:{end}|(\n))", text):
        quoted, plain, ends_row = cell.groups()
        if quoted is not None:
            row.append(trim(quoted.replace('""', '"')))
        elif may_go_on and '"' in plain and unfinished.match(text, cell.start()):
            break
        else:
            row.append(plain.strip())
        if ends_row:
            while row and not row[-1]:
                row.pop()
            yield tuple(row)
            row, start = [], cell.end()
    return start


def _quotes_are_syntax(text: str, separator: str, is_cut: bool) -> bool:
    """Spreadsheets quote the cells of a TSV file. In most other TSV files a quote is text."""
    end = re.escape(separator)
    cell = rf'(?:"(?:[^"]++|"")*+"|[^"{end}\n]*+)'
    cut = f"(?:{_OPEN_QUOTE})?" if is_cut else ""
    if len(separator) > 1 or not re.fullmatch(rf"(?:{cell}[{end}\n])*+{cut}", text):
        return False
    quoted = re.findall(_QUOTED, text)
    spans_rows = any("\n" in cell and separator in cell for cell in quoted)
    if spans_rows and len({line.count(separator) for line in text.split("\n") if line}) == 1:
        return False  # two lone quotes, some rows apart
    needed = all(re.search(rf'["{end}\n,;]', cell) for cell in quoted)
    return needed or len(quoted) >= text.strip().count("\n") + 1
