"""Pairs, conversations and preference records on their way to the token store."""

import hashlib
import json
from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from glassformer.phrases import Phrase
from glassformer.step.batch import IGNORE
from glassformer.text.account import Account
from glassformer.text.chat_encoding import Encoded, encode_conversations
from glassformer.text.fields import strings_in
from glassformer.text.messages import Conversation, Preference, Record, sides_of
from glassformer.text.tokenizer import Tokenizer
from glassformer.training.token_store import TokenStore

if TYPE_CHECKING:
    from glassformer.training.tasks.task import ExampleTask

SPLITS = ("training", "validation")

Item = TypeVar("Item")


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
        self, training: Sequence[Record], validation: Sequence[Record], task: "ExampleTask[Any]"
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
        last_two = (sides_of(example)[0].messages[-2:] for example in self.splits["training"])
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
    for encoded in encode_conversations(tokenizer, conversations):
        if any(encoded.scored[1:]):
            yield _row(encoded, account)
        else:
            account.leave_out(Phrase("conversations in which the chat template writes no answer"))


def preference_rows(
    tokenizer: Tokenizer, records: Sequence[Preference], account: Account
) -> Iterator[tuple[EncodedExample, EncodedExample]]:
    """The row of each record's chosen answer, and that of its rejected one."""
    encoded = encode_conversations(tokenizer, [side for record in records for side in record])
    for chosen, rejected in zip(encoded, encoded, strict=True):
        if not (any(chosen.scored[1:]) and any(rejected.scored[1:])):
            account.leave_out(
                Phrase("preference records in which the chat template writes no answer")
            )
        elif chosen.ids == rejected.ids:
            account.leave_out(Phrase("preference records whose two answers are the same"))
        else:
            yield _row(chosen, account), _row(rejected, account)


def _row(encoded: Encoded, account: Account) -> EncodedExample:
    account.left_out.update(encoded.reasons)
    ids, scored = encoded.ids, encoded.scored
    labels = [token if counts else IGNORE for token, counts in zip(ids, scored, strict=True)]
    return EncodedExample(ids[:-1], labels[1:], [])


def too_long(seq: int) -> str:
    """The reason, for the account."""
    return Phrase("longer than {seq:,} tokens", seq=seq)


def in_groups(examples: Sequence[Item], size: int) -> Iterator[Sequence[Item]]:
    return (examples[start : start + size] for start in range(0, len(examples), size))


def _as_json(record: Record) -> Any:
    """Stopped runs hold digests of this form, in which plain messages stand alone."""
    if isinstance(record, Preference):
        return list(map(_as_json, record))
    if record.variables or record.unscored:
        return [record.messages, record.variables, sorted(record.unscored)]
    return record.messages


def _texts(records: Sequence[Record]) -> Iterator[str]:
    """What a new vocabulary is learned from."""
    for conversation in chain.from_iterable(map(sides_of, records)):
        for message in conversation.messages:
            yield message["content"]
            if len(message) > 2:
                yield from strings_in(
                    [x for k, x in message.items() if k not in ("role", "content")]
                )
