"""Tokens in, logits out: keeps track of rows, and hands their tokens to the programs."""

import os
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import add, sub

import numpy as np
from numpy.typing import NDArray

from glassformer.abandoning import stop_if_abandoned
from glassformer.config.model import ModelConfig
from glassformer.decode.fast.layout import SPARE_ROWS, OpKind, Token
from glassformer.decode.fast.program import Program, make_programs
from glassformer.decode.fast.steps import RecordedStep
from glassformer.decode.fast.threads import side_by_side
from glassformer.decode.fast.workspace import Workspace
from glassformer.decode.guessing import GuessingState
from glassformer.decode.state import Logits, Rows, check_rows
from glassformer.errors import UserError

CHUNK = 256  # tokens in one pass, which bounds the buffers and keeps them in the CPU's caches
SCORED_TOGETHER = 32  # tokens, each of which has a whole vocabulary of logits
FEWEST_PRODUCTS_TO_GUESS = 2**22  # for a token. With fewer, looking for guesses costs too much
NO_GUESSING = "GLASSFORMER_NO_GUESSING"  # it changes only the speed, so this is for timings

Ints = NDArray[np.int64]
# Tokens are described to the kernels in an array with a column for each field of `Token`.
_FIELDS = range(len(Token._fields_))
ID, POSITION, LENGTH, SLOTS, N_SEEN, SOURCE_SLOTS, N_SOURCE_SEEN = _FIELDS


class FastEngine:
    map = staticmethod(side_by_side)

    def __init__(self, config: ModelConfig, steps: list[RecordedStep]) -> None:
        self.config, self.programs = config, make_programs(steps)
        work = self.programs["target"].products + self.programs["head"].products
        self.guesses = work >= FEWEST_PRODUCTS_TO_GUESS

    def start(self, n_rows: int, sources: Rows | None = None) -> "FastState | GuessingState":
        state = FastState(self, n_rows, sources)
        if n_rows > 1 or not self.guesses or os.environ.get(NO_GUESSING):
            return state
        # A source may be quoted too, if its ids mean the same as the target's.
        return GuessingState(
            state, sources[0] if sources and not self.config.source_vocab_size else ()
        )

    def logits_along(self, ids: Sequence[int]) -> Iterator[Logits]:
        """What follows each token, (V,), as if they were fed one by one."""
        state = FastState(self, 1, None)
        while (start := state.lengths[0]) < len(ids):
            tokens = ids[start : start + max(1, min(state.room(), SCORED_TOGETHER))]
            yield (state.feed_ahead(tokens) if len(tokens) > 1 else state.feed([tokens]))[0]
            yield from (state.next_logits()[0] for _ in tokens[1:])


