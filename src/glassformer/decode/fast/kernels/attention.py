"""softmax(scale · QKᵀ)V over cached keys, which each token finds through its own list of slots."""

from glassformer.decode.fast.kernels.arithmetic import NO_SINK, ONE, ZERO, scale, softmax, tanh
from glassformer.decode.fast.kernels.language import (
    Job,
    Op,
    Pointer,
    address,
    item,
    kernel,
    round_up,
)
from glassformer.decode.fast.kernels.tiles import (
    AHEAD,
    COLUMNS,
    ROWS,
    VECTORS,
    dot_tile,
    mix_tile,
    tile_rows,
)
from glassformer.decode.fast.kernels.vectors import LANES
from glassformer.decode.fast.layout import QUERIES, SPARE_FLOATS

_KEYS = 64  # whose values stay in the nearest cache while all the queries take their shares


@kernel
def attend(job: Job, op: Op, part: int, scratch: Pointer) -> None:
    """Queries that read the same keys go through them together, up to QUERIES at a time.

    Such are the heads of a group, the tokens of a prompt, and beams that share a source.
    The queries of one key/value head are numbered token · group + head within the group.
    """
    group = op.width // op.depth // op.kv_heads
    size = QUERIES if job.n_tokens > QUERIES * job.n_parts else ROWS  # of a block of tokens
    n_blocks = round_up(job.n_tokens, size) // size
    for unit in range(op.kv_heads * n_blocks):
        if unit % job.n_parts != part:  # taken in turns, since later tokens have more to read
            continue
        head, block = unit // n_blocks, unit % n_blocks
        query, end = block * size * group, min(job.n_tokens, (block + 1) * size) * group
        while query < end:
            sequence, n = address(_seen(job, op, query // group)[0]), 1
            while n < min(QUERIES, end - query):
                if address(_seen(job, op, (query + n) // group)[0]) != sequence:
                    break
                n += 1
            _attend_together(job, op, head, group, query, n, scratch)
            query += n


@kernel
def _seen(job: Job, op: Op, t: int) -> tuple[Pointer, int, int]:
    """The slots of a token's sequence, and the start and end of those that it may see."""
    token = item(job.tokens, t)
    if op.cross:
        return token.source_slots, 0, token.n_source_seen
    return token.slots, max(0, token.n_seen - op.window) if op.window else 0, token.n_seen


@kernel
def _attend_together(
    job: Job, op: Op, head: int, group: int, query: int, n: int, scratch: Pointer
) -> None:
    cache = job.source_cache if op.cross else job.cache
    head_size = job.source_head_size if op.cross else job.head_size
    keys, values = cache + (op.y + head) * head_size, cache + (op.z + head) * head_size
    slots, first, _ = _seen(job, op, query // group)
    n_keys = _seen(job, op, (query + n - 1) // group)[2] - first
    wide, stride = round_up(op.depth, SPARE_FLOATS), round_up(n_keys + COLUMNS, LANES) | LANES
    queries, mixed, scores = scratch, scratch + QUERIES * wide, scratch + 2 * QUERIES * wide

    for i in range(n):
        q = job.buffers[op.x] + _place(op, head, group, query + i)
        scale(queries + i * op.depth, q, op.number, op.depth)
    for s in range(0, n_keys, COLUMNS):
        rows = tile_rows(keys, op.depth, s, n_keys, slots + first)
        if n == 1:
            dot_tile(1, scores + s, stride, queries, rows, op.depth, AHEAD)
            continue
        dot_tile(ROWS, scores + s, stride, queries, rows, op.depth, AHEAD)
        for i in range(ROWS, n, ROWS):
            dot_tile(
                ROWS, scores + i * stride + s, stride, queries + i * op.depth, rows, op.depth, None
            )
    for i in range(n):
        t, row = (query + i) // group, scores + i * stride
        _, start, end = _seen(job, op, t)
        for s in range(start - first):
            row[s] = ZERO
        behind = item(job.tokens, t).position - start
        _to_weights(
            op, row + (start - first), end - start, head * group + (query + i) % group, behind
        )
        for s in range(end - first, n_keys):
            row[s] = ZERO
    for e in range(round_up(n, ROWS) * wide):
        mixed[e] = ZERO
    for s in range(0, n_keys, _KEYS):
        sizes = (min(_KEYS, n_keys - s), wide, stride, op.depth)
        for i in range(0, n, ROWS):
            _mix(n - i, mixed + i * wide, scores + i * stride + s, values, slots + first + s, sizes)
    for i in range(n):
        out = job.buffers[op.out] + _place(op, head, group, query + i)
        scale(out, mixed + i * wide, ONE, op.depth)


@kernel
def _place(op: Op, head: int, group: int, query: int) -> int:
    """Where a query lies in its buffer."""
    return query // group * op.width + (head * group + query % group) * op.depth


@kernel
def _to_weights(op: Op, scores: Pointer, n: int, head: int, behind: int) -> None:
    """One query's scores, in place. Its first key lies `behind` positions before it."""
    cap, reach, n_heads = op.cap, op.reach, op.width // op.depth
    if cap:
        for s in range(n):
            scores[s] = cap * tanh(scores[s] / cap)
    if address(op.bias):
        for s in range(n):
            bucket = op.buckets[reach + max(-reach, min(reach, behind - s))]
            scores[s] += op.bias[bucket * n_heads + head]
    softmax(scores, n, op.sinks[head] if address(op.sinks) else NO_SINK)


@kernel
def _mix(
    n: int, out: Pointer, weights: Pointer, values: Pointer, slots: Pointer, sizes: tuple[int, ...]
) -> None:
    depth = sizes[3]
    for e in range(0, depth, VECTORS * LANES):
        is_narrow = depth - e <= 2 * LANES
        if n == 1 and is_narrow:
            mix_tile(1, 2, out + e, weights, values + e, slots, sizes)
        elif n == 1:
            mix_tile(1, VECTORS, out + e, weights, values + e, slots, sizes)
        elif is_narrow:
            mix_tile(ROWS, 2, out + e, weights, values + e, slots, sizes)
        else:
            mix_tile(ROWS, VECTORS, out + e, weights, values + e, slots, sizes)
