"""The user's files -> a corpus or examples, with an account of what was understood."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeGuard

from glassformer.errors import UserError
from glassformer.phrases import Joined, Phrase
from glassformer.text.account import Account
from glassformer.text.conversations import Dialogues
from glassformer.text.corpus import Piece
from glassformer.text.kinds import as_pairs, is_plain, read_files, read_pairs_file
from glassformer.text.messages import Conversation, Preference, Record, exchange, sides_of
from glassformer.text.pairs import Pairs, read_aligned, split_pairs
from glassformer.text.tokenizer import Tokenizer
from glassformer.training.corpus import Corpus, Spool
from glassformer.training.events import Listener, Note
from glassformer.training.examples import Examples
from glassformer.training.request import Data, Request
from glassformer.training.tasks import ConversationTask, PairTask, PreferenceTask
from glassformer.training.tasks.task import ExampleTask

Dataset = Corpus | Examples
Contents = Iterator[Piece] | Pairs | Dialogues
Supervised = Pairs | Dialogues

# The split ignores --seed, so that all runs on the same data are validated on the same examples.
_SPLIT_SEED = 0


def read_dataset(
    request: Request,
    has_encoder: bool | None,
    tokenizer: Tokenizer | None,
    scratch: Path,
    listen: Listener,
) -> Dataset:
    """`has_encoder` and `tokenizer` are those of the model which the user named, if any."""
    account = Account()
    found = read_contents(request.data, has_encoder, tokenizer, account)
    if isinstance(found, Iterator):
        text, held_out = Spool(found, scratch, listen), None
        if request.validation:
            given = read_validation_text(request.validation, tokenizer, account)
            held_out = Spool(given, scratch, listen)
        report(account, listen)
        return Corpus(text, held_out, listen)
    require_answers(found, account)
    require_reference(found, request, has_encoder)
    has_encoder = has_encoder is not False and isinstance(found, Pairs)
    validation = read_validation(request.validation, found, has_encoder, account)
    examples = split(found, validation, has_encoder, account)
    n_training, n_validation = map(len, examples.splits.values())
    counts = Phrase(
        "{training:,} to train on and {validation:,} to validate on",
        training=n_training,
        validation=n_validation,
    )
    listen(Note(describe(found, counts)))
    report(account, listen)
    return examples


def read_contents(
    data: Data,
    has_encoder: bool | None,
    tokenizer: Tokenizer | None,
    account: Account,
    like: Pairs | None = None,
) -> Contents:
    """The data in the order of its files, in the form that such a model learns from."""
    found: Contents
    if data.source and data.target:
        return read_aligned(Path(data.source), Path(data.target), data.encoding, account)
    if data.pairs:
        path, keep_lines = Path(data.pairs), has_encoder is False
        found = read_pairs_file(path, data.columns, data.encoding, account, like, keep_lines)
    else:
        paths = list(map(Path, data.files))
        found = read_files(paths, data.encoding, data.field, account, _end_names(tokenizer))
    if isinstance(found, Iterator) and has_encoder:
        raise UserError(
            "This model has an encoder, so it learns from pairs. "
            "Give --pairs FILE, or --source FILE --target FILE."
        )
    if not are_conversations(found) or not found:
        return found
    if has_encoder is None:
        has_encoder = bool(data.pairs) and all(map(is_plain, found))
    return as_pairs(found, account, keep_lines=False) if has_encoder else found


def require_answers(found: Supervised, account: Account) -> None:
    if not found:
        raise account.refusal(Phrase("The data has no answer to score."))


def require_reference(found: Supervised, request: Request, has_encoder: bool | None) -> None:
    if are_preferences(found) and (has_encoder or not request.is_fine_tuning):
        raise UserError(
            "The data is {n:,} preference records, each with a chosen and a rejected answer. They "
            "teach by DPO, which starts from a trained model with no encoder: name one with "
            "--from. To learn the chosen answers alone, save them as conversations.",
            n=len(found),
        )


def read_validation_text(
    data: Data, tokenizer: Tokenizer | None, account: Account
) -> Iterator[Piece]:
    found = read_contents(data, False, tokenizer, account)
    if not isinstance(found, Iterator):
        raise UserError("The training data is text, but the validation data is conversations.")
    return found


def read_validation(
    data: Data | None, training: Supervised, has_encoder: bool, account: Account
) -> Supervised | None:
    if not data:
        return None
    like, own = training if isinstance(training, Pairs) else None, Account()
    found = read_contents(data, has_encoder, None, own, like)
    if isinstance(found, Iterator):
        raise UserError("The training data is conversations, but the validation data is not.")
    account.notes += [Phrase("To validate on: {note}", note=note) for note in own.notes]
    for reason, count in own.left_out.items():
        account.leave_out(Phrase("{reason}, in the validation data", reason=reason), count)
    require_answers(found, own)
    if are_preferences(found) != are_preferences(training):
        which = Phrase("validation") if are_preferences(found) else Phrase("training")
        raise UserError(
            "Only the {which} data is preference records. Give both of one kind.", which=which
        )
    return found


def split(
    found: Supervised, given: Supervised | None, has_encoder: bool, account: Account
) -> Examples:
    """Shuffled examples to train on, and those that were given or else some that are held out."""
    training: Pairs | list[Record]
    validation: Pairs | Sequence[Record]
    shuffler = random.Random(_SPLIT_SEED)
    if given and isinstance(found, Pairs):
        training, validation = found.take(shuffler.sample(range(len(found)), len(found))), given
    elif isinstance(found, Pairs):
        training, validation = split_pairs(found, _n_held_out(len(found)), _SPLIT_SEED)
    elif given:
        training, validation = list(found), given
        shuffler.shuffle(training)
    else:
        training, validation = _hold_out(found, shuffler)
    examples = Examples(as_records(training), as_records(validation), task_for(found, has_encoder))
    if given:
        _note_overlap(examples.splits["training"], examples.splits["validation"], account)
    return examples


def task_for(found: Supervised, has_encoder: bool) -> ExampleTask[Any]:
    if are_preferences(found):
        return PreferenceTask()
    return PairTask() if has_encoder else ConversationTask()


def as_records(found: Pairs | Sequence[Record]) -> Sequence[Record]:
    return list(map(exchange, found.sources, found.targets)) if isinstance(found, Pairs) else found


def describe(found: Supervised, counts: str) -> str:
    """Pairs are shown from the start, the middle and the end, where a misreading would show."""
    if are_preferences(found):
        return Phrase("Preference records: {counts}.", counts=counts)
    if not isinstance(found, Pairs):
        return Phrase("Conversations: {counts}. Only the answers are scored.", counts=counts)
    rows = dict.fromkeys([0, len(found) // 2, len(found) - 1])
    shown = [f"  {found.sources[row]:.70}  →  {found.targets[row]:.70}" for row in rows]
    return Joined(
        "\n",
        [Phrase("Pairs: {counts}.", counts=counts), *(line.replace("\n", "↵") for line in shown)],
    )


def report(account: Account, listen: Listener) -> None:
    for line in account.lines():
        listen(Note(line))


def are_conversations(found: Contents) -> TypeGuard[list[Conversation]]:
    return isinstance(found, list) and not are_preferences(found)


def are_preferences(found: Contents) -> TypeGuard[list[Preference]]:
    return isinstance(found, list) and bool(found) and isinstance(found[0], Preference)


def _end_names(tokenizer: Tokenizer | None) -> list[str]:
    """The end tokens that are marks. In some vocabularies, ordinary text ends an answer."""
    if not tokenizer:
        return []
    return [name for name, index in tokenizer.special_ids.items() if index in tokenizer.end_ids]


def _n_held_out(n_examples: int) -> int:
    return max(1, min(1000, max(n_examples // 50, min(100, n_examples // 10))))


def _hold_out(
    records: Sequence[Record], shuffler: random.Random
) -> tuple[list[Record], list[Record]]:
    """Copies of a conversation stay on one side, or validation would reward learning by heart."""
    copies: dict[int, list[Record]] = {}
    for record in records:
        copies.setdefault(_identity(record), []).append(record)
    if len(copies) < 2:
        raise UserError(
            "Training needs at least two examples that differ, since one is held out. "
            "Add more, or give --validation."
        )
    groups, n_wanted = list(copies.values()), _n_held_out(len(records))
    shuffler.shuffle(groups)
    n_wanted = max(n_wanted, min(map(len, groups)))
    training: list[Record] = []
    validation: list[Record] = []
    for group in groups:
        (validation if len(validation) + len(group) <= n_wanted else training).extend(group)
    return training, validation


def _note_overlap(
    training: Sequence[Record], validation: Sequence[Record], account: Account
) -> None:
    learned = set(map(_identity, training))
    if n_shared := sum(_identity(record) in learned for record in validation):
        account.note(
            Phrase(
                "Validation examples that are also trained on: {n_shared:,} of {n:,}. They make "
                "the validation loss look better than it is.",
                n_shared=n_shared,
                n=len(validation),
            )
        )


def _identity(record: Record) -> int:
    """The same for copies that differ only in letter case, spaces at the edges or ids of calls.

    Preference records are copies if they share their prompt, as they then often share an answer.
    """
    said, first = [], sides_of(record)[0]
    for message in first.messages[: first.answers[0] if isinstance(record, Preference) else None]:
        said += [message["role"], message["content"].strip().lower()]
        if "tool_calls" in message:
            said += [str(call["function"]) for call in message["tool_calls"]]
    return hash(tuple(said))
