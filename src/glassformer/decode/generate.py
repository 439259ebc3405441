"""Continue prompts, one token at a time, for as long as is asked."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random
from time import perf_counter
from typing import TYPE_CHECKING, Literal

import numpy as np

from glassformer.decode.defaults import MAX_TOKENS
from glassformer.decode.detokenize import Detokenizer
from glassformer.decode.logprobs import WrittenLogprob, logprob_of
from glassformer.decode.memory import needing_memory
from glassformer.decode.rules import Rules, first_set
from glassformer.decode.sample import Sampling, Vector, choose
from glassformer.decode.state import Engine, State
from glassformer.errors import UserError
from glassformer.phrases import Phrase
from glassformer.text.files import Notify

if TYPE_CHECKING:
    from glassformer.store.bundle import Bundle

_REMEDY_FOR_ONE = "Shorten the prompt, lower --max-tokens, or use a smaller model."
_BATCHES_AHEAD = 8  # are sorted by length together

Ending = Literal["end", "stop", "length"]  # an end token, a stop string, or max_tokens


@dataclass(frozen=True)
class Completion:
    prompt: str
    text: str  # the new text only
    token_ids: list[int]  # the new tokens only, with the end token if one came
    ending: Ending
    logprobs: list[WrittenLogprob] | None = None  # one for each of those, if asked for


class DecodingPlan:
    """The user's choices, settled against one model's own."""

    def __init__(
        self, bundle: "Bundle", sampling: Sampling, note: Notify, max_tokens: int = MAX_TOKENS
    ) -> None:
        self.tokenizer, self.config, self.note = bundle.tokenizer, bundle.model.config, note
        rules = Rules.of(bundle, note)
        if sampling.repetition_penalty is not None:
            rules = replace(rules, repetition_penalty=sampling.repetition_penalty)
        if sampling.ignore_eos:
            rules = replace(rules, end_ids=(), min_tokens=0, forced_last=())
        self.rules = rules
        self.sampling = sampling.with_defaults(
            bundle.generation, samples=not self.config.has_encoder
        )
        self.max_tokens: int = first_set(sampling.max_tokens, rules.max_tokens, max_tokens)


class Continuation:
    """One prompt, and its continuation so far."""

    def __init__(
        self,
        plan: DecodingPlan,
        prompt: list[int],
        number: int = 0,
        source: list[int] | None = None,
    ) -> None:
        self.plan, self.prompt, self.source = plan, prompt, source
        self.new: list[int] = []
        self.pieces: list[str] = []
        self.logprobs: list[WrittenLogprob] = []
        self.ending: Ending | None = None if plan.max_tokens else "length"
        self.unread, self.n_read = prompt, 0  # by the state that holds this row
        self.window_moved = False
        self.pinned: list[int] = []  # stays at the front when the window moves
        seed = plan.sampling.seed
        # A stream of its own, so that a row's text does not depend on its neighbours.
        self._random = Random(None if seed is None else f"{seed} {number}")
        self._detokenizer = Detokenizer(plan.tokenizer, prompt, plan.sampling.stop_strings)
        self._history = np.array([prompt])  # (1, T), kept up only if the rules read it

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def completion(self, prompt: str) -> Completion:
        logprobs = None if self.plan.sampling.logprobs is None else self.logprobs
        return Completion(prompt, self.text, self.new, self.ending or "length", logprobs)

    def extend(self, logits: Vector, streaming: bool) -> None:
        plan, detokenizer = self.plan, self._detokenizer
        is_last = len(self.new) + 1 == plan.max_tokens
        n_top = plan.sampling.logprobs
        untouched = logits if n_top is None else logits.copy()
        if plan.rules.change_scores:
            plan.rules.apply(logits[None], self._history, len(self.new), np.array([is_last]))
        token = choose(logits, plan.sampling, self._random)
        if n_top is not None:
            self.logprobs.append(logprob_of(token, untouched, n_top, plan.tokenizer))
        if plan.rules.change_scores:
            self._history = np.append(self._history, [[token]], axis=1)
        self.new.append(token)
        self.n_read, self.unread = self.n_read + len(self.unread), [token]
        if token in plan.rules.end_ids:
            self.ending = "end"
        else:
            self.ending = "length" if is_last else None
            detokenizer.add(token)
        if streaming or self.ending or detokenizer.stops:
            self.pieces.append(detokenizer.take(final=self.ending is not None))
            if detokenizer.stopped:
                self.ending = "stop"

    def move_window(self, size: int) -> None:
        """Start again from the last `size` tokens, with the pinned ones or a BOS kept in front."""
        bos = self.plan.tokenizer.encode_all([""], framed=True)[0][:1]
        lead = self.prompt[: int(size > 1 and (self.prompt[:1] == bos or bool(self.source)))]
        lead = self.pinned or lead
        self.unread = lead + (self.prompt + self.new[-size:])[len(lead) - size :]
        self.n_read, self.window_moved = 0, True


class Decoding:
    """Runs rows to their ends, and times it."""

    def __init__(self, engine: Engine, streaming: bool = False) -> None:
        self.engine, self.streaming = engine, streaming
        self.context = engine.config.context
        self.prompt_seconds = self.decode_seconds = 0.0

    def run(self, rows: Sequence[Continuation], state: State | None = None) -> Iterator[None]:
        """Yields after each step. `state`, if given, has read a part of each row's prompt.

        A row that fills the context waits for the others. Then all go on from their last half
        context, which costs one token read for each token written.
        """
        for row in rows:
            if len(row.unread) > self.context:
                row.move_window(self.context)
        started, first_step = perf_counter(), None
        while rows := [row for row in rows if not row.ending]:
            for row in rows:
                if row.n_read == self.context:
                    row.move_window(max(1, (self.context + len(row.pinned)) // 2))
            sources = [row.source for row in rows if row.source is not None] or None
            remedy = "Lower --batch." if len(rows) > 1 else _REMEDY_FOR_ONE
            with needing_memory("generate", remedy):
                for _ in self._fill_context(rows, state or self.engine.start(len(rows), sources)):
                    first_step = first_step or perf_counter()
                    yield
            state = None
        if first_step:
            self.prompt_seconds += first_step - started
            self.decode_seconds += perf_counter() - first_step

    def _fill_context(self, rows: Sequence[Continuation], state: State) -> Iterator[None]:
        while True:
            logits = state.feed([row.unread for row in rows])
            going = []
            for index, row in enumerate(rows):
                row.extend(logits[index], self.streaming)
                if not row.ending and row.n_read < self.context:
                    going.append(index)
            yield
            if not going:
                return
            if len(going) < len(rows):
                state.select(going)
                rows = [rows[index] for index in going]

    def in_batches(self, rows: Sequence[Continuation], batch: int) -> Iterator[Continuation]:
        """The rows in their order, once they have ended."""
        waiting = deque(rows)
        for together in batches_of(rows, batch):
            for _ in self.run(together):
                pass
            while waiting and waiting[0].ending:
                yield waiting.popleft()

    def stream(self, row: Continuation, state: State | None = None) -> Iterator[str]:
        """One row's text, in pieces."""
        for _ in self.run([row], state):
            if row.pieces[-1]:
                yield row.pieces[-1]


