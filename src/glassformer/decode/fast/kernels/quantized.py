"""Products of quantized weights and 8-bit inputs, which have a scale for every run of channels.

A register holds four channels of many rows, and meets the same four inputs in every lane. So the
weights are read in straight streams, and no sum has to be gathered across lanes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy import float32

from glassformer.decode.fast.kernels.dots import RUN_WORDS, dot_for
from glassformer.decode.fast.kernels.language import (
    Op,
    Pointer,
    intrinsic,
    kernel,
    round_up,
)
from glassformer.decode.fast.kernels.outputs import MOST_ROWS, expect_outputs, sweeps, write_outputs
from glassformer.decode.fast.kernels.tiles import ROWS, hadamard
from glassformer.decode.fast.kernels.vectors import FLOATS, I32, I64, LANES, Vectors
from glassformer.decode.fast.layout import LINE, PANEL, RUN, Format

_STEP, _OFFSET = RUN_WORDS, RUN_WORDS + 1  # where they lie, after a run's rounded inputs
_RUN_FLOATS = RUN_WORDS + 2
_AHEAD = 1024  # bytes between those being read and those being asked for
_STREAMS = 4  # a core reads memory faster at several places, far apart, than at one


@kernel
def _round_inputs(op: Op, rounded: Pointer, x: Pointer, room: Pointer) -> None:
    """One token's, changed first to match what was done to the weights."""
    typical, column_scales, n_runs = op.typical, op.column_scales, round_up(op.depth, RUN) // RUN
    for i in range(op.depth):
        room[i] = (x[i] - typical[i]) * column_scales[i]
    for i in range(op.depth, n_runs * RUN):
        room[i] = float32(0)
    for run in range(n_runs):
        hadamard(room + run * RUN)
    for run in range(n_runs):
        out = rounded + run * _RUN_FLOATS
        if op.format == Format.INT4:
            _round_run(4, out, room + run * RUN)
        else:
            _round_run(8, out, room + run * RUN)


