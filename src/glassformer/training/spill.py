"""Tensors that live in a file, so that together they may be larger than memory."""

import mmap
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryFile

import torch
from torch import Tensor


def spilled(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> dict[str, Tensor]:
    """Views, in fp32, of a mapped file that has no name and goes when the last of them does."""
    shapes = {}
    with TemporaryFile(dir=folder) as file:
        for name, tensor in tensors:
            shapes[name] = tensor.shape
            file.write(tensor.to("cpu", torch.float32).contiguous().numpy().data)
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0)
    views, offset = {}, 0
    for name, shape in shapes.items():
        flat = torch.frombuffer(mapped, dtype=torch.float32, count=shape.numel(), offset=offset)
        views[name], offset = flat.view(shape), offset + flat.nbytes
    return views
