"""Pairs and conversations on their way to the shelf: each example is one row of a batch."""

import hashlib
import json
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from glassformer.errors import UserError
from glassformer.step.batch import IGNORE
from glassformer.text import messages
from glassformer.text.chat import encode_conversation
from glassformer.text.pairs import Pairs
from glassformer.text.tokenizer import Tokenizer
from glassformer.training.recipe import Kind
from glassformer.training.shelf import Shelf

Conversation = list[dict[str, str]]
SPLITS = ("training", "validation")


class Row(NamedTuple):
    ids: list[int]
    labels: list[int]
    source: list[int]


class Examples:
    """Training and validation examples, which are few enough to hold in memory."""

    def __init__(
        self, training: Sequence[Conversation], validation: Sequence[Conversation], kind: Kind
    ) -> None:
        """For kind "pairs", a conversation is a source and its target, and an encoder reads one."""
        if not training or not validation:
            raise UserError("Training needs at least two examples, since one is held out.")
        self.kind, self._splits = kind, dict(zip(SPLITS, (training, validation), strict=True))
        self.digest = hashlib.sha256(json.dumps(self._splits).encode()).hexdigest()
        self.n_bytes = sum(len(text.encode()) for text in _texts(training))

    def sample(self, n_bytes: int) -> Iterator[str]:
        training = self._splits["training"]  # already shuffled
        return _texts(training[: 1 + len(training) * n_bytes // self.n_bytes])

    def pairs(self) -> Iterator[tuple[str, str]]:
        """Each training example's source and target, in their shuffled order."""
        return ((pair[-2]["content"], pair[-1]["content"]) for pair in self._splits["training"])

    def encode(self, tokenizer: Tokenizer, shelf: Shelf, share: float) -> None:
        encode = _encode_pairs if self.kind == "pairs" else _encode_conversations
        for split, examples in self._splits.items():
            n_kept = max(1, round(share * len(examples))) if split == "training" else len(examples)
            arrays: dict[str, array[int]] = defaultdict(lambda: array("i"))
            remaining = iter(examples[:n_kept])
            while group := list(islice(remaining, 20_000)):
                parts = zip(*encode(tokenizer, group), strict=True)
                for name, rows in zip(Row._fields, parts, strict=True):
                    arrays[name].extend(chain.from_iterable(rows))
                    arrays[f"{name}.lengths"].extend(map(len, rows))
            for name, values in arrays.items():
                shelf.write(f"{split}.{name}", [values])


def as_conversations(pairs: Pairs) -> list[Conversation]:
    return [
        [{"role": "user", "content": source}, {"role": "assistant", "content": target}]
        for source, target in zip(pairs.sources, pairs.targets, strict=True)
    ]


def _texts(conversations: Sequence[Conversation]) -> Iterator[str]:
    return (message["content"] for conversation in conversations for message in conversation)


def _encode_pairs(tokenizer: Tokenizer, pairs: list[Conversation]) -> list[Row]:
    sources = tokenizer.encode_sources([pair[0]["content"] for pair in pairs])
    targets = tokenizer.encode_targets([pair[1]["content"] for pair in pairs])
    return [
        Row([tokenizer.start_id, *target[:-1]], target, source)
        for source, target in zip(sources, targets, strict=True)
    ]


def _encode_conversations(tokenizer: Tokenizer, conversations: list[Conversation]) -> list[Row]:
    return [answers_row(tokenizer, conversation) for conversation in conversations]


def answers_row(tokenizer: Tokenizer, conversation: Conversation) -> Row:
    """A whole conversation, in which only the answers have labels."""
    ids, scored, *_ = encode_conversation(tokenizer, messages.Conversation(conversation))
    labels = [token if counts else IGNORE for token, counts in zip(ids, scored, strict=True)]
    return Row(ids[:-1], labels[1:], [])
