"""A conversation, in the form that chat templates read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from glassformer.phrases import Phrase

# A "role" and its "content", and perhaps "reasoning_content", "tool_calls" and the like.
Message = dict[str, Any]

SPELLED_END = Phrase("end tokens written out after an answer, since the model's own is added")

_END_TOKENS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<end_of_turn>",
    "</s>",
)


class Place(NamedTuple):
    """Where a record lies. It is put into words only if a message needs it."""

    number: int
    name: str

    def __str__(self) -> str:
        return Phrase("Record {number:,} of {name}", number=self.number, name=self.name)


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: list[Message]
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template, such as "tools"
    unscored: frozenset[int] = frozenset()  # the answers that are read but not learned, by index
    place: Place | str = field(default="", compare=False)  # for errors

    @property
    def answers(self) -> list[int]:
        """The indexes of the messages that are learned."""
        return [
            index
            for index, message in enumerate(self.messages)
            if message["role"] == "assistant" and index not in self.unscored
        ]


class Preference(NamedTuple):
    """Two conversations that open alike. In each, only what follows that opening is scored."""

    chosen: Conversation
    rejected: Conversation


Record = Conversation | Preference


def sides_of(record: Record) -> Sequence[Conversation]:
    return record if isinstance(record, Preference) else [record]


def without_end(answer: str) -> str | None:
    """Less its closing end token, which a model would learn to spell. None if it has none."""
    answer = answer.rstrip()
    if not answer.endswith(_END_TOKENS):
        return None
    if answer.endswith("</s>") and "<s>" in answer:  # words that are struck out, in HTML
        return None
    return answer[: answer.rindex("<")].rstrip()


def exchange(question: str, answer: str) -> Conversation:
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return Conversation(messages, place="A pair")
