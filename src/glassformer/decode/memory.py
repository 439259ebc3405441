"""Running out of memory, as a mistake that the user can put right."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from glassformer.errors import UserError

_KINDS = (MemoryError, torch.OutOfMemoryError)
# PyTorch has a class of error for its CUDA allocator alone. The CPU's, Apple's and cuBLAS raise a
# plain RuntimeError.
_NO_MEMORY = re.compile(
    r"out of memory|can't allocate memory|cannot allocate memory|not enough memory|bad_alloc"
    r"|ALLOC_FAILED",
    re.IGNORECASE,
)


def is_out_of_memory(error: BaseException) -> bool:
    is_plain = isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))
    return is_plain or isinstance(error, _KINDS)


@contextmanager
def needing_memory(job: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        on_gpu = re.search("CUDA|MPS", str(error))
        where, other = (" on the GPU", " Or use --device cpu.") if on_gpu else ("", "")
        raise UserError(f"There is not enough memory{where} to {job}. {remedy}{other}") from error
