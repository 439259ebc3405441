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


class _NoInitialValues(TorchFunctionMode):
    """Drawing random numbers for a meta tensor does nothing, but imports PyTorch's compiler."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return None
        return func(*args, **(kwargs or {}))
