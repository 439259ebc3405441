"""The likeliest tokens of a row of logits, which is all that beam search wants of it."""

from typing import Any

from numba import types
from numpy import float32, inf

from glassformer.decode.fast.kernels.arithmetic import ZERO, exp
from glassformer.decode.fast.kernels.language import Pointer, intrinsic, kernel, larger, reduction
from glassformer.decode.fast.kernels.tiles import lane_peaks
from glassformer.decode.fast.kernels.vectors import I64, LANES, Vectors

_NO_FLOOR = float32(-inf)


@kernel
def likeliest(out: Pointer, logits: Pointer, n: int, count: int, room: Pointer) -> None:
    """Write `count` logits, best first, then their ids, then Σ exp(logit − the best)."""
    floor = _NO_FLOOR
    if count <= LANES <= n:  # the lanes' own best show how high the bar may start
        lane_peaks(room, logits, n)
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
