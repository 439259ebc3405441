"""The inner loops, where nearly all the time goes. Each holds a tile of numbers in registers.

They are written in LLVM's portable vector instructions, because a compiler will not find such a
tile by itself. The Python here runs once, at compile time: its loops unroll into straight code.
"""

from typing import Any

from numba import types
from numba.core import cgutils

from glassformer.decode.fast.kernels.language import intrinsic
from glassformer.decode.fast.kernels.vectors import (
    FLOATS,
    HAS_32_REGISTERS,
    I64,
    LANES,
    Vectors,
)
from glassformer.decode.fast.layout import RUN, SPARE_ROWS

ROWS = SPARE_ROWS + 1  # a tile has this many rows, or one
COLUMNS = 4 if HAS_32_REGISTERS else 3  # of a tile of dot products
VECTORS = 4 if HAS_32_REGISTERS else 2  # across a tile of weighted sums
AHEAD = 1024  # elements between those being read and those being asked for

_PAGE = 4096  # bytes


@intrinsic(prefer_literal=True)
def dot_tile(
    _: Any, rows: Any, out: Any, stride: Any, x: Any, w: Any, depth: Any, ahead: Any
) -> Any:
    """out[i · stride + j] = x[i] · w[j], for `rows` consecutive rows of x and a tuple of rows w.

    x is float32, and w any kind of float. Memory `ahead` elements past each row is asked for.
    A sum does not depend on its place in the tile, on the tile's size, or on the kind of w.
    """
    stored = w[0].dtype
    page, is_streaming = _PAGE * 8 // stored.bitwidth, ahead != types.none

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _, out, stride, x, w, depth, distance = arguments
        v, ws = Vectors(builder), cgutils.unpack_tuple(builder, w)
        outs, xs = (v.rows(*each, rows.literal_value) for each in ((out, stride), (x, depth)))
        sums = [[v.variable(FLOATS(0)) for _ in ws] for _ in xs]

        if is_streaming:  # looking up a page stalls a core, so those well ahead are touched first
            with v.loop(I64(0), depth, page) as k:
                for row in ws:
                    v.prefetch(row, builder.add(k, I64(4 * page)))
        for k, mask in v.along(depth):
            for row in ws if is_streaming else ():
                v.prefetch(row, builder.add(k, distance))
            weights = [v.widened(v.load(row, k, LANES, mask), stored) for row in ws]
            for row, totals in zip(xs, sums, strict=True):
                inputs = v.load(row, k, LANES, mask)
                for total, weight in zip(totals, weights, strict=True):
                    v.add_product(total, inputs, weight)
        totals = v.sum_each([builder.load(total) for row in sums for total in row])
        for i, row in enumerate(outs):
            v.store(row, I64(0), v.pick(totals, range(i * len(ws), (i + 1) * len(ws))))

    return types.void(rows, out, types.int64, x, w, types.int64, ahead), emit


@intrinsic(prefer_literal=True)
def mix_tile(
    _: Any, rows: Any, vectors: Any, out: Any, weights: Any, values: Any, slots: Any, sizes: Any
) -> Any:
    """out[i] += Σ weights[i, s] · values[slots[s]], for the first `vectors` · LANES channels.

    `sizes` holds the number of slots, then the row strides of out, weights and values.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        *_, out, weights, values, slots, sizes = arguments
        n_slots, out_stride, weight_stride, value_stride = cgutils.unpack_tuple(builder, sizes)
        v = Vectors(builder)
        offsets = [I64(j * LANES) for j in range(vectors.literal_value)]
        weight_rows = v.rows(weights, weight_stride, rows.literal_value)
        outs = v.rows(out, out_stride, rows.literal_value)
        sums = [[v.variable(v.load(row, offset, LANES)) for offset in offsets] for row in outs]
        with cgutils.for_range(builder, n_slots) as loop:
            slot = builder.load(builder.gep(slots, [loop.index]))
            value = builder.gep(values, [builder.mul(slot, value_stride)])
            pieces = [v.load(value, offset, LANES) for offset in offsets]
            for offset in offsets:
                v.prefetch(value, builder.add(offset, I64(AHEAD)))
            for row, totals in zip(weight_rows, sums, strict=True):
                weight = v.spread(builder.load(builder.gep(row, [loop.index])))
                for total, piece in zip(totals, pieces, strict=True):
                    v.add_product(total, weight, piece)
        for row, totals in zip(outs, sums, strict=True):
            for offset, total in zip(offsets, totals, strict=True):
                v.store(row, offset, builder.load(total))

    return types.void(rows, vectors, out, weights, values, slots, sizes), emit


@intrinsic
def widen(_: Any, out: Any, row: Any, n: Any) -> Any:
    """Copy `n` 16-bit floats as float32, and fill the last register with zeros."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        (out, start, n), v = arguments, Vectors(builder)
        for k, mask in v.along(n):
            v.store(out, k, v.widened(v.load(start, k, LANES, mask), row.dtype))

    return types.void(out, row, types.int64), emit


@intrinsic
def lane_peaks(_: Any, out: Any, x: Any, n: Any) -> Any:
    """Write the largest value that each lane meets in x."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        v = Vectors(builder)
        v.store(arguments[0], I64(0), v.peaks(*arguments[1:]))

    return types.void(out, x, types.int64), emit


@intrinsic
def largest_of(_: Any, x: Any, n: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        v = Vectors(builder)
        return v.call(f"vector.reduce.fmax.v{LANES}f32", FLOATS.element, v.peaks(*arguments))

    return types.float32(x, types.int64), emit


@intrinsic
def hadamard(_: Any, x: Any) -> Any:
    """Multiply RUN floats by Hadamard's matrix of ±1, in place, in rounds of a ± b."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        v = Vectors(builder)
        run = v.load(arguments[0], I64(0), RUN)
        for bit in (1 << n for n in range(RUN.bit_length() - 1)):
            signs = run.type([-1.0 if i & bit else 1.0 for i in range(RUN)])
            partners = v.shuffle(run, [i ^ bit for i in range(RUN)])
            run = builder.fadd(partners, builder.fmul(run, signs))
        v.store(arguments[0], I64(0), run)

    return types.void(x), emit


@intrinsic
def tile_rows(_: Any, matrix: Any, stride: Any, first: Any, end: Any, index: Any) -> Any:
    """COLUMNS rows of a matrix from `first` on, through `index` unless that is None.

    At the edge, the last row before `end` is repeated.
    """
    result = types.UniTuple(matrix, COLUMNS)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start, stride, first, end, table = arguments
        last, rows = builder.sub(end, I64(1)), []
        for j in range(COLUMNS):
            row = builder.add(first, I64(j))
            row = builder.select(builder.icmp_signed("<", row, last), row, last)
            if index != types.none:
                row = builder.load(builder.gep(table, [row]))
            rows.append(builder.gep(start, [builder.mul(row, stride)]))
        return context.make_tuple(builder, result, rows)

    return result(matrix, types.int64, types.int64, types.int64, index), emit
