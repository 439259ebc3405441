"""Which equals compute what the textbook's modules do, as their code stands just now."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from glassformer.config.model import ModelConfig
from glassformer.edits.code import while_code_is_unchanged
from glassformer.edits.probe import TOLERANCE, agree, apart
from glassformer.faster.kernels.layers import (
    KernelAttention,
    KernelDropout,
    KernelRMSNorm,
    KernelRotate,
    KernelSwiGLU,
    LeanKernelRMSNorm,
)
from glassformer.faster.layers import (
    FastDropout,
    FastLayerNorm,
    FastRMSNorm,
    FastRotaryAngles,
    FastRotate,
    FastTanhGELU,
)
from glassformer.faster.lean import (
    LeanFeedForward,
    LeanLinear,
    LeanLoRALinear,
    LeanQLoRALinear,
    LeanRMSNorm,
)
from glassformer.graph.positions import has_faster_equal
from glassformer.model.attention import ExplicitAttention
from glassformer.model.fused import FusedAttention
from glassformer.model.layers import Dropout, FeedForward, RMSNorm
from glassformer.model.lora import Adapter, LoRALinear, QLoRALinear, attach
from glassformer.model.positions import RotaryAngles, Rotate

_LENGTH = 5  # of the text on which an equal is tried
_BF16_TOLERANCE = 0.04  # of the largest value: five of its last bits


@while_code_is_unchanged
def proven_equals(config: ModelConfig) -> dict[type, type[nn.Module]]:
    proven: list[type[nn.Module]] = []
    for fast in (FastLayerNorm, FastRMSNorm):
        if _are_equal(config, *(partial(_norm, config, x) for x in (fast, fast.stands_for))):
            proven.append(fast)
    if _are_equal(config, FastTanhGELU, FastTanhGELU.stands_for):
        proven.append(FastTanhGELU)
    rotations = (
        partial(_rotation, config, FastRotaryAngles, FastRotate),
        partial(_rotation, config, RotaryAngles, Rotate),
    )
    turns_halves = config.positions == "rotary" and has_faster_equal(config)
    if turns_halves and _are_equal(config, *rotations):
        proven += [FastRotaryAngles, FastRotate]
    if _drops_values_at_random():
        proven.append(FastDropout)
    return {vars(fast)["stands_for"]: fast for fast in proven}


@while_code_is_unchanged
def proven_lean(config: ModelConfig) -> dict[type, type[nn.Module]]:
    """They work together, so they are put to the test together."""
    lean: dict[type, type[nn.Module]] = {
        RMSNorm: LeanRMSNorm,
        FeedForward: LeanFeedForward,
        nn.Linear: LeanLinear,
        LoRALinear: LeanLoRALinear,
        QLoRALinear: LeanQLoRALinear,
    }

    def network(classes: Mapping[type, type[nn.Module]]) -> nn.Module:
        ffn = FeedForward(width := min(config.d_head, 256), 7, config.activation)
        attach(ffn.up, Adapter(torch.randn(2, width), torch.randn(7, 2), 0.5))
        layers = nn.Sequential(_norm(config, RMSNorm), ffn)
        for module in layers.modules():
            module.__class__ = classes.get(type(module), type(module))
        return layers

    return lean if _are_equal(config, partial(network, lean), partial(network, {})) else {}


@while_code_is_unchanged
def proven_kernels(config: ModelConfig) -> dict[type, type[nn.Module]]:
    """All must pass, or none is used. It returns those that replace a faster equal.

    Kernels are tried as they will run, in bf16, whose rounding would hide a small edit. So each
    textbook module must also match an equal that runs in fp64.
    """

    def attention(kind: type[nn.Module]) -> Callable[[Tensor], Tensor]:
        return lambda x: kind()(x / 3, x.flip(2) / 3, x, "causal")[0]

    def network(kind: type[nn.Module]) -> nn.Module:
        return kind(min(config.d_head, 256), 7, "swiglu")

    cores = (partial(attention, kind) for kind in (ExplicitAttention, FusedAttention))
    if not (proven_lean(config) and _are_equal(config, *cores)):
        return {}
    pairs: list[tuple[Callable[..., Any], type, type]] = [
        (partial(_norm, config), RMSNorm, KernelRMSNorm),
        (attention, ExplicitAttention, KernelAttention),
        (network, FeedForward, KernelSwiGLU),
    ]
    if Rotate in proven_equals(config):
        rotation = partial(_rotation, config, FastRotaryAngles)
        pairs.append((rotation, FastRotate, KernelRotate))
    for make, *kinds in pairs:
        if not _are_equal(config, *(partial(make, kind) for kind in kinds), in_bf16=True):
            return {}
    return {
        FastRMSNorm: KernelRMSNorm,
        LeanRMSNorm: LeanKernelRMSNorm,
        FastDropout: KernelDropout,
    }


def _rotation(
    config: ModelConfig, angles: type[nn.Module], rotate: type[nn.Module]
) -> Callable[[Tensor], Tensor]:
    width = config.d_rotary if config.latent else None  # of the channels that it is given
    positions = torch.arange(_LENGTH)[None]
    return lambda x: rotate()(x[..., :width], angles(config)(positions, x.dtype))


def _norm(config: ModelConfig, kind: type[nn.Module]) -> nn.Module:
    norm = kind(min(config.d_head, 256), 0.1, config.offset_gains)
    for parameter in norm.parameters():
        parameter.detach().normal_()
    return norm


def _are_equal(
    config: ModelConfig, *makers: Callable[[], Callable[[Tensor], Tensor]], in_bf16: bool = False
) -> bool:
    """In their results and in every gradient, under the same random weights."""
    dtype, tolerance = (torch.bfloat16, _BF16_TOLERANCE) if in_bf16 else (torch.float64, TOLERANCE)
    found = []
    for make in makers:
        with apart(), torch.enable_grad():
            x = 3 * torch.randn(2, _LENGTH, 3, min(config.d_head, 256), dtype=dtype)
            pull = torch.randn_like(x)
            try:
                layer = make()
                weights = list(layer.to(dtype).parameters()) if isinstance(layer, nn.Module) else []
                y = layer(x.requires_grad_())
                # Given `pull` itself, autograd would import SymPy.
                total = (y * pull[..., : y.shape[-1]]).sum()
                found.append([y.detach(), *torch.autograd.grad(total, [x, *weights])])
            except Exception:
                return False
    return len(found[0]) == len(found[1]) and all(map(partial(agree, tolerance=tolerance), *found))


def _drops_values_at_random() -> bool:
    """No two throws of the dice are alike, so the model's dropout is held to its definition."""
    with apart():
        x, p = torch.randn(16, 16, 16, dtype=torch.float64), 0.25
        try:
            y, unchanged = Dropout(p)(x), Dropout(p).eval()(x)
        except Exception:
            return False
        kept = (y != 0).double()
        # Were whole rows dropped together, neighbours along some axis would always be alike.
        alike = [float((kept.diff(dim=axis) == 0).double().mean()) for axis in range(x.ndim)]
        is_random = abs(float(kept.mean()) - (1 - p)) < 0.03 and max(alike) < 0.7
        return is_random and agree(x * kept / (1 - p), y) and agree(x, unchanged)
