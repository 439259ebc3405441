"""Decode a request's rows, and give out each one's text and log-probabilities as they come."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np

from glassformer.api.generate import engine_for
from glassformer.decode.checked import running
from glassformer.decode.defaults import BATCH
from glassformer.decode.detokenize import Detokenizer
from glassformer.decode.direct import logits_along
from glassformer.decode.generate import Continuation, Decoding, Ending, batches_of
from glassformer.decode.logprobs import WrittenLogprob, logprob_of
from glassformer.decode.sample import Vector, no_finite_scores
from glassformer.decode.state import Engine
from glassformer.errors import UserError
from glassformer.server.served import ServedModel
from glassformer.text.chat import bare_answer, may_be_preamble
from glassformer.text.tokenizer import Tokenizer

MAX_LOGITS = 2**27  # that one pass over a prompt may hold, which is 0.5 GB


class Token(NamedTuple):
    spelling: bytes
    offset: int  # in characters, from the start of the prompt
    score: WrittenLogprob | None  # nothing predicts a prompt's first token


@dataclass
class Piece:
    """What one choice has gained."""

    index: int
    text: str = ""
    tokens: list[Token] = field(default_factory=list)  # if log-probabilities are asked for
    ending: Ending | None = None

    def extend(self, later: "Piece") -> None:
        self.text += later.text
        self.tokens += later.tokens
        self.ending = later.ending


class Choice:
    """One row, and how much of it has been given out."""

    def __init__(self, index: int, row: Continuation, prompt: str, is_answer: bool) -> None:
        self.index, self.row, self.prompt = index, row, prompt
        self.tokenizer = row.plan.tokenizer
        self._may_have_preamble = is_answer
        self._n_pieces = self._n_tokens = 0
        self._offsets = _Offsets(self.tokenizer, row.prompt, 0 if row.source else len(prompt))
        self.has_ended = False

    def take_new(self) -> Piece | None:
        row = self.row
        text, scores = "".join(row.pieces[self._n_pieces :]), row.logprobs[self._n_tokens :]
        if self.has_ended or not (text or row.ending):
            return None
        if self._may_have_preamble:
            if not row.ending and may_be_preamble(self.tokenizer, text):
                return None
            text, self._may_have_preamble = bare_answer(self.tokenizer, text), False
        self._n_pieces, self._n_tokens = len(row.pieces), len(row.logprobs)
        self.has_ended = row.ending is not None
        tokens = [Token(bytes(x.bytes), self._offsets.take(x.id), x) for x in scores]
        return Piece(self.index, text, tokens, row.ending)


class _Offsets:
    """Where each of a text's tokens begins."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int], start: int) -> None:
        self.detokenizer, self.place = Detokenizer(tokenizer, before, ()), start

    def take(self, token: int) -> int:
        self.detokenizer.add(token)
        start, self.place = self.place, self.place + len(self.detokenizer.take())
        return start


def write(
    served: ServedModel, choices: Sequence[Choice], echo: bool, streaming: bool
) -> Iterator[list[Piece] | None]:
    """Yields after each pass through the model, so that the job can be stopped there."""
    by_row = {choice.row: choice for choice in choices}
    rows, seed = list(by_row), choices[0].row.plan.sampling.seed
    engine = engine_for(served.bundle, rows, BATCH, served.quantize, served.note, seed)
    if echo:
        for _, alike in groupby(choices, lambda choice: (choice.prompt, choice.row.prompt)):
            yield from _echo(served, engine, list(alike))
    for together in batches_of(rows, BATCH):
        for _ in Decoding(engine, streaming).run(together):
            yield [piece for row in together if (piece := by_row[row].take_new())] or None
    yield [piece for choice in choices if (piece := choice.take_new())] or None  # with max_tokens 0


def _echo(served: ServedModel, engine: Engine, alike: list[Choice]) -> Iterator[list[Piece] | None]:
    """The prompt that these choices share, with its own log-probabilities if those are wanted."""
    text, tokenizer, ids = alike[0].prompt, alike[0].tokenizer, alike[0].row.prompt
    tokens: list[Token] = []
    if (n_top := alike[0].row.plan.sampling.logprobs) is not None:
        scores: list[WrittenLogprob | None] = [None]
        for token, logits in zip(ids[1:], _logits_after(served, engine, ids[:-1]), strict=True):
            if not np.isfinite(logits.max()):
                raise no_finite_scores()
            scores.append(logprob_of(token, logits, n_top, tokenizer))
            yield None
        offsets = _Offsets(tokenizer, [], 0)
        for token, score in zip(ids, scores, strict=True):
            spelling = tokenizer.bytes_of(token)
            tokens.append(Token(spelling, min(offsets.take(token), len(text)), score))
            is_special = token in offsets.detokenizer.silent_ids
            if is_special and text.startswith(name := spelling.decode(), offsets.place):
                offsets.place += len(name)  # the prompt spells it out
    yield [Piece(choice.index, text, tokens.copy()) for choice in alike]


def _logits_after(served: ServedModel, engine: Engine, ids: list[int]) -> Iterator[Vector]:
    """One pass through the model is the quickest, if it has room."""
    if not served.quantize and 0 < len(ids) * engine.config.vocab_size <= MAX_LOGITS:
        with suppress(UserError), running(model := served.subject.model, seed=0):
            return iter(logits_along(model, ids, None).float().cpu().numpy())
    if along := getattr(engine, "logits_along", None):
        return along(ids)
    state = engine.start(1)
    return (state.feed([[token]])[0] for token in ids)
