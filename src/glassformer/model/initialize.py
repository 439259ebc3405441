"""Starting weights. A parameter of a user's own keeps the values that they gave it."""

from typing import TYPE_CHECKING

import torch
from torch import nn

from glassformer.config.model import ModelConfig
from glassformer.model.roles import Role, roles

if TYPE_CHECKING:
    from glassformer.model.transformer import Transformer


@torch.no_grad()
def initialize(model: "Transformer") -> None:
    """Every layer matters, and the loss is near ln(vocabulary). Norms start as they are made."""
    for parameter, role in roles(model).items():
        if role in ("embedding", "head", "reads", "writes"):
            nn.init.normal_(parameter, std=_spread(role, parameter.shape[1], model.config))
        elif role == "bias":
            parameter.zero_()


@torch.no_grad()
def start_quietly(model: "Transformer", outputs: float = 0.0) -> None:
    """Turn a new model down for training. `outputs` scales the head and all that is written.

    At zero, each block is the identity and the head a uniform guess, which learns quickest.
    """
    config = model.config
    for parameter, role in roles(model).items():
        if role == "embedding":
            parameter.normal_(std=embedding_spread(config))
        elif role == "reads":
            parameter.mul_(0.5)
        elif role in ("writes", "head") and outputs:
            parameter.mul_(outputs)
        elif role in ("writes", "head"):
            parameter.zero_()
    if config.tie_embeddings:  # a tied head cannot be zero, so the norm before it is turned down
        last_norm = model.decoder.norm or model.get_submodule(
            f"decoder.blocks.{config.n_layers - 1}.ffn_residual.norm"
        )
        last_norm.get_parameter("weight").fill_(min(0.5, 50 / config.d_model))


def embedding_spread(config: ModelConfig) -> float:
    """The size of an embedding's values at the start of training, and the unit of their rate."""
    return 0.1 if config.tie_embeddings or config.scale_embeddings else 1.0


def _spread(role: Role, fan_in: int, config: ModelConfig) -> float:
    if role == "embedding":
        if config.tie_embeddings:
            # A token's own logit starts near D times this, since the head is its embedding.
            return min(0.1, 2 / config.d_model)
        return config.d_model**-0.5 if config.scale_embeddings else 1.0
    if role == "head":
        return 0.25 * fan_in**-0.5
    if role == "writes":  # the stream's variance should not grow with depth
        return (2 * config.n_layers * fan_in) ** -0.5
    return fan_in**-0.5
