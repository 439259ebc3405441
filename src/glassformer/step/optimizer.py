"""AdamW, SGD and Muon behind one small class.

It calls PyTorch's fused kernels itself: `torch.optim.Optimizer` would import the compiler, which
costs a short run most of a second.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from glassformer.config.optimizer import OptimizerConfig
from glassformer.config.quantized import MIN_8BIT_SIZE
from glassformer.config.workload import Workload, muon_stack_size
from glassformer.faster.kernels import formulas
from glassformer.faster.kernels.layers import suits_kernels
from glassformer.model.devices import has_fast_bf16
from glassformer.model.roles import Role, roles
from glassformer.model.transformer import Transformer
from glassformer.step.adamw_8bit import AdamW8bit
from glassformer.step.muon import orthogonalize
from glassformer.step.shards import local, own_rows, whole

_BLOCK_MATRICES: tuple[Role, ...] = ("reads", "writes", "adapter", "own_linear")
_DECAYED: tuple[Role, ...] = (*_BLOCK_MATRICES, "embedding", "head")


@dataclass
class Slot:
    """A trained tensor and what the optimizer remembers about it."""

    name: str
    parameter: nn.Parameter
    master: Tensor  # the parameter itself, or an fp32 copy if that is bf16
    rate: float
    shrink: float  # the share that weight decay takes off in a step at the full rate
    moments: list[Tensor] = field(default_factory=list)

    @property
    def weight_decay(self) -> float:
        return self.shrink / (self.rate or 1)

    def take_gradient(self, widen: bool = True) -> Tensor:
        gradient, self.parameter.grad = self.parameter.grad, None
        assert gradient is not None
        return gradient.to(self.master.dtype) if widen else gradient

    def publish(self) -> None:
        if self.master.dtype != self.parameter.dtype:
            self.parameter.copy_(self.master)


class Optimizer:
    """Updates a model's trainable tensors. Under Muon, all but the blocks' matrices get AdamW.

    With bf16 precision, making one keeps the fp32 weights here and narrows the model's.
    """

    def __init__(
        self, model: Transformer, workload: Workload, tuning: OptimizerConfig, kernels: bool = False
    ) -> None:
        self.tuning, self.n_steps, self._kernels = tuning, 0, kernels
        self.sgd: list[Slot] = []
        self.adamw: list[Slot] = []
        self.adamw_8bit: list[Slot] = []
        self.muon: dict[tuple[int, ...], list[Slot]] = defaultdict(list)
        self.in_8bit: AdamW8bit | None = None
        role_of = roles(model)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                self._enrol(name, parameter, role_of[parameter], workload)
        if workload.precision == "bf16":
            model.to(torch.bfloat16)

    def _enrol(self, name: str, parameter: nn.Parameter, role: Role, workload: Workload) -> None:
        if _has_gaps(parameter):
            parameter.data = parameter.data.clone()
        tuning, master = self.tuning, parameter.detach()
        if master.dtype == torch.bfloat16:
            master = master.float()
        block_rate = tuning.muon_rate if workload.optimizer == "muon" else tuning.rate
        shrink = block_rate * tuning.weight_decay if role in _DECAYED else 0.0
        slot = Slot(name, parameter, master, tuning.rate, shrink)
        if role == "embedding" and tuning.embedding_rate is not None:
            slot.rate = tuning.embedding_rate
        if workload.optimizer == "sgd":
            self.sgd.append(slot)
        elif workload.optimizer == "muon" and role in _BLOCK_MATRICES:
            slot.rate, slot.moments = tuning.muon_rate, [torch.zeros_like(master)]
            self.muon[tuple(sorted(master.shape))].append(slot)
        elif workload.optimizer == "adamw-8bit" and master.numel() >= MIN_8BIT_SIZE:
            self.in_8bit = self.in_8bit or AdamW8bit(tuning, master.device)
            slot.moments = self.in_8bit.new_moments(master)
            self.adamw_8bit.append(slot)
        else:
            slot.moments = [torch.zeros_like(master), torch.zeros_like(master)]
            self.adamw.append(slot)

    @property
    def slots(self) -> Iterator[Slot]:
        yield from self.sgd + self.adamw + self.adamw_8bit
        for same_shape in self.muon.values():
            yield from same_shape

    @torch.no_grad()
    def step(self, rate_scale: float = 1.0) -> None:
        """Move every weight against its gradient, and free the gradient.

        One that the step did not use, such as an idle expert's, stays as it is.
        """
        self.n_steps += 1
        for slot in _used(self.sgd):
            slot.master.mul_(1 - slot.shrink * rate_scale)
            slot.master.sub_(slot.take_gradient(), alpha=slot.rate * rate_scale)
            slot.publish()
        for group in filter(None, map(_used, self._adamw_groups)):
            self._adamw(group, rate_scale)
        for slot in _used(self.adamw_8bit):
            assert self.in_8bit
            settings = self.n_steps, slot.rate * rate_scale, slot.weight_decay
            self.in_8bit.update(slot.master, slot.take_gradient(), slot.moments, *settings)
            slot.publish()
        for shape, same_shape in self.muon.items():
            size = muon_stack_size(shape[0] * shape[1])
            used = _used(same_shape)
            for start in range(0, len(used), size):
                self._muon(used[start : start + size], rate_scale)

    @cached_property
    def _adamw_groups(self) -> list[list[Slot]]:
        """Tensors with equal settings share a call, unless their gradients need an fp32 copy."""
        groups = defaultdict(list)
        for slot in self.adamw:
            is_copied = slot.master.dtype != slot.parameter.dtype
            groups[slot.rate, slot.shrink, is_copied and slot.name].append(slot)
        return list(groups.values())

    def _adamw(self, slots: list[Slot], rate_scale: float) -> None:
        if self._runs_kernels(first := slots[0]):
            self._adamw_by_kernel(first, rate_scale)  # a bf16 tensor is alone in its group
            return
        weights = [local(slot.master) for slot in slots]
        counts = weights[0].new_full((len(slots),), self.n_steps - 1, dtype=torch.float32)
        adamw(
            weights,
            [local(slot.take_gradient()) for slot in slots],
            [local(slot.moments[0]) for slot in slots],
            [local(slot.moments[1]) for slot in slots],
            [],
            list(counts),
            fused=True,
            amsgrad=False,
            beta1=self.tuning.beta1,
            beta2=self.tuning.beta2,
            lr=first.rate * rate_scale,
            weight_decay=first.weight_decay,
            eps=self.tuning.eps,
            maximize=False,
        )
        for slot in slots:
            slot.publish()

    def _adamw_by_kernel(self, slot: Slot, rate_scale: float) -> None:
        beta1, beta2 = self.tuning.beta1, self.tuning.beta2
        spread = (1 - beta2**self.n_steps) ** 0.5
        rate = slot.rate * rate_scale
        formulas.adamw(
            slot.master,
            slot.parameter,
            *slot.moments,
            slot.take_gradient(widen=False),
            1 - beta1,
            1 - beta2,
            self.tuning.eps * spread,
            1 - rate * slot.weight_decay,
            rate * spread / (1 - beta1**self.n_steps),
        )

    def _muon(self, slots: list[Slot], rate_scale: float) -> None:
        """Matrices of one shape are stacked, since small products are quicker as a batch."""
        first = slots[0].parameter
        narrow = first.dtype == torch.bfloat16 or (first.is_cuda and has_fast_bf16(first.device))
        dtype = torch.bfloat16 if narrow else first.dtype
        stack = local(first).new_empty((len(slots), *sorted(first.shape)), dtype=dtype)
        for index, slot in enumerate(slots):
            stack[index] = _lying(whole(self._with_momentum(slot)))
        for slot, direction in zip(slots, orthogonalize(stack), strict=True):
            rows, columns = slot.master.shape
            rate = slot.rate * rate_scale * max(1, rows / columns) ** 0.5
            update = direction.T if rows > columns else direction
            self._descend(slot, update, 1 - slot.shrink * rate_scale, rate)

    def _with_momentum(self, slot: Slot) -> Tensor:
        """In Nesterov's form."""
        velocity, momentum = slot.moments[0], self.tuning.momentum
        if self._runs_kernels(slot):
            formulas.nesterov(gradient := slot.take_gradient(widen=False), velocity, momentum)
            return gradient
        gradient = slot.take_gradient()
        return gradient.lerp_(velocity.lerp_(gradient, 1 - momentum), momentum)

    def _descend(self, slot: Slot, update: Tensor, kept: float, rate: float) -> None:
        if self._runs_kernels(slot):
            formulas.descend(slot.master, slot.parameter, update.contiguous(), kept, rate)
        else:
            local(slot.master.mul_(kept)).sub_(own_rows(update, slot.master), alpha=rate)
            slot.publish()

    def _runs_kernels(self, slot: Slot) -> bool:
        return self._kernels and suits_kernels(slot.parameter)


def _has_gaps(x: Tensor) -> bool:
    """As a matrix cut to its first columns has. Fused AdamW would move the wrong numbers."""
    return not x.is_contiguous() and torch.empty_like(x, device="meta").stride() != x.stride()


def _used(slots: list[Slot]) -> list[Slot]:
    return [slot for slot in slots if slot.parameter.grad is not None]


def _lying(matrix: Tensor) -> Tensor:
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
