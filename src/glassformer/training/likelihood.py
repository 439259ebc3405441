"""How well a model predicts what it has not learned from."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch

from glassformer.edits.apply import blaming, evaluating
from glassformer.edits.departures import departures
from glassformer.edits.mistakes import notes_on_mistakes
from glassformer.faster.stand_in import with_faster_equals
from glassformer.model.devices import quick_fp32
from glassformer.model.transformer import Transformer
from glassformer.step.batch import IGNORE, Batch
from glassformer.step.objective import CrossEntropy
from glassformer.store.bundle import Bundle
from glassformer.text.account import Account
from glassformer.text.corpus import Piece
from glassformer.text.messages import Conversation
from glassformer.text.tokenizer import Tokenizer
from glassformer.training.batches import windows_of
from glassformer.training.corpus import between_documents
from glassformer.training.events import Listener, Note, Preparing
from glassformer.training.examples import answer_rows, too_long

_TOKENS_AT_ONCE = 2048


@dataclass
class Likelihood:
    nats: float = 0.0
    tokens: int = 0
    bytes: int = 0


def score_text(bundle: Bundle, pieces: Iterable[Piece], listen: Listener) -> Likelihood:
    """The documents are read as one stream, in windows of the context that do not overlap."""
    tokenizer, context = bundle.tokenizer, bundle.model.config.context
    total, waiting = Likelihood(), [tokenizer.start_id]
    stride = context * max(1, _TOKENS_AT_ONCE // context)
    with _scoring(bundle.model, total, listen) as add:
        for piece in pieces:
            total.bytes += len(piece.text.encode())
            waiting += tokenizer.encode(piece.text)
            if piece.ends_document:
                waiting += between_documents(tokenizer)
            while len(waiting) > stride:
                add(windows_of(np.array(waiting[: stride + 1]), context, tokenizer))
                del waiting[:stride]
            listen(Preparing("Scoring", total.bytes))
        if len(waiting) > 1:
            add(windows_of(np.array(waiting), context, tokenizer))
    return total


def score_answers(
    bundle: Bundle, conversations: Sequence[Conversation], account: Account, listen: Listener
) -> Likelihood:
    """The answers alone, each after all that was said before it."""
    total, context = Likelihood(), bundle.model.config.context
    with _scoring(bundle.model, total, listen) as add:
        for row in answer_rows(bundle.tokenizer, conversations, account):
            if row.width > context:
                account.leave_out(too_long(context))
                continue
            batch = Batch(torch.tensor([row.ids]), torch.tensor([row.labels]))
            total.bytes += scored_bytes([batch], bundle.tokenizer)
            add(batch)
            listen(Preparing("Scoring", total.bytes))
    return total


@contextmanager
def _scoring(
    model: Transformer, total: Likelihood, listen: Listener
) -> Iterator[Callable[[Batch], None]]:
    """Yields a function that adds a batch to the total. The model is left as it was found."""
    changed, device = departures(model), next(model.parameters()).device
    if changed:
        listen(Note(f"The model's own code is scored, since {changed}."))
    # A hook may be gathering statistics, which passes over made-up tokens would spoil.
    if changed and all(each.kind != "hooked" for each in changed):
        with evaluating(model):
            for text in notes_on_mistakes(model, changed):
                listen(Note(text))
    loss = CrossEntropy(with_faster_equals(model), changed)

    def add(batch: Batch) -> None:
        with blaming("The changed model does not run") if changed else nullcontext():
            total.nats += loss(batch.to(device)).item()
        total.tokens += batch.n_scored

    with evaluating(loss), torch.no_grad(), quick_fp32(device):
        yield add


def scored_bytes(batches: Iterable[Batch], tokenizer: Tokenizer) -> int:
    scored = (batch.labels[batch.labels != IGNORE].tolist() for batch in batches)
    return sum(len(tokenizer.decode(labels).encode()) for labels in scored)
