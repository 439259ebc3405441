"""Running text on its way to tokens: spooled, sampled, split and tokenized, all as streams."""

import hashlib
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from pathlib import Path

from glassformer.phrases import Phrase
from glassformer.text.corpus import Piece
from glassformer.text.tokenizer import Tokenizer
from glassformer.training.contents import require_enough_text
from glassformer.training.events import Listener, Note, Preparing
from glassformer.training.tasks.text import TextTask
from glassformer.training.token_store import TokenStore

DOCUMENT_END = b"\xff"  # a byte that UTF-8 never uses
_BLOCK = 2**15
_N_HELD_OUT_SPANS = 16

Span = tuple[int, int]


class Spool:
    """Clean text in a temporary file, so that the user's files are read once."""

    def __init__(self, pieces: Iterable[Piece], folder: Path, listen: Listener) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - lives as long as self
        self._cuts, self.size, self.n_documents = array("q", [0]), 0, 0
        digest = hashlib.sha256()
        for piece in pieces:
            content = piece.text.encode() + DOCUMENT_END * piece.ends_document
            digest.update(content)
            self.size += self._file.write(content)
            self.n_documents += piece.ends_document
            if self.size - self._cuts[-1] >= _BLOCK:
                self._cuts.append(self.size)
                listen(Preparing(Phrase("Reading"), self.size))
        self.digest = digest.hexdigest()

    def read(self, span: Span) -> bytes:
        self._file.seek(span[0])
        return self._file.read(span[1] - span[0])

    def documents(self, span: Span) -> list[str]:
        """The span's text, divided where documents end."""
        return [part.decode() for part in self.read(span).split(DOCUMENT_END)]

    def border_near(self, position: int, reach: int) -> int:
        """The first start of a document, else of a line, a word or a character, within reach."""
        ahead = self.read((position, position + max(4, reach)))
        for mark, skip in ((DOCUMENT_END, 1), (b"\n", 1), (b" ", 0)):
            if mark in ahead:
                return position + ahead.index(mark) + skip
        return position + next((i for i, byte in enumerate(ahead) if byte >> 6 != 2), len(ahead))

    def spans(self, without: Iterable[Span] = ()) -> list[Span]:
        """The whole text in blocks, less these spans."""
        holes = list(without)
        cuts = sorted({*self._cuts, self.size, *(edge for hole in holes for edge in hole)})
        return [block for block in pairwise(cuts) if not any(a <= block[0] < b for a, b in holes)]


class Corpus:
    """Text to train on, and text to validate on: given, or held out evenly from the rest."""

    task = TextTask()

    def __init__(self, text: Spool, validation: Spool | None, listen: Listener) -> None:
        require_enough_text(text.size - text.n_documents)
        self._text, self._validation, self._listen = text, validation or text, listen
        self._held_out = validation.spans() if validation else _hold_out(text)
        self._training = text.spans(without=[] if validation else self._held_out)
        self.digest = text.digest + (validation.digest if validation else "")
        self.n_bytes = _size(self._training)
        sizes = Phrase(
            "Text: {n:,} {n:document|documents}, with {training:,} bytes to train on and "
            "{validation:,} to validate on.",
            n=text.n_documents,
            training=self.n_bytes,
            validation=_size(self._held_out),
        )
        listen(Note(sizes))

    def sample(self, n_bytes: int) -> Iterator[str]:
        """About this much of the training text, from all over it."""
        for span in _thin(self._training, n_bytes / self.n_bytes):
            yield from self._text.documents(span)

    def encode(self, tokenizer: Tokenizer, token_store: TokenStore, share: float) -> None:
        """Write the tokens of the validation text, and of this share of the training text."""
        training = _thin(self._training, share)
        token_store.write("training.tokens", self._tokens(self._text, training, tokenizer))
        held_out = self._tokens(self._validation, self._held_out, tokenizer)
        token_store.write("validation.tokens", held_out)

    def _tokens(self, spool: Spool, spans: list[Span], tokenizer: Tokenizer) -> Iterator[list[int]]:
        between = between_documents(tokenizer)
        yield [tokenizer.start_id]
        remaining, done, total = iter(spans), 0, _size(spans)
        while group := list(islice(remaining, 32)):
            blocks = [spool.documents(span) for span in group]
            rows = iter(tokenizer.encode_all([text for block in blocks for text in block]))
            for block in blocks:
                for index in range(len(block)):
                    yield between + next(rows) if index else next(rows)
            done += _size(group)
            self._listen(Preparing(Phrase("Tokenizing"), done, total))


def between_documents(tokenizer: Tokenizer) -> list[int]:
    """One document's end and the next one's start, which are often the same token."""
    return list(dict.fromkeys([tokenizer.end_id, tokenizer.start_id]))


def _hold_out(text: Spool) -> list[Span]:
    """3% of the text, but a tenth of a small one and at most 128 KiB, in evenly spaced spans."""
    wanted = min(2**17, max(text.size * 3 // 100, min(2**13, text.size // 10)))
    n_spans = max(1, min(_N_HELD_OUT_SPANS, wanted // 512))
    length = wanted // n_spans
    starts = [
        text.border_near((2 * i + 1) * text.size // (2 * n_spans), length) for i in range(n_spans)
    ]
    return [(start, text.border_near(start + length, length // 2)) for start in starts]


def _thin(spans: list[Span], share: float) -> list[Span]:
    """This share of the spans, evenly spaced, and never none."""
    n_kept = max(1, min(len(spans), round(share * len(spans))))
    return [spans[i * len(spans) // n_kept] for i in range(n_kept)]


def _size(spans: list[Span]) -> int:
    return sum(end - start for start, end in spans)
