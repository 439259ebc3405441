"""x Wᵀ + bias, for one token or many, by the kernel that suits how W is held."""

from typing import Any

from glassformer.decode.fast.kernels.experts import count_of
from glassformer.decode.fast.kernels.language import (
    Job,
    Op,
    Pointer,
    address,
    bf16_at,
    fp16_at,
    item,
    kernel,
    ops_at,
    round_up,
    share,
)
from glassformer.decode.fast.kernels.packed import packed_products
from glassformer.decode.fast.kernels.panels import panel_products
from glassformer.decode.fast.kernels.quantized import quantized_products
from glassformer.decode.fast.kernels.tiles import COLUMNS, ROWS, dot_tile, tile_rows
from glassformer.decode.fast.kernels.vectors import READS_FP16
from glassformer.decode.fast.layout import BLOCK_TOKENS, PANEL, Format

_FEWEST_TOKENS = 32  # that repay a thread for reading the weights on its own
_FEWEST_TO_PACK = 21  # tokens, that repay the packing of the weights
_OUTPUTS = 96  # of fewer tokens, that are summed before any is written out
_TILES = _OUTPUTS // COLUMNS
_AHEAD = 512  # weights between those being read and those being asked for


@kernel
def linear(job: Job, op: Op, part: int, scratch: Pointer) -> None:
    """In a mixture each expert multiplies its own queue, and one with none is not read."""
    out, x, chosen = job.buffers[op.out], job.buffers[op.x], job.buffers[op.y]
    for expert in range(max(1, op.n_experts)):
        layer, n = op, job.n_tokens
        if op.n_experts:
            layer, n = item(ops_at(op.experts), expert), count_of(expert, chosen, n * op.visits)
        if n:
            _multiply(layer, out, x, n, part, job.n_parts, scratch)
            out, x = out + n * layer.width, x + n * layer.depth


@kernel
def _multiply(
    op: Op, out: Pointer, x: Pointer, n_tokens: int, part: int, n_parts: int, scratch: Pointer
) -> None:
    """Many tokens are shared out among the parts. With few, the outputs are shared instead."""
    token_parts = max(1, min(n_parts, n_tokens // _FEWEST_TOKENS))
    while n_parts % token_parts:
        token_parts -= 1
    start, end = share(n_tokens, part % token_parts, token_parts, ROWS)
    outputs = share(op.width, part // token_parts, n_parts // token_parts, PANEL)
    if outputs[0] == outputs[1]:
        return
    for t in range(start, end, BLOCK_TOKENS):
        block = (op, out + t * op.width, x + t * op.depth, min(BLOCK_TOKENS, end - t))
        if address(op.codes):
            quantized_products(*block, outputs, scratch)
        elif op.format == Format.PANELS:
            panel_products(*block, outputs)
        elif op.format == Format.BF16:
            _float_products(*block, bf16_at(address(op.weight)), outputs, scratch)
        elif READS_FP16 and op.format == Format.FP16:
            _float_products(*block, fp16_at(address(op.weight)), outputs, scratch)
        else:
            _float_products(*block, op.weight, outputs, scratch)


@kernel
def _float_products(
    op: Op, out: Pointer, x: Pointer, n_tokens: int, w: Pointer, outputs: Any, sums: Pointer
) -> None:
    if n_tokens >= _FEWEST_TO_PACK:
        packed_products(op, out, x, n_tokens, w, outputs, sums)
        return
    (start, end), depth, bias = outputs, op.depth, op.bias
    # A tile's rows lie far apart, since a core reads faster at several places than at one.
    gap = round_up(end - start, COLUMNS) // COLUMNS
    for first in range(start, start + gap, _TILES):
        n = min(_TILES, start + gap - first)
        # A few rows of weights meet every token while they are in the nearest cache.
        for j in range(n):
            n_rows = (end - first - j + gap - 1) // gap
            rows = tile_rows(w + (first + j) * depth, gap * depth, 0, n_rows, None)
            for t in range(0, n_tokens, ROWS):
                corner = sums + t * _OUTPUTS + j * COLUMNS
                if n_tokens - t == 1:
                    dot_tile(1, corner, _OUTPUTS, x + t * depth, rows, depth, _AHEAD)
                else:
                    dot_tile(ROWS, corner, _OUTPUTS, x + t * depth, rows, depth, _AHEAD)
        for t in range(n_tokens):
            for column in range(COLUMNS):
                output = first + column * gap
                for j in range(min(n, end - output)):
                    total = sums[t * _OUTPUTS + j * COLUMNS + column]
                    out[t * op.width + output + j] = total + bias[output + j]
