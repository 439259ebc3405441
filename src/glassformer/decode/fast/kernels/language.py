"""What the kernels need and Numba lacks: pointer arithmetic, structures and atomics."""

import ctypes
import operator
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, njit, types

from glassformer.decode.fast import layout

# Names for what Numba infers, so that the kernels' signatures can be read.
Pointer = Any
Op = Any
Job = Any

intrinsic: Any = extending.intrinsic
_BARE: dict[str, Any] = {
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
kernel: Any = njit(fastmath={"contract"}, **_BARE)
reduction: Any = njit(fastmath=True, **_BARE)  # may add in any order, and so in vectors


class _Structure(types.Record):
    """A record that may hold pointers, for which NumPy has no dtype."""

    @property
    def dtype(self) -> Any:
        return np.dtype((np.void, self.size))


extending.register_model(_Structure)(extending.models.RecordModel)


@cache
def numba_type(kind: Any) -> Any:
    """The Numba type of a field or structure of `layout`."""
    if issubclass(kind, ctypes.Structure):
        fields: Any = [
            (name, {"type": numba_type(field), "offset": getattr(kind, name).offset})
            for name, field, *_ in kind._fields_
        ]
        return _Structure(fields, ctypes.sizeof(kind), aligned=True)
    pointees = {
        layout.Floats: ctypes.c_float,
        layout.Codes: ctypes.c_int8,
        layout.Ints: ctypes.c_int64,
        layout.Buffers: layout.Floats,
        layout.Ops: layout.Op,
        layout.Tokens: layout.Token,
        layout.Jobs: layout.Job,
    }
    if kind in pointees:
        return types.CPointer(numba_type(pointees[kind]))
    numbers = {ctypes.c_float: types.float32, ctypes.c_int8: types.int8}
    return numbers.get(kind, types.int64)


def _instruction(signature: Any, emit: Any) -> tuple[Any, Any]:
    """An intrinsic's signature, and its code: `emit(builder, *arguments)`."""
    return signature, lambda context, builder, _, arguments: emit(builder, *arguments)


@intrinsic
def _advance(_: Any, pointer: Any, count: Any) -> Any:
    return _instruction(pointer(pointer, types.int64), lambda b, p, n: b.gep(p, [n]))


@extending.overload(operator.add)
def _pointer_plus(pointer, count):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    if isinstance(pointer, types.CPointer):
        return lambda pointer, count: _advance(pointer, count)
    return None


@intrinsic
def item(_: Any, pointer: Any, index: Any) -> Any:
    """One of an array of structures."""
    return _instruction(pointer.dtype(pointer, types.int64), lambda b, p, n: b.gep(p, [n]))


@intrinsic
def address(_: Any, pointer: Any) -> Any:
    return _instruction(types.int64(pointer), lambda b, p: b.ptrtoint(p, ir.IntType(64)))


def _pointer_maker(result: Any) -> Any:
    @intrinsic
    def from_address(_: Any, number: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(result))

        return result(types.int64), emit

    return from_address


# Numba has no 16-bit floats, so the tiles know each kind by the integers that hold its bits.
BF16, FP16 = types.uint16, types.int16
bf16_at, fp16_at = _pointer_maker(types.CPointer(BF16)), _pointer_maker(types.CPointer(FP16))
ops_at = _pointer_maker(numba_type(layout.Ops))
job_at = _pointer_maker(numba_type(layout.Job))


@intrinsic
def float_from_bits(_: Any, bits: Any) -> Any:
    return _instruction(types.float32(types.int32), lambda b, x: b.bitcast(x, ir.FloatType()))


@intrinsic
def sqrt(_: Any, x: Any) -> Any:
    """One instruction, where Numba's would call the C library."""

    def emit(builder: Any, x: Any) -> Any:
        return builder.call(builder.module.declare_intrinsic("llvm.sqrt", [x.type]), [x])

    return _instruction(types.float32(types.float32), emit)


@intrinsic
def larger(_: Any, a: Any, b: Any) -> Any:
    """max(a, b) in one instruction, with no care for NaN."""
    signature = types.float32(types.float32, types.float32)
    return _instruction(signature, lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))


@intrinsic
def atomic_read(_: Any, pointer: Any) -> Any:
    return _instruction(types.int64(pointer), lambda b, p: b.load_atomic(p, "acquire", 8))


@intrinsic
def atomic_add(_: Any, pointer: Any, amount: Any) -> Any:
    signature = types.int64(pointer, types.int64)
    return _instruction(signature, lambda b, p, n: b.atomic_rmw("add", p, n, "acq_rel"))


@intrinsic
def atomic_replace(_: Any, pointer: Any, old: Any, new: Any) -> Any:
    """Write `new` if the value is still `old`, and say whether it was."""

    def emit(builder: Any, pointer: Any, old: Any, new: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(pointer, old, new, "acq_rel", "acquire"), 1)

    return _instruction(types.boolean(pointer, types.int64, types.int64), emit)


@kernel
def round_up(n: int, multiple: int) -> int:
    return (n + multiple - 1) // multiple * multiple


@kernel
def share(n: int, part: int, n_parts: int, multiple: int) -> tuple[int, int]:
    """The start and end of one of `n_parts` nearly equal shares of range(n)."""
    start, end = n * part // n_parts, n * (part + 1) // n_parts
    return min(n, round_up(start, multiple)), min(n, round_up(end, multiple))
