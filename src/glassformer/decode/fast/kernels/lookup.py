"""One row of a matrix, however that is held."""

from glassformer.decode.fast.kernels.arithmetic import ONE, scale
from glassformer.decode.fast.kernels.language import (
    Op,
    Pointer,
    address,
    bf16_at,
    fp16_at,
    kernel,
)
from glassformer.decode.fast.kernels.quantized import dequantize
from glassformer.decode.fast.kernels.tiles import widen
from glassformer.decode.fast.kernels.vectors import READS_FP16
from glassformer.decode.fast.layout import Format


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
        dequantize(op, scratch, row)
    scale(out, found, ONE, n)
