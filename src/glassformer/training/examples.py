"""Pairs and conversations on their way to the token store: each example is one row of a batch."""

import hashlib
import json
from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from glassformer.errors import UserError
from glassformer.step.batch import IGNORE
from glassformer.text.account import Account
from glassformer.text.chat import Encoded, RefusedConversation, encode_conversations
from glassformer.text.fields import strings_in
from glassformer.text.messages import Conversation
from glassformer.text.tokenizer import Tokenizer
from glassformer.training.token_store import TokenStore

if TYPE_CHECKING:
    from glassformer.training.tasks.task import ExampleTask

SPLITS = ("training", "validation")


class EncodedExample(NamedTuple):
    ids: list[int]
    labels: list[int]
    source: list[int]

    @property
    def width(self) -> int:
        return max(len(self.ids), len(self.source))


class Examples:
    """Training and validation examples, which are few enough to hold in memory."""

    def __init__(
        self, training: list[Conversation], validation: list[Conversation], task: "ExampleTask"
    ) -> None:
        """For a model with an encoder, each conversation is a source and its target."""
        self.task = task
        self.splits = dict(zip(SPLITS, (training, validation), strict=True))
        self.n_bytes = sum(len(text.encode(errors="replace")) for text in _texts(training))

    @cached_property
    def digest(self) -> str:
        splits = {name: list(map(_as_json, split)) for name, split in self.splits.items()}
        return hashlib.sha256(json.dumps(splits, default=str).encode()).hexdigest()

    def sample(self, n_bytes: int) -> Iterator[str]:
        training = self.splits["training"]  # already shuffled
        return _texts(training[: 1 + len(training) * n_bytes // self.n_bytes])

    def pairs(self) -> Iterator[tuple[str, str]]:
        """Each training example's source and target, in their shuffled order."""
        last_two = (example.messages[-2:] for example in self.splits["training"])
        return ((said[0]["content"], said[-1]["content"]) for said in last_two)

    def encode(self, tokenizer: Tokenizer, token_store: TokenStore, share: float) -> Account:
        """Write the rows of the validation examples, and of this share of the others."""
        account = Account()
        for split, examples in self.splits.items():
            n_kept = max(1, round(share * len(examples))) if split == "training" else len(examples)
            arrays = {name: (array("i"), array("i")) for name in EncodedExample._fields}
            for row in self.task.rows(tokenizer, examples[:n_kept], account):
                for (values, lengths), ids in zip(arrays.values(), row, strict=True):
                    values.extend(ids)
                    lengths.append(len(ids))
            for name, (values, lengths) in arrays.items():
                token_store.write(f"{split}.{name}", [values])
                token_store.write(f"{split}.{name}.lengths", [lengths])
        return account


def answer_rows(
    tokenizer: Tokenizer, conversations: Sequence[Conversation], account: Account
) -> Iterator[EncodedExample]:
    """Whole conversations, in which only the answers have labels. Each has at least one."""
    for encoded in encode_named(tokenizer, conversations):
        ids, scored = encoded.ids, encoded.scored
        if not any(scored[1:]):
            account.leave_out("conversations in which the chat template writes no answer")
            continue
        for what, count in encoded.dropped.items():
            account.leave_out(f"{what} that the chat template does not write", count)
        labels = [token if counts else IGNORE for token, counts in zip(ids, scored, strict=True)]
        yield EncodedExample(ids[:-1], labels[1:], [])


def encode_named(tokenizer: Tokenizer, conversations: Sequence[Conversation]) -> Iterator[Encoded]:
    """An error names the record that the template refuses."""
    for group in in_groups(conversations, 2_000):
        try:
            yield from encode_conversations(tokenizer, group)
        except RefusedConversation as error:
            raise UserError(f"{group[error.index].place or 'A pair'}: {error}") from None


def too_long(seq: int) -> str:
    """The reason, for the account."""
    return f"longer than {seq:,} tokens"


def in_groups(examples: Sequence[Conversation], size: int) -> Iterator[Sequence[Conversation]]:
    return (examples[start : start + size] for start in range(0, len(examples), size))


def _as_json(conversation: Conversation) -> Any:
    """Stopped runs hold digests of this form, in which plain messages stand alone."""
    if conversation.variables or conversation.unscored:
        return [conversation.messages, conversation.variables, sorted(conversation.unscored)]
    return conversation.messages


def _texts(conversations: Sequence[Conversation]) -> Iterator[str]:
    """What a new vocabulary is learned from."""
    for conversation in conversations:
        for message in conversation.messages:
            yield message["content"]
            if len(message) > 2:
                yield from strings_in(
                    [x for k, x in message.items() if k not in ("role", "content")]
                )
