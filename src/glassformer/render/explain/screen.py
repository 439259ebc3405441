"""Paragraphs, tables, bars and heat maps that fit the terminal, with or without colour."""

import math
from collections.abc import Sequence

import numpy as np
from rich.cells import cell_len, set_cell_size
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from glassformer.explanation.records import Array
from glassformer.explanation.story.sentences import figure
from glassformer.render.terminal import results
from glassformer.render.wrap import fill_lines, wrap

_SHADES = " ░▒▓█"
_CELL = 7


def width() -> int:
    return max(40, min(100, results.width))


def line(*parts: str | tuple[str, str]) -> None:
    """Each part is text, or (text, style)."""
    text = Text.assemble(*parts)
    text.rstrip()
    results.print(text, soft_wrap=True)


def heading(title: str) -> None:
    line()
    line((f"── {title} ", "bold cyan"), ("─" * (width() - cell_len(title) - 4), "cyan"))


def subheading(title: str) -> None:
    line((f"── {title}", "cyan"))


def paragraph(text: str, style: str = "", indent: int = 0) -> None:
    for row in wrap(text, width() - indent):
        line(" " * indent, (row, style))


def code(lines: str) -> None:
    """Behind a bar, with its indentation. A long line goes on below, further in."""
    for text in lines.splitlines():
        margin = " " * (len(text) - len(text.lstrip()))
        for index, row in enumerate(wrap(text.lstrip(), width() - len(margin) - 8)):
            line(("  │ ", "dim"), margin + "    " if index else margin, (row, "blue"))


def caption(items: Sequence[str], indent: int = 2) -> None:
    """Quiet facts in a row, which breaks only between them."""
    for row in fill_lines([f"{item} · " for item in items[:-1]] + [*items[-1:]], width() - indent):
        line(" " * indent, (row, "dim"))


def fit(text: str, size: int, right: bool = False) -> str:
    """Exactly `size` columns of the terminal."""
    if cell_len(text) > size:
        return set_cell_size(text, size - 1) + "…"
    padding = " " * (size - cell_len(text))
    return padding + text if right else text + padding


def table(rows: Sequence[Sequence[str]], header: bool = False) -> None:
    sizes = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    while sum(sizes) + 2 * len(sizes) > width():
        sizes[sizes.index(max(sizes))] -= 1
    for index, row in enumerate(rows):
        cells = "  ".join(map(fit, row, sizes))
        line("  ", (cells, "dim" if header and not index else ""))


def bars(rows: Sequence[tuple[str, float, str]]) -> None:
    """Each row is a label, a size, and that size in words."""
    largest = max(size for _, size, _ in rows) or 1
    figures = max(len(text) for *_, text in rows)
    table(
        [
            (label, text.rjust(figures), "█" * round(24 * size / largest) or "▏" * (size > 0))
            for label, size, text in rows
        ]
    )


def number(value: float) -> str:
    """At most six characters."""
    size = abs(value)
    if size == np.inf:
        return "∞" if value > 0 else "−∞"
    if size >= 99_999:
        return f"{value:.0e}"
    return f"{value:z.2f}" if size < 9.99 else figure(value).replace(",", "")


def columns_that_fit() -> int:
    return (width() - 15) // (_CELL + 1)


def heat_map(matrix: Array, rows: Sequence[str], columns: Sequence[str], share: bool) -> None:
    """Each number behind a shade for its size. A wide matrix continues in panels below."""
    limit = 1.0 if share else float(np.abs(matrix[np.isfinite(matrix)]).max(initial=1e-30))
    margin = min(12, max(map(cell_len, rows)))
    for start in range(0, matrix.shape[1], columns_that_fit()):
        panel = slice(start, start + columns_that_fit())
        names = (fit(name, _CELL, right=True) for name in columns[panel])
        line(" " * (margin + 3), (" ".join(names), "dim"))
        # A layer has many thousands of cells, and as segments they skip rich's slow layout.
        segments = []
        for name, values in zip(rows, matrix[:, panel].tolist(), strict=True):
            cells = (_cell(value, limit, share) for value in values)
            segments.append(Segment("  " + fit(name, margin, right=True)))
            segments += [Segment(text, Style.parse(style)) for text, style in cells]
            segments.append(Segment.line())
        results.print(Segments(segments), soft_wrap=True)


def _cell(value: float, limit: float, share: bool) -> tuple[str, str]:
    if not value or not math.isfinite(value):
        return (number(value) if value else "0").rjust(_CELL + 1), "dim"
    level = abs(value) / limit
    shade = _SHADES[round(4 * (level**0.5 if share else level))]
    if share:
        return f"{shade * 2} {value:.2f}".rjust(_CELL + 1), "magenta"
    return f"{shade}{number(value):>5}".rjust(_CELL + 1), "blue" if value < 0 else "red"
