"""The ops that work on one token at a time."""

from numpy import float32

from glassformer.decode.fast.kernels.arithmetic import ONE, ZERO, gelu, gelu_tanh, silu
from glassformer.decode.fast.kernels.language import (
    Job,
    Op,
    Pointer,
    address,
    item,
    kernel,
    larger,
    reduction,
    round_up,
    sqrt,
)
from glassformer.decode.fast.kernels.ranking import likeliest
from glassformer.decode.fast.kernels.tiles import hadamard
from glassformer.decode.fast.layout import RUN, OpKind


@kernel
def run_on_token(job: Job, op: Op, t: int, scratch: Pointer) -> None:
    if op.kind == OpKind.REMEMBER:
        _remember(job, op, t)
        return
    n = op.width
    out, x, y = job.buffers[op.out] + t * n, job.buffers[op.x] + t * n, job.buffers[op.y] + t * n
    if op.kind == OpKind.EMBED:
        _look_up(op, out, item(job.tokens, t).id, scratch)
    elif op.kind == OpKind.POSITION:
        _look_up(op, out, item(job.tokens, t).position, scratch)
    elif op.kind == OpKind.LAYER_NORM or op.kind == OpKind.RMS_NORM:
        for head in range(n // op.depth):
            _normalize(op, out + head * op.depth, x + head * op.depth)
    elif op.kind == OpKind.LIKELIEST:
        likeliest(out, job.buffers[op.x] + t * op.depth, op.depth, n // 2)
    elif op.kind == OpKind.ROTATE:
        cos, sin = job.buffers[op.y] + t * op.pairs, job.buffers[op.z] + t * op.pairs
        for head in range(n // op.depth):
            _rotate(out + head * op.depth, x + head * op.depth, cos, sin, op.pairs, op.depth)
    else:
        _elementwise(op.kind, out, x, y, op.number, n)


@kernel
def _elementwise(kind: int, out: Pointer, x: Pointer, y: Pointer, factor: float32, n: int) -> None:
    if kind == OpKind.ADD:
        for i in range(n):
            out[i] = x[i] + y[i]
    elif kind == OpKind.MULTIPLY:
        for i in range(n):
            out[i] = x[i] * y[i]
    elif kind == OpKind.SCALE:
        scale(out, x, factor, n)
    elif kind == OpKind.RELU:
        for i in range(n):
            out[i] = larger(ZERO, x[i])
    elif kind == OpKind.GELU:
        for i in range(n):
            out[i] = gelu(x[i])
    elif kind == OpKind.GELU_TANH:
        for i in range(n):
            out[i] = gelu_tanh(x[i])
    elif kind == OpKind.SILU:
        for i in range(n):
            out[i] = silu(x[i])


@kernel
def scale(out: Pointer, x: Pointer, factor: float32, n: int) -> None:
    for i in range(n):
        out[i] = x[i] * factor


@kernel
def _look_up(op: Op, out: Pointer, row: int, scratch: Pointer) -> None:
    if not address(op.codes):
        scale(out, op.weight + row * op.width, ONE, op.width)
        return
    padded = round_up(op.width, RUN)
    codes = op.codes + row * padded
    for i in range(padded):
        scratch[i] = float32(codes[i])
    for i in range(0, padded, RUN):
        hadamard(scratch + i)
    row_scale, column_scales = op.row_scales[row], op.column_scales
    for i in range(op.width):
        out[i] = scratch[i] * row_scale * column_scales[i]


@reduction
def _normalize(op: Op, out: Pointer, x: Pointer) -> None:
    n, weight, bias = op.depth, op.weight, op.bias
    mean = squares = ZERO
    if op.kind == OpKind.LAYER_NORM:
        for i in range(n):
            mean += x[i]
        mean /= float32(n)
    for i in range(n):
        squares += (x[i] - mean) * (x[i] - mean)
    factor = ONE / sqrt(squares / float32(n) + op.number)
    for i in range(n):
        out[i] = (x[i] - mean) * factor * weight[i] + (bias[i] if address(bias) else ZERO)


@kernel
def _rotate(out: Pointer, x: Pointer, cos: Pointer, sin: Pointer, half: int, depth: int) -> None:
    for i in range(half):
        out[i] = x[i] * cos[i] - x[half + i] * sin[i]
    for i in range(half):
        out[half + i] = x[half + i] * cos[i] + x[i] * sin[i]
    for i in range(2 * half, depth):
        out[i] = x[i]


@kernel
def _remember(job: Job, op: Op, t: int) -> None:
    token, x = item(job.tokens, t), job.buffers[op.x] + t * op.width
    slot = token.slots[token.position]
    for head in range(op.kv_heads):
        home = job.cache + ((op.out + head) * job.capacity + slot) * op.depth
        scale(home, x + head * op.depth, ONE, op.depth)
