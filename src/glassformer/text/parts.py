"""A file, a pipe, a folder or a zip -> named parts, each running text or a stream of records."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from glassformer.errors import UserError
from glassformer.phrases import Phrase, first_few
from glassformer.text.account import Account
from glassformer.text.archives import File, NotText, is_hidden
from glassformer.text.delimited import read_table
from glassformer.text.files import (
    TABLE_SUFFIXES,
    decode,
    has_suffix,
    join_text,
    limit_size,
    refuse_binary,
)
from glassformer.text.parquet import read_parquet
from glassformer.text.records import holds_json, read_records
from glassformer.text.tables import Table, records_as_table, rows_as_records
from glassformer.text.tmx import holds_tmx, read_tmx, tabulate_units
from glassformer.text.workbooks import join_sheets, read_workbook

MAX_NAMES = 8  # of the files that are skipped for one reason

# A folder with one of these is a model or a run, perhaps the very one that is reading.
_MODEL_MARKS = ("model.safetensors", "checkpoint/request.json")


@dataclass
class Content:
    form: str  # "text", "JSON", "Parquet", "Excel" or "TMX"
    items: Iterator[Any]  # chunks of text, records, or a workbook's sheets
    account: Account
    is_text: bool = False  # running text, and no table by its suffix
    first_line: str = ""


class Part:
    """One file. A look at it uses nothing up, and any use raises UserError if it is unreadable."""

    def __init__(
        self, name: str, open_file: Callable[[], File], encoding: str | None, in_folder: bool
    ) -> None:
        self.name, self.encoding, self.in_folder = name, encoding, in_folder
        self._open_file = open_file
        self._content: Content | None = None
        self._error: UserError | None = None
        self.convert: Callable[[Iterator[Any]], Iterator[Any]] = iter  # of the records in `read`

    def is_text(self, field: str | None = None) -> bool:
        """Whether it is running text. A table is known by its suffix, or as it names `field`."""
        content = self.open()
        if not (content.is_text and field) or self.in_folder:
            return content.is_text
        cells = re.split('[\t,;|"]', content.first_line.lower())
        return field.strip().lower() not in map(str.strip, cells)

    def peek(self, n: int = 5) -> list[Any]:
        """The first records, or none if the part is running text. A table's rows are dicts."""
        seen: list[Any] = []
        try:
            content = self.open()
            if self.is_text():
                return []
            rest = content.items
            content.items = chain(seen, rest)
            look = self._records(content.form, _keeping(rest, seen), None, Account())
            return list(islice(look, n))
        except UserError as error:
            self._error = error  # the stream is spent, and must not pass for a shorter one
            raise
        finally:
            if self.in_folder:  # a folder may have more files than can be open at once
                self._content = self._error = None

    def read(self, account: Account, field: str | None = None) -> Iterator[Any]:
        """All the records, or the text in chunks. `account` is complete once they are used up."""
        is_text = self.is_text(field)
        content, self._content = self.open(), None
        items = content.items
        if not is_text:
            items = self.convert(self._records(content.form, items, field, account))
        yield from items
        account.add(content.account)

    def table(self, account: Account, wanted: Collection[str] = ()) -> Table:
        """All of it in memory, as a table of two or more columns, whatever its suffix."""
        content, self._content = self.open(), None
        if content.form in ("JSON", "Parquet"):
            form = Phrase("{form} records", form=content.form)
            table = records_as_table(content.items, form, self.name, account, wanted)
        elif content.form == "text":
            text = join_text(content.items, self.name)
            table = read_table([text], self.name, account, wanted, min_columns=2)
        else:
            table = self._table(content.form, content.items, wanted, account)
        account.add(content.account)
        return table

    def _records(
        self, form: str, items: Iterator[Any], field: str | None, account: Account
    ) -> Iterator[Any]:
        if form in ("JSON", "Parquet"):
            return items
        table = self._table(form, items, [field.strip().lower()] if field else [], account)
        return rows_as_records(table, self.name, account)

    def _table(
        self, form: str, items: Iterator[Any], wanted: Collection[str], account: Account
    ) -> Table:
        if form == "text":
            return read_table(items, self.name, account, wanted)
        if form == "TMX":
            return tabulate_units(items, self.name, account)
        return join_sheets(items, self.name, account, wanted)

    def open(self) -> Content:
        """The content, which stays open until it is read."""
        if self._error:
            raise self._error
        if not self._content:
            try:
                self._content = self._look_into(self._open_file(), Account())
            except UserError as error:
                self._error = error
                raise
        return self._content

    def _look_into(self, file: File, account: Account) -> Content:
        if file.format == "Parquet":
            return Content("Parquet", read_parquet(file), account)
        if file.format in ("Excel", "Office"):
            return Content("Excel", read_workbook(file), account)
        if file.format:
            raise NotText("{name} is a zip. Give it by its own name.", name=self.name)
        if self.in_folder and self.encoding:
            refuse_binary(file)
        rest = decode(file, self.encoding, account.note)
        opening = next(rest, "")
        chunks = chain([opening], rest)
        # In a folder, only the name can make a file JSON.
        if holds_json(self.name, "" if self.in_folder else opening):
            return Content("JSON", read_records(chunks, self.name, account), account)
        if holds_tmx(opening):
            units = read_tmx(limit_size(chunks, self.name), self.name, account)
            return Content("TMX", units, account)
        is_text = not has_suffix(self.name, TABLE_SUFFIXES)
        return Content("text", chunks, account, is_text, opening[:10_000].partition("\n")[0])


