"""The user's files -> a corpus or examples, with an account of what was understood."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeGuard

from glassformer.errors import UserError
from glassformer.phrases import Joined, Phrase
from glassformer.text.account import Account
from glassformer.text.conversations import Dialogues
from glassformer.text.corpus import Piece
from glassformer.text.kinds import as_pairs, is_plain, read_files, read_pairs_file
from glassformer.text.messages import Conversation, Preference
from glassformer.text.pairs import Pairs, read_aligned
from glassformer.text.tokenizer import Tokenizer
from glassformer.training.corpus import Corpus, Spool
from glassformer.training.events import Listener, Note
from glassformer.training.examples import Examples
from glassformer.training.holdout import as_records, hold_out, note_overlap, shuffled
from glassformer.training.request import Data, Request
from glassformer.training.tasks import ConversationTask, PairTask, PreferenceTask
from glassformer.training.tasks.task import ExampleTask

Dataset = Corpus | Examples
Contents = Iterator[Piece] | Pairs | Dialogues
Supervised = Pairs | Dialogues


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
    if given:
        training, validation = shuffled(found), as_records(given)
        note_overlap(training, validation, account)
    else:
        training, validation = hold_out(found)
    return Examples(training, validation, task_for(found, has_encoder))


def task_for(found: Supervised, has_encoder: bool) -> ExampleTask[Any]:
    if are_preferences(found):
        return PreferenceTask()
    return PairTask() if has_encoder else ConversationTask()


def describe(found: Supervised, counts: str) -> str:
    """Pairs are shown from the start, the middle and the end, where a misreading would show."""
    if are_preferences(found):
        return Phrase("Preference records: {counts}.", counts=counts)
    if not isinstance(found, Pairs):
        return Phrase("Conversations: {counts}. Only the answers are scored.", counts=counts)
    rows = dict.fromkeys([0, len(found) // 2, len(found) - 1])
    shown = [f"  {found.sources[row]:.70}  →  {found.targets[row]:.70}" for row in rows]
    heading = Phrase("Pairs: {counts}.", counts=counts)
    return Joined("\n", [heading, *(line.replace("\n", "↵") for line in shown)])


def report(account: Account, listen: Listener) -> None:
    for line in account.lines():
        listen(Note(line))


def are_conversations(found: Contents) -> TypeGuard[list[Conversation]]:
    return isinstance(found, list) and not are_preferences(found)


def are_preferences(found: Contents) -> TypeGuard[list[Preference]]:
    return isinstance(found, list) and bool(found) and isinstance(found[0], Preference)


def _end_names(tokenizer: Tokenizer | None) -> list[str]:
    """Of the special end tokens. Some models also stop at ordinary text, such as a newline."""
    if not tokenizer:
        return []
    return [name for name, index in tokenizer.special_ids.items() if index in tokenizer.end_ids]
