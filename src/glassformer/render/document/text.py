"""A document's blocks as terminal text, with a bar for each share."""

from rich.cells import cell_len
from rich.text import Text

from glassformer.render.document.blocks import Block, Line, Table
from glassformer.render.terminal import printable, results
from glassformer.render.wrap import wrap

_BAR = 24  # columns
_EIGHTHS = " ▏▎▍▌▋▊▉"
_TEXT_STYLES = {"total": "bold", "heading": "dim", "good": "green", "bad": "red"}
_BAR_STYLES = {
    "weights": "blue",
    "gradients": "yellow",
    "optimizer": "magenta",
    "activations": "green",
    "scores": "red",
    "logits": "cyan",
}


def block_text(block: Block, working: bool = False) -> Text:
    if not isinstance(block, Line):
        return paragraph(block) if isinstance(block, str) else _table(block, working)
    if block.tone == "command":  # in one line, however long, so that it can be pasted
        return Text.assemble("    ", (printable(block.text), "cyan"), "\n")
    return Text.assemble((paragraph(block.text, "").plain, f"bold {_TEXT_STYLES[block.tone]}"))


def paragraph(sentences: str, indent: str = "  ") -> Text:
    lines = wrap(sentences, max(20, min(results.width, 100) - len(indent)))
    return Text("".join(f"{indent}{line}\n" for line in lines))


def _table(rows: Table, working: bool) -> Text:
    columns = zip(*(row.cells for row in rows), strict=True)
    widths = [max(map(cell_len, column)) for column in columns]
    widths = [max(widths[0], 34), max(widths[1], 10)] if len(widths) == 2 else widths
    room = max(0, min(_BAR, results.width - sum(widths) - 12))
    text = Text()
    for row in rows:
        (label, gap), *figures = (
            (cell, " " * (width - cell_len(cell)))
            for cell, width in zip(row.cells, widths, strict=True)
        )
        line = "  ".join(["", label + gap, *(gap + cell for cell, gap in figures)])
        text.append(line, _TEXT_STYLES.get(row.tone, ""))
        if row.share:
            whole, eighths = divmod(round(row.share * room * 8), 8)
            text.append(f" {row.share:4.0%} ", "dim")
            text.append(("█" * whole + _EIGHTHS[eighths]).rstrip(), _BAR_STYLES.get(row.tone, ""))
        text.append("\n")
        for equation in row.equations if working else ():
            text.append(paragraph(str(equation), indent=" " * 6).plain, "dim")
    return text
