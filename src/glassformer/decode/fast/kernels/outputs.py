"""Tiles in which each lane of a register sums one output, and the writing of their results.

A tile's `corner` holds its first token's row of results, the rows' stride, the number of real
tokens, its first output, the end of the real outputs, and the bias.
"""

from typing import Any

from numba.core import cgutils

from glassformer.decode.fast.kernels.vectors import FLOATS, HAS_32_REGISTERS, I64, LANES, Vectors
from glassformer.decode.fast.layout import LINE, PANEL

MOST_ROWS = 8 if HAS_32_REGISTERS else 4  # tokens, whose sums then fill half of the registers


def sweeps(n_tokens: int) -> list[range]:
    """The first rows of a panel's registers, in groups whose sums for the tokens do not spill."""
    at_once = min(PANEL, 2 * MOST_ROWS // n_tokens * LANES)
    return [range(first, first + at_once, LANES) for first in range(0, PANEL, at_once)]


def expect_outputs(v: Vectors, corner: Any, lanes: range, n_rows: int) -> None:
    """Ask for their lines now, or writing them would hold up all later stores."""
    out, stride, n_tokens, first, *_ = cgutils.unpack_tuple(v.builder, corner)
    for row in v.rows(v.builder.gep(out, [first]), stride, n_rows, n_tokens):
        for lane in range(lanes.start, lanes.stop, LINE // 4):
            v.prefetch(row, I64(lane))


def write_outputs(
    v: Vectors, corner: Any, lanes: range, sums: list[Any], factors: Any = None
) -> None:
    """sum · factor + bias, for a tile's sums, token after token."""
    builder = v.builder
    out, stride, n_tokens, first, end, bias = cgutils.unpack_tuple(builder, corner)
    rows = v.rows(out, stride, len(sums) // len(lanes), n_tokens)

    def write(is_edge: bool) -> None:
        for i, index in enumerate(builder.add(first, I64(lane)) for lane in lanes):
            mask = v.first_lanes(builder.sub(end, index)) if is_edge else None
            shift = v.load(bias, index, LANES, mask)
            factor = v.load(factors, index, LANES, mask) if factors else FLOATS(1)
            for row, total in zip(rows, sums[i :: len(lanes)], strict=True):
                result = v.multiply_add(total, factor, shift)
                v.store(row, index, result, mask)

    is_edge = builder.icmp_signed(">", builder.add(first, I64(lanes.stop)), end)
    with builder.if_else(is_edge, likely=False) as (edge, inside):
        with edge:
            write(True)
        with inside:  # a masked store is slow on some processors
            write(False)
