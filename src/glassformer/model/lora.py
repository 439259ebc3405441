"""LoRA: freeze a model, and learn a thin correction to each of its blocks' linear layers."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class LoRALinear(nn.Module):
    """x Wᵀ + bias + (x Aᵀ) Bᵀ, where only the thin A and B learn. B starts at zero."""

    stands_for = nn.Linear  # an adapter is ours, and no edit

    weight: nn.Parameter
    bias: nn.Parameter
    lora_a: Tensor
    lora_b: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias) + F.linear(F.linear(x, self.lora_a), self.lora_b)


class Adapted(NamedTuple):
    """The paths of the blocks' frozen linear layers."""

    layers: tuple[str, ...] = ()
    left_alone: tuple[str, ...] = ()


def add_lora(
    model: nn.Module, rank: int, changed: Collection[str] = (), new: Iterable[Tensor] = ()
) -> Adapted:
    """Parameters that are `new` have nothing to correct, so they still learn in full.

    A layer is left alone if merging might alter what it does: if it is of a user's own class, is
    `changed` in another way, or shares its matrix. So is one that was frozen already.
    """
    learning, in_blocks = set(new), set(modules_of_blocks(model))
    n_owners = Counter[Tensor](p for x in model.modules() for p in x.parameters(recurse=False))
    trainable = {parameter for parameter in model.parameters() if parameter.requires_grad}
    for parameter in trainable - learning:
        parameter.requires_grad_(False)
    adapted, left_alone = [], []
    for path, layer in model.named_modules():
        if layer not in in_blocks or not isinstance(layer, nn.Linear) or layer.weight in learning:
            continue
        is_plain = type(layer) is nn.Linear and path not in changed
        if is_plain and layer.weight in trainable and n_owners[layer.weight] == 1:
            _adapt(layer, rank)
            adapted.append(path)
        else:
            left_alone.append(path)
    return Adapted(tuple(adapted), tuple(left_alone))


def _adapt(layer: Any, rank: int) -> None:
    """In place, so that whatever refers to the layer runs its adapter too."""
    n_out, n_in = layer.weight.shape
    # A weight that waits to be sharded has no values, but its adapters need theirs.
    like = torch.empty(0) if layer.weight.is_meta else layer.weight
    layer.lora_a = nn.Parameter(like.new_empty(rank, n_in).normal_(std=n_in**-0.5))
    layer.lora_b = nn.Parameter(like.new_zeros(n_out, rank))
    layer.__class__ = LoRALinear


def modules_of_blocks(model: nn.Module) -> Iterator[nn.Module]:
    for module in model.modules():
        if isinstance(blocks := module._modules.get("blocks"), nn.Module):
            yield from blocks.modules()


@torch.no_grad()
def merge_lora(weights: dict[str, Tensor], layers: Iterable[str]) -> dict[str, Tensor]:
    """The weights of a plain model that computes the same: in these layers, W becomes W + BA."""
    merged = dict(weights)
    for layer in layers:
        change = merged.pop(f"{layer}.lora_b").float() @ merged.pop(f"{layer}.lora_a").float()
        merged[f"{layer}.weight"] = change.add_(merged[f"{layer}.weight"])
    return merged
