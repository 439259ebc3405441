"""What a step makes smaller. A learner is handed its objective, and knows nothing else of it."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from glassformer.edits.departures import Departures
from glassformer.faster.kernels.layers import suits_kernels
from glassformer.faster.packing import PackedStack, packing_of
from glassformer.model.layers import widened
from glassformer.model.transformer import Transformer
from glassformer.step.balancing import Balancer
from glassformer.step.batch import IGNORE, Batch
from glassformer.step.loss import (
    Scorer,
    head_loss,
    is_cross_entropy,
    label_log_probabilities,
    score_in_place,
    score_logits,
)


class Objective(nn.Module):
    """Batch -> summed loss. It is a module so that DDP, FSDP and the compiler can wrap it."""

    def __init__(
        self, model: Transformer, changed: Departures, label_smoothing: float = 0.0
    ) -> None:
        super().__init__()
        self.model, self.label_smoothing = model, label_smoothing
        # The chunked loss calls neither the head nor the model itself, but only their parts.
        self.needs_logits = Departures(
            each
            for each in changed
            if not each.path or each in changed.within("head") or each.kind == "source"
        )
        self.balancer = Balancer(model)
        if self.balancer.routers:
            self.register_forward_hook(Objective._add_balancing)

    def count(self, batch: Batch) -> int:
        """How many terms the batch's loss is the sum of."""
        raise NotImplementedError

    def compile_loss(self) -> None:
        """Fuse the loss's own element-wise work, if it has enough of that."""

    def use_kernels(self) -> None:
        """The same for a bf16 step on a CPU."""

    def logits(self, batch: Batch) -> Tensor:
        """From the model's own forward pass, (B, T, V), in 32 bits at least."""
        with self._balancing(batch):
            if batch.source is None:
                return widened(self.model(batch.ids))
            return widened(
                self.model(batch.ids, source=batch.source, source_real=batch.source_real)
            )

    def scored_hidden(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """What the head would read at the scored positions, (N, D), and their labels."""
        stack, labels = self.model.stack, batch.labels.flatten()
        if labels.is_meta or len(scored := (labels != IGNORE).nonzero()[:, 0]) == len(labels):
            return self._hidden(batch), labels
        may_pack = isinstance(stack, PackedStack) and len(batch.ids) > 1
        if not (may_pack and (packing := packing_of(batch.ids, batch.needed))):
            return self._hidden(batch).index_select(0, scored), labels[scored]
        with self._balancing(None):
            hidden = cast(PackedStack, stack).read_packed(batch.ids, packing)
        return hidden.index_select(0, packing.slots.flatten()[scored]), labels[scored]

    def _hidden(self, batch: Batch) -> Tensor:
        """At every position, (B·T, D)."""
        model = self.model
        with self._balancing(batch):
            memory = None if batch.source is None else model.encode(batch.source, batch.source_real)
            return model.decode(batch.ids, memory, source_real=batch.source_real).flatten(0, 1)

    def log_probabilities(self, batch: Batch) -> Tensor:
        """(B,): for each row, the sum over its scored labels."""
        if self.needs_logits:
            logits = self.logits(batch).transpose(1, 2)
            return -F.cross_entropy(
                logits, batch.labels, ignore_index=IGNORE, reduction="none"
            ).sum(1)
        hidden, labels = self.scored_hidden(batch)
        each = label_log_probabilities(hidden, self.model.head, labels)
        return (
            each.new_zeros(batch.labels.shape).masked_scatter(batch.labels != IGNORE, each).sum(1)
        )

    def _balancing(self, padded: Batch | None) -> AbstractContextManager[None]:
        if not (self.balancer.routers and torch.is_grad_enabled()):
            return nullcontext()
        return self.balancer.watching(padded.needed if padded else None)

    def _add_balancing(self, inputs: tuple[Batch], loss: Tensor) -> Tensor:
        """Its gradient alone, so that the loss that is reported still compares with any model's."""
        if (balancing := self.balancer.take_loss()) is None:
            return loss
        return loss + self.count(inputs[0]) * (balancing - balancing.detach())


class CrossEntropy(Objective):
    """The negative log-likelihood of each scored token."""

    score: Scorer = staticmethod(score_logits)
    runs_kernels = False

    def count(self, batch: Batch) -> int:
        return batch.n_scored

    def compile_loss(self) -> None:
        self.score = torch.compile(self.score, dynamic=False)

    def use_kernels(self) -> None:
        self.runs_kernels = is_cross_entropy(self.score)

    def forward(self, batch: Batch) -> Tensor:
        smoothing = self.label_smoothing if self.training else 0.0
        if self.needs_logits:
            logits, labels = self.logits(batch).flatten(0, 1), batch.labels.flatten()
            return F.cross_entropy(
                logits, labels, ignore_index=IGNORE, reduction="sum", label_smoothing=smoothing
            )
        hidden, labels = self.scored_hidden(batch)
        score = score_in_place if self.runs_kernels and suits_kernels(hidden) else self.score
        return head_loss(hidden, self.model.head, labels, partial(score, smoothing=smoothing))
