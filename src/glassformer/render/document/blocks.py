"""The parts of a document, for any medium."""

from collections.abc import Sequence
from typing import NamedTuple

from glassformer.costing.working import Equation


class Row(NamedTuple):
    cells: Sequence[str]  # a label, and then figures
    share: float | None = None  # drawn as a bar
    tone: str = ""  # a kind of memory, or "total", "heading", "good" or "bad"
    equations: Sequence[Equation] = ()


Table = list[Row]


class Line(NamedTuple):
    text: str
    tone: str  # "command", or for a verdict "good", "bad" or "total"


Block = Table | Line | str


class Section(NamedTuple):
    key: str
    blocks: Sequence[Block]
