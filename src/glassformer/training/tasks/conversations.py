"""Conversations: the model reads all that is said, and only its answers are scored."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from glassformer.step.batch import IGNORE, Batch
from glassformer.text.account import Account
from glassformer.text.chat import encode_chat, for_training
from glassformer.text.chat_encoding import encode_conversations
from glassformer.text.messages import Conversation
from glassformer.text.tokenizer import Tokenizer
from glassformer.training.examples import EncodedExample, answer_rows
from glassformer.training.shown import Example
from glassformer.training.sizing import Rules
from glassformer.training.tasks.task import ExampleTask, Prompt


class ConversationTask(ExampleTask[Conversation]):
    kind = "conversations"
    rules = Rules()

    def tokenizer(self, plain: Tokenizer) -> Tokenizer:
        return for_training(plain)

    def rows(
        self, tokenizer: Tokenizer, examples: Sequence[Conversation], account: Account
    ) -> Iterator[EncodedExample]:
        return answer_rows(tokenizer, examples, account)

    def shown(self, tokenizer: Tokenizer, example: Conversation) -> Example:
        [encoded] = encode_conversations(tokenizer, [example])
        return Example(encoded.text, tuple(encoded.spans))

    def prompt(self, tokenizer: Tokenizer, example: Batch) -> Prompt:
        return first_question(tokenizer, example.ids[0].tolist(), example.labels[0].tolist())


def first_question(tokenizer: Tokenizer, ids: list[int], labels: list[int]) -> Prompt:
    """In the very tokens that training showed, which their text might not give back."""
    start = next(place for place, label in enumerate(labels) if label != IGNORE)
    question, answer = ids[: start + 1], takewhile(IGNORE.__ne__, labels[start:])
    # What the template writes around every question is not shown.
    wrapping = tokenizer.decode(encode_chat(tokenizer, [{"role": "user", "content": "Zask"}]))
    opening, _, closing = wrapping.partition("Zask")
    text = tokenizer.decode(question).removeprefix(opening).removesuffix(closing)
    return Prompt(text, question, list(answer))
