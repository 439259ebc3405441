"""LoRA: freeze a model, and learn a thin correction to each of its blocks' linear layers."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from glassformer.config.adapters import is_target, require_targets
from glassformer.model.experts import MixtureOfExperts
from glassformer.model.nf4 import NF4Linear, blank_nf4, fill_nf4, hold_in_nf4, nf4_sizes


class LoRALinear(nn.Module):
    """x Wᵀ + bias + scale · (x Aᵀ) Bᵀ, where only the thin A and B learn. B starts at zero."""

    stands_for = nn.Linear  # an adapter is ours, and no edit

    weight: Any
    bias: nn.Parameter
    lora_a: Tensor
    lora_b: Tensor
    lora_scale: float

    def frozen(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def forward(self, x: Tensor) -> Tensor:
        y = self.frozen(x)
        thin = F.linear(x, self.lora_a)
        return y + F.linear(thin if self.lora_scale == 1 else thin * self.lora_scale, self.lora_b)


class QLoRALinear(LoRALinear, NF4Linear):
    """The same, with W in four bits."""

    stands_for = nn.Linear
    frozen = NF4Linear.forward


class Adapter(NamedTuple):
    """The correction scale · BA."""

    a: Tensor  # (rank, inputs)
    b: Tensor  # (outputs, rank)
    scale: float = 1.0

    def at_scale(self, scale: float) -> "Adapter":
        """The same correction."""
        return Adapter(self.a, self.b * (self.scale / scale), scale)

    def plus(self, earlier: "Adapter") -> "Adapter":
        """Two corrections add up to one, whose rank is the sum of theirs."""
        a, b, scale = earlier.at_scale(self.scale)
        return Adapter(torch.cat([a, self.a]), torch.cat([b, self.b], dim=1), scale)


class Adapted(NamedTuple):
    """The paths of the blocks' linear layers that were to get an adapter."""

    layers: tuple[str, ...] = ()
    left_alone: tuple[str, ...] = ()


def add_lora(
    model: nn.Module,
    rank: int,
    changed: Collection[str] = (),
    new: Iterable[Tensor] = (),
    scale: float = 1.0,
    targets: Collection[str] | None = None,
) -> Adapted:
    """Parameters that are `new` have nothing to correct, so they still learn in full.

    A layer is left alone if merging might alter what it does: if it is of a user's own class, is
    `changed` in another way, or shares its matrix. So is one that was frozen already. A
    mixture's router and routed experts get no adapters.
    """
    learning, plain = set(new), _plain_layers(model, changed)
    trainable = {parameter for parameter in model.parameters() if parameter.requires_grad}
    for parameter in trainable - learning:
        parameter.requires_grad_(False)
    routed = _in_mixtures(model, "router") | _in_mixtures(model, "experts")
    layers = {
        path: layer
        for path, layer in _linear_layers(model).items()
        if layer not in routed and _matrix(layer) not in learning
    }
    require_targets(targets, layers)
    adapted, left_alone = [], []
    for path, layer in layers.items():
        if not is_target(path, targets):
            continue
        if path in plain and (_matrix(layer) in trainable or isinstance(layer, NF4Linear)):
            attach(layer, _new_adapter(layer, rank, scale))
            adapted.append(path)
        else:
            left_alone.append(path)
    return Adapted(tuple(adapted), tuple(left_alone))


def _new_adapter(layer: Any, rank: int, scale: float) -> Adapter:
    like = _matrix(layer)
    # A weight that waits to be sharded has no values, but its adapters need theirs.
    if like is None or like.is_meta:
        like = torch.empty(0)
    a = like.new_empty(rank, layer.in_features).normal_(std=layer.in_features**-0.5)
    return Adapter(a, like.new_zeros(layer.out_features, rank), scale)


def attach(layer: Any, adapter: Adapter) -> None:
    """In place, so that whatever refers to the layer runs it. One that is there already stays."""
    earlier = detach(layer)
    a, b, layer.lora_scale = adapter.plus(earlier) if earlier else adapter
    layer.lora_a, layer.lora_b = nn.Parameter(a), nn.Parameter(b)
    layer.__class__ = QLoRALinear if isinstance(layer, NF4Linear) else LoRALinear


def detach(layer: Any) -> Adapter | None:
    if not isinstance(layer, LoRALinear):
        return None
    adapter = _adapter_of(layer)
    del layer.lora_a, layer.lora_b, layer.lora_scale
    layer.__class__ = NF4Linear if isinstance(layer, NF4Linear) else nn.Linear  # type: ignore[assignment]
    return adapter


