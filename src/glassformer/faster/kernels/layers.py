"""Equals that run kernels. What no kernel takes, or the compiler traces, goes to their parents."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from glassformer.faster.kernels import formulas
from glassformer.faster.kernels.launch import MOST_AXES, ByPart
from glassformer.faster.layers import FastDropout, FastRMSNorm, FastRotate
from glassformer.faster.lean import with_recipe
from glassformer.model.attention import ExplicitAttention
from glassformer.model.layers import Dropout, FeedForward, RMSNorm, gain_of
from glassformer.model.masks import Mask
from glassformer.model.positions import Rotate, Rotation


def suits_kernels(x: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return False
    return x.is_cpu and x.dtype == torch.bfloat16 and 0 < x.ndim <= MOST_AXES and x.stride(-1) == 1


def _in_rows(grad: Tensor) -> Tensor:
    return grad if grad.stride(-1) == 1 else grad.contiguous()


class KernelRMSNorm(FastRMSNorm):
    stands_for = RMSNorm

    def forward(self, x: Tensor) -> Tensor:
        if not suits_kernels(x):
            return super().forward(x)
        return self.normed(x, gain_of(self).to(x.dtype))

    def normed(self, x: Tensor, gain: Tensor) -> Tensor:
        return _RMSNorm.apply(x, gain, self.eps)


class LeanKernelRMSNorm(KernelRMSNorm):
    stands_for = RMSNorm

    def normed(self, x: Tensor, gain: Tensor) -> Tensor:
        return with_recipe(super().normed(x, gain), partial(_rms_norm, eps=self.eps), x, gain)


def _rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    formulas.rms_norm(y := x.new_empty(x.shape), x, gain, eps)
    return y


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        ctx.eps = eps
        ctx.save_for_backward(x, gain)
        return _rms_norm(x, gain, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, gain = ctx.saved_tensors
        grad_x, grad_gain = x.new_empty(x.shape), ByPart.zeros(x)
        formulas.rms_norm_backward(grad_x, grad_gain, _in_rows(grad), x, gain, ctx.eps)
        return grad_x, grad_gain.rows.sum(dim=0), None


class KernelRotate(FastRotate):
    stands_for = Rotate

    def forward(self, x: Tensor, rotation: Rotation) -> Tensor:
        return _Rotate.apply(x, *rotation) if suits_kernels(x) else super().forward(x, rotation)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """It lays the heads one after another, as attention's products want them.

        A single row may be a packed batch, whose tokens are yet to be moved about.
        """
        ctx.save_for_backward(cos, sin)
        n_rows, length, n_heads, width = x.shape
        by_head = (n_heads * length * width, width, length * width, 1)
        y = x.new_empty_strided(x.shape, by_head) if n_rows > 1 else x.new_empty(x.shape)
        formulas.rotate(y, x, cos, sin, 1)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grad_x = grad.new_empty(grad.shape)
        formulas.rotate(grad_x, _in_rows(grad), *ctx.saved_tensors, -1)
        return grad_x, None, None


class KernelDropout(FastDropout):
    """It keeps no mask, since the seed gives that again."""

    stands_for = Dropout

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and suits_kernels(x)):
            return super().forward(x)
        return _Dropout.apply(x, self.p, float(torch.rand((), dtype=torch.float32)))


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float, seed: float) -> Tensor:
        ctx.dice = p, seed
        formulas.dropout(y := x.new_empty(x.shape), x, p, seed)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Dropout.apply(_in_rows(grad), *ctx.dice), None, None


class KernelSwiGLU(FeedForward):
    stands_for = FeedForward

    def forward(self, x: Tensor) -> Tensor:
        if self.gate is None or not suits_kernels(x):
            return super().forward(x)
        gate, up = self.gate(x), self.up(x)
        return self.down(with_recipe(_SwiGLU.apply(gate, up), _swiglu, gate, up))


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    formulas.swiglu(y := torch.empty_like(gate), gate, up)
    return y


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _swiglu(gate, up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grads = torch.empty_like(gate), torch.empty_like(up)
        formulas.swiglu_backward(*grads, _in_rows(grad), gate, up)
        return grads


class KernelAttention(ExplicitAttention):
    """The weights take the scores' place, and grouped heads read their keys without a copy."""

    stands_for = ExplicitAttention

    def forward(  # type: ignore[override]
        self, q: Tensor, k: Tensor, v: Tensor, mask: Mask = None, scale: float | None = None
    ) -> tuple[Tensor, Tensor | None]:
        adds_scores = isinstance(mask, Tensor) and mask.dtype != torch.bool
        is_cached = isinstance(mask, str) and q.shape[2] != k.shape[2]
        if adds_scores or is_cached or not suits_kernels(q):
            return super().forward(q, k, v, mask, scale)
        n_rows, n_groups = k.shape[:2]
        grouped = [x.contiguous().view(n_rows * n_groups, -1, x.shape[-1]) for x in (q, k, v)]
        mixed = _Attention.apply(*grouped, mask, scale or q.shape[-1] ** -0.5, q.shape[:-1])
        return mixed.view(*q.shape[:-1], -1), None


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float, queries: torch.Size
    ) -> Tensor:
        weights = torch.bmm(q, k.mT)
        if isinstance(mask, str):
            formulas.causal_softmax(weights.view(*queries, -1), scale)
        else:
            formulas.softmax(weights.view(*queries, -1), scale, mask)
        ctx.scale = scale
        ctx.save_for_backward(q, k, v, weights)
        return torch.bmm(weights, v)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, weights), (needs_q, needs_k, needs_v, *_) = (
            ctx.saved_tensors,
            ctx.needs_input_grad,
        )
        grad_q = grad_k = None
        grad = grad.contiguous()
        grad_v = torch.bmm(weights.mT, grad) if needs_v else None
        if needs_q or needs_k:
            formulas.softmax_backward(grad_scores := torch.bmm(grad, v.mT), weights, ctx.scale)
            grad_q = torch.bmm(grad_scores, k) if needs_q else None
            grad_k = torch.bmm(grad_scores.mT, q) if needs_k else None
        return grad_q, grad_k, grad_v, None, None, None
