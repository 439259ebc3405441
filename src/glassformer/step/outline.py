"""A model on its way to FSDP, which no process has the memory to hold whole.

Each of its matrices is an outline: a parameter on the meta device, which has a shape and no
values. It carries just the rows that this process will keep, as `own_rows`.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from glassformer.step.shards import rows_of_this_process


def outline_of(stored: Tensor) -> Tensor:
    """In fp32, and without reading the other rows. A vector is small, and is kept whole."""
    if stored.ndim < 2:
        return stored.to(torch.float32, copy=True)
    outline: Any = nn.Parameter(torch.empty(stored.shape, device="meta"))
    outline.own_rows = rows_of_this_process(stored).to(torch.float32, copy=True)
    return outline


class Outlining(TorchDispatchMode):
    """Within this, a new model is made of outlines.

    Whatever fills a matrix is run on a whole one that is then dropped. So the same random numbers
    are drawn as for a plain model, and any number of processes starts from the same weights.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.empty.memory_format and len(args[0]) > 1:
            return func(*args, **kwargs | {"device": torch.device("meta")})
        if func._schema.is_mutable and args[0].is_meta:
            outline, matrix = args[0], _made_whole(args[0], torch.device("cpu"))
            outline.own_rows = rows_of_this_process(func(matrix, *args[1:], **kwargs)).clone()
            return outline
        return func(*args, **kwargs)


def fill_in(module: nn.Module, device: torch.device) -> None:
    """Give its outlines memory. Only this process's rows are right, and FSDP keeps no others."""
    for parameter in module.parameters():
        if parameter.is_meta:  # swapped in place, so that a tied matrix stays tied
            filled = nn.Parameter(_made_whole(parameter, device), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, filled)


def _made_whole(outline: Any, device: torch.device) -> Tensor:
    matrix = torch.empty(outline.shape, dtype=outline.dtype, device=device)
    if hasattr(outline, "own_rows"):
        rows_of_this_process(matrix).copy_(outline.own_rows)
    return matrix