def adapters_of(model: nn.Module) -> dict[str, Adapter]:
    return {path: _adapter_of(x) for path, x in model.named_modules() if isinstance(x, LoRALinear)}


def _adapter_of(layer: LoRALinear) -> Adapter:
    return Adapter(layer.lora_a.detach(), layer.lora_b.detach(), layer.lora_scale)


def quantize(layers: Iterable[Any], device: torch.device) -> None:
    """Hold these layers' matrices in NF4, in place, unless they are already."""
    plain = [layer for layer in layers if not isinstance(layer, NF4Linear)]
    # All that stays is allocated first. Among the scratch, it would leave the heap full of holes.
    blanks = [blank_nf4(layer.weight.numel(), device) for layer in plain]
    for layer, blank in zip(plain, blanks, strict=True):
        use_nf4(layer, fill_nf4(blank, layer.weight))


def use_nf4(layer: Any, tensors: dict[str, Tensor]) -> None:
    """In place of the layer's matrix, unless that is in NF4 already. Its adapter stays."""
    if isinstance(layer, NF4Linear):
        return
    adapter = detach(layer)
    hold_in_nf4(layer, tensors)
    if adapter:
        attach(layer, adapter)


@torch.no_grad()
def merged_matrix(layer: Any) -> Tensor:
    """W + scale · BA, in fp32 at least."""
    if not isinstance(layer, LoRALinear):
        return layer.weight
    matrix = layer.weight
    matrix = matrix.to(torch.promote_types(matrix.dtype, torch.float32))
    return matrix.addmm(layer.lora_b.to(matrix), layer.lora_a.to(matrix), alpha=layer.lora_scale)


def merge(model: nn.Module) -> None:
    """In place, each adapted or quantized layer becomes a plain one that computes the same."""
    dtype = next(model.parameters()).dtype
    layer: Any
    for layer in model.modules():
        if isinstance(layer, LoRALinear | NF4Linear):
            weight = nn.Parameter(merged_matrix(layer).to(dtype))
            # These are new dictionaries, since a shallow copy of a model shares the old ones.
            layer._parameters, layer._buffers = {"weight": weight, "bias": layer.bias}, {}
            vars(layer).pop("lora_scale", None)
            layer.__class__ = nn.Linear  # type: ignore[assignment]


def count_weights(model: nn.Module) -> int:
    """As many as the model would have parameters once it is merged."""
    plain = (x.numel() for name, x in model.named_parameters() if ".lora_" not in name)
    return sum(plain) + sum(nf4_sizes(model).values())


def is_our_linear(layer: nn.Module) -> bool:
    return vars(type(layer)).get("stands_for", type(layer)) is nn.Linear


def _plain_layers(model: nn.Module, changed: Collection[str]) -> dict[str, nn.Module]:
    """The blocks' linear layers that are ours, and that have a matrix to themselves."""
    n_owners = Counter[Tensor | None](p for x in model.modules() for p in x.parameters(False))
    return {
        path: layer
        for path, layer in _linear_layers(model).items()
        if is_our_linear(layer)
        and path not in changed
        and (isinstance(layer, NF4Linear) or n_owners[_matrix(layer)] == 1)
    }


def quantizable(model: nn.Module, changed: Collection[str] = ()) -> dict[str, nn.Module]:
    """All but the routers, which are small, and whose rounding would change the choices."""
    routers = _in_mixtures(model, "router")
    return {path: x for path, x in _plain_layers(model, changed).items() if x not in routers}


def _in_mixtures(model: nn.Module, part: str) -> set[nn.Module]:
    mixtures = (x for x in model.modules() if isinstance(x, MixtureOfExperts))
    return {module for mixture in mixtures for module in mixture.get_submodule(part).modules()}


def _linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    in_blocks, kinds = set(modules_of_blocks(model)), (nn.Linear, NF4Linear, LoRALinear)
    return {path: x for path, x in model.named_modules() if x in in_blocks and isinstance(x, kinds)}


def _matrix(layer: nn.Module) -> Tensor | None:
    return layer._parameters.get("weight")


def modules_of_blocks(model: nn.Module) -> Iterator[nn.Module]:
    for module in model.modules():
        if isinstance(blocks := module._modules.get("blocks"), nn.Module):
            yield from blocks.modules()
