"""The likeliest tokens of a row of logits, which is all that beam search wants of it."""

from typing import Any

from numba import types
from numba.core import cgutils
from numpy import float32, inf

from glassformer.decode.fast.kernels.arithmetic import ZERO, exp
from glassformer.decode.fast.kernels.language import Pointer, intrinsic, kernel, larger, reduction
from glassformer.decode.fast.kernels.vectors import FLOATS, I64, LANES, Vectors

_NO_FLOOR = float32(-inf)


@kernel
def likeliest(out: Pointer, logits: Pointer, n: int, count: int, room: Pointer) -> None:
    """Write `count` logits, best first, then their ids, then Σ exp(logit − the best)."""
    floor = _NO_FLOOR
    if count <= LANES <= n:  # the lanes' own best show how high the bar may start
        _peaks(room, logits, n)
        rank(out, out + count, room, LANES, count)
        floor = out[count - 1]
    rank(out, out + count, logits, n, count, floor)
    out[2 * count] = _total(logits, out[0], n)


@kernel
def rank(
    values: Pointer, ids: Pointer, x: Pointer, n: int, count: int, floor: float32 = _NO_FLOOR
) -> None:
    """The largest of x, and their places. Even among NaNs, each place is within x."""
    for i in range(count):
        values[i], ids[i] = _NO_FLOOR, ZERO
    for start in range(0, n, LANES):
        if start + LANES > n or _any_reaches(x + start, floor):
            for i in range(start, min(n, start + LANES)):
                if x[i] >= floor and x[i] > values[count - 1]:
                    _insert(values, ids, count - 1, x[i], float32(i))
            floor = larger(floor, values[count - 1])


@intrinsic
def _peaks(_: Any, out: Any, x: Any, n: Any) -> Any:
    """The largest value that each lane meets in the whole registers of x."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        (out, x, n), v = arguments, Vectors(builder)
        peaks = cgutils.alloca_once_value(builder, FLOATS(-inf))
        with v.loop(I64(0), builder.and_(n, I64(-LANES)), LANES) as k:
            new, old = v.load(x, k, LANES), builder.load(peaks)
            builder.store(builder.select(builder.fcmp_ordered(">", new, old), new, old), peaks)
        v.store(out, I64(0), builder.load(peaks))

    return types.void(out, x, types.int64), emit


@intrinsic
def _any_reaches(_: Any, x: Any, bar: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (x, bar), v = arguments, Vectors(builder)
        above = builder.fcmp_ordered(">=", v.load(x, I64(0), LANES), v.spread(bar))
        return v.call(f"vector.reduce.or.v{LANES}i1", above.type.element, above)

    return types.boolean(x, types.float32), emit


@kernel
def _insert(values: Pointer, ids: Pointer, at: int, value: float32, id: float32) -> None:
    while at and value > values[at - 1]:
        values[at], ids[at] = values[at - 1], ids[at - 1]
        at -= 1
    values[at], ids[at] = value, id


@reduction
def _total(x: Pointer, largest: float32, n: int) -> float32:
    total = ZERO
    for i in range(n):
        total += exp(x[i] - largest)
    return total
