"""One training step: forward, loss, backward, update."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from glassformer.config.optimizer import Tuning
from glassformer.config.workload import Parallelism, Workload
from glassformer.edits.cores import switch_cores
from glassformer.edits.departures import departures
from glassformer.faster.stand_in import use_faster_equals
from glassformer.model.block import Block
from glassformer.model.devices import quick_fp32
from glassformer.model.lora import add_lora
from glassformer.model.transformer import Transformer
from glassformer.step.batch import Batch
from glassformer.step.loss import Objective
from glassformer.step.optimizer import Optimizer
from glassformer.step.parallel import holding_gradients, replicate, shard


class Learner:
    """A model set up for a workload, with its loss and its optimizer."""

    def __init__(
        self,
        model: Transformer,
        workload: Workload,
        tuning: Tuning,
        device: torch.device | None = None,
        parallelism: Parallelism | None = None,
    ) -> None:
        self.model, self.workload, self.tuning = model, workload, tuning
        self.device = device or model.head.weight.device
        self.departures = departures(model)
        if workload.lora_rank:
            add_lora(model, workload.lora_rank)
        switch_cores(model, workload.attention, self.departures)
        use_faster_equals(model, self.departures)
        model.use_recompute(workload.recompute)
        self._plain = Objective(model, tuning.label_smoothing).train()
        self.objective: nn.Module = self._plain
        if parallelism == "fsdp":
            shard(self.objective, self.device, mixed=workload.precision == "bf16-mixed")
        else:
            model.to(self.device)
        self.optimizer = Optimizer(model, workload, tuning)
        self._trained = [slot.parameter for slot in self.optimizer.slots]
        if parallelism == "ddp":
            self.objective = replicate(self.objective)

    def compile(self) -> None:
        """Fuse the element-wise work. The blocks are alike, so one compilation serves them all."""
        for module in self.model.modules():
            if isinstance(module, Block):
                module.compile()
        self._plain.score = torch.compile(self._plain.score, dynamic=False)

    def loss(self, batch: Batch) -> Tensor:
        """The summed loss of one batch, in the workload's precision."""
        mixed = self.workload.precision == "bf16-mixed"
        with torch.autocast(self.workload.device, torch.bfloat16, enabled=mixed):
            return self.objective(batch.to(self.device))

    def step(
        self, batches: Sequence[Batch], rate_scale: float = 1.0, n_scored: float | None = None
    ) -> Tensor:
        """Learn from these micro-batches as if they were one. Returns the loss for each token.

        Among several processes, `n_scored` is the mean of their counts of scored tokens.
        """
        n_scored = n_scored or sum(batch.n_scored for batch in batches) or 1
        total = torch.zeros((), device=self.device)
        # The fused kernel's many small products are slower that way.
        with quick_fp32(self.device) if self.workload.attention == "explicit" else nullcontext():
            for batch in batches:
                with nullcontext() if batch is batches[-1] else holding_gradients(self.objective):
                    share = self.loss(batch) / n_scored
                    share.backward()
                total += share.detach()
            if self.tuning.clip:
                nn.utils.clip_grad_norm_(self._trained, self.tuning.clip)
            self.optimizer.step(rate_scale)
        return total
