"""The memory in which a program runs, which grows as the work does."""

import ctypes
import math
from array import array
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassformer.decode.fast.layout import SPARE_FLOATS, SPARE_ROWS, Job, scratch_size
from glassformer.decode.fast.program import Program
from glassformer.decode.fast.threads import current_pool, pool_size

_PRODUCTS_PER_THREAD = 2**13  # in a stage. With fewer, meeting costs more than sharing saves.


class Workspace:
    def __init__(self, program: Program) -> None:
        self.program, self.n_threads = program, pool_size()
        self.job = Job(
            ops=ctypes.addressof(program.ops),
            stages=_address(program.stages),
            n_stages=len(program.stages) - 1,
        )
        self.buffers: list[NDArray[np.float32]] = []
        self.room = 0  # for tokens, in each buffer
        self.cache = _floats(program.n_cached_heads, 0, program.d_head)
        self.source_cache = _floats(0, 0, 0)
        self.n_slots = 0  # of the cache, given out so far
        self._make_scratch()

    def take_slots(self, n: int, expected: int = 0) -> int:
        """Set aside `n` more slots in the cache, and return the number of the first.

        A cache that is too small grows to the number `expected` in the end, or else doubles.
        """
        first, self.n_slots = self.n_slots, self.n_slots + n
        if self.n_slots > self.cache.shape[1]:
            old, (n_heads, _, d_head) = self.cache, self.cache.shape
            size = expected if expected >= self.n_slots else max(256, 2 * self.n_slots)
            self.cache = _floats(n_heads, size, d_head, make=np.empty)
            self.cache[:, :first] = old[:, :first]
            self.job.cache, self.job.head_size = (
                self.cache.ctypes.data,
                math.prod(self.cache.shape[1:]),
            )
            self._make_scratch()
        return first

    def read_from(self, source: "Workspace") -> None:
        """Let cross-attention see the cache that `source` has filled."""
        self.source_cache = source.cache
        self.job.source_cache, self.job.source_head_size = source.job.cache, source.job.head_size
        self._make_scratch()

    def reserve(self, n_tokens: int) -> None:
        if n_tokens > self.room:
            self.buffers = [_floats(n_tokens + SPARE_ROWS, width) for width in self.program.widths]
            self.addresses = array("q", [buffer.ctypes.data for buffer in self.buffers])
            self.job.buffers, self.room = _address(self.addresses), n_tokens

    @property
    def result(self) -> NDArray[np.float32]:
        return self.buffers[self.program.result][: self.job.n_tokens]

    def run(self, rows: NDArray[Any]) -> None:
        """Each row is a `Token`, or else the input of a program that takes one."""
        job, program, n = self.job, self.program, len(rows)
        self.reserve(n)
        start = ctypes.addressof(ctypes.c_char.from_buffer(rows.data))  # quicker than .ctypes
        if program.takes_input:
            self.addresses[0] = start
        else:
            job.tokens = start
        useful = n * program.products_per_stage // _PRODUCTS_PER_THREAD
        job.n_tokens, job.n_parts = n, max(1, min(self.n_threads, useful))
        current_pool().run(job, job.n_parts)

    def _make_scratch(self) -> None:
        most_keys = max(self.cache.shape[1], self.source_cache.shape[1])
        size = scratch_size(self.program.deepest, most_keys)
        if size > self.job.scratch_size:
            self.scratch = _floats(self.n_threads, size)
            self.job.scratch, self.job.scratch_size = self.scratch.ctypes.data, size


def _address(numbers: "array[int]") -> int:
    return numbers.buffer_info()[0]


def _floats(*shape: int, make: Any = np.zeros) -> NDArray[np.float32]:
    """Starts on a cache line, and has spare room after its end."""
    size = math.prod(shape)
    memory = make(16 + size + SPARE_FLOATS, np.float32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + size].reshape(shape)
