"""The ops that work on one token at a time."""

from numpy import float32

from glassformer.decode.fast.kernels.arithmetic import (
    NO_SINK,
    ONE,
    ZERO,
    clamp,
    gelu,
    gelu_tanh,
    scale,
    sigmoid,
    silu,
    softmax,
    tanh,
)
from glassformer.decode.fast.kernels.experts import choose
from glassformer.decode.fast.kernels.language import (
    Job,
    Op,
    Pointer,
    address,
    item,
    kernel,
    larger,
    reduction,
    sqrt,
)
from glassformer.decode.fast.kernels.lookup import look_up
from glassformer.decode.fast.kernels.ranking import likeliest
from glassformer.decode.fast.layout import OpKind


@kernel
def run_on_token(job: Job, op: Op, t: int, scratch: Pointer) -> None:
    if op.kind == OpKind.REMEMBER:
        _remember(job, op, t)
        return
    n = op.width
    out, x, y = job.buffers[op.out] + t * n, job.buffers[op.x] + t * n, job.buffers[op.y] + t * n
    if op.kind == OpKind.EMBED:
        look_up(op, out, item(job.tokens, t).id, scratch)
    elif op.kind == OpKind.POSITION:
        token = item(job.tokens, t)
        look_up(op, out, token.position + op.n_short * (token.length > op.n_short), scratch)
    elif op.kind == OpKind.LAYER_NORM or op.kind == OpKind.RMS_NORM:
        for head in range(n // op.depth):
            _normalize(op, out + head * op.depth, x + head * op.depth)
    elif op.kind == OpKind.LIKELIEST:
        likeliest(out, job.buffers[op.x] + t * op.depth, op.depth, n // 2, scratch)
    elif op.kind == OpKind.ROTATE:
        cos, sin = job.buffers[op.y] + t * op.pairs, job.buffers[op.z] + t * op.pairs
        for head in range(n // op.depth):
            _rotate(op, out + head * op.depth, x + head * op.depth, cos, sin)
    elif op.kind == OpKind.WEIGH:
        runs = n // op.depth
        for run in range(runs):
            factor = job.buffers[op.y][t * runs + run]
            scale(out + run * op.depth, x + run * op.depth, factor, op.depth)
    elif op.kind == OpKind.DIVIDE:
        scale(out, x, ONE / job.buffers[op.y][t], n)
    elif op.kind == OpKind.SUM:
        _sum_runs(out, job.buffers[op.x] + t * op.depth, op.depth // n, n)
    elif op.kind == OpKind.SOFTMAX:
        scale(out, x, ONE, n)
        softmax(out, n, NO_SINK)
    elif op.kind == OpKind.GATHER:
        for i in range(n):
            out[i] = job.buffers[op.x][t * op.depth + int(y[i])]
    elif op.kind == OpKind.CHOOSE:
        choose(op, out, job.buffers[op.x] + t * op.depth, scratch)
    else:
        _elementwise(op, out, x, y)


@kernel
def _elementwise(op: Op, out: Pointer, x: Pointer, y: Pointer) -> None:
    kind, n, number, offset = op.kind, op.width, op.number, op.offset
    if kind == OpKind.ADD:
        for i in range(n):
            out[i] = x[i] + y[i]
    elif kind == OpKind.MULTIPLY:
        for i in range(n):
            out[i] = x[i] * y[i]
    elif kind == OpKind.SCALE:
        for i in range(n):
            out[i] = x[i] * number + offset
    elif kind == OpKind.CLAMP:
        for i in range(n):
            out[i] = clamp(x[i], offset, number)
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
    elif kind == OpKind.SIGMOID:
        for i in range(n):
            out[i] = sigmoid(x[i])
    elif kind == OpKind.TANH:
        for i in range(n):
            out[i] = tanh(x[i])


@kernel
def _sum_runs(out: Pointer, x: Pointer, runs: int, n: int) -> None:
    scale(out, x, ONE, n)
    for run in range(1, runs):
        for i in range(n):
            out[i] += x[run * n + i]


@reduction
def _normalize(op: Op, out: Pointer, x: Pointer) -> None:
    n, weight, offset, bias = op.depth, op.weight, op.offset, op.bias
    mean = squares = ZERO
    if op.kind == OpKind.LAYER_NORM:
        for i in range(n):
            mean += x[i]
        mean /= float32(n)
    for i in range(n):
        squares += (x[i] - mean) * (x[i] - mean)
    factor = ONE / sqrt(squares / float32(n) + op.number)
    for i in range(n):
        gain = offset + weight[i]
        out[i] = (x[i] - mean) * factor * gain + (bias[i] if address(bias) else ZERO)


@kernel
def _rotate(op: Op, out: Pointer, x: Pointer, cos: Pointer, sin: Pointer) -> None:
    half = op.pairs
    step, apart = (2, 1) if op.interleaved else (1, half)
    for i in range(half):
        out[i * step] = x[i * step] * cos[i] - x[i * step + apart] * sin[i]
    for i in range(half):
        out[i * step + apart] = x[i * step + apart] * cos[i] + x[i * step] * sin[i]
    for i in range(2 * half, op.depth):
        out[i] = x[i]


@kernel
def _remember(job: Job, op: Op, t: int) -> None:
    token, x = item(job.tokens, t), job.buffers[op.x] + t * op.width
    slot = token.slots[token.position]
    for head in range(op.kv_heads):
        home = job.cache + (op.out + head) * job.head_size + slot * op.depth
        scale(home, x + head * op.depth, ONE, op.depth)
