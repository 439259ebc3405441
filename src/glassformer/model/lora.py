"""LoRA: freeze a model, and learn a thin correction to each of its blocks' linear layers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class LoRALinear(nn.Module):
    """x Wᵀ + bias + (x Aᵀ) Bᵀ, where only the thin A and B learn. B starts at zero."""

    stands_for = nn.Linear  # an adapter is ours, and no edit

    def __init__(self, linear: nn.Linear, rank: int) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        n_out, n_in = linear.weight.shape
        # A weight that waits to be sharded has no values, but its adapters need theirs.
        like = torch.empty(0) if linear.weight.is_meta else linear.weight
        self.lora_a = nn.Parameter(like.new_empty(rank, n_in).normal_(std=n_in**-0.5))
        self.lora_b = nn.Parameter(like.new_zeros(n_out, rank))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias) + F.linear(F.linear(x, self.lora_a), self.lora_b)


def add_lora(model: nn.Module, rank: int) -> None:
    model.requires_grad_(False)
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear) and ".blocks." in name:
            model.set_submodule(name, LoRALinear(module, rank))


@torch.no_grad()
def merge_lora(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights of a plain model that computes the same: each W becomes W + BA."""
    merged = {name: tensor for name, tensor in weights.items() if ".lora_" not in name}
    for name in weights:
        if name.endswith(".lora_a"):
            layer = name.removesuffix("lora_a")
            change = weights[layer + "lora_b"].float() @ weights[name].float()
            merged[layer + "weight"] = change.add_(merged[layer + "weight"])
    return merged
