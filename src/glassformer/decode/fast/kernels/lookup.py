"""One row of a matrix, however that is held."""

from numpy import float32

from glassformer.decode.fast.kernels.arithmetic import ONE, scale
from glassformer.decode.fast.kernels.int4 import int4_row
from glassformer.decode.fast.kernels.language import (
    Op,
    Pointer,
    address,
    bf16_at,
    fp16_at,
    kernel,
    round_up,
)
from glassformer.decode.fast.kernels.tiles import hadamard, widen
from glassformer.decode.fast.kernels.vectors import READS_FP16
from glassformer.decode.fast.layout import RUN, Format


@kernel
def look_up(op: Op, out: Pointer, row: int, scratch: Pointer) -> None:
    n, found = op.width, scratch
    if op.format == Format.FP32:
        found = op.weight + row * n
    elif op.format == Format.BF16:
        widen(scratch, bf16_at(address(op.weight)) + row * n, n)
    elif READS_FP16 and op.format == Format.FP16:
        widen(scratch, fp16_at(address(op.weight)) + row * n, n)
    else:
        _dequantize(op, scratch, row)
    scale(out, found, ONE, n)


@kernel
def _dequantize(op: Op, out: Pointer, row: int) -> None:
    padded = round_up(op.width, RUN)
    if op.format == Format.INT4:
        int4_row(out, op, row, padded)
    else:
        codes = op.codes + row * padded
        for i in range(padded):
            out[i] = float32(codes[i])
    for i in range(0, padded, RUN):
        hadamard(out + i)
    row_scale, column_scales = op.row_scales[row], op.column_scales
    for i in range(op.width):
        out[i] = out[i] * row_scale * column_scales[i]
