"""The user's files -> a corpus or examples, with a note on what was understood."""

import random
from collections.abc import Iterator
from pathlib import Path

from glassformer.errors import UserError
from glassformer.text.account import Account
from glassformer.text.conversations import read_conversations
from glassformer.text.corpus import Piece, read_corpus
from glassformer.text.pairs import Pairs, read_aligned, read_pairs, split_pairs
from glassformer.training.corpus import Corpus, Spool
from glassformer.training.events import Listener, Note
from glassformer.training.examples import Conversation, Examples, as_conversations
from glassformer.training.recipe import Kind
from glassformer.training.request import Data, Request

Material = Corpus | Examples

# The split ignores --seed, so that all runs on the same data are validated on the same examples.
_SPLIT_SEED = 0


def read_material(
    request: Request, has_encoder: bool | None, scratch: Path, listen: Listener
) -> Material:
    """`has_encoder` is that of the model which the user named, if any."""
    data, validation = request.data, request.validation
    if not data.files:
        splits = _split_pairs(read_all_pairs(data), validation, listen)
        kind: Kind = "conversations" if has_encoder is False else "pairs"
        return Examples(as_conversations(splits[0]), as_conversations(splits[1]), kind)
    if has_encoder:
        raise UserError(
            "This model has an encoder, so it learns from pairs. "
            "Give --pairs FILE, or --source FILE --target FILE."
        )
    if conversations := read_all_conversations(data):
        return _split_conversations(conversations, validation, listen)

    def spool(data: Data) -> Spool:
        return Spool(read_all_text(data, listen), scratch, listen)

    return Corpus(spool(data), spool(validation) if validation else None, listen)


def read_all_text(data: Data, listen: Listener) -> Iterator[Piece]:
    paths = list(map(Path, data.files))
    account = Account()
    yield from read_corpus(paths, data.encoding, data.field, account)
    for line in account.lines():
        listen(Note(line))


def read_all_pairs(data: Data) -> Pairs:
    if data.source and data.target:
        return read_aligned(Path(data.source), Path(data.target), data.encoding)
    return read_pairs(Path(str(data.pairs)), data.columns, data.encoding)


def read_all_conversations(data: Data) -> list[Conversation] | None:
    return None if data.field else read_conversations(list(map(Path, data.files)), data.encoding)


def _n_held_out(n_examples: int) -> int:
    return max(1, min(1000, max(n_examples // 50, min(100, n_examples // 10))))


def _split_pairs(pairs: Pairs, given: Data | None, listen: Listener) -> tuple[Pairs, Pairs]:
    if given:
        order = random.Random(_SPLIT_SEED).sample(range(len(pairs)), len(pairs))
        training, validation = pairs.take(order), read_all_pairs(given)
    else:
        training, validation = split_pairs(pairs, _n_held_out(len(pairs)), _SPLIT_SEED)
    counts = f"Pairs: {len(training):,} to train on and {len(validation):,} to validate on."
    listen(Note(describe_pairs(pairs, counts)))
    return training, validation


def describe_pairs(pairs: Pairs, counts: str) -> str:
    """The examples come from the start, the middle and the end, where a misreading would show."""
    rows = dict.fromkeys([0, len(pairs) // 2, len(pairs) - 1])
    examples = [f"  {pairs.sources[row]:.70}  →  {pairs.targets[row]:.70}" for row in rows]
    left_out = [f"Left out, {reason}: {count:,}." for reason, count in pairs.left_out.items()]
    return "\n".join([counts, pairs.layout, *examples, *left_out])


def _split_conversations(
    conversations: list[Conversation], given: Data | None, listen: Listener
) -> Examples:
    random.Random(_SPLIT_SEED).shuffle(conversations)
    n_held_out = 0 if given else _n_held_out(len(conversations))
    training = conversations[n_held_out:]
    validation = read_all_conversations(given) if given else conversations[:n_held_out]
    if validation is None:
        raise UserError("The training data is conversations, but the validation data is not.")
    listen(
        Note(
            f"Conversations: {len(training):,} to train on and {len(validation):,} to validate "
            "on. Only the answers are scored."
        )
    )
    return Examples(training, validation, "conversations")
