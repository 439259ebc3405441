"""An Excel workbook -> its sheets, as one table."""

import re
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from typing import Any, NamedTuple

from glassformer.errors import UserError
from glassformer.phrases import Phrase
from glassformer.text.account import Account
from glassformer.text.archives import File, NotText, damaged
from glassformer.text.tables import Cells, Table, as_row, find_header, join_tables

# calamine fills the rectangle around a sheet's cells, at 32 bytes for each place in it.
MAX_EMPTY_CELLS = 1 << 24

_CELL = re.compile(rb"""\sr=["']([A-Za-z]+)(\d{1,12})["'][^>/]*>""")  # one that is not empty
_SHARED_CELL = re.compile(rb"""\st=["']s["'][^>]*>\s*<(?:\w+:)?v>(\d{1,12})""")
_SHARED_STRING = re.compile(rb"<(?:\w+:)?si\b")


class Sheet(NamedTuple):
    name: str
    rows: list[Cells]
    is_hidden: bool


def read_workbook(file: File) -> Iterator[Sheet]:
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        if file.format == "Excel":
            _check_size(file)
        file.seekable.seek(0)
        book = CalamineWorkbook.from_filelike(file.seekable)
        for sheet in book.sheets_metadata:
            if sheet.typ == SheetTypeEnum.WorkSheet:
                values = book.get_sheet_by_name(sheet.name, load_merged_cells=False).to_python()
                rows = [as_row(list(map(_cell, row))) for row in values]
                yield Sheet(sheet.name, rows, sheet.visible != SheetVisibleEnum.Visible)
    except (UserError, MemoryError, KeyboardInterrupt, SystemExit, GeneratorExit):
        raise
    except BaseException as error:  # a panic in Rust is no Exception
        if file.format == "Office":
            raise NotText(
                "{name} is an Office file, but no workbook that can be read. It may be locked, or "
                "a Word document. Save it as .xlsx with no password, or as plain text.",
                name=file.name,
            ) from error
        raise damaged(file.name, "Excel", error) from error


def join_sheets(
    sheets: Iterable[Sheet], name: str, account: Account, wanted: Collection[str]
) -> Table:
    tables = {}
    for title, rows, is_hidden in sheets:
        if is_hidden:
            account.leave_out(
                Phrase("rows of the hidden sheet {title!r} of {name}", title=title, name=name),
                sum(map(bool, rows)),
            )
        elif any(rows):
            where = Phrase("the sheet {title!r} of {name}", title=title, name=name)
            tables[title] = find_header(
                iter(rows), Phrase("An Excel workbook"), where, account, wanted
            )
    return join_tables(tables, Phrase("sheet"), name, account, wanted)


def _cell(value: Any) -> str:
    """As Excel shows it, which keeps every number as a float and every date with a time."""
    if isinstance(value, str):
        return value.replace("\r\n", "\n")
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(value).upper()


def _check_size(file: File) -> None:
    """Refuse what calamine would blow up: a far cell, and a long string that many cells share."""
    members = file.zip.namelist()
    shared = b"".join(file.zip.read(x) for x in members if x.lower().endswith("sharedstrings.xml"))
    sizes = list(map(len, _SHARED_STRING.split(shared)[1:]))
    for member in members:
        if member.lower().endswith(("sharedstrings.xml", ".png", ".jpg", ".jpeg")):
            continue
        n_cells, height, last, held = 0, 0, b"", b""
        with file.zip.open(member) as xml:
            while block := xml.read(1 << 20):
                text, _, held = (held + block).rpartition(b"</")
                held = held[-(1 << 20) :]
                numbers = map(int, _SHARED_CELL.findall(text))
                file.allowance.spend(sum(sizes[n] for n in numbers if n < len(sizes)))
                if cells := _CELL.findall(text):
                    columns, rows = zip(*cells, strict=True)
                    n_cells, height = n_cells + len(cells), max(height, *map(int, set(rows)))
                    last = max(last, *set(columns), key=_column_number)
        if height * _column_number(last) - n_cells > MAX_EMPTY_CELLS:
            raise UserError(
                f"A sheet of {file.name} is nearly empty, but reaches row {height:,} and column "
                f"{last.decode():.9}. Delete the stray cells, or save the sheet as CSV."
            )


def _column_number(letters: bytes) -> int:
    return sum((letter - 64) * 26**place for place, letter in enumerate(letters.upper()[:9][::-1]))
