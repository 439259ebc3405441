"""A model's modules and shapes, with no values and no memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from glassformer.config.model import ModelConfig
from glassformer.model.transformer import Transformer


def blank_model(config: ModelConfig) -> Transformer:
    with torch.device("meta"), _NoInitialValues():
        return Transformer(config)


def with_repeated_blocks(
    config: ModelConfig, make: Callable[[ModelConfig], Transformer]
) -> Transformer:
    """At full depth, but of two blocks a stack that take turns, which is far quicker to make."""
    depths = {name: min(2, getattr(config, name)) for name in ("n_layers", "n_encoder_layers")}
    model = make(config.replace(**depths, window_layers=None))
    model.config = config
    for stack, depth in (model.encoder, config.n_encoder_layers), (model.decoder, config.n_layers):
        if stack is not None:
            stack.config = config
            stack.blocks.extend([stack.blocks[i % 2] for i in range(len(stack.blocks), depth)])
    return model


class _NoInitialValues(TorchFunctionMode):
    """Drawing random numbers for a meta tensor does nothing, but imports PyTorch's compiler."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return None
        return func(*args, **(kwargs or {}))
