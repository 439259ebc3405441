"""Files and folders -> a stream of documents, in pieces that can be encoded one at a time."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple

from glassformer.errors import UserError
from glassformer.phrases import Joined, Phrase
from glassformer.text.account import Account
from glassformer.text.archives import NotText
from glassformer.text.documents import read_documents
from glassformer.text.parts import Part, Source, as_source

PIECE = 1 << 16  # characters; a piece is at most twice as long
MAX_REMARKS = 10  # on the files of one folder
END_OF_TEXT = "<|endoftext|>"

_REACH = 64  # characters on each side of an end token that show what it is
_QUOTES = "\"'`“”‘’«»「」"
_WORD_BEFORE = re.compile(rf"(?:\S +|[{_QUOTES}(])\Z")
_WORD_AFTER = re.compile(rf" +\S|[{_QUOTES}).,;:]")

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
    account, ends = account or Account(), _Ends(end_tokens)
    for path in paths:
        source = as_source(path, encoding)
        if source.is_folder:
            yield from _read_folder(source, field, ends, account)
        else:
            (part,) = source.parts
            is_text = part.is_text(field)
            pieces = _read_part(part, field, ends, account)
            if not (first := next(pieces, None)):
                if is_text:
                    raise UserError("{name} is empty.", name=source.path)
                raise UserError("{path} is empty: it has no records.", path=source.path)
            yield first
            yield from pieces
        source.report(account)
    ends.report(account)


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


class _Ends:
    """Cuts text into documents at the name of an end token, unless a sentence mentions it."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = sorted({END_OF_TEXT, *filter(str.strip, tokens)}, key=len, reverse=True)
        pattern = re.compile("|".join(map(re.escape, self.tokens)))
        self.find, self.occur_in = pattern.finditer, pattern.search
        self.n_ends: Counter[str] = Counter()
        self.n_mentions: Counter[str] = Counter()

    def split(self, chunks: Iterable[str]) -> Iterator[Piece]:
        for is_end, texts in groupby(self._mark(chunks), lambda text: text is None):
            if not is_end:
                yield from cut_document(filter(None, texts))

    def report(self, account: Account) -> None:
        for token, count in self.n_ends.items():
            account.note(
                Phrase("Documents that {token} ends: {count:,}.", token=token, count=count)
            )
        for token, count in self.n_mentions.items():
            account.note(
                Phrase(
                    "Places where {token} is a word in a sentence, and is text: {count:,}.",
                    token=token,
                    count=count,
                )
            )

    def _mark(self, chunks: Iterable[str]) -> Iterator[str | None]:
        """The text, with None for each end. `text[:start]` is already given, and is context."""
        text, start = "", 0
        for chunk in chain(chunks, [None]):
            text += chunk or ""
            known = len(text) if chunk is None else len(text) - _REACH - len(self.tokens[0])
            for found in self.find(text, start):
                at, end = found.span()
                if at >= known:
                    break
                before, after = text[max(0, at - _REACH) : at], text[end : end + _REACH]
                if _WORD_AFTER.match(after) and _WORD_BEFORE.search(before):
                    self.n_mentions[found[0]] += 1
                    yield text[start:end]
                    start = end
                else:
                    self.n_ends[found[0]] += 1
                    yield from (text[start:at].rstrip(" ").removesuffix("\n"), None)
                    start = end + len(after) - len(after.lstrip(" ").removeprefix("\n"))
            # The line break before an end that is yet to be seen must not be given out.
            if (given := known if chunk is None else known - _REACH) > start:
                yield text[start:given]
                start = given
            kept = max(0, start - _REACH)
            text, start = text[kept:], start - kept


def _read_folder(
    source: Source, field: str | None, ends: _Ends, account: Account
) -> Iterator[Piece]:
    found_text, problem, remarks = False, "", Account()
    for part in source.parts:
        own = Account()
        pieces = _read_part(part, field, ends, own)
        try:
            first = next(pieces, None)
        except NotText:
            source.skip(part, Phrase("binary"))
            continue
        except UserError as error:
            source.skip(part, Phrase("unusable"))
            problem = problem or str(error)
            continue
        if first and "\0" in first.text:  # a program can pass for UTF-16
            source.skip(part, Phrase("binary"))
            continue
        if first:
            found_text = True
            yield from chain([first], pieces)
        remarks.add(own)
    if not found_text:
        raise UserError(Joined(" ", [Phrase("{path} has no text.", path=source.path), problem]))
    if (n_more := len(remarks.notes) - MAX_REMARKS) > 0:
        more = Phrase(
            "Further notes on the files in {path}, not shown: {n_more:,}.",
            path=source.path,
            n_more=n_more,
        )
        remarks.notes[MAX_REMARKS:] = [more]
    account.add(remarks)
    if problem:
        account.note(
            Phrase("Why a file in {path} is unusable: {problem}", path=source.path, problem=problem)
        )


def _read_part(part: Part, field: str | None, ends: _Ends, account: Account) -> Iterator[Piece]:
    if part.is_text(field):
        yield from ends.split(part.read(account))
        return
    records = part.read(account, field)
    for text in read_documents(records, field, part.name, part.in_folder, account):
        if len(text) > 2 * PIECE or ends.occur_in(text):
            yield from ends.split([text])
        else:
            yield Piece(text, True)
