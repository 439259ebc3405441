"""A file, a pipe, a folder or a zip -> named parts, each running text or a stream of records."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from glassformer.text.account import Account
from glassformer.text.files import JSON_SUFFIXES, has_suffix, read_chunks
from glassformer.text.records import holds_json, read_records

# A folder with one of these is a model or a run, perhaps the very one that is reading.
_MODEL_MARKS = ("model.safetensors", "checkpoint/request.json")


@dataclass
class Content:
    items: Iterator[Any]  # records, or chunks of running text
    is_text: bool = False
    account: Account = field(default_factory=Account)


class Part:
    """One file. A look at it uses nothing up, and any use raises UserError if it is unreadable."""

    def __init__(self, path: Path, encoding: str | None, in_folder: bool) -> None:
        self.name, self.encoding, self.in_folder = str(path), encoding, in_folder
        self._content: Content | None = None

    def peek(self, n: int = 5) -> list[Any]:
        """The first records, or none if the part is running text. A table's rows are dicts."""
        content = self.open()
        first = [] if content.is_text else list(islice(content.items, n))
        content.items = chain(first, content.items)
        if self.in_folder:  # a folder may have more files than can be open at once
            self._content = None
        return first

    def read(self, account: Account) -> Iterator[Any]:
        """All the records, or the text in chunks. `account` is complete once they are used up."""
        content, self._content = self.open(), None
        yield from content.items
        account.add(content.account)

    def open(self) -> Content:
        if not self._content:
            path, account = Path(self.name), Account()
            rest = read_chunks(path, self.encoding, account.note)
            opening = next(rest, "")
            chunks = chain([opening], rest)
            if has_suffix(path, JSON_SUFFIXES) if self.in_folder else holds_json(path, opening):
                self._content = Content(read_records(chunks, self.name), False, account)
            else:
                self._content = Content(chunks, True, account)
        return self._content


class Source:
    """What one path holds. The readers take it in the path's place, after any look at its parts."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = Path(path)
        self.is_folder = self.path.is_dir()
        files, skipped = list_files(self.path) if self.is_folder else ([self.path], {})
        self.parts = [Part(file, encoding, self.is_folder) for file in files]
        self.skipped = defaultdict(list, {why: list(map(str, x)) for why, x in skipped.items()})

    def skip(self, part: Part, why: str) -> None:
        """Take a part out of `parts`. `why` follows "as": "binary", "not conversations"."""
        self.parts = [other for other in self.parts if other is not part]
        self.skipped[why].append(part.name)

    def report(self, account: Account) -> None:
        """Name and count the skipped files. `read_corpus` and `read_pairs` do so themselves."""
        for why, paths in self.skipped.items():
            names = ", ".join(os.path.relpath(path, self.path) for path in paths[:3])
            more = f" and {len(paths) - 3:,} more" if len(paths) > 3 else ""
            account.leave_out(f"files in {self.path}, as {why} ({names}{more})", len(paths))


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
            if path.name.startswith(".") or path.name == "__pycache__":
                skipped["hidden"].append(path)
            elif path.is_file():
                files.append(path)
            elif any(os.path.exists(path / mark) for mark in _MODEL_MARKS):  # noqa: PTH110
                skipped["a model"].append(path)
            elif path.is_dir() and path.resolve() not in seen:
                folders.append(path.name)
    return files, skipped
