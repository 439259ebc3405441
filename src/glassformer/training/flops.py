"""The FLOPs of a run's steps, counted as `cost` counts them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from glassformer.config.workload import Workload
from glassformer.costing.fit import train_step_flops
from glassformer.step.batch import Batch
from glassformer.step.learner import Learner
from glassformer.training import trials

_TRIAL_LENGTH = 256  # tokens, at most


class StepFlops(NamedTuple):
    per_token: float
    update: int  # Muon's products, which do not grow with the batch

    def of(self, n_steps: int, n_tokens: int) -> int:
        return round(n_tokens * self.per_token) + n_steps * self.update


def step_flops(learner: Learner, batches: Sequence[Batch]) -> StepFlops:
    """Exact for running text. Examples are all taken to have the mean lengths of these batches."""
    config, rows = learner.model.config, sum(x.ids[..., 0].numel() for x in batches)
    seq = round(sum(x.ids.numel() for x in batches) / rows)
    source_seq = round(sum(x.source.numel() for x in batches if x.source is not None) / rows)
    one = replace(learner.workload, batch=1, accumulation=1, seq=seq, source_seq=source_seq or None)

    def passes(workload: Workload) -> int:
        return train_step_flops(config, replace(workload, optimizer="sgd"))

    per_token = passes(one) / seq
    if learner.departures:  # no formula describes it, so its products are counted on a short text
        length = min(seq, _TRIAL_LENGTH)
        stock = passes(replace(one, seq=length, source_seq=None))
        per_token *= trials.flops(learner.model, length) / stock
    return StepFlops(per_token, train_step_flops(config, one) - passes(one))
