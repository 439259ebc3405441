"""Compile a formula when it is first called, and run it over every row, on PyTorch's own threads.

That takes some milliseconds, so no code is kept on disk, and every run computes alike.
"""

import ctypes
import math
import struct
from collections.abc import Callable
from functools import cache, lru_cache, partial
from itertools import count, islice
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from torch import Tensor
from torch._subclasses import FakeTensor

from glassformer.faster.kernels.rows import ELEMENTS, FLOAT, I32, I64, Builder, Code, Stored, number

MOST_AXES = 4
_WORTH_A_THREAD = 2**13  # numbers

Formula = Callable[..., None]
Layout = tuple[torch.dtype, torch.Size, tuple[int, ...]]


class ByPart(NamedTuple):
    """A matrix with a row for each part of the work, so that no two threads add to one sum."""

    rows: Tensor

    @staticmethod
    def zeros(like: Tensor) -> "ByPart":
        return ByPart(like.new_zeros(n_parts(like.numel()), like.shape[-1], dtype=torch.float32))


class _Rows(NamedTuple):
    """All that the code knows of a tensor, and so one compilation serves every shape."""

    dtype: torch.dtype
    is_one_number: bool = False  # for a whole row


def n_parts(n_numbers: int) -> int:
    return max(1, min(torch.get_num_threads(), n_numbers // _WORTH_A_THREAD))


def kernel(formula: Formula) -> Callable[..., None]:
    """The result takes tensors that broadcast to the first one's shape, numbers, and None.

    The formula is handed one row of each tensor. It writes into tensors that its caller has made.
    """
    return partial(_launch, formula)


def _launch(formula: Formula, *arguments: Any) -> None:
    layouts: list[Any] = []
    values: list[float] = []
    for x in arguments:
        tensor = x.rows if type(x) is ByPart else x
        if type(tensor) is FakeTensor:
            return  # a step is being traced for its sizes
        if isinstance(tensor, Tensor):
            layouts.append(ByPart if tensor is not x else (x.dtype, x.shape, x.stride()))
            values.append(tensor.data_ptr())
        else:
            layouts.append(None if x is None else float)
            values.append(x or 0)
    parts = n_parts(arguments[0].numel())
    code, plan, encode = _plan(formula, parts, *layouts)
    words = ctypes.create_string_buffer(plan + encode(*values))
    if parts > 1 and (in_parallel := _openmp()):
        in_parallel(code, words, torch.get_num_threads(), 0)
    else:
        code(words)


@lru_cache(maxsize=1024)
def _plan(formula: Formula, parts: int, *layouts: Any) -> tuple[Any, bytes, Callable[..., bytes]]:
    """The code, the first of the 64-bit words that it reads, and the encoder of the rest.

    They are: the next part to take, the counts of parts and of rows, the shape, each argument's
    strides between parts and between rows, and then each one's address or value.
    """
    shape = (1,) * (MOST_AXES - len(layouts[0][1])) + layouts[0][1]
    words, kinds, letters = [0, parts, math.prod(shape[:-1]), *shape], [], ""
    for layout in layouts:
        if layout is ByPart:
            kind, strides = _Rows(torch.float32), [shape[-1], 0, 0, 0]
        elif isinstance(layout, tuple):
            dtype, own, _ = layout
            kind, strides = _Rows(dtype, own[-1] < shape[-1]), [0, *_strides(layout, shape)]
        else:
            kind, strides = layout, [0] * MOST_AXES
        kinds.append(kind)
        words += strides
        letters += "Q" if isinstance(kind, _Rows) else "d"
    plan = struct.pack(f"{len(words)}q", *words)
    return _compiled(formula, *kinds), plan, struct.Struct(letters).pack


def _strides(layout: Layout, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Between rows. The code checks no bounds, so a tensor that does not fit is refused here."""
    _, own, strides = layout
    axes = list(zip(reversed(own), reversed(shape), strict=False))
    broadcasts = len(own) <= len(shape) == MOST_AXES and all(n in (1, full) for n, full in axes)
    if not broadcasts or (own[-1] > 1 and strides[-1] != 1):
        raise ValueError(f"A kernel over {shape} cannot read {own}, with the strides {strides}.")
    between = (stride if n > 1 else 0 for n, stride in zip(own[:-1], strides, strict=False))
    return (0,) * (MOST_AXES - len(own)) + tuple(between)


@cache
def _compiled(formula: Formula, *kinds: Any) -> Any:
    from glassformer.jit import address_of  # LLVM is slow to load, and most commands run no kernel

    address = address_of("work", str(_write(formula, kinds)))
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)


def _write(formula: Formula, kinds: tuple[Any, ...]) -> ir.Module:
    """Each thread takes parts until none is left. Which thread takes which changes no result."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64.as_pointer()]), "work")
    b, (start,) = Builder(function.append_basic_block()), function.args
    words = (b.load(b.gep(start, [I32(i)])) for i in count(1))
    parts, n_rows = islice(words, 2)
    _, *inner, width = (b.trunc(size, I32) for size in islice(words, MOST_AXES))
    all_strides = [list(islice(words, MOST_AXES)) for _ in kinds]
    values = list(islice(words, len(kinds)))

    def one_row(part: Code, row: Code, _: Code) -> None:
        places = [index := b.trunc(row, I32)]
        for size in reversed(inner):
            places[:1] = b.udiv(places[0], size), b.urem(places[0], size)
        arguments: list[Any] = []
        for kind, strides, value in zip(kinds, all_strides, values, strict=True):
            if kind is float:
                scalar = b.fptrunc(b.bitcast(value, ir.DoubleType()), FLOAT)
                arguments.append(number(b, b.spread(scalar)))
            elif kind:
                pointer = b.inttoptr(value, ELEMENTS[kind.dtype].as_pointer())
                for place, stride in zip((part, *places), strides, strict=True):
                    pointer = b.gep(pointer, [b.mul(b.zext(place, I64), stride)])
                arguments.append(Stored(b, pointer, None if kind.is_one_number else width, index))
            else:
                arguments.append(None)
        formula(*arguments)

    def one_part(*_: Code) -> None:
        part = b.atomic_rmw("add", start, I64(1), "monotonic")
        with b.if_then(b.icmp_signed(">=", part, parts)):
            b.ret_void()
        first, end = (b.udiv(b.mul(n_rows, x), parts) for x in (part, b.add(part, I64(1))))
        b.loop(first, end, 1, partial(one_row, part), I32(0))

    b.loop(I64(0), parts, 1, one_part, I32(0))
    b.ret_void()
    return module


@cache
def _openmp() -> Any:
    """Between two of PyTorch's operations its threads spin, and so would crowd out any others."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
