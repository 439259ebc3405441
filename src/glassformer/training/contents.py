"""What the user's files hold, in the form that a model learns from or is scored on."""

from collections.abc import Iterator
from pathlib import Path
from typing import TypeGuard

from glassformer.errors import UserError
from glassformer.phrases import Joined, Phrase
from glassformer.text.account import Account
from glassformer.text.conversations import Dialogues
from glassformer.text.corpus import Piece
from glassformer.text.kinds import as_pairs, is_plain, read_files, read_pairs_file
from glassformer.text.messages import Conversation, Preference
from glassformer.text.pairs import Pairs, read_aligned
from glassformer.text.tokenizer import Tokenizer
from glassformer.training.events import Listener, Note
from glassformer.training.request import Data, Request

MIN_BYTES = 100

Contents = Iterator[Piece] | Pairs | Dialogues
Supervised = Pairs | Dialogues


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


def require_enough_text(n_bytes: int) -> None:
    if n_bytes < MIN_BYTES:
        raise UserError(
            "The text has only {n_bytes} bytes, and training needs at least {limit}. Give it more "
            "text.",
            n_bytes=n_bytes,
            limit=MIN_BYTES,
        )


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
