"""What a step makes smaller. A learner is handed its objective, and knows nothing else of it."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from glassformer.edits.departures import Departures
from glassformer.model.transformer import Transformer
from glassformer.step.batch import IGNORE, Batch
from glassformer.step.loss import Scorer, head_loss, score_logits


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

    def count(self, batch: Batch) -> int:
        """How many terms the batch's loss is the sum of."""
        raise NotImplementedError

    def compile_loss(self) -> None:
        """Fuse the loss's own element-wise work, if it has enough of that."""

    def logits(self, batch: Batch) -> Tensor:
        """From the model's own forward pass, (B, T, V), in 32 bits at least."""
        if batch.source is None:
            logits = self.model(batch.ids)
        else:
            logits = self.model(batch.ids, source=batch.source, source_real=batch.source_real)
        return logits.to(torch.promote_types(logits.dtype, torch.float32))


class CrossEntropy(Objective):
    """The negative log-likelihood of each scored token."""

    score: Scorer = staticmethod(score_logits)

    def count(self, batch: Batch) -> int:
        return batch.n_scored

    def compile_loss(self) -> None:
        self.score = torch.compile(self.score, dynamic=False)

    def forward(self, batch: Batch) -> Tensor:
        model, smoothing = self.model, self.label_smoothing if self.training else 0.0
        if self.needs_logits:
            logits, labels = self.logits(batch).flatten(0, 1), batch.labels.flatten()
            return F.cross_entropy(
                logits, labels, ignore_index=IGNORE, reduction="sum", label_smoothing=smoothing
            )
        memory = None if batch.source is None else model.encode(batch.source, batch.source_real)
        hidden = model.decode(batch.ids, memory, source_real=batch.source_real)  # (B, T, D)
        return head_loss(hidden, model.head, batch.labels, partial(self.score, smoothing=smoothing))
