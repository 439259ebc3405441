"""Products of float weights and many tokens, with both sides first turned on their sides.

Each lane of a register then sums one output, so nothing is gathered across lanes. The terms are
still added in the order of `dot_tile`, so a token gets the same bits alone as among many.
"""

from itertools import product
from typing import Any

from numba import types
from numba.core import cgutils

from glassformer.decode.fast.kernels.language import (
    Op,
    Pointer,
    address,
    intrinsic,
    kernel,
    round_up,
)
from glassformer.decode.fast.kernels.outputs import MOST_ROWS, expect_outputs, write_outputs
from glassformer.decode.fast.kernels.vectors import FLOATS, I8, I64, LANES, Vectors

_TOKENS, _ACROSS = min(MOST_ROWS, LANES), 2 * LANES  # a tile's tokens, and its outputs


@kernel
def packed_products(
    op: Op, out: Pointer, x: Pointer, n_tokens: int, w: Pointer, outputs: Any, room: Pointer
) -> None:
    padded = round_up(op.depth, LANES) | LANES  # odd, or all lanes would share a set of the cache
    tokens, (start, end) = room + _ACROSS * padded, outputs
    for t in range(0, n_tokens, LANES):
        _pack(tokens + t * padded, x + t * op.depth, n_tokens - t, op.depth, padded)
    for j in range(start, end, _ACROSS):
        for i in range(j, min(end, j + _ACROSS), LANES):
            _pack(room + (i - j) * padded, w + i * op.depth, end - i, op.depth, padded)
        # Each tile asks for its own share of the next rows.
        following = address(w + (j + _ACROSS) * op.depth)
        pace = (address(w + _ACROSS) - address(w)) * _TOKENS // round_up(n_tokens, _TOKENS)
        for t in range(0, n_tokens, _TOKENS):
            own = tokens + (t - t % LANES) * padded + t % LANES
            corner = (out + t * op.width, op.width, n_tokens - t, j, end, op.bias)
            ahead = (following + t // _TOKENS * op.depth * pace, pace)
            _tile(corner, own, room, (op.depth, padded, *ahead))


@kernel
def _pack(out: Pointer, matrix: Pointer, n_rows: int, depth: int, padded: int) -> None:
    """LANES rows become (lane, step, row), where a channel is step · LANES + lane."""
    _transpose(out, matrix, n_rows, depth, padded)


@intrinsic
def _transpose(_: Any, out: Any, matrix: Any, n_rows: Any, depth: Any, padded: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        (out, start, n_rows, depth, padded), v = arguments, Vectors(builder)
        rows = v.rows(start, depth, LANES, n_rows)
        lanes = v.rows(out, padded, LANES)
        for k, mask in v.along(depth):
            square = [v.widened(v.load(row, k, LANES, mask), matrix.dtype) for row in rows]
            for lane, column in zip(lanes, v.transposed(square), strict=True):
                v.store(lane, k, column)

    return types.void(out, matrix, types.int64, types.int64, types.int64), emit


@intrinsic
def _tile(_: Any, corner: Any, x: Any, w: Any, sizes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        (corner, x, w, sizes), v = arguments, Vectors(builder)
        depth, padded, coming, pace = cgutils.unpack_tuple(builder, sizes)
        halves = v.rows(w, builder.mul(padded, I64(LANES)), _ACROSS // LANES)
        ahead = v.variable(builder.inttoptr(coming, I8.as_pointer()))

        sums = [v.variable(FLOATS(0)) for _ in range(_TOKENS * len(halves))]
        # Sums of 1, 2, 4... lanes wait here for their neighbours, as the digits of a counter do.
        waiting = cgutils.alloca_once(builder, FLOATS, len(sums) * LANES.bit_length())

        def places(level: Any) -> list[Any]:
            first = builder.gep(waiting, [builder.mul(level, I64(len(sums)))])
            return v.rows(first, I64(1), len(sums))

        expect_outputs(v, corner, range(0, _ACROSS, LANES), _TOKENS)
        with v.loop(I64(0), I64(LANES), 1) as lane:
            for total in sums:
                builder.store(FLOATS(None), total)
            first = builder.mul(padded, lane)
            with v.loop(first, builder.add(first, depth), LANES) as k:
                v.prefetch(builder.load(ahead), I64(0), is_soon=False)
                builder.store(builder.gep(builder.load(ahead), [pace]), ahead)
                weights = [v.load(half, k, LANES) for half in halves]
                values = v.rows(builder.gep(x, [k]), I64(1), _TOKENS)
                for total, (value, weight) in zip(sums, product(values, weights), strict=True):
                    v.add_product(total, v.spread(builder.load(value)), weight)
            n_carries = builder.cttz(builder.not_(lane), cgutils.true_bit)
            with v.loop(I64(0), n_carries, 1) as level:
                for total, place in zip(sums, places(level), strict=True):
                    builder.store(builder.fadd(builder.load(place), builder.load(total)), total)
            for total, place in zip(sums, places(n_carries), strict=True):
                builder.store(builder.load(total), place)
        write_outputs(v, corner, range(0, _ACROSS, LANES), list(map(builder.load, sums)))

    return types.void(corner, x, w, sizes), emit
