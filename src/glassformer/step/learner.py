"""One training step: forward, loss, backward, update."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from glassformer.config.optimizer import OptimizerConfig
from glassformer.config.workload import Parallelism, Workload
from glassformer.edits.code import patched_method
from glassformer.edits.cores import switch_cores
from glassformer.edits.departures import Departures, departures
from glassformer.errors import UserError
from glassformer.faster.stand_in import use_kernels, use_training_equals
from glassformer.model.block import Block
from glassformer.model.devices import autocast, narrow_dtype, quick_fp32
from glassformer.model.experts import MixtureOfExperts
from glassformer.model.lora import Adapted, add_lora, quantizable, quantize
from glassformer.model.transformer import Transformer
from glassformer.step.batch import Batch
from glassformer.step.objective import CrossEntropy, Objective
from glassformer.step.optimizer import Optimizer
from glassformer.step.parallel import holding_gradients, replicate, shard, share_buffers
from glassformer.step.scaling import LossScale

MakeObjective = Callable[[Transformer, Departures, float], Objective]


class Learner:
    """A model set up for a workload, with its objective and its optimizer.

    Under LoRA, the parameters that are `new` are trained in full beside the adapters.
    Without `kernels`, a CPU runs the operations that another device would.
    """

    def __init__(
        self,
        model: Transformer,
        workload: Workload,
        tuning: OptimizerConfig,
        device: torch.device | None = None,
        parallelism: Parallelism | None = None,
        objective: MakeObjective = CrossEntropy,
        new: Iterable[Tensor] = (),
        kernels: bool = True,
    ) -> None:
        self.model, self.workload, self.tuning = model, workload, tuning
        self.device = device or next(model.parameters()).device
        self.departures = departures(model)
        self.adapted = Adapted()
        if workload.lora_rank:
            self._adapt(workload.lora_rank, set(new))
        switch_cores(model, workload.attention, self.departures)
        use_training_equals(model, self.departures)
        kernels = kernels and workload.runs_kernels and use_kernels(model, self.departures)
        model.use_recompute(workload.recompute)
        self.objective = objective(model, self.departures, tuning.label_smoothing).train()
        if kernels:
            self.objective.use_kernels()
        self._wrapped: nn.Module = self.objective
        if parallelism == "fsdp":
            narrow = narrow_dtype(workload.precision) if workload.is_mixed else None
            shard(self.objective, self.device, narrow)
        else:
            model.to(self.device)
        self.optimizer = Optimizer(model, workload, tuning, kernels)
        self.loss_scale = LossScale() if workload.precision == "fp16-mixed" else None
        self._trained = [slot.parameter for slot in self.optimizer.slots]
        if not self._trained:
            raise UserError("Every parameter is frozen, so there is nothing to train. Free some.")
        self._shares_buffers = parallelism == "ddp" and bool(self.departures)
        if parallelism == "ddp":
            self._wrapped = replicate(self.objective, may_skip_parameters=bool(self.departures))

    def _adapt(self, rank: int, new: set[Tensor]) -> None:
        model, workload, changed = self.model, self.workload, _intercepted(self.model)
        scale, targets = workload.lora_scale, workload.lora_targets
        self.adapted = add_lora(model, rank, changed, new, scale, targets)
        if workload.quantize:
            layers = quantizable(model, changed).values()
            quantize((x for x in layers if new.isdisjoint(x.parameters())), self.device)

    def compile(self) -> None:
        """Fuse the element-wise work. The blocks are alike, so one compilation serves them all.

        A mixture's shapes change with every step, so its blocks are left as they are.
        """
        for module in self.model.modules():
            if isinstance(module, Block) and not isinstance(module.ffn, MixtureOfExperts):
                module.compile()
        self.objective.compile_loss()

    def loss(self, batch: Batch) -> Tensor:
        """The summed loss of one batch, in the workload's precision."""
        with autocast(self.workload):
            return self._wrapped(batch.to(self.device))

    def share_buffers(self) -> None:
        """Each process has moved a user's buffers by its own data. All take the first one's."""
        if self._shares_buffers:
            share_buffers(self.model)

    def step(
        self, batches: Sequence[Batch], rate_scale: float = 1.0, n_scored: float | None = None
    ) -> Tensor:
        """Learn from these micro-batches as if they were one. Returns the loss for each token.

        Among several processes, `n_scored` is the mean of their counts of scored tokens.
        """
        n_scored = n_scored or sum(map(self.objective.count, batches)) or 1
        passes = partial(self._passes, batches, n_scored)
        # oneDNN speeds up large products, but slows the many small ones in fused attention.
        with quick_fp32(self.device) if self.workload.attention == "explicit" else nullcontext():
            total = self.loss_scale.backward(passes, self._trained) if self.loss_scale else passes()
            if self.tuning.clip:
                nn.utils.clip_grad_norm_(self._trained, self.tuning.clip)
            self.optimizer.step(rate_scale)
        self.share_buffers()
        return total

    def _passes(self, batches: Sequence[Batch], n_scored: float, scale: float = 1.0) -> Tensor:
        """Leaves the gradients of `scale` times the loss that it returns."""
        total = torch.zeros((), device=self.device)
        for batch in batches:
            with nullcontext() if batch is batches[-1] else holding_gradients(self._wrapped):
                share = self.loss(batch) / n_scored
                (share if scale == 1 else share * scale).backward()
            total += share.detach()
        return total


def _intercepted(model: nn.Module) -> set[str]:
    """The linear layers in whose calls a user's code takes part, also within their own modules."""
    is_patched = patched_method(nn.Linear)
    return {
        path
        for path, layer in model.named_modules()
        if is_patched
        or layer._forward_hooks
        or layer._forward_pre_hooks
        or "forward" in vars(layer)
    }
