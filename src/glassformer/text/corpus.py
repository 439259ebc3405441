"""Files and folders -> a stream of documents, in pieces that can be encoded one at a time."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from glassformer.errors import UserError, unknown_name
from glassformer.text.account import Account
from glassformer.text.files import (
    NotText,
    read_chunks,
)
from glassformer.text.parts import Part, Source, as_source
from glassformer.text.records import fields_of, text_of

PIECE = 1 << 16  # characters; a piece is at most twice as long
SAMPLE_RECORDS = 200  # the text field is chosen from these
MAX_REMARKS = 10  # on the files of one folder
TEXT_FIELDS = ("text", "content", "body", "paragraphs", "article", "story", "document", "code")

# Places where byte-level tokenizers start a new word whatever stands around them, best first.
# Each pattern opens with the character to find, which is far faster than opening with a look back.
_CUTS = (
    (re.compile(r" (?<=\S )"), re.Match.start),
    (re.compile(r"\n(?<=\S\n)(?=\S)"), re.Match.end),
    (re.compile(r"[\t\n!-/:-@，。、！？；：](?<=[^\W_].)", re.DOTALL), re.Match.start),
)


class Piece(NamedTuple):
    text: str
    ends_document: bool


def read_corpus(
    paths: Sequence[Path | Source],
    encoding: str | None = None,
    field: str | None = None,
    account: Account | None = None,
    end_tokens: Sequence[str] = (),
) -> Iterator[Piece]:
    """A plain file is one document, and so is each record. `account` is whole at the end.

    `end_tokens` are names that end a document in running text, besides <|endoftext|>.
    """
    account = account or Account()
    for path in paths:
        source = as_source(path, encoding)
        if source.is_folder:
            yield from _read_folder(source, field, account)
            continue
        pieces = _read_part(source.parts[0], field, account)
        if not (first := next(pieces, None)):
            raise UserError(f"{source.path} is empty.")
        yield first
        yield from pieces


def cut_document(chunks: Iterable[str]) -> Iterator[Piece]:
    """Pieces whose tokens, joined, are the tokens of the whole text."""
    text, n_pieces = "", 0
    for chunk in chunks:
        text, start = text + chunk, 0
        while len(text) - start > 2 * PIECE:
            end = _find_cut(text, start + PIECE, start + 2 * PIECE)
            yield Piece(text[start:end], ends_document=False)
            start, n_pieces = end, n_pieces + 1
        text = text[start:]
    if n_pieces or text.strip():
        yield Piece(text, ends_document=True)


def _find_cut(text: str, earliest: int, latest: int) -> int:
    for pattern, side in _CUTS:
        if found := pattern.search(text, earliest, latest):
            return side(found)
    return latest


def _read_folder(source: Source, field: str | None, account: Account) -> Iterator[Piece]:
    found_text, problem, remarks = False, "", Account()
    for part in source.parts:
        pieces = _read_part(part, field, remarks)
        try:
            if part.encoding:
                _refuse_binary(Path(part.name))
            first = next(pieces, None)
        except UserError as error:
            is_binary = isinstance(error, NotText)
            source.skip(part, "binary" if is_binary else "unusable")
            problem = problem or ("" if is_binary else str(error))
            continue
        if first and "\0" in first.text:  # a program can pass for UTF-16
            source.skip(part, "binary")
        elif first:
            found_text = True
            yield from chain([first], pieces)
    if not found_text:
        raise UserError(f"The folder {source.path} has no text. {problem}".strip())
    if (n_more := len(remarks.notes) - MAX_REMARKS) > 0:
        more = f"Further notes on the files in {source.path}, not shown: {n_more:,}."
        remarks.notes[MAX_REMARKS:] = [more]
    account.add(remarks)
    source.report(account)


def _refuse_binary(path: Path) -> None:
    """Naming an encoding does not make the pictures in a folder text."""
    try:
        next(read_chunks(path), "")
    except UserError as error:
        if isinstance(error, NotText):
            raise


def _read_part(part: Part, field: str | None, account: Account) -> Iterator[Piece]:
    if part.open().is_text:
        yield from cut_document(part.read(account))
        return
    path, in_folder, note = Path(part.name), part.in_folder, account.note
    records = map(fields_of, part.read(account))
    if not (sample := _take_sample(records)):
        return
    sizes = _text_sizes(sample)
    # One object among other files is far more often a settings file than a document.
    may_guess = not in_folder or len(sample) > 1
    chosen = _choose_field(sizes, field, path, may_guess)
    if not field and not in_folder and len(sizes) > 1:
        note(f"Reading the field {chosen!r} of {path}. --field chooses another.")
    n_without = 0
    for record in chain(sample, records):
        text = text_of(record.get(chosen)) or ""
        n_without += not text.strip()
        yield from cut_document([text])
    account.leave_out(f"records with no valid text in {chosen!r}", n_without)


def _take_sample(records: Iterator[dict[str, Any]]) -> list[dict[str, Any]]:
    """The first records; fewer of them if they are long."""
    sample, size = [], 0
    for record in records:
        sample.append(record)
        size += _text_sizes([record]).total()
        if len(sample) == SAMPLE_RECORDS or size > SAMPLE_RECORDS * PIECE:
            break
    return sample


def _text_sizes(records: list[dict[str, Any]]) -> Counter[str]:
    """The bytes of text in each field that has any."""
    sizes: Counter[str] = Counter()
    for record in records:
        for name, value in record.items():
            if text := (text_of(value) or "").strip():
                sizes[name] += len(text.encode())
    return sizes


def _choose_field(sizes: Counter[str], field: str | None, path: Path, may_guess: bool) -> str:
    if not sizes:
        raise UserError(f"The records of {path} have no field that holds text.")
    if field:
        if field.strip().lower() not in sizes:
            raise unknown_name(f"text field of {path}:", field, sizes)
        return field.strip().lower()
    if "text" in sizes:
        return "text"
    (largest, most), *others = sizes.most_common()
    rivals = [size for name, size in others if not re.search(r"(\b|_)(uu)?(id|url)$", name)]
    dominant = 3 * max(rivals, default=0) <= most
    if largest.rpartition(".")[2] in TEXT_FIELDS or (may_guess and dominant):
        return largest
    names = ", ".join(name for name, _ in sizes.most_common(8))
    raise UserError(
        f"It is not clear which field of {path} is the text: {names}. "
        "Use --field, or --pairs for sources and targets."
    )