class Source:
    """What one path holds. The readers take it in the path's place, after any look at its parts.

    A zip is a folder, unless it holds only one file.
    """

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = Path(path)
        self.skipped: dict[str, list[str]] = defaultdict(list)
        self.is_folder = os.path.isdir(path)  # noqa: PTH112 (it takes any name)
        if self.is_folder:
            files = self._list_folder()
        elif (file := File.open(self.path)).format == "zip":
            files = self._list_zip(lambda: file)
            self.is_folder = len(files) != 1
        else:
            files = {str(path): partial(_reopen, [file], self.path)}
        self._parts = {name: Part(name, x, encoding, self.is_folder) for name, x in files.items()}

    @property
    def parts(self) -> list[Part]:
        return list(self._parts.values())

    def skip(self, part: Part, why: str) -> None:
        """Take a part out of `parts`. `why` follows "as": "binary", "not conversations"."""
        self._parts.pop(part.name, None)
        self.skipped[why].append(part.name)

    def short_name(self, name: str) -> str:
        return os.path.relpath(name, self.path)

    def report(self, account: Account) -> None:
        """Name and count the skipped files. `read_corpus` and `read_pairs` do so themselves."""
        for why, paths in self.skipped.items():
            names = first_few(list(map(self.short_name, paths)), MAX_NAMES)
            account.leave_out(
                Phrase("files in {path}, as {why} ({names})", path=self.path, why=why, names=names),
                len(paths),
            )

    def _list_folder(self) -> dict[str, Callable[[], File]]:
        paths, skipped = list_files(self.path)
        self.skipped |= {why: list(map(str, left_out)) for why, left_out in skipped.items()}
        files: dict[str, Callable[[], File]] = {}
        open_zip = lru_cache(maxsize=1)(File.open)  # only one of them is open at a time
        for path in paths:
            files[str(path)] = partial(File.open, path)
            # Programs and weights are zips too, so in a folder it takes the suffix as well.
            if path.suffix.lower() == ".zip":
                with suppress(UserError):  # its part raises it again, and is skipped
                    if open_zip(path).format == "zip":
                        files |= self._list_zip(partial(open_zip, path))
                        del files[str(path)]
        return files

    def _list_zip(self, open_zip: Callable[[], File]) -> dict[str, Callable[[], File]]:
        def open_member(member: str) -> File:
            return open_zip().open_member(member)

        files: dict[str, Callable[[], File]] = {}
        for member in open_zip().members():
            name = f"{open_zip().name}/{member}"
            if is_hidden(member):
                self.skipped[Phrase("hidden")].append(name)
            else:
                files[name] = partial(open_member, member)
        return files


def _keeping(items: Iterator[Any], seen: list[Any]) -> Iterator[Any]:
    for item in items:
        seen.append(item)
        yield item


def _reopen(opened: list[File], path: Path) -> File:
    """The file that is open already, which a pipe needs, and after that a new one."""
    return opened.pop() if opened else File.open(path)


def as_source(given: Path | Source, encoding: str | None) -> Source:
    return given if isinstance(given, Source) else Source(given, encoding)


def list_files(folder: Path) -> tuple[list[Path], dict[str, list[Path]]]:
    """The files under a folder, in an order that all systems agree on, and by kind what is not."""
    files, seen = [], set()
    skipped: dict[str, list[Path]] = defaultdict(list)
    for parent, folders, names in os.walk(folder, followlinks=True):
        seen.add(Path(parent).resolve())
        paths = [Path(parent, name) for name in sorted(folders + names)]
        folders.clear()
        for path in paths:
            if is_hidden(path.name):
                skipped[Phrase("hidden")].append(path)
            elif path.is_file():
                files.append(path)
            elif any(os.path.exists(path / mark) for mark in _MODEL_MARKS):  # noqa: PTH110
                skipped[Phrase("a model")].append(path)
            elif path.is_dir() and path.resolve() not in seen:
                folders.append(path.name)
    return files, skipped
