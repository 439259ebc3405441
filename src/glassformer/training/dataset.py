"""The files' contents -> a corpus or examples, each with a part to validate on."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from glassformer.phrases import Phrase
from glassformer.text.account import Account
from glassformer.text.pairs import Pairs
from glassformer.text.tokenizer import Tokenizer
from glassformer.training.contents import (
    Supervised,
    are_preferences,
    describe,
    read_contents,
    read_validation,
    read_validation_text,
    report,
    require_answers,
    require_reference,
)
from glassformer.training.corpus import Corpus, Spool
from glassformer.training.events import Listener, Note
from glassformer.training.examples import Examples
from glassformer.training.holdout import as_records, hold_out, note_overlap, shuffled
from glassformer.training.request import Request
from glassformer.training.tasks import ConversationTask, PairTask, PreferenceTask
from glassformer.training.tasks.task import ExampleTask

Dataset = Corpus | Examples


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
