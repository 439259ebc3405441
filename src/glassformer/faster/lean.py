"""Layers that keep less for the backward pass, and make the rest again when it comes.

A linear layer needs its input for its weight's gradient. Where that input is a norm's or a gate's
result, it follows in a pass or two from what the norm or the gate has kept anyway. Such a result
carries its recipe, and the linear layer keeps that in its place.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from glassformer.faster.layers import FastTanhGELU, RMSNormByHand
from glassformer.model.devices import compute_dtype
from glassformer.model.layers import FeedForward, RMSNorm, TanhGELU, gain_of
from glassformer.model.lora import LoRALinear, QLoRALinear


class Recipe(NamedTuple):
    make: Callable[..., Tensor]
    sources: tuple[Tensor, ...]
    version: int  # of the result, which somebody may since have changed in place


def with_recipe(result: Tensor, make: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    if _keeps_anything():
        vars(result)["recipe"] = Recipe(make, tuple(x.detach() for x in sources), result._version)
    return result


def _keeps_anything() -> bool:
    """The compiler decides for itself what to make again."""
    return torch.is_grad_enabled() and not torch.compiler.is_compiling()


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    recipe = vars(x).get("recipe") if weight.requires_grad and _keeps_anything() else None
    if recipe is None or recipe.version != x._version:
        return F.linear(x, weight, bias)
    dtype = compute_dtype(x.device, x.dtype)
    operands = (None if each is None else each.to(dtype) for each in (x, weight, bias))
    return _LinearByRecipe.apply(*operands, recipe.make, *recipe.sources)


class _LinearByRecipe(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, make: Any, *sources: Tensor
    ) -> Tensor:
        ctx.make = make
        ctx.save_for_backward(weight, *sources)
        # Not a view, so that it may be changed in place.
        y = x.new_empty(*x.shape[:-1], len(weight))
        rows, out = x.flatten(0, -2), y.flatten(0, -2)
        if bias is None:
            torch.mm(rows, weight.T, out=out)
        else:
            torch.addmm(bias, rows, weight.T, out=out)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, *sources), rows = ctx.saved_tensors, grad.flatten(0, -2)
        grad_weight = rows.T @ ctx.make(*sources).flatten(0, -2).to(grad.dtype)
        grad_x = grad @ weight if ctx.needs_input_grad[0] else None
        grad_bias = rows.sum(dim=0) if ctx.needs_input_grad[2] else None
        return grad_x, grad_weight, grad_bias, None, *[None] * len(sources)


class LeanLinear(nn.Linear):
    stands_for = nn.Linear

    def forward(self, x: Tensor) -> Tensor:
        return _linear(x, self.weight, self.bias)


class LeanLoRALinear(LoRALinear):
    stands_for = nn.Linear

    def forward(self, x: Tensor) -> Tensor:
        if not (self.lora_scale and _keeps_anything()):
            return super().forward(x)
        y, thin = self.frozen(x), _linear(x, self.lora_a)
        flat = y.flatten(0, -2), thin.flatten(0, -2)
        return torch.addmm(*flat, self.lora_b.T, alpha=self.lora_scale).view_as(y)


class LeanQLoRALinear(LeanLoRALinear, QLoRALinear):
    stands_for = nn.Linear


class LeanRMSNorm(RMSNorm):
    stands_for = RMSNorm

    def forward(self, x: Tensor) -> Tensor:
        weight = gain_of(self).to(x.dtype)
        make: Callable[[Tensor, Tensor], Tensor]
        if x.is_cuda:  # its fused kernel keeps x itself
            make = partial(_rms_norm, self.eps)
            y, source = make(x, weight), x
        else:
            make = torch.mul
            y, source = RMSNormByHand.apply(x, weight, self.eps)
        return with_recipe(y, make, source, weight)


def _rms_norm(eps: float, x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


class _Curve(NamedTuple):
    value: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # the gradient and the input -> the input's


_TANH_GELU = _Curve(
    partial(F.gelu, approximate="tanh"), partial(torch.ops.aten.gelu_backward, approximate="tanh")
)
_CURVES: dict[type, _Curve] = {
    nn.SiLU: _Curve(F.silu, torch.ops.aten.silu_backward),
    nn.GELU: _Curve(F.gelu, torch.ops.aten.gelu_backward),
    nn.ReLU: _Curve(F.relu, partial(torch.ops.aten.threshold_backward, threshold=0)),
    TanhGELU: _TANH_GELU,
    FastTanhGELU: _TANH_GELU,
}


class LeanFeedForward(FeedForward):
    """With a gate, it keeps two wide tensors where the textbook's form keeps four."""

    stands_for = FeedForward

    def forward(self, x: Tensor) -> Tensor:
        if self.gate is None or not _keeps_anything():
            return super().forward(x)
        curve, gate = _CURVES[type(self.activation)], self.gate(x)
        opened, up = self.activation(gate.detach()), self.up(x)
        hidden = _Gated.apply(gate, up, opened, curve)
        del opened
        return self.down(with_recipe(hidden, partial(_gated, curve), gate, up))


def _gated(curve: _Curve, gate: Tensor, up: Tensor) -> Tensor:
    return curve.value(gate).mul_(up)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, opened: Tensor, curve: _Curve) -> Tensor:
        ctx.curve = curve
        ctx.save_for_backward(gate, up)
        return opened * up

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        gate, up = ctx.saved_tensors
        return ctx.curve.backward(grad * up, gate), _gated(ctx.curve, gate, grad), None, None
