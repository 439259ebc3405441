"""Starting weights, chosen so that a new model's loss is near ln(vocabulary)."""

import torch
from torch import nn

from glassformer.config.model import ModelConfig


@torch.no_grad()
def initialize(model: nn.Module, config: ModelConfig) -> None:
    """Draw every matrix afresh and zero the biases. Norms start as they are made."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            nn.init.normal_(parameter, std=_spread(name, parameter.shape[1], config))
        elif name.endswith("bias"):
            parameter.zero_()


def _spread(name: str, fan_in: int, config: ModelConfig) -> float:
    if ".embedding." in name:
        if config.tie_embeddings:
            # A token's own logit starts near D times this, since the head is its embedding.
            return min(0.1, 2 / config.d_model)
        return config.d_model**-0.5 if config.scale_embeddings else 1.0
    if name.startswith("head."):
        return 0.25 * fan_in**-0.5
    if name.endswith((".out.weight", ".down.weight")):
        # These write to the residual stream, whose variance should not grow with depth.
        return (2 * config.n_layers * fan_in) ** -0.5
    return fan_in**-0.5
