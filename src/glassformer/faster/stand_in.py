"""Put the faster equals into a model, wherever they have been shown to compute what it does."""

import copy
from typing import TypeVar

from torch import nn

from glassformer.edits.departures import Departures, departures, is_within
from glassformer.faster.kernels.layers import KernelAttention, KernelRotate, KernelSwiGLU
from glassformer.faster.layers import FastFusedAttention, FastRotate
from glassformer.faster.lean import LeanFeedForward
from glassformer.faster.packing import PackedAttention, PackedLatentAttention, PackedStack, can_pack
from glassformer.faster.proofs import proven_equals, proven_kernels, proven_lean
from glassformer.model.attention import ExplicitAttention, MultiHeadAttention
from glassformer.model.fused import FusedAttention
from glassformer.model.latent import LatentAttention
from glassformer.model.layers import FeedForward, RMSNorm
from glassformer.model.positions import RotaryAngles, Rotate
from glassformer.model.transformer import Stack, Transformer

AnyModule = TypeVar("AnyModule", bound=nn.Module)


def use_faster_equals(model: Transformer, changed: Departures) -> None:
    """In place, for a model of the tool's own. Only classes change: tensors and hooks stay."""
    equals = dict(proven_equals(model.config))
    if changed:  # their tables have another form, which a user's code may be handed
        equals.pop(RotaryAngles, None)
        equals.pop(Rotate, None)
    touched = {each.path for each in changed}
    for path, module in model.named_modules():
        if type(module) in equals and path not in touched:
            module.__class__ = equals[type(module)]


def use_training_equals(model: Transformer, changed: Departures) -> None:
    """The same, and also those that only a training step gains from."""
    config = model.config
    equals: dict[type, type[nn.Module]] = {}
    if config.is_lean:
        equals |= proven_lean(config)
    if not changed and can_pack(config):
        equals |= {Stack: PackedStack, MultiHeadAttention: PackedAttention}
        equals |= {LatentAttention: PackedLatentAttention}
    users_own = Departures(each for each in changed if each.kind in ("added", "replaced"))
    for path, module in model.named_modules():
        # A recipe must not leave its block, or recomputation would keep its sources too.
        if type(module) is RMSNorm and (".blocks." not in path or config.norm_placement == "post"):
            continue
        # A lean network knows its activation by its class, and so must have the stock one.
        if isinstance(module, FeedForward) and _is_touched(path, users_own):
            continue
        if type(module) in equals and not changed.within(path):
            module.__class__ = equals[type(module)]
    use_faster_equals(model, changed)


def use_kernels(model: Transformer, changed: Departures) -> bool:
    """After `use_training_equals`, for a bf16 step on a CPU. False, if none may stand in."""
    config = model.config
    if any(each.kind == "source" for each in changed) or not (equals := proven_kernels(config)):
        return False
    has_plain_scores = not (
        config.needs_explicit_attention or config.relative_bias or config.attention_dropout
    )
    for path, module in model.named_modules():
        is_touched = _is_touched(path, changed)
        # A kernel's norm keeps its input, which a user's code around it may then change in place.
        if type(module) in equals and not (is_touched and isinstance(module, RMSNorm)):
            module.__class__ = equals[type(module)]
        if is_touched:
            continue
        if config.activation == "swiglu" and type(module) in (FeedForward, LeanFeedForward):
            module.__class__ = KernelSwiGLU
        is_attention = has_plain_scores and isinstance(module, MultiHeadAttention)
        if is_attention and type(module.core) is ExplicitAttention:
            module.core.__class__ = KernelAttention
            if type(module.q_rotate) is FastRotate and not config.latent:
                module.q_rotate.__class__ = module.k_rotate.__class__ = KernelRotate
    return True


def _is_touched(path: str, changed: Departures) -> bool:
    """Also by a change around it: `changed` does not look inside a user's own module."""
    return any(is_within(each.path, path) or is_within(path, each.path) for each in changed)


def for_scoring(model: Transformer) -> Transformer:
    """A quicker model on the same tensors, for one that a user holds. A changed one is itself."""
    if departures(model):
        return model
    for module in (twin := faster_twin(model)).modules():
        if type(module) is FusedAttention:
            module.__class__ = FastFusedAttention
    return twin


def faster_twin(stock: Transformer) -> Transformer:
    use_faster_equals(twin := shallow_copy(stock), Departures())
    return twin


def shallow_copy(module: AnyModule) -> AnyModule:
    """New modules around the same tensors."""
    twin = copy.copy(module)
    children = module._modules.items()
    twin._modules = {name: None if x is None else shallow_copy(x) for name, x in children}
    return twin
