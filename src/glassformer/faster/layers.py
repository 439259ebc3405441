"""Each class computes what its textbook parent does, from the same tensors, in less time."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from glassformer.model.devices import compute_dtype, fp32_products
from glassformer.model.fused import FusedAttention
from glassformer.model.layers import Dropout, LayerNorm, RMSNorm, TanhGELU, gain_of
from glassformer.model.masks import Mask
from glassformer.model.positions import RotaryAngles, Rotate, Rotation


class FastLayerNorm(LayerNorm):
    stands_for = LayerNorm

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = gain_of(self).to(x.dtype), self.bias.to(x.dtype)
        return F.layer_norm(x, weight.shape, weight, bias, self.eps)


class FastFusedAttention(FusedAttention):
    """For use within `quick_fp32`. On a short text's small tiles, oneDNN is the slower by far."""

    stands_for = FusedAttention

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Mask = None, scale: float | None = None
    ) -> tuple[Tensor, None]:
        with fp32_products("ieee") if k.shape[-2] < 512 else nullcontext():
            return super().forward(q, k, v, mask, scale)


class FastRMSNorm(RMSNorm):
    stands_for = RMSNorm

    def forward(self, x: Tensor) -> Tensor:
        weight = gain_of(self).to(x.dtype)
        if x.is_cuda:
            return F.rms_norm(x, weight.shape, weight, self.eps)
        return RMSNormByHand.apply(x, weight, self.eps)[0]


class RMSNormByHand(torch.autograd.Function):
    """Only CUDA has a fused kernel. Elsewhere this gradient takes a third of autograd's time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """The result, and x at unit length, which is all that is kept of it."""
        wide = torch.promote_types(x.dtype, torch.float32)
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=wide)
        scale = length.square_().div_(len(weight)).add_(eps).rsqrt_().to(x.dtype)
        unit = x * scale
        ctx.save_for_backward(unit, scale, weight)
        ctx.mark_non_differentiable(unit)
        ctx.set_materialize_grads(False)
        return unit * weight, unit

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor, Tensor, None]:
        unit, scale, weight = ctx.saved_tensors
        product = (grad * unit).reshape(-1, len(weight))
        # Stretching x changes nothing, so the part of the gradient along x is taken out.
        along = (product @ weight).view_as(scale)
        grad_x = (grad * weight).addcmul_(unit, along, value=-1 / len(weight)).mul_(scale)
        return grad_x, product.sum(0), None


class FastTanhGELU(TanhGELU):
    stands_for = TanhGELU

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and not torch.is_grad_enabled():
            return super().forward(x)  # as quick there, and it rounds as GPT-2's reference does
        return F.gelu(x, approximate="tanh")


class FastDropout(Dropout):
    stands_for = Dropout

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not self.p:
            return x
        if not x.is_cpu:
            return F.dropout(x, self.p)
        # On a CPU the random numbers are the cost, so each 64-bit draw serves four values.
        draws = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
        dice = draws.view(torch.int16)[: x.numel()].view(x.shape)
        keep = dice.ge_(round(self.p * 2**16) - 2**15).to(x.dtype)
        return x * keep.div_(1 - self.p)


class FastRotaryAngles(RotaryAngles):
    """Its tables span both halves of a head, (cos, cos) and (−sin, sin), for `FastRotate`."""

    stands_for = RotaryAngles

    def forward(self, positions: Tensor, dtype: torch.dtype = torch.float32) -> Rotation:
        cos, sin = super().forward(positions, compute_dtype(positions.device, dtype))
        return Rotation(torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1))


class FastRotate(Rotate):
    """Three passes over the channels, where the textbook's form takes seven."""

    stands_for = Rotate

    def forward(self, x: Tensor, rotation: Rotation) -> Tensor:
        partners = x.roll(x.shape[-1] // 2, dims=-1)
        return torch.addcmul(x * rotation.cos, partners, rotation.sin).to(rotation.cos.dtype)
