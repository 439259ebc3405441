"""Break text into lines that fit the terminal, in languages with spaces and without."""

import re
from collections.abc import Iterable, Iterator

from rich.cells import cell_len, chop_cells

from glassformer.render.terminal import printable

# A line may break after any Chinese character, but not before closing punctuation.
_WIDE = "\u2e80-\u9fff\uff00-\uffef"
_WORD = re.compile(rf"[（“]?(?:[{_WIDE}](?:=\d+)?|[^\s{_WIDE}]+)[，。、；：？！）”]*\s*|\s+")


def wrap(text: str, width: int) -> Iterator[str]:
    return fill_lines(_WORD.findall(re.sub(r"[\t\n]", " ", printable(text))), width)


def fill_lines(words: Iterable[str], width: int) -> Iterator[str]:
    """Each word brings its own trailing space. Only one that is wider than a line is cut."""
    line = ""
    for word in words:
        for piece in chop_cells(word, width):
            if cell_len(line + piece.rstrip()) > width:
                yield line.rstrip()
                line = ""
            line += piece
    yield line.rstrip()
