"""Whether weights have changed. PyTorch's own count misses what is written through `.data`."""

import torch
from torch import Tensor, nn


def checksums_of(model: nn.Module) -> list[int]:
    tensors = (*model.parameters(), *model.buffers())
    return [_checksum(x.detach()) for x in tensors if x.is_floating_point() and not x.is_meta]


def _checksum(tensor: Tensor) -> int:
    """As quick as a sum, which would not notice rows or columns that change places."""
    if tensor.ndim == 2:
        tensor = tensor @ torch.arange(1, tensor.shape[1] + 1).cos().to(tensor)
    return hash(tensor.float().numpy(force=True).tobytes())