@kernel
def quantized_products(
    op: Op, out: Pointer, x: Pointer, n_tokens: int, outputs: Any, room: Pointer
) -> None:
    n_runs, is_int4 = round_up(op.depth, RUN) // RUN, op.format == Format.INT4
    block, (start, end) = room + n_runs * RUN, outputs
    for t in range(n_tokens):
        _round_inputs(op, block + t * n_runs * _RUN_FLOATS, x + t * op.depth, room)
    size = n_runs * PANEL * RUN // (2 if is_int4 else 1)  # of a panel's codes
    n_streams = _STREAMS if n_tokens == 1 else 1
    gap = round_up(end - start, n_streams * PANEL) // n_streams  # in outputs
    for j in range(start, start + gap, PANEL):
        weights = (op.codes + j // PANEL * size, op.run_scales + j * n_runs, op.row_scales, n_runs)
        for t in range(0, n_tokens, MOST_ROWS):
            ahead = (_AHEAD, size // n_runs)
            if n_tokens > MOST_ROWS:  # each tile asks for its own share of the next panel
                ahead = (size + size * t // n_tokens, size // n_runs * MOST_ROWS // n_tokens)
            corner = (out + t * op.width, op.width, n_tokens - t, j, end, op.bias)
            work = (corner, block + t * n_runs * _RUN_FLOATS, weights, ahead, gap)
            if n_tokens - t == 1:
                _tile(4, 1, _STREAMS, work) if is_int4 else _tile(8, 1, _STREAMS, work)
            elif min(MOST_ROWS, n_tokens - t) <= ROWS:
                _tile(4, ROWS, 1, work) if is_int4 else _tile(8, ROWS, 1, work)
            else:
                _tile(4, MOST_ROWS, 1, work) if is_int4 else _tile(8, MOST_ROWS, 1, work)


@kernel
def dequantize(op: Op, out: Pointer, row: int) -> None:
    n_runs, lane = round_up(op.width, RUN) // RUN, row % PANEL
    for run in range(n_runs):
        place, levels = row // PANEL * n_runs + run, out + run * RUN
        for k in range(RUN):
            if op.format == Format.INT4:
                byte = op.codes[((place * RUN + k) // 8 * PANEL + lane) * 4 + k % 4]
                level = ((byte >> (k & 4) & 15) - 8) * op.run_scales[place * PANEL + lane]
            else:
                level = (op.codes[((place * RUN + k) // 4 * PANEL + lane) * 4 + k % 4] & 255) - 128
            levels[k] = float32(level)
        hadamard(levels)
    row_scale, column_scales = op.row_scales[row], op.column_scales
    for i in range(op.width):
        out[i] = out[i] * row_scale * column_scales[i]


@intrinsic(prefer_literal=True)
def _round_run(_: Any, bits: Any, out: Any, x: Any) -> Any:
    """Codes are unsigned. The offset is what takes their middle level out of a sum again."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        (_, out, x), v = arguments, Vectors(builder)
        run, ints = v.load(x, I64(0), RUN), ir.VectorType(I32, RUN)
        kind, number = run.type, run.type.element
        # Sizes are ordered as their bits are, and NaN comes last, so that it spreads.
        sizes = builder.and_(builder.bitcast(run, ints), ints(2**31 - 1))
        largest = builder.bitcast(v.call(f"vector.reduce.smax.v{RUN}i32", I32, sizes), number)
        step = builder.fadd(builder.fmul(largest, number(1 / 127)), number(1e-30))
        levels = builder.fmul(run, v.spread(builder.fdiv(number(1), step), RUN))
        whole = builder.fptosi(v.call(f"rint.v{RUN}f32", kind, levels), ints)
        total = v.call(f"vector.reduce.add.v{RUN}i32", I32, whole)
        v.store(out, I64(0), dot_for(bits.literal_value).inputs(v, whole))
        v.store(out, I64(_STEP), step)
        v.store(out, I64(_OFFSET), builder.mul(total, I32(-(2 ** (bits.literal_value - 1)))))

    return types.void(bits, out, x), emit


@intrinsic(prefer_literal=True)
def _tile(_: Any, bits: Any, rows: Any, streams: Any, work: Any) -> Any:
    """The sums of a panel for `rows` consecutive tokens. None depends on the other tokens.

    With more than one of `streams`, the panels that follow at each `gap` outputs are summed too.
    """
    n_bits, n_rows, most = bits.literal_value, rows.literal_value, streams.literal_value
    run_bytes = PANEL * RUN * n_bits // 8

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for lanes in sweeps(n_rows):
            sweep(Vectors(builder), lanes, *cgutils.unpack_tuple(builder, arguments[3]))

    def sweep(
        v: Vectors, lanes: range, corner: Any, x: Any, weights: Any, reach: Any, gap: Any
    ) -> None:
        builder, n_sums = v.builder, n_rows * len(lanes)
        codes, scales, row_scales, n_runs = cgutils.unpack_tuple(builder, weights)
        ahead, pace = cgutils.unpack_tuple(builder, reach)
        n_real, first, end = (builder.extract_value(corner, i) for i in (2, 3, 4))
        tokens = v.rows(x, builder.mul(n_runs, I64(_RUN_FLOATS)), n_rows, n_real)
        # This also aligns the stack, without which spilled registers straddle lines of the cache.
        memory = v.variable(ir.ArrayType(ir.ArrayType(FLOATS, n_sums), most)(None))

        @contextmanager
        def each_panel() -> Iterator[tuple[Any, list[Any]]]:
            """How many outputs it lies past the first panel, and its sums."""
            n = builder.add(builder.udiv(builder.sub(end, builder.add(first, I64(1))), gap), I64(1))
            with v.loop(I64(0), n if most > 1 else I64(1), 1) as stream:
                sums = [builder.gep(memory, [I64(0), stream, I64(i)]) for i in range(n_sums)]
                yield builder.mul(stream, gap), sums

        def nth(start: Any, index: Any, size: int) -> Any:
            return builder.gep(start, [builder.mul(index, I64(size))])

        expect_outputs(v, corner, lanes, n_rows)
        with v.loop(I64(0), n_runs, 1) as run, each_panel() as (past, sums):
            skipped = builder.mul(past, n_runs)
            panel = nth(codes, skipped, run_bytes // PANEL)
            scale = nth(nth(scales, skipped, 1), run, PANEL)
            if not lanes[0]:
                coming = builder.gep(panel, [builder.add(ahead, builder.mul(run, pace))])
                with v.loop(I64(0), pace, LINE) as k:
                    v.prefetch(coming, k)
                if n_bits == 4:
                    v.prefetch(scale, I64(_AHEAD // 4))
            inputs = [nth(token, run, _RUN_FLOATS) for token in tokens]
            _add_run(v, n_bits, lanes, sums, inputs, nth(panel, run, run_bytes), scale)
        with each_panel() as (past, sums):
            own = builder.insert_value(corner, builder.add(first, past), 3)
            write_outputs(v, own, lanes, list(map(builder.load, sums)), row_scales)

    return types.void(bits, rows, streams, work), emit


def _add_run(
    v: Vectors, bits: int, lanes: range, sums: list[Any], tokens: list[Any], codes: Any, scales: Any
) -> None:
    """One run of a panel times the same run of each token, into their sums."""
    builder, dot = v.builder, dot_for(bits)

    def input_of(token: Any, index: int, kind: Any = I32) -> Any:
        return v.spread(builder.bitcast(builder.load(builder.gep(token, [I64(index)])), kind))

    dots = [[dot(v, input_of(token, _OFFSET)) for _ in lanes] for token in tokens]
    word = 0
    for line in range(0, PANEL * RUN * bits // 8, 4 * PANEL):
        packed = (v.load(codes, I64(line + 4 * lane), 4 * LANES) for lane in lanes)
        for pieces in zip(*(dot.unpack(v, each) for each in packed), strict=True):
            for token, own in zip(tokens, dots, strict=True):
                inputs = input_of(token, word)
                for each, piece in zip(own, pieces, strict=True):
                    each.add(piece, inputs)
            word += 1
    for i, lane in enumerate(lanes):
        for token, own, total in zip(tokens, dots, sums[i :: len(lanes)], strict=True):
            step = input_of(token, _STEP, FLOATS.element)
            if bits == 4:
                step = builder.fmul(step, builder.sitofp(v.load(scales, I64(lane), LANES), FLOATS))
            v.add_product(total, builder.sitofp(own[i].total(), FLOATS), step)
