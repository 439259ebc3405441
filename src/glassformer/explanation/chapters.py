"""What follows the forward pass: the lens, a cached step, the way back and an update.

Each must run the user's model. One that cannot is left out, with a note that says why.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

from torch import Tensor

from glassformer.abandoning import stop_if_abandoned
from glassformer.edits.apply import blaming
from glassformer.errors import UserError
from glassformer.explanation.backward import BackwardPass, bytes_needed
from glassformer.explanation.beam_tree import BeamTree
from glassformer.explanation.capture import Captured
from glassformer.explanation.checks.verdicts import Check
from glassformer.explanation.example import ExampleMaker
from glassformer.explanation.gradients import Backward
from glassformer.explanation.outline import Outline
from glassformer.explanation.prediction import decode_once, logit_lens, search_once
from glassformer.explanation.recording import Calls
from glassformer.explanation.records import Decoding, Example, Guesses, LessonNote, Training
from glassformer.explanation.update import train_once
from glassformer.model import Transformer
from glassformer.step.batch import Batch

# Each takes more passes through the model, so a trace may be made without it.
CHAPTERS = ("tokenizing", "check", "lens", "decoding", "beam", "backward", "training", "growth")

Chapter = TypeVar("Chapter")


class Chapters:
    def __init__(self, model: Transformer, batch: Batch, logits: Tensor, is_stock: bool) -> None:
        self.model, self.batch, self.logits, self.is_stock = model, batch, logits, is_stock
        self.notes: list[LessonNote] = []
        self.backward_pass: BackwardPass | None = None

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

    def beam(self, example: Example, maker: ExampleMaker) -> BeamTree | None:
        search = partial(search_once, self.model, example, maker)
        return self._attempt("beam_fails", search) if example.source else None

    def run_backward(self, outline: Outline, captured: Mapping[str, Captured], free: int) -> None:
        """`backward` and `training` both need it."""
        if not self.batch.n_scored:
            self._note("no_labels")
        elif (needed := bytes_needed(self.model, captured)) > free:
            self._note("no_backward", needed=needed / 1e9, free=free / 1e9)
        else:
            run = partial(BackwardPass, self.model, outline, captured, self.batch)
            self.backward_pass = self._attempt("backward_fails", run)

    def backward(self, forward: Check, columns: list[int]) -> Backward | None:
        return self.backward_pass.checked(forward, columns) if self.backward_pass else None

    def training(self, free: int, shares_weights: bool) -> Training | None:
        """This changes the model, so it comes last."""
        if not (backward := self.backward_pass):
            return None
        shared = list(self.model.parameters()) if shares_weights else []
        if (needed := sum(tensor.nbytes for tensor in shared)) > free:
            self._note("no_training", needed=needed / 1e9, free=free / 1e9)
            return None
        for tensor in shared:
            tensor.data = tensor.data.clone()
        train = partial(train_once, self.model, self.batch, backward.flow())
        training = self._attempt(
            "training_fails", partial(train, backward.tape.loss if self.is_stock else None)
        )
        if training is None or self.is_stock:
            return training
        figures = [training.loss_before, training.loss_after, *training.gradients.values()]
        if not all(map(math.isfinite, figures)):
            self._note("training_not_finite")
            return None
        if not math.isclose(training.loss_before, backward.tape.loss, rel_tol=1e-3, abs_tol=1e-4):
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
