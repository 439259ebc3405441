"""How well a model predicts what it has not learned from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from glassformer.model.devices import quick_fp32
from glassformer.step.batch import IGNORE, Batch
from glassformer.step.loss import Objective
from glassformer.store.bundle import Bundle
from glassformer.text.account import Account
from glassformer.text.corpus import Piece
from glassformer.text.messages import Conversation
from glassformer.text.tokenizer import Tokenizer
from glassformer.training.batches import windows_of
from glassformer.training.corpus import between_documents
from glassformer.training.events import Listener, Preparing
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
    for piece in pieces:
        total.bytes += len(piece.text.encode())
        waiting += tokenizer.encode(piece.text) + between_documents(tokenizer) * piece.ends_document
        while len(waiting) > stride:
            _add(total, bundle, windows_of(np.array(waiting[: stride + 1]), context, tokenizer))
            del waiting[:stride]
        listen(Preparing("Scoring", total.bytes))
    if len(waiting) > 1:
        _add(total, bundle, windows_of(np.array(waiting), context, tokenizer))
    return total


def score_answers(
    bundle: Bundle, conversations: Sequence[Conversation], account: Account, listen: Listener
) -> Likelihood:
    """The answers alone, each after all that was said before it."""
    total, context = Likelihood(), bundle.model.config.context
    for row in answer_rows(bundle.tokenizer, conversations, account):
        if row.width > context:
            account.leave_out(too_long(context))
            continue
        batch = Batch(torch.tensor([row.ids]), torch.tensor([row.labels]))
        total.bytes += scored_bytes([batch], bundle.tokenizer)
        _add(total, bundle, batch)
        listen(Preparing("Scoring", total.bytes))
    return total


@torch.no_grad()
def _add(total: Likelihood, bundle: Bundle, batch: Batch) -> None:
    device = bundle.model.head.weight.device
    with quick_fp32(device):
        total.nats += Objective(bundle.model).eval()(batch.to(device)).item()
    total.tokens += batch.n_scored


def scored_bytes(batches: Iterable[Batch], tokenizer: Tokenizer) -> int:
    scored = (batch.labels[batch.labels != IGNORE].tolist() for batch in batches)
    return sum(len(tokenizer.decode(labels).encode()) for labels in scored)
