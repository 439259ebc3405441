"""Training against a reference: the model as it was before the first step.

That model scores each record once, before it learns anything. So the run needs no second copy of
it, and no second forward pass in a step.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from glassformer.phrases import Phrase
from glassformer.step.batch import Batch
from glassformer.step.dpo import dpo_losses, share_won
from glassformer.training.batches import Buckets
from glassformer.training.clock import Clock
from glassformer.training.events import Counted, Listener, Validated
from glassformer.training.likelihood import scored_bytes
from glassformer.training.trainer import Trainer

# Learning from a record takes two or three times as long as scoring it. So what is scored in this
# share of a run's time is about as much as the rest of it can learn from.
_SHARE_OF_TIME = 0.3


class PreferenceTrainer(Trainer):
    batches: Buckets

    @cached_property
    def _reference(self) -> dict[str, Tensor]:
        """The log-probabilities of each record's two answers. NaN until it has been scored."""
        n_held_out = sum(len(batch.ids) for batch in self.validation)
        counts = {"training": self.batches.n_examples, "validation": n_held_out}
        return {split: torch.full((count, 2), math.nan) for split, count in counts.items()}

    def state(self) -> dict[str, Tensor]:
        return super().state() | {f"reference/{split}": x for split, x in self._reference.items()}

    def get_ready(self, n_steps: int, clock: Clock, listen: Listener) -> int:
        """Score the records in the order of the steps, unless a checkpoint has brought them."""
        scores, n_batches = self._reference["training"], min(n_steps, self.batches.steps_per_epoch)
        is_new, started = bool(scores.isnan().all()), clock.elapsed
        allowed = _SHARE_OF_TIME * ((clock.seconds or math.inf) - started)
        for step in range(n_batches):
            rows = self.batches.rows(step)
            if is_new and (not step or self.processes.follow(clock.elapsed - started < allowed)):
                scores[rows] = self._log_probabilities(self.batches.batch(step))
                listen(Counted(Phrase("Scoring with the starting model"), step + 1, n_batches))
            elif scores[rows].isnan().any():
                return step
        return n_steps

    def _batch(self, step: int) -> Batch:
        reference = self._reference["training"][self.batches.rows(step)]
        return self.batches.batch(step)._replace(reference=reference)

    def validate(self, step: int) -> Validated:
        own = torch.cat([self._log_probabilities(batch) for batch in self.validation])
        if step == 0:
            self._reference["validation"].copy_(own)
        gains = own - self._reference["validation"]
        return Validated(
            step,
            dpo_losses(gains, self.recipe.dpo_beta).mean().item(),
            -own[:, 0].sum().item() / max(1, self._n_validation_bytes),
            win_rate=share_won(own),
            reward_accuracy=share_won(gains),
        )

    @cached_property
    def _n_validation_bytes(self) -> int:
        chosen = (Batch(batch.ids[:, 0], batch.labels[:, 0]) for batch in self.validation)
        return scored_bytes(chosen, self._tokenizer)

    @torch.no_grad()
    def _log_probabilities(self, batch: Batch) -> Tensor:
        with self._explaining_errors():
            mine = torch.cat([self.learner.loss(part) for part in self._micro_batches(batch)])
        return self.processes.joined(mine, len(batch.ids)).float().cpu()
