"""The report as text, with bars for each breakdown."""

from rich.cells import cell_len
from rich.text import Text

from glassformer.costing.report import BaseReport
from glassformer.render.cost import document, outline, verdicts
from glassformer.render.cost.document import Block, Line, Section, Table
from glassformer.render.cost.outline import DETAILS, AnyReport
from glassformer.render.cost.wording import Wording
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


def show(report: AnyReport, lang: str = "en", working: bool = False, details: bool = False) -> None:
    """Once a GPU is named, the details would push the answer off the screen, so they wait."""
    is_whole = details or working or not report.gpu
    results.print(as_text(report, lang, working, is_whole), soft_wrap=True)


def show_check(report: AnyReport, lang: str = "en") -> None:
    """Only the figures beside their measurements."""
    assert isinstance(report, BaseReport)
    say = Wording(lang)
    sections = [verdicts.verification(report, say)]
    results.print(_text(report.name, document.summary(report, say), sections, say), soft_wrap=True)


def as_text(report: AnyReport, lang: str, working: bool = False, is_whole: bool = True) -> Text:
    say = Wording(lang)
    sections = outline.sections(report, say, working)
    if not is_whole:
        *sections, notes = (section for section in sections if section.key not in DETAILS)
        sections.append(notes._replace(blocks=[*notes.blocks, say("notes.details")]))
    return _text(report.name, outline.summary(report, say), sections, say, working)


def _text(
    name: str, summary: str, sections: list[Section], say: Wording, working: bool = False
) -> Text:
    text = Text.assemble((printable(name), "bold"), "\n", _paragraph(summary, indent=""))
    for section in sections:
        title = "" if section.key == "answer" else f"{say(f'titles.{section.key}')}\n"
        text.append(f"\n{title}", "bold underline")
        for before, block in zip([None, *section.blocks], section.blocks, strict=False):
            if isinstance(before, list | Line):
                text.append("\n")
            text += block_text(block, working)
    text.rstrip()
    return text


def block_text(block: Block, working: bool = False) -> Text:
    if not isinstance(block, Line):
        return _paragraph(block) if isinstance(block, str) else _table(block, working)
    if block.tone == "command":  # in one line, however long, so that it can be pasted
        return Text.assemble("    ", (printable(block.text), "cyan"), "\n")
    return Text.assemble((_paragraph(block.text, "").plain, f"bold {_TEXT_STYLES[block.tone]}"))


def _paragraph(sentences: str, indent: str = "  ") -> Text:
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
            text.append(_paragraph(str(equation), indent=" " * 6).plain, "dim")
    return text
