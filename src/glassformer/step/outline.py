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

    Whatever fills a matrix is run on a whole one, of which some rows are kept. So the same numbers
    are drawn as for a plain model, and any number of processes starts from the same weights.
    """

    def __init__(self) -> None:
        super().__init__()
        # One buffer serves every matrix. A new one each time would leave the heap full of holes.
        self._scratch = torch.empty(0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.empty.memory_format and len(args[0]) > 1:
            return func(*args, **kwargs | {"device": torch.device("meta")})
        if not (func._schema.is_mutable and args[0].is_meta):
            return func(*args, **kwargs)
        outline, matrix = args[0], self._scratch.resize_(args[0].shape)
        rows = rows_of_this_process(matrix)
        if not hasattr(outline, "own_rows"):
            outline.own_rows = torch.empty_like(rows)
        rows.copy_(outline.own_rows)
        func(matrix, *args[1:], **kwargs)
        outline.own_rows.copy_(rows)
        return outline


def fill_in(module: nn.Module, device: torch.device) -> None:
    """Give its outlines memory. Only this process's rows are right, and FSDP keeps no others."""
    outlines: list[Any] = [parameter for parameter in module.parameters() if parameter.is_meta]
    for outline in outlines:
        matrix = torch.empty(outline.shape, device=device)
        rows_of_this_process(matrix).copy_(outline.own_rows)
        # Swapped in place, so that a tied matrix stays tied.
        torch.utils.swap_tensors(outline, nn.Parameter(matrix, outline.requires_grad))
