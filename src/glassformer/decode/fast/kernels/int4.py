"""Products of 4-bit weights and 8-bit inputs, each with a scale for every run of channels.

A register holds four channels of many rows, and meets the same four inputs in every lane. So the
weights are read in one straight stream, and no sum has to be gathered across lanes.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy import float32

from glassformer.decode.fast.kernels.language import Op, Pointer, intrinsic, kernel, round_up
from glassformer.decode.fast.kernels.tiles import ROWS
from glassformer.decode.fast.kernels.vectors import FLOATS, I8, I16, I32, I64, INTS, LANES, Vectors
from glassformer.decode.fast.layout import BLOCK_OUTPUTS, PANEL, RUN
from glassformer.decode.fast.native import has_feature

# A token's rounded run takes this many floats: its bytes, their step, and −8 times their sum.
_RUN_FLOATS = RUN // 4 + 2
_RUN_BYTES = PANEL * RUN // 2  # of a panel's codes
_AHEAD = 2048  # bytes between those being read and those being asked for

_BYTES, _SHORTS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES)
_HAS_VNNI = has_feature("avx512vnni" if LANES == 16 else "avxvnni") and LANES > 4
_MADDUBS = {
    4: has_feature("ssse3") and "x86.ssse3.pmadd.ub.sw.128",
    8: "x86.avx2.pmadd.ub.sw",
    16: "x86.avx512.pmaddubs.w.512",
}[LANES]


@kernel
def to_int8_runs(block: Pointer, t: int, x: Pointer, n: int) -> None:
    """Round the inputs of a block's token number `t`."""
    for run in range(n // RUN):
        _round_run(block + (t * (n // RUN) + run) * _RUN_FLOATS, x + run * RUN)


@kernel
def int4_products(sums: Pointer, block: Pointer, n_tokens: int, op: Op, first: int, n: int) -> None:
    n_runs = round_up(op.depth, RUN) // RUN
    for j in range(0, n, PANEL):
        run = (first + j) // PANEL * n_runs
        codes, scales = op.codes + run * _RUN_BYTES, op.run_scales + run * PANEL
        t = 0
        while t < n_tokens:
            corner, x = sums + t * BLOCK_OUTPUTS + j, block + t * n_runs * _RUN_FLOATS
            if n_tokens - t == 1:
                _panel_tile(1, corner, x, codes, scales, n_runs)
            else:
                _panel_tile(ROWS, corner, x, codes, scales, n_runs)
            t += ROWS


@kernel
def int4_row(out: Pointer, op: Op, row: int, padded: int) -> None:
    for i in range(padded):
        run, k = row // PANEL * (padded // RUN) + i // RUN, i % RUN
        byte = op.codes[run * _RUN_BYTES + (k // 8 * PANEL + row % PANEL) * 4 + k % 4]
        out[i] = float32(((byte >> (k & 4) & 15) - 8) * op.run_scales[run * PANEL + row % PANEL])


@intrinsic
def _round_run(_: Any, out: Any, x: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        (out, x), v = arguments, Vectors(builder)
        run, ints = v.load(x, I64(0), RUN), ir.VectorType(I32, RUN)
        kind, number = run.type, run.type.element
        # Sizes are ordered as their bits are, and NaN comes last, so that it spreads.
        sizes = builder.and_(builder.bitcast(run, ints), ints(2**31 - 1))
        largest = builder.bitcast(v.call(f"vector.reduce.smax.v{RUN}i32", I32, sizes), number)
        step = builder.fadd(builder.fmul(largest, number(1 / 127)), number(1e-30))
        levels = builder.fmul(run, v.spread(builder.fdiv(number(1), step), RUN))
        whole = builder.fptosi(v.call(f"rint.v{RUN}f32", kind, levels), ints)
        v.store(out, I64(0), builder.trunc(whole, ir.VectorType(I8, RUN)))
        total = builder.sitofp(v.call(f"vector.reduce.add.v{RUN}i32", I32, whole), number)
        v.store(out, I64(RUN // 4), step)
        v.store(out, I64(RUN // 4 + 1), builder.fmul(builder.fmul(total, number(-8)), step))

    return types.void(out, x), emit


@intrinsic(prefer_literal=True)
def _panel_tile(_: Any, rows: Any, out: Any, x: Any, codes: Any, scales: Any, n_runs: Any) -> Any:
    """The sums of one panel for `rows` consecutive tokens. None depends on the other tokens."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _, out, x, codes, scales, n_runs = arguments
        v, lanes = Vectors(builder), range(0, PANEL, LANES)
        tokens = v.rows(x, builder.mul(n_runs, I64(_RUN_FLOATS)), rows.literal_value)
        sums = [[v.variable(FLOATS) for _ in lanes] for _ in tokens]

        def input_of(run: Any, index: int, kind: Any = None) -> Any:
            number = builder.load(builder.gep(run, [I64(index)]))
            return v.spread(builder.bitcast(number, kind) if kind else number)

        with cgutils.for_range(builder, n_runs) as loop:
            run = builder.gep(codes, [builder.mul(loop.index, I64(_RUN_BYTES))])
            scale = builder.gep(scales, [builder.mul(loop.index, I64(PANEL))])
            runs = [builder.gep(x, [builder.mul(loop.index, I64(_RUN_FLOATS))]) for x in tokens]
            dots = [[_Dot(v) for _ in lanes] for _ in tokens]
            v.prefetch(scale, I64(_AHEAD // 8))
            for line in range(RUN // 8):
                v.prefetch(run, I64(_AHEAD + 4 * PANEL * line))
                packed = [v.load(run, I64(4 * (PANEL * line + lane)), 4 * LANES) for lane in lanes]
                for half in range(2):
                    shifted = (builder.lshr(each, _BYTES(4 * half)) for each in packed)
                    nibbles = [builder.and_(each, _BYTES(15)) for each in shifted]
                    for token, own in zip(runs, dots, strict=True):
                        inputs = builder.bitcast(input_of(token, 2 * line + half, I32), _BYTES)
                        for dot, weights in zip(own, nibbles, strict=True):
                            dot.add(weights, inputs)
            for i, lane in enumerate(lanes):
                factors = builder.sitofp(v.load(scale, I64(lane), LANES), FLOATS)
                for token, own, totals in zip(runs, dots, sums, strict=True):
                    step, offset = input_of(token, RUN // 4), input_of(token, RUN // 4 + 1)
                    dot = v.multiply_add(builder.sitofp(own[i].total(), FLOATS), step, offset)
                    v.add_product(totals[i], dot, factors)
        for row, totals in zip(v.rows(out, I64(BLOCK_OUTPUTS), len(sums)), sums, strict=True):
            for lane, total in zip(lanes, totals, strict=True):
                v.store(row, I64(lane), builder.load(total))

    return types.void(rows, out, x, codes, scales, types.int64), emit


class _Dot:
    """Sums of nibbles times bytes, four neighbours to a lane, by the best instruction there is.

    Without VNNI they are kept in 16 bits, which one run cannot overflow: 16 · 15 · 127 < 2¹⁵.
    """

    def __init__(self, v: Vectors) -> None:
        self.v, self.sum = v, (INTS if _HAS_VNNI else _SHORTS)(None)

    def add(self, nibbles: Any, inputs: Any) -> None:
        v, builder = self.v, self.v.builder
        if _HAS_VNNI:
            factors = (builder.bitcast(each, INTS) for each in (nibbles, inputs))
            self.sum = v.call(f"x86.avx512.vpdpbusd.{32 * LANES}", INTS, self.sum, *factors)
        elif _MADDUBS:
            self.sum = builder.add(self.sum, v.call(_MADDUBS, _SHORTS, nibbles, inputs))
        else:
            wide = ir.VectorType(I16, 4 * LANES)
            products = builder.mul(builder.zext(nibbles, wide), builder.sext(inputs, wide))
            self.sum = builder.add(self.sum, v.add_neighbours(products))

    def total(self) -> Any:
        if _HAS_VNNI:
            return self.sum
        return self.v.add_neighbours(self.v.builder.sext(self.sum, ir.VectorType(I32, 2 * LANES)))
