"""Products with a copy of float weights in panels, where each lane of a register sums one row."""

from itertools import product
from typing import Any

from numba import types
from numba.core import cgutils

from glassformer.decode.fast.kernels.language import Op, Pointer, intrinsic, kernel
from glassformer.decode.fast.kernels.outputs import MOST_ROWS, expect_outputs, sweeps, write_outputs
from glassformer.decode.fast.kernels.vectors import FLOATS, I64, LANES, Vectors
from glassformer.decode.fast.layout import PANEL

_HALF = MOST_ROWS // 2


@kernel
def panel_products(op: Op, out: Pointer, x: Pointer, n_tokens: int, outputs: Any) -> None:
    (start, end), n_tiles = outputs, (n_tokens + MOST_ROWS - 1) // MOST_ROWS
    for j in range(start, end, PANEL):
        for t in range(0, n_tokens, MOST_ROWS):
            corner = (out + t * op.width, op.width, n_tokens - t, j, end, op.bias)
            # Each tile asks for its own share of the next panel.
            ahead, pace = PANEL * op.depth + PANEL * op.depth * t // n_tokens, PANEL // n_tiles
            work = (x + t * op.depth, op.weight + j * op.depth, op.depth, ahead, pace)
            if n_tokens - t == 1:
                _tile(1, corner, work)
            elif n_tokens - t <= _HALF:
                _tile(_HALF, corner, work)
            else:
                _tile(MOST_ROWS, corner, work)


@intrinsic(prefer_literal=True)
def _tile(_: Any, rows: Any, corner: Any, work: Any) -> Any:
    n_rows = rows.literal_value

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        (_, corner, work), v = arguments, Vectors(builder)
        x, w, depth, ahead, pace = cgutils.unpack_tuple(builder, work)
        tokens = v.rows(x, depth, n_rows, builder.extract_value(corner, 2))
        for lanes in sweeps(n_rows):
            sums = [v.variable(FLOATS(0)) for _ in product(tokens, lanes)]
            expect_outputs(v, corner, lanes, n_rows)
            with v.loop(I64(0), depth, 1) as k:
                v.prefetch(w, builder.add(ahead, builder.mul(k, pace)), is_soon=False)
                line = builder.gep(w, [builder.mul(k, I64(PANEL))])
                weights = [v.load(line, I64(lane), LANES) for lane in lanes]
                values = [builder.gep(token, [k]) for token in tokens]
                for total, (value, weight) in zip(sums, product(values, weights), strict=True):
                    v.add_product(total, v.spread(builder.load(value)), weight)
            write_outputs(v, corner, lanes, list(map(builder.load, sums)))

    return types.void(rows, corner, work), emit