def batches_of(rows: Sequence[Continuation], batch: int) -> Iterator[list[Continuation]]:
    """Those alike in length run together."""
    for first in range(0, len(rows), _BATCHES_AHEAD * batch):
        ahead = rows[first : first + _BATCHES_AHEAD * batch]
        by_length = sorted(ahead, key=lambda row: len(row.source or row.prompt))
        yield from (by_length[start : start + batch] for start in range(0, len(ahead), batch))


def encode_prompts(plan: DecodingPlan, prompts: Sequence[str]) -> list[list[int]]:
    """For a model with an encoder, each prompt is a source."""
    tokenizer = plan.tokenizer
    if not plan.config.has_encoder:
        return list(map(tokenizer.encode_prompt, prompts))
    encoded = tokenizer.encode_sources(prompts, markup=True)  # as T5's <extra_id_0> needs
    return [ids or [tokenizer.end_id] for ids in encoded]


def rows_of(plan: DecodingPlan, prompts: Sequence[list[int]]) -> list[Continuation]:
    if not plan.config.has_encoder:
        return [Continuation(plan, ids, n) for n, ids in enumerate(prompts)]
    return [Continuation(plan, [plan.tokenizer.start_id], n, ids) for n, ids in enumerate(prompts)]


def start_rows(plan: DecodingPlan, prompts: Sequence[str]) -> list[Continuation]:
    encoded, context = encode_prompts(plan, prompts), plan.config.context
    if (longest := max(map(len, encoded), default=0)) > context:
        if plan.config.has_encoder:
            raise UserError(
                "The source has {longest:,} tokens, and this model reads at most {context:,}. "
                "Shorten it, or use `translate`, which splits long lines.",
                longest=longest,
                context=context,
            )
        plan.note(
            Phrase(
                "A prompt has {longest:,} tokens. The model reads only the last {context:,}.",
                longest=longest,
                context=context,
            )
        )
    return rows_of(plan, encoded)
