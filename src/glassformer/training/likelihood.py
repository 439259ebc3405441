"""How well a model predicts what it has not learned from."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch

from glassformer.edits.apply import blaming, evaluating
from glassformer.edits.departures import departures
from glassformer.edits.mistakes import notes_on_mistakes
from glassformer.faster.stand_in import for_scoring
from glassformer.model.devices import quick_fp32
from glassformer.model.transformer import Transformer
from glassformer.phrases import Phrase
from glassformer.step.batch import IGNORE, Batch
from glassformer.step.dpo import share_won
from glassformer.step.objective import CrossEntropy
from glassformer.store.bundle import Bundle
from glassformer.text.account import Account
from glassformer.text.conversations import Dialogues
from glassformer.text.corpus import Piece
from glassformer.text.messages import Conversation
from glassformer.text.tokenizer import Tokenizer
from glassformer.training.batches import windows_of
from glassformer.training.contents import are_preferences
from glassformer.training.corpus import between_documents
from glassformer.training.events import Listener, Note, Preparing
from glassformer.training.examples import EncodedExample, answer_rows, preference_rows, too_long

_TOKENS_AT_ONCE = 2048


@dataclass
class Likelihood:
    nats: float = 0.0
    tokens: int = 0
    bytes: int = 0
    # The log-probabilities of each preference record's chosen and rejected answers.
    both: list[tuple[float, float]] = field(default_factory=list)

    def add(self, batch: Batch, nats: float) -> None:
        self.nats, self.tokens = self.nats + nats, self.tokens + batch.n_scored

    @property
    def win_rate(self) -> float | None:
        return share_won(torch.tensor(self.both)) if self.both else None


def score_text(bundle: Bundle, pieces: Iterable[Piece], listen: Listener) -> Likelihood:
    """The documents are read as one stream, in windows of the context that do not overlap."""
    tokenizer, context = bundle.tokenizer, bundle.model.config.context
    total, waiting = Likelihood(), [tokenizer.start_id]
    stride = context * max(1, _TOKENS_AT_ONCE // context)
    with _scoring(bundle.model, listen) as nats_of:

        def add(tokens: list[int]) -> None:
            total.add(batch := windows_of(np.array(tokens), context, tokenizer), nats_of(batch))

        for piece in pieces:
            total.bytes += len(piece.text.encode())
            waiting += tokenizer.encode(piece.text)
            if piece.ends_document:
                waiting += between_documents(tokenizer)
            while len(waiting) > stride:
                add(waiting[: stride + 1])
                del waiting[:stride]
            listen(Preparing(Phrase("Scoring"), total.bytes))
        if len(waiting) > 1:
            add(waiting)
    return total


def score_answers(
    bundle: Bundle, records: Dialogues, account: Account, listen: Listener
) -> Likelihood:
    """The answers alone, each after all that was said before it. Of two, the chosen one counts."""
    total, context, tokenizer = Likelihood(), bundle.model.config.context, bundle.tokenizer

    def fits(*rows: EncodedExample) -> bool:
        if is_long := max(row.width for row in rows) > context:
            account.leave_out(too_long(context))
        return not is_long

    with _scoring(bundle.model, listen) as nats_of:

        def add(rows: list[EncodedExample]) -> float:
            total.add(batch := _batch_of(rows), nats := nats_of(batch))
            total.bytes += scored_bytes(batch.split(1), tokenizer)
            listen(Preparing(Phrase("Scoring"), total.bytes))
            return nats

        if are_preferences(records):
            for chosen, rejected in preference_rows(tokenizer, records, account):
                if fits(chosen, rejected):
                    total.both.append((-add([chosen]), -nats_of(_batch_of([rejected]))))
        else:
            rows = answer_rows(tokenizer, cast(list[Conversation], records), account)
            for group in _of_equal_length(filter(fits, rows)):
                add(group)
    return total


def _of_equal_length(rows: Iterable[EncodedExample]) -> Iterator[list[EncodedExample]]:
    """Groups that need no padding, which a changed model or a user's hook might notice."""
    waiting: dict[int, list[EncodedExample]] = defaultdict(list)
    for row in rows:
        waiting[row.width].append(row)
        if (len(waiting[row.width]) + 1) * row.width > _TOKENS_AT_ONCE:
            yield waiting.pop(row.width)
    yield from waiting.values()


def _batch_of(rows: list[EncodedExample]) -> Batch:
    return Batch(
        torch.tensor([row.ids for row in rows]), torch.tensor([row.labels for row in rows])
    )


@contextmanager
def _scoring(model: Transformer, listen: Listener) -> Iterator[Callable[[Batch], float]]:
    """Yields a function from a batch to its nats. The model is left as it was found."""
    changed, device = departures(model), next(model.parameters()).device
    if changed:
        listen(Note(Phrase("The model's own code is scored, since {changed}.", changed=changed)))
    # A hook may be gathering statistics, which passes over made-up tokens would spoil.
    if changed and all(each.kind != "hooked" for each in changed):
        with evaluating(model):
            for text in notes_on_mistakes(model, changed):
                listen(Note(text))
    loss = CrossEntropy(for_scoring(model), changed)

    def nats_of(batch: Batch) -> float:
        with blaming() if changed else nullcontext():
            return loss(batch.to(device)).item()

    with evaluating(loss), torch.no_grad(), quick_fp32(device):
        yield nats_of


def scored_bytes(batches: Iterable[Batch], tokenizer: Tokenizer) -> int:
    scored = (batch.labels[batch.labels != IGNORE].tolist() for batch in batches)
    return sum(len(tokenizer.decode(labels).encode()) for labels in scored)
