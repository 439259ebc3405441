"""One training step, from the gradients that the backward pass left. It changes the model."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adamw import adamw

from glassformer.config.optimizer import OptimizerConfig
from glassformer.edits.formulas import rows_at_once
from glassformer.explanation.outline import depths_of
from glassformer.explanation.records import Array, Training, Update
from glassformer.model import Transformer
from glassformer.step.balancing import Balancer
from glassformer.step.batch import IGNORE, Batch


def train_once(
    model: Transformer, batch: Batch, flow: Mapping[str, Array], loss_before: float | None
) -> Training:
    """Without `loss_before` it is measured again, as a model that draws noise would show."""
    loss_before = _loss_now(model, batch) if loss_before is None else loss_before
    settings = OptimizerConfig(rate=_gentle_rate(sum(x.numel() for x in model.parameters())))
    _add_balancing(model, batch)
    gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    norms = {name: norm_of(gradient) for name, gradient in gradients.items()}
    name, at = _steepest(model, gradients, norms)
    weight, gradient = model.get_parameter(name), gradients[name][at].item()
    before = weight[at].item()
    for tensor in model.parameters():
        if tensor.grad is not None:
            _first_adam_step(tensor.detach(), tensor.grad, settings)
    update = _adam_by_hand(f"{name}{list(at)}", before, gradient, weight[at].item(), settings)
    model.zero_grad()
    return Training(settings, loss_before, _loss_now(model, batch), norms, flow, update)


def mean_loss(logits: Tensor, batch: Batch) -> Tensor:
    labels = batch.labels[0].to(logits.device)
    return F.cross_entropy(logits[0].float(), labels, ignore_index=IGNORE)


def norm_of(gradient: Tensor) -> float:
    """Summed in 64 bits on the CPU, since Apple's GPUs have no such type."""
    return float(gradient.norm(dim=-1).cpu().double().norm())


@torch.no_grad()
def _loss_now(model: Transformer, batch: Batch) -> float:
    return float(mean_loss(model(batch.ids, source=batch.source), batch))


def _gentle_rate(n_parameters: int) -> float:
    """Adam's first step moves every weight by the rate. This keeps the whole move near 0.1 long."""
    return min(1e-3, 10.0 ** round(math.log10(0.1 / math.sqrt(n_parameters))))


def _add_balancing(model: Transformer, batch: Batch) -> None:
    """A mixture is also trained to spread its tokens, which takes a pass of its own."""
    if (balancer := Balancer(model)).routers:
        with balancer.watching(batch.needed):
            model(batch.ids, source=batch.source)
        if (loss := balancer.take_loss()) is not None and loss.requires_grad:
            loss.backward()


def _steepest(
    model: Transformer, gradients: Mapping[str, Tensor], norms: Mapping[str, float]
) -> tuple[str, tuple[int, ...]]:
    """The name and place of the steepest weight in the last block's `down`.

    Without one, it is in the last tensor that has a gradient.
    """
    stack = model.config.main_stack
    usual = f"{stack}.blocks.{depths_of(model)[stack] - 1}.ffn.down.weight"
    name = next(filter(norms.get, [usual, *reversed(list(norms))]), next(iter(norms)))
    at = np.unravel_index(int(gradients[name].abs().argmax()), gradients[name].shape)
    return name, tuple(map(int, at))


def _first_adam_step(weight: Tensor, gradient: Tensor, settings: OptimizerConfig) -> None:
    """By the kernel that `train` calls. No second step needs the moments, so none are kept."""
    for part, its_gradient in zip(_parts(weight), _parts(gradient), strict=True):
        adamw(
            [part],
            [its_gradient],
            [torch.zeros_like(part)],
            [torch.zeros_like(part)],
            [],
            [part.new_zeros((), dtype=torch.float32)],
            fused=True,
            amsgrad=False,
            beta1=settings.beta1,
            beta2=settings.beta2,
            lr=settings.rate,
            weight_decay=0.0,
            eps=settings.eps,
            maximize=False,
        )


def _parts(x: Tensor) -> Iterator[Tensor]:
    """The kernel takes each tensor as one run of memory."""
    yield from x.split(rows_at_once(x)) if x.ndim > 1 and x.is_contiguous() else [x]


def _adam_by_hand(
    name: str, before: float, gradient: float, real: float, settings: OptimizerConfig
) -> Update:
    mean, square = (1 - settings.beta1) * gradient, (1 - settings.beta2) * gradient**2
    corrected_mean, corrected_square = mean / (1 - settings.beta1), square / (1 - settings.beta2)
    after = before - settings.rate * corrected_mean / (math.sqrt(corrected_square) + settings.eps)
    return Update(
        name, before, gradient, mean, square, corrected_mean, corrected_square, after, real
    )