class FastState:
    """All rows share one cache, to which tokens are only ever added.

    A row is a list of slots in that cache, so reordering or repeating rows moves no keys.
    """

    def __init__(self, engine: FastEngine, n_rows: int, sources: Rows | None) -> None:
        self.config = config = engine.config
        if (sources is not None) != config.has_encoder or (sources and len(sources) != n_rows):
            raise UserError("A model with an encoder takes one source for each row, others none.")
        self.decoder = Workspace(engine.programs["target"])
        self.head = Workspace(engine.programs["head"])
        self.rankers: dict[int, Workspace] = {}
        self.newest = slice(None)  # the rows of the head's result that were handed out last
        self.lengths, self.expected_length = [0] * n_rows, 0
        self.ids: list[int] = []  # of each slot, if rows may have to be read again
        self.short_lengths = [each.original_context for each in config.scalings_by_length]
        self.rows = np.zeros((n_rows, len(_FIELDS)), np.int64)  # what a row's tokens have in common
        self._set_slots(np.zeros((n_rows, 0), np.int64))
        if sources is not None:
            self._encode(Workspace(engine.programs["source"]), sources)

    def feed(self, tokens: Rows) -> Logits:
        records, counts = self._admit(tokens)
        if len(records) == len(tokens):
            self.decoder.run(records)
            hidden = self.decoder.result
        else:  # only each row's last token goes on to the head
            hidden = np.zeros((len(tokens) + SPARE_ROWS, self.head.program.widths[0]), np.float32)
            lasts = np.cumsum(counts) - 1
            for start in range(0, len(records), CHUNK):
                stop_if_abandoned()
                rows = np.flatnonzero((start <= lasts) & (lasts < start + CHUNK))
                self.decoder.run(records[start : start + CHUNK])
                hidden[rows] = self.decoder.result[lasts[rows] - start]
        self.head.run(hidden[: len(tokens)])
        self.newest = slice(None)
        return self.head.result  # (B, V)

    def feed_ahead(self, tokens: Sequence[int]) -> Logits:
        """For a lone row. The logits are the first token's, and `next_logits` gives the others'."""
        self.decoder.run(self._admit([tokens])[0])
        self.head.run(self.decoder.result)
        self.newest = slice(0, 1)
        return self.head.result[self.newest]

    def next_logits(self) -> Logits:
        self.newest = slice(self.newest.stop, self.newest.stop + 1)
        return self.head.result[self.newest]

    def room(self) -> int:
        """For tokens of a lone row, before the context ends or RoPE's speeds change."""
        ends = (n for n in self.short_lengths if n >= self.lengths[0])
        return min([self.config.context, *ends]) - self.lengths[0]

    def forget(self, n: int) -> None:
        """A lone row's last tokens."""
        self.lengths[0] -= n
        self.decoder.n_slots -= n
        del self.ids[-n:]

    def select(self, rows: Sequence[int]) -> None:
        self.lengths, index = [self.lengths[row] for row in rows], np.array(rows, np.int64)
        self.rows = self.rows[index]
        self._set_slots(self.slots[index])

    def likeliest(self, count: int) -> tuple[Logits, Ints]:
        """Of the last feed, best first: log-probabilities and ids, each (B, count)."""
        if count not in self.rankers:
            logits = RecordedStep(None, "head", self.config.vocab_size)
            rank = RecordedStep(
                OpKind.LIKELIEST, "head", 2 * count + 1, (logits,), {"depth": logits.width}
            )
            self.rankers[count] = Workspace(Program([logits, rank], {}))
        self.rankers[count].run(self.head.result[self.newest])
        found = self.rankers[count].result
        values, ids, totals = found[:, :count], found[:, count:-1], found[:, -1:]
        return values - values[:, :1] - np.log(totals), ids.astype(np.int64)

    def _set_slots(self, slots: Ints) -> None:
        self.slots = np.ascontiguousarray(slots)  # (B, room)
        self.numbers = np.arange(len(slots))
        self.rows[:, SLOTS] = self.slots.ctypes.data + self.numbers * self.slots.strides[0]

    def _admit(self, tokens: Rows) -> tuple[Ints, list[int]]:
        """Give each new token a slot, and describe it to the kernels. Also, each row's count."""
        counts = list(map(len, tokens))
        lengths = list(map(add, self.lengths, counts))
        if len(tokens) != len(self.lengths):
            raise ValueError(f"There are {len(self.lengths)} rows, not {len(tokens)}.")
        longest, context = max(lengths), self.config.context
        ids = check_rows(tokens, self.config.vocab_size, longest, context)
        if self.short_lengths:
            tokens = [self._unread(row, new) for row, new in enumerate(tokens)]
            ids, counts = list(chain.from_iterable(tokens)), list(map(len, tokens))
            self.lengths = list(map(sub, lengths, counts))
            self.ids += ids
            self.rows[:, LENGTH] = lengths
        if longest > self.slots.shape[1]:
            more = np.zeros((len(tokens), longest + 32), np.int64)
            self._set_slots(np.concatenate([self.slots, more], axis=1))
            self.decoder.program.reach(self.slots.shape[1], context)
        if len(ids) == len(tokens):
            rows, positions = self.numbers, np.array(self.lengths)
        else:
            rows, positions = self.numbers.repeat(counts), _positions(self.lengths, lengths)
        self.lengths = lengths
        first = self.decoder.take_slots(len(ids), len(tokens) * self.expected_length)
        self.slots[rows, positions] = np.arange(first, first + len(ids))
        records = self.rows.take(rows, axis=0)
        records[:, ID], records[:, POSITION], records[:, N_SEEN] = ids, positions, positions + 1
        return records, counts

    def _unread(self, row: int, new: Sequence[int]) -> Sequence[int]:
        """The new ids, or the whole row if it outgrows a length at which RoPE's speeds change."""
        length = self.lengths[row]
        if any(length <= short < length + len(new) for short in self.short_lengths):
            return [*(self.ids[slot] for slot in self.slots[row, :length]), *new]
        return new

    def _encode(self, encoder: Workspace, sources: Rows) -> None:
        config, counts = self.config, list(map(len, sources))
        vocab_size = config.source_vocab_size or config.vocab_size
        ids = check_rows(sources, vocab_size, max(counts), config.context)
        encoder.program.reach(max(counts), config.context)
        encoder.take_slots(len(ids), expected=len(ids))
        self.expected_length = max(counts) + 8  # as of a translation
        encoder.reserve(min(len(ids), CHUNK + max(counts)))
        self.source_slots, ends = np.arange(len(ids), dtype=np.int64), np.cumsum(counts)
        self.rows[:, SOURCE_SLOTS] = self.source_slots.ctypes.data + 8 * (ends - counts)
        self.rows[:, N_SOURCE_SEEN] = self.rows[:, LENGTH] = counts

        records = self.rows.repeat(counts, axis=0)
        records[:, ID], records[:, POSITION] = ids, _positions([0] * len(counts), counts)
        records[:, [SLOTS, N_SEEN]] = records[:, [SOURCE_SLOTS, N_SOURCE_SEEN]]
        start = 0
        for end in ends.tolist():  # a source is never split, since its tokens all see one another
            if end - start >= CHUNK or end == len(ids):
                encoder.run(records[start:end])
                start = end
        self.decoder.read_from(encoder)


def _positions(starts: list[int], ends: list[int]) -> Ints:
    return np.fromiter(chain.from_iterable(map(range, starts, ends)), np.int64)
