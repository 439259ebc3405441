"""Decoding a changed model, with only those shortcuts that give its forward pass's logits.

A user's core may ignore the mask or count on having as many queries as keys, and a module may mix
positions or rows. No look at the code can tell, so the KV cache and the batch are tried out first.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from random import Random
from typing import NamedTuple

import numpy as np
import torch

from glassformer.decode.direct import (
    RowsApart,
    ThroughForward,
    ThroughParts,
    WholeRows,
    forward_logits,
)
from glassformer.decode.eager import EagerState
from glassformer.decode.memory import is_out_of_memory
from glassformer.decode.state import Logits, Rows, State, check_rows, round_up
from glassformer.edits.apply import DOES_NOT_RUN, blaming, evaluating
from glassformer.edits.departures import Departures
from glassformer.edits.probe import ONE_AT_A_TIME
from glassformer.errors import UserError
from glassformer.model.devices import limited_threads, own_random_state, seed_device
from glassformer.model.transformer import Transformer
from glassformer.phrases import Phrase
from glassformer.text.files import Notify

SHORTEST_TRIAL = 16  # tokens
FEW_ROWS = 3


class Trial(NamedTuple):
    kind: type[EagerState]
    n_rows: int
    length: int
    source_length: int  # 0 without an encoder


class Shortcuts(NamedTuple):
    cached: type[EagerState] | None
    batched: bool


class CheckedEngine:
    def __init__(
        self, model: Transformer, changed: Departures, note: Notify, seed: int | None = None
    ) -> None:
        self.model, self.config, self.note = model, model.config, note
        self.random = Random(seed)  # for whatever the model itself draws
        # What no trial has ruled out, the quickest first.
        self.kinds: list[type[EagerState]] = [ThroughParts, ThroughForward]
        if any(not each.path for each in changed):
            self.kinds.remove(ThroughParts)  # a hook on the whole model fires, if only to watch
        self.may_batch = True
        self.passed: set[Trial] = set()

    def start(self, n_rows: int, sources: Rows | None = None) -> "CheckedState":
        return CheckedState(self, n_rows, sources)

    def shortcuts_for(self, rows: Rows, sources: Rows | None) -> Shortcuts:
        """Those that have passed a trial at this size, rounded up to powers of two."""
        row, source = max(rows, key=len), max(sources or [[]], key=len)
        lengths = self._rounded(len(row)), self._rounded(len(source))
        while self.kinds and (fault := self._try(Trial(self.kinds[0], 1, *lengths), row, source)):
            self.kinds.pop(0)
            if not self.kinds:
                self.note(
                    Phrase(
                        "Decoding goes without a KV cache, and reads the whole text again for "
                        "each new token. {fault}.",
                        fault=fault,
                    )
                )
        if not self.kinds:
            return Shortcuts(None, batched=False)
        if self.may_batch and len(rows) > 1:
            # Many rows are tried apart from long ones, which together would cost a whole job.
            shortest = self._rounded(1), self._rounded(len(source[:1]))
            many = Trial(self.kinds[0], max(FEW_ROWS, round_up(len(rows))), *shortest)
            long = Trial(self.kinds[0], FEW_ROWS, *lengths)
            if fault := self._try(many, row, source) or self._try(long, row, source):
                self.may_batch = False
                self.note(
                    Phrase(
                        "Each row is decoded alone, and not in a padded batch. {fault}.",
                        fault=fault,
                    )
                )
        return Shortcuts(self.kinds[0], self.may_batch)

    def _rounded(self, length: int) -> int:
        return length and min(self.config.context, max(SHORTEST_TRIAL, round_up(length)))

    def _try(self, trial: Trial, row: Sequence[int], source: Sequence[int]) -> str | None:
        """What is wrong, if anything is."""
        if trial in self.passed:
            return None
        length = trial.length
        try:
            with running(
                self.model,
                seed=0,
                what=Phrase("A trial of it at {length:,} tokens failed", length=length),
            ):
                agrees = _agrees(self.model, trial, row, source)
        except UserError as error:  # the job itself may still run
            return fault[:-1] if (fault := str(error)).endswith(".") else fault
        except (MemoryError, RuntimeError):
            return Phrase("A trial of it at {length:,} tokens ran out of memory", length=length)
        if not agrees:
            return Phrase(
                "A trial of it at {length:,} tokens gave other logits than the model's forward "
                "pass",
                length=length,
            )
        self.passed.add(trial)
        return None


class CheckedState:
    """When a shortcut fails its trial, the rows are read again by a state that does without it."""

    def __init__(self, engine: CheckedEngine, n_rows: int, sources: Rows | None) -> None:
        self.engine, self.sources = engine, sources
        self.history: list[list[int]] = [[] for _ in range(n_rows)]
        self.shortcuts: Shortcuts | None = None
        self.state: State | None = None

    def feed(self, tokens: Rows) -> Logits:
        engine, config = self.engine, self.engine.config
        history = [[*old, *new] for old, new in zip(self.history, tokens, strict=True)]
        check_rows(tokens, config.vocab_size, max(map(len, history)), config.context)
        with ONE_AT_A_TIME:
            self.history, shortcuts = history, engine.shortcuts_for(history, self.sources)
        with running(engine.model, engine.random.getrandbits(32)):
            if not self.state or shortcuts != self.shortcuts:
                self.state, self.shortcuts, tokens = self._start(shortcuts), shortcuts, history
            return self.state.feed(tokens).copy()  # sampling overwrites it, and a hook may keep it

    def select(self, rows: Sequence[int]) -> None:
        self.history = [self.history[row] for row in rows]
        self.sources = self.sources and [self.sources[row] for row in rows]
        if self.state:
            self.state.select(rows)

    def _start(self, shortcuts: Shortcuts) -> State:
        arguments = self.engine.model, len(self.history), self.sources
        if not shortcuts.cached:
            return WholeRows(*arguments)
        if shortcuts.batched:
            return shortcuts.cached(*arguments)
        return RowsApart(shortcuts.cached, *arguments)


@contextmanager
def running(model: Transformer, seed: int, what: str = DOES_NOT_RUN) -> Iterator[None]:
    """In eval mode. Afterwards the model's modes and the caller's random state are as they were."""
    device = next(model.parameters()).device
    with ONE_AT_A_TIME, limited_threads(), torch.no_grad(), own_random_state(device):
        seed_device(device, seed)
        try:
            with evaluating(model), blaming(what):
                yield
        except UserError as error:
            if error.__cause__ and is_out_of_memory(error.__cause__):
                raise error.__cause__ from None  # the job knows what to lower
            raise


def _agrees(model: Transformer, trial: Trial, row: Sequence[int], source: Sequence[int]) -> bool:
    """Decodes as a job does: a prompt, many tokens at once, and then single ones.

    The first row begins with the job's own tokens, in case an edit waits for one of them.
    """
    config, (kind, n_rows, length, source_length), draw = model.config, trial, Random(0)

    def random_rows(start: Sequence[int], longest: int, most_cut: int, vocab_size: int) -> Rows:
        """The first is the longest, and the second the shortest."""
        cuts = [0, most_cut, *(draw.randint(0, most_cut) for _ in range(n_rows))][:n_rows]
        rows = [draw.choices(range(vocab_size), k=longest - cut) for cut in cuts]
        return [[*start, *rows[0]][:longest], *rows[1:]]

    # A short prompt leaves old keys in the cache, and a long one leaves room for padding.
    n_prompt = max(1, length // (8 if n_rows == 1 else 2))
    rows = random_rows(row, length, n_prompt - 1, config.vocab_size)
    sources = None
    if source_length:
        vocab_size = config.source_vocab_size or config.vocab_size
        sources = random_rows(source, source_length, source_length - 1, vocab_size)

    state = kind(model, n_rows, sources)
    n_unread = sorted({length, length - n_prompt, min(2, length), 1, 0}, reverse=True)
    for before, after in pairwise(n_unread):
        found = state.feed([each[-before : len(each) - after] for each in rows])
        # Each comparison costs a whole pass, so only the last steps and a few rows have one.
        for index in range(min(n_rows, FEW_ROWS) if after == 0 else int(after == 1)):
            read = rows[index][: len(rows[index]) - after]
            expected = forward_logits(model, read, sources[index] if sources else None)
            if not _is_close(expected, found[index], next(model.parameters()).dtype):
                return False
    return True


def _is_close(expected: Logits, found: Logits, dtype: torch.dtype) -> bool:
    """But for rounding. The best logit sets the scale, since a banned token's may be −10⁹."""
    tolerance = max(5e-5, 4 * torch.finfo(dtype).eps)
    scale = max(1.0, abs(float(expected.max())))
    if expected.shape != found.shape or not np.isfinite(scale):
        return False
    return np.allclose(found, expected, rtol=tolerance, atol=tolerance * scale)
