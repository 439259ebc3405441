"""Conversations: the model reads all that is said, and only its answers are scored."""

from collections.abc import Iterator, Sequence

from glassformer.step.batch import Batch
from glassformer.store.bundle import Bundle
from glassformer.text.account import Account
from glassformer.text.chat import for_training, without_preamble
from glassformer.text.messages import Conversation
from glassformer.text.tokenizer import Tokenizer
from glassformer.training.examples import EncodedExample, answer_rows, encode_named
from glassformer.training.shown import Example
from glassformer.training.sizing import Rules
from glassformer.training.tasks.task import ExampleTask
from glassformer.training.tasks.writing import continuation


class ConversationTask(ExampleTask):
    kind = "conversations"
    rules = Rules()

    def tokenizer(self, plain: Tokenizer) -> Tokenizer:
        return for_training(plain)

    def rows(
        self, tokenizer: Tokenizer, examples: Sequence[Conversation], account: Account
    ) -> Iterator[EncodedExample]:
        return answer_rows(tokenizer, examples, account)

    def shown(
        self, tokenizer: Tokenizer, example: Conversation, rejected: Sequence[Conversation]
    ) -> Example:
        chosen, *others = encode_named(tokenizer, [example, *rejected])
        answers = tuple(answer for other in others for answer in other.answers)
        return Example(chosen.text, tuple(chosen.spans), rejected=answers)

    def sample(self, bundle: Bundle, held_out: Batch) -> str:
        """From the very tokens that training showed, which their text might not give back."""
        question = held_out.ids[0, : 1 + int((held_out.labels[0] >= 0).int().argmax())].tolist()
        pieces = without_preamble(bundle.tokenizer, continuation(bundle, question, temperature=0))
        return bundle.tokenizer.decode(question) + "".join(pieces)
