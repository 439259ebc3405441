"""Under FSDP a tensor is split by rows among processes. To a plain tensor these do nothing."""

from typing import Any

import torch.distributed as dist
from torch import Tensor


def local(x: Any) -> Tensor:
    """This process's rows, sharing their memory."""
    return x.to_local() if hasattr(x, "to_local") else x


def whole(x: Any) -> Tensor:
    """Every row, gathered. All processes must call it together."""
    return x.full_tensor() if hasattr(x, "full_tensor") else x


def own_rows(full: Tensor, like: Any) -> Tensor:
    """The rows of `full` that this process holds of `like`."""
    return rows_of_this_process(full) if hasattr(like, "device_mesh") else full


def rows_of_this_process(full: Tensor) -> Tensor:
    n_rows = -(-len(full) // dist.get_world_size())
    start = n_rows * dist.get_rank()
    return full[start : start + n_rows]
