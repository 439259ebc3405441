"""Answer many conversations, in batches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import compress
from typing import Any

from glassformer.api.generate import Completions, engine_for
from glassformer.decode.conversation import chat_plan
from glassformer.decode.generate import Completion, Continuation, Decoding
from glassformer.decode.sample import Sampling
from glassformer.phrases import Phrase, plain
from glassformer.render.writing import pairs_html
from glassformer.store.bundle import Bundle
from glassformer.text.account import Account
from glassformer.text.chat import bare_answer
from glassformer.text.chat_encoding import encode_conversations
from glassformer.text.files import Notify
from glassformer.text.messages import Message
from glassformer.text.questions import Question
from glassformer.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Answer(Completion):
    """Its `prompt` is the message that it answers."""

    record: int  # the number of its conversation, from 1
    messages: list[Message]  # that conversation, with this answer at its end
    tools: list[dict[str, Any]] | None
    expected: str | None  # the record's own answer, which the model did not see
    fields: Mapping[str, Any] | None  # the rest of the record

    def to_dict(self) -> dict[str, Any]:
        record = {"record": self.record} | asdict(self)
        return {name: value for name, value in record.items() if value is not None}


@dataclass(frozen=True)
class Answers(Completions[Answer]):
    left_out: dict[str, int] = field(default_factory=dict)  # a count for each reason

    @property
    def messages(self) -> list[Message]:
        return self[0].messages

    def to_dict(self) -> dict[str, Any]:
        return {"answers": [answer.to_dict() for answer in self], "left_out": plain(self.left_out)}

    def _repr_html_(self) -> str:
        return pairs_html([(answer.prompt, answer.text) for answer in self], self.lang)


def answer_all(
    bundle: Bundle,
    questions: Sequence[Question],
    sampling: Sampling,
    batch: int,
    quantize: str | None,
    account: Account,
    note: Notify,
) -> Iterator[Answer]:
    """In their order. The account is complete, and has been told, before the first is written."""
    plan, rows = chat_plan(bundle, sampling, note), []
    conversations = [question.conversation for question in questions]
    for number, encoded in enumerate(
        encode_conversations(plan.tokenizer, conversations, prompt=True)
    ):
        account.left_out.update(encoded.reasons)
        rows.append(Continuation(plan, encoded.ids, number))
    context = plan.config.context
    if long := list(compress(conversations, (len(row.prompt) > context for row in rows))):
        account.note(
            Phrase(
                "Conversations of which the model reads only the last {context:,} tokens: {n:,}. "
                "The first is {place}.",
                context=context,
                n=len(long),
                place=long[0].place,
            )
        )
    for line in account.lines():
        note(line)
    decoding = Decoding(engine_for(bundle, rows, batch, quantize, note, sampling.seed))
    for question, row in zip(questions, decoding.in_batches(rows, batch), strict=True):
        yield answer_of(question, row)
        row.logprobs = []  # those of a long file would fill the memory
    if n_cut := sum(row.ending == "length" for row in rows):
        note(
            Phrase(
                "Answers that were cut at {limit:,} tokens (--max-tokens): {n:,}.",
                limit=plan.max_tokens,
                n=n_cut,
            )
        )


def answer_of(question: Question, row: Continuation) -> Answer:
    tokenizer, asked = row.plan.tokenizer, question.conversation
    text = bare_answer(tokenizer, row.text)
    return Answer(
        **vars(replace(row.completion(asked.messages[-1]["content"]), text=text)),
        record=question.number,
        messages=[*asked.messages, {"role": "assistant", "content": text}],
        tools=asked.variables.get("tools"),
        expected=_expected_text(question, tokenizer),
        fields=question.fields or None,
    )


def _expected_text(question: Question, tokenizer: Tokenizer) -> str | None:
    """Calls of tools are spelled as the template teaches the model to write them."""
    asked, expected = question.conversation, question.expected
    if not expected or "tool_calls" not in expected:
        return expected["content"] if expected else None
    earlier = frozenset(range(len(asked.messages)))
    whole = replace(asked, messages=[*asked.messages, expected], unscored=earlier)
    [encoded] = encode_conversations(tokenizer, [whole])
    return bare_answer(tokenizer, tokenizer.decode(list(compress(encoded.ids, encoded.scored))))
