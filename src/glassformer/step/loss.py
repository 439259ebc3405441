"""Cross-entropy straight from the decoder's output, a few positions at a time.

The logits of a whole batch are often the largest tensor of a training step. Here each chunk's
logits are made, scored, turned into gradients and dropped before the next chunk's exist.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from glassformer.config.workload import loss_chunk_rows
from glassformer.edits.probe import agree, apart
from glassformer.faster.kernels import formulas
from glassformer.model.devices import compute_dtype
from glassformer.model.ends import CappedHead
from glassformer.model.layers import widened
from glassformer.step.batch import IGNORE

Scorer = Callable[..., tuple[Tensor, Tensor]]  # logits and labels -> a loss and its gradient


def head_loss(hidden: Tensor, head: nn.Linear, labels: Tensor, score: Scorer) -> Tensor:
    """The summed `score` of the logits `head(hidden)`, which are never all in memory."""
    if isinstance(head, CappedHead):
        score = partial(_score_capped, score, head.capped.cap)
    dtype = compute_dtype(hidden.device, hidden.dtype)
    bias = None if head.bias is None else head.bias.to(dtype)
    inputs = (hidden.flatten(0, -2).to(dtype), head.weight.to(dtype), bias)
    with torch.autocast(hidden.device.type if not hidden.is_meta else "cpu", enabled=False):
        return _ChunkedLoss.apply(*inputs, labels.flatten(), score, torch.is_grad_enabled())


def _score_capped(score: Scorer, cap: float, raw: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    squashed = raw.div_(cap).tanh_()
    loss, error = score(cap * squashed, labels)
    return loss, error.addcmul_(error, squashed.square_(), value=-1)  # tanh′ = 1 − tanh²


def label_log_probabilities(hidden: Tensor, head: nn.Linear, labels: Tensor) -> Tensor:
    """One for each row of `hidden`, (N, D). The backward pass makes each chunk's logits again."""

    def of_chunk(hidden: Tensor, labels: Tensor) -> Tensor:
        return -F.cross_entropy(widened(head(hidden)), labels, reduction="none")

    n_rows = loss_chunk_rows(head.out_features, hidden.is_cpu)
    chunks = zip(hidden.split(n_rows), labels.split(n_rows), strict=True)
    return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        score: Scorer,
        training: bool,
    ) -> Tensor:
        ctx.grads = grad_hidden, grad_weight, grad_bias = [
            torch.zeros_like(x) if x is not None and training and needed else None
            for x, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        total = widened(hidden.new_zeros(()))
        n_rows = loss_chunk_rows(len(weight), hidden.is_cpu)
        for start in range(0, len(hidden), n_rows):
            rows = slice(start, start + n_rows)
            loss, error = score(F.linear(hidden[rows], weight, bias), labels[rows])
            total += loss
            if grad_hidden is not None:
                torch.mm(error, weight, out=grad_hidden[rows])
            if grad_weight is not None:
                torch.addmm(grad_weight, error.T, hidden[rows], out=grad_weight)
            if grad_bias is not None:
                grad_bias += error.sum(0)
            del error
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.grads
        del ctx.grads  # as their only owner, autograd can keep them without a copy
        return *(None if grad is None else grad.mul_(scale) for grad in grads), None, None, None


def score_logits(logits: Tensor, labels: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """Cross-entropy summed over the labels that are not IGNORE, and its gradient, (rows, V)."""
    scored = (labels != IGNORE)[:, None].to(logits.dtype)
    labels = labels.clamp(min=0)[:, None]
    probs = logits.softmax(dim=1)
    # Any logit less its log-probability is the softmax's log-denominator. The largest is safest.
    log_total = widened(logits.amax(1, keepdim=True)) - widened(probs.amax(1, keepdim=True)).log()
    wanted = widened(logits.gather(1, labels))
    if smoothing:
        wanted = wanted.lerp(widened(logits.sum(1, keepdim=True)) / logits.shape[1], smoothing)
        probs -= smoothing / logits.shape[1]
    # The gradient is the predicted distribution less the wanted one.
    error = probs.scatter_add_(1, labels, scored * (smoothing - 1)).mul_(scored)
    return ((log_total - wanted) * scored).sum(), error


def score_in_place(logits: Tensor, labels: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """The same by a kernel, which writes the gradient over the logits."""
    totals, gaps = logits.new_empty(2, len(logits), 1, dtype=torch.float32)
    formulas.cross_entropy(logits, totals, gaps, labels[:, None], smoothing)
    return totals.log_().add_(gaps).sum(), logits


def is_cross_entropy(score: Scorer) -> bool:
    """Only then may the kernel stand in for it: a user may have edited the loss."""
    with apart(), torch.enable_grad():
        logits, labels = 3 * torch.randn(5, 7, dtype=torch.float64), torch.arange(5)
        try:
            loss, error = score(logits.clone(), labels, smoothing=0.1)
        except Exception:  # as an edit that was written for one vocabulary may
            return False
        wanted = F.cross_entropy(
            logits.requires_grad_(), labels, reduction="sum", label_smoothing=0.1
        )
        return agree(wanted.detach(), loss) and agree(torch.autograd.grad(wanted, logits)[0], error)
