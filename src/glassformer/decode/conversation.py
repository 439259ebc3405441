"""A conversation whose earlier turns stay in the KV cache."""

from bisect import bisect_left
from collections.abc import Callable, Generator, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

from glassformer.decode.defaults import MAX_ANSWER
from glassformer.decode.detokenize import whole_tail
from glassformer.decode.generate import Continuation, Decoding, DecodingPlan
from glassformer.decode.sample import Sampling
from glassformer.decode.state import Engine, State
from glassformer.errors import UserError
from glassformer.phrases import Phrase
from glassformer.text.chat import Messages, bare_answer, encode_chat, for_chat, without_preamble
from glassformer.text.files import Notify

if TYPE_CHECKING:
    from glassformer.store.bundle import Bundle


class _Turn(NamedTuple):
    prompt: list[int]
    row: Continuation
    engine: Engine
    state: State


def chat_plan(bundle: "Bundle", sampling: Sampling, note: Notify) -> DecodingPlan:
    if bundle.model.config.has_encoder:
        raise UserError("This model turns one text into another: use `translate`.")
    if not bundle.tokenizer.chat_template:
        note(Phrase("This model has no chat template, so it was probably not trained to converse."))
    bundle = replace(bundle, tokenizer=for_chat(bundle.tokenizer))
    return DecodingPlan(bundle, sampling, note, MAX_ANSWER)


class ChatSession:
    """`current_engine` is asked at each turn, since the model may be changed between two."""

    def __init__(
        self,
        bundle: "Bundle",
        current_engine: Callable[[], Engine],
        sampling: Sampling,
        system: str | None,
        note: Notify,
        variables: Mapping[str, Any] = {},  # for the template, such as "tools"
    ) -> None:
        self.plan, self.variables = chat_plan(bundle, sampling, note), variables
        self.tokenizer = self.plan.tokenizer
        self.current_engine, self.note = current_engine, note
        self._opening = [{"role": "system", "content": system}] if system else []
        self._pinned = self._encode_opening() if system or variables else []
        self.reset()

    def reset(self) -> None:
        """Forget all but the system message."""
        self.messages: list[dict[str, str]] = list(self._opening)
        self._first_kept = len(self._opening)  # the model no longer sees the turns before it
        self._last: _Turn | None = None
        self.last_row: Continuation | None = None

    def stream(self, message: str) -> Generator[str, None, None]:
        """The answer, in pieces. If it is interrupted, what was said of it is kept."""
        question = {"role": "user", "content": message}
        prompt = self._encode_to_fit(question)
        row = Continuation(self.plan, prompt, number=len(self.messages))
        row.pinned = self._pinned
        engine = self.current_engine()
        state = self._resume(row, engine) or engine.start(1)
        self._last = None
        pieces = Decoding(engine, streaming=True).stream(row, state)
        try:
            yield from without_preamble(self.tokenizer, pieces)
        finally:
            answer, self.last_row = bare_answer(self.tokenizer, row.text), row
            self.messages += [question, {"role": "assistant", "content": answer}]
        if row.ending == "length":
            self.note(
                Phrase(
                    "The answer was cut at {limit:,} tokens (--max-tokens).",
                    limit=self.plan.max_tokens,
                )
            )
        if row.new and not row.window_moved:
            self._last = _Turn(prompt, row, engine, state)

    def _encode(self, messages: Messages) -> list[int]:
        return encode_chat(self.tokenizer, [*self._opening, *messages], self.variables)

    def _encode_opening(self) -> list[int]:
        """The system message in the template's wrapping: all that precedes the first question."""
        questions = [{"role": "user", "content": text} for text in ("a", "1")]
        prompts = [self._encode([question]) for question in questions]
        if self._opening and prompts[0] == encode_chat(
            self.tokenizer, questions[:1], self.variables
        ):
            self.note(Phrase("This model's chat template leaves out the system message."))
        if self.variables and prompts[0] == encode_chat(
            self.tokenizer, [*self._opening, questions[0]]
        ):
            self.note(Phrase("This model's chat template leaves out the tools."))
        same = takewhile(lambda pair: pair[0] == pair[1], zip(*prompts, strict=False))
        ids, room = [token for token, _ in same], self.plan.config.context * 3 // 4
        if len(ids) > room:
            self.note(
                Phrase(
                    "The system message takes {n:,} tokens. Once the context is full, the model "
                    "reads only the first {room:,} of them.",
                    n=len(ids),
                    room=room,
                )
            )
        return ids[:room]

    def _encode_to_fit(self, question: dict[str, str]) -> list[int]:
        """When the context is nearly full, drop old turns down to half, so that it is rare."""

        def encode(first: int) -> list[int]:
            return self._encode([*self.messages[first:], question])

        context, prompt = self.plan.config.context, encode(self._first_kept)
        firsts = range(self._first_kept, len(self.messages), 2)
        if firsts and len(prompt) > context - min(self.plan.max_tokens, context // 4):
            dropped = bisect_left(firsts, True, key=lambda at: len(encode(at)) <= context // 2)
            self._first_kept += 2 * dropped
            prompt = encode(self._first_kept)
            self.note(
                Phrase(
                    "The context is full, so the model forgets the oldest turns: {dropped}.",
                    dropped=dropped,
                )
            )
        if len(prompt) > context:
            kept = Phrase(", less the room that the system message keeps") if self._pinned else ""
            self.note(
                Phrase(
                    "This turn has {n:,} tokens. The model reads the last {context:,}{kept}.",
                    n=len(prompt),
                    context=context,
                    kept=kept,
                )
            )
        return prompt

    def _resume(self, row: Continuation, engine: Engine) -> State | None:
        """The last turn's state, if the new prompt goes on from what that has read.

        The answer is matched as text, since a model may spell it in other tokens than the
        tokenizer would.
        """
        if not self._last or self._last.engine is not engine:
            return None
        prompt, last, _, state = self._last
        if row.prompt[: len(prompt)] != prompt or last.ending == "stop":
            return None

        def text_up_to(end: int) -> str:
            return self.tokenizer.decode(row.prompt[start:end])

        start = len(prompt) - len(whole_tail(self.tokenizer, prompt))
        said = text_up_to(len(prompt)) + last.text
        ends = range(len(prompt), len(row.prompt))
        near = bisect_left(ends, len(said), key=lambda end: len(text_up_to(end)))
        end = next((end for end in ends[near : near + 4] if text_up_to(end) == said), None)
        if end is None:
            return None
        # The template writes an end token of its own; any other last token is yet to be read.
        unread = (last.unread if last.ending == "length" else []) + row.prompt[end:]
        if last.n_read + len(unread) > self.plan.config.context:
            return None
        row.n_read, row.unread = last.n_read, unread
        return state
