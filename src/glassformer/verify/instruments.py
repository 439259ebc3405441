"""Instruments that count products, see what autograd saves, and follow the allocator."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode


def bytes_held(tensors: Iterable[Tensor]) -> int:
    """Memory that several of them share counts once."""
    storages = (tensor.untyped_storage() for tensor in tensors)
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Among an operation's arguments or results, some of which are lists."""
    lists = (value if isinstance(value, list | tuple) else (value,) for value in values)
    return [x for each in lists for x in each if isinstance(x, Tensor)]


def flops_of(func: Any, args: Sequence[Any], result: Any) -> int:
    """Two for each multiply-add of a matrix product. PyTorch's count misses the CPU's attention."""
    name = func.overloadpacket.__name__
    if name in ("mm", "bmm", "_grouped_mm", "addmm", "baddbmm", "addbmm"):
        a, b = args[1:3] if "add" in name else args[:2]
        return 2 * a.numel() * b.shape[-1]
    if name == "gemm_4bit":  # bitsandbytes', which is told the matrix's shape
        return 2 * args[0].numel() * args[2][0]
    if name.startswith("_scaled_dot_product"):
        is_backward = name.endswith("backward")
        q, k, v = args[is_backward : is_backward + 3]
        scores = 2 * q.numel() * k.shape[-2]
        mixing = scores // q.shape[-1] * v.shape[-1]
        return 3 * scores + 2 * mixing if is_backward else scores + mixing
    if name == "convolution":
        x, weight, is_transposed = args[0], args[1], args[6]
        return 2 * (x if is_transposed else result).numel() * prod(weight.shape[1:])
    if name == "convolution_backward":
        gradient, x, weight, is_transposed, wanted = *args[:3], args[7], args[10]
        once = 2 * (x if is_transposed else gradient).numel() * prod(weight.shape[1:])
        return once * sum(wanted[:2])
    if name.startswith("mkldnn_rnn_layer"):  # an LSTM's, with a matrix for its input and its state
        once = 2 * prod(args[0].shape[:-1]) * (args[1].numel() + args[2].numel())
        return 2 * once if name.endswith("backward") else once
    return 0


class FlopCounter(TorchDispatchMode):
    total = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch imports its compiler, which takes seconds

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.total += flops_of(func, args, result)
        return result


class SavedTensors(torch.autograd.graph.saved_tensors_hooks):
    """The memory that autograd keeps from the first forward pass, apart from `resident` tensors."""

    def __init__(self, resident: Iterable[Tensor]) -> None:
        super().__init__(self._pack, self._unpack)
        self._resident = {tensor.untyped_storage()._cdata for tensor in resident}
        self._sizes: dict[int, int] = {}
        self._in_forward = True

    @property
    def total(self) -> int:
        return sum(self._sizes.values())

    def _pack(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if self._in_forward and storage._cdata not in self._resident:
            self._sizes[storage._cdata] = storage.nbytes()
        return tensor.detach()

    def _unpack(self, tensor: Tensor) -> Tensor:
        self._in_forward = False
        return tensor


class Rise(NamedTuple):
    """How far above its starting level memory went."""

    tensors: int
    allocator: int  # also a CPU kernel's own workspace, or what CUDA's blocks are rounded up by


def watch_allocator(work: Callable[[], object], device: torch.device) -> Rise:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_stats(device)
        work()
        after, names = torch.cuda.memory_stats(device), ("requested_bytes", "allocated_bytes")
        return Rise(*(after[f"{name}.all.peak"] - before[f"{name}.all.current"] for name in names))
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces itself
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    level = highest = highest_of_all = 0

    def follow(events: list[Any], in_kernel: bool) -> None:
        nonlocal level, highest, highest_of_all
        for event in sorted(events, key=lambda event: event.start_time_ns):
            level += getattr(event.extra_fields, "alloc_size", 0)
            follow(event.children, in_kernel or _is_kernel(event.name))
            highest_of_all = max(highest_of_all, level)
            highest = highest if in_kernel else max(highest, level)

    follow(profiler.profiler.kineto_results.experimental_event_tree(), in_kernel=False)
    return Rise(highest, highest_of_all)


@cache
def _is_kernel(name: str) -> bool:
    """Whether an operation does its own work, where others, such as `linear`, only call more."""
    packet = name.startswith("aten::") and getattr(torch.ops.aten, name[6:], None)
    if not packet:
        return False
    overloads = (f"{name}.{each}".removesuffix(".default") for each in packet.overloads())
    first = next((each for each in overloads if torch._C._dispatch_has_kernel(each)), None)
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key
    return first is not None and not is_composite(first, "CompositeImplicitAutograd")
