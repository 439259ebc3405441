"""x Wᵀ + bias, for one token or many, from the model's own matrix or from its codes."""

from glassformer.decode.fast.kernels.arithmetic import ONE, ZERO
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
from glassformer.decode.fast.kernels.panels import panel_products, round_inputs
from glassformer.decode.fast.kernels.tiles import (
    AHEAD,
    COLUMNS,
    ROWS,
    dot_tile,
    tile_rows,
    widen,
)
from glassformer.decode.fast.kernels.vectors import READS_FP16
from glassformer.decode.fast.layout import BLOCK_OUTPUTS, BLOCK_TOKENS, PANEL, RUN, Format

_FEWEST_TOKENS = 32  # that repay a thread for reading the weights on its own
_BLOCK_BYTES = 2**19  # of the input, so that a block stays in a core's own cache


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
    together = PANEL if address(op.codes) else COLUMNS
    outputs = share(op.width, part // token_parts, n_parts // token_parts, together)
    fitting = _BLOCK_BYTES // (op.depth * (1 if address(op.codes) else 4))
    block = min(BLOCK_TOKENS, round_up(max(16, fitting), 2 * ROWS))
    while start < end:
        n = min(block, end - start)
        _multiply_block(op, out + start * op.width, x + start * op.depth, n, outputs, scratch)
        start += block


@kernel
def _multiply_block(
    op: Op, out: Pointer, x: Pointer, n_tokens: int, outputs: tuple[int, int], scratch: Pointer
) -> None:
    sums, room = scratch, scratch + BLOCK_TOKENS * BLOCK_OUTPUTS
    rounded, ahead = room + round_up(op.depth, RUN), COLUMNS * op.depth + AHEAD
    for t in range(n_tokens if address(op.codes) else 0):
        round_inputs(op, rounded, t, x + t * op.depth, room)
    for first in range(outputs[0], outputs[1], BLOCK_OUTPUTS):
        n, start = min(BLOCK_OUTPUTS, outputs[1] - first), first * op.depth
        if address(op.codes):
            panel_products(op, sums, rounded, n_tokens, first, n)
        elif op.format == Format.BF16:
            _widening(sums, x, n_tokens, bf16_at(address(op.weight)) + start, n, op.depth, room)
        elif READS_FP16 and op.format == Format.FP16:
            _widening(sums, x, n_tokens, fp16_at(address(op.weight)) + start, n, op.depth, room)
        else:
            _products(sums, x, n_tokens, op.weight + start, n, op.depth, ahead)
        for t in range(n_tokens):
            _finish(op, out + t * op.width, sums + t * BLOCK_OUTPUTS, first, n)


@kernel
def _widening(
    sums: Pointer, x: Pointer, n_tokens: int, w: Pointer, n: int, depth: int, room: Pointer
) -> None:
    """From 16-bit weights. For many tokens a few rows are widened once, and not for each tile."""
    if n_tokens <= 2 * ROWS:
        _products(sums, x, n_tokens, w, n, depth, COLUMNS * depth + AHEAD)
        return
    for j in range(0, n, COLUMNS):
        n_rows = min(COLUMNS, n - j)
        widen(room, w + j * depth, n_rows * depth)
        following = (address(w + (j + COLUMNS) * depth) - address(room)) // 4
        _products(sums + j, x, n_tokens, room, n_rows, depth, following)


@kernel
def _products(
    sums: Pointer, x: Pointer, n_tokens: int, w: Pointer, n: int, depth: int, ahead: int
) -> None:
    """A few rows of weights meet every token while they are in the nearest cache."""
    for j in range(0, n, COLUMNS):
        rows = tile_rows(w, depth, j, n, None)
        for t in range(0, n_tokens, ROWS):
            corner = sums + t * BLOCK_OUTPUTS + j
            if n_tokens - t == 1:
                dot_tile(1, corner, BLOCK_OUTPUTS, x + t * depth, rows, depth, ahead)
            else:
                dot_tile(ROWS, corner, BLOCK_OUTPUTS, x + t * depth, rows, depth, ahead)


@kernel
def _finish(op: Op, out: Pointer, sums: Pointer, first: int, n: int) -> None:
    bias, row_scales = op.bias, op.row_scales
    for j in range(n):
        factor = row_scales[first + j] if address(row_scales) else ONE
        out[first + j] = sums[j] * factor + (bias[first + j] if address(bias) else ZERO)
