"""What follows the forward pass: the lens, a cached step and a training step.

Each must run the user's model. One that cannot is left out, with a note that says why.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch.nn.functional as F
from torch import Tensor

from glassformer.abandoning import stop_if_abandoned
from glassformer.edits.apply import blaming
from glassformer.errors import UserError
from glassformer.explanation.backward import train_once
from glassformer.explanation.prediction import decode_once, logit_lens
from glassformer.explanation.recording import Calls
from glassformer.explanation.records import Decoding, Guesses, LessonNote, Training
from glassformer.explanation.subject import TRAINING_BYTES
from glassformer.model import Transformer
from glassformer.step.batch import IGNORE, Batch

# Each takes more passes through the model, so a trace may be made without it.
CHAPTERS = ("check", "lens", "decoding", "training")

Chapter = TypeVar("Chapter")


class Chapters:
    def __init__(self, model: Transformer, batch: Batch, logits: Tensor, is_stock: bool) -> None:
        self.model, self.batch, self.logits, self.is_stock = model, batch, logits, is_stock
        self.notes: list[LessonNote] = []

    def lens(self, calls: Calls) -> Guesses | None:
        def look() -> Guesses | None:
            if (lens := logit_lens(self.model, calls)) is None:
                self._note("no_lens")
            return lens

        return self._attempt("lens_fails", look)

    def decoding(self) -> Decoding | None:
        if self.model.config.encoder_only:
            self._note("no_decoding")
            return None
        decode = partial(decode_once, self.model, self.batch, self.logits, self.is_stock)
        decoding = self._attempt("cache_fails", decode)
        if decoding and not decoding.agrees:
            self._note("cache_differs", difference=decoding.difference)
        return decoding if decoding and math.isfinite(decoding.difference) else None

    def training(self, free: int, shares_weights: bool) -> Training | None:
        """This changes the model, so it comes last."""
        if not self.batch.n_scored:
            self._note("no_labels")
            return None
        shared = list(self.model.parameters()) if shares_weights else []
        needed = TRAINING_BYTES * sum(tensor.numel() for tensor in self.model.parameters())
        needed += sum(tensor.nbytes for tensor in shared)
        if needed > free:
            self._note("no_training", needed=needed / 1e9, free=free / 1e9)
            return None
        for tensor in shared:
            tensor.data = tensor.data.clone()
        training = self._attempt("training_fails", lambda: train_once(self.model, self.batch))
        if training is None or self.is_stock:
            return training
        figures = [training.loss_before, training.loss_after, *training.gradients.values()]
        if not all(map(math.isfinite, figures)):
            self._note("training_not_finite")
            return None
        loss = F.cross_entropy(self.logits[0], self.batch.labels[0].cpu(), ignore_index=IGNORE)
        if not math.isclose(training.loss_before, loss, rel_tol=1e-3, abs_tol=1e-4):
            self._note("training_differs")
            return None
        return training

    def _attempt(self, note: str, make: Callable[[], Chapter | None]) -> Chapter | None:
        stop_if_abandoned()
        if self.is_stock:
            return make()
        try:
            with blaming(""):
                return make()
        except UserError as error:
            self._note(note, error=str(error).removeprefix(": "))
            return None

    def _note(self, note: str, **facts: object) -> None:
        self.notes.append(LessonNote(note, facts))
