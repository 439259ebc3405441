"""The report as text, with bars for each breakdown."""

from collections.abc import Mapping
from typing import Any

from rich.cells import cell_len
from rich.text import Text

from glassformer.costing.report import Report
from glassformer.costing.traced import TracedReport
from glassformer.render.cost import document, traced, verdicts
from glassformer.render.cost.document import Section, Table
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


def show(
    report: Report | TracedReport, lang: str = "en", working: bool = False, brief: bool = False
) -> None:
    """With `brief`, only the headline figures, or if they were checked, the check."""
    results.print(as_text(report, lang, working, brief), soft_wrap=True)


def show_count(count: Mapping[str, Any], lang: str) -> None:
    results.print(printable(Wording(lang)("check.counted", **count)))


def as_text(
    report: Report | TracedReport, lang: str, working: bool = False, brief: bool = False
) -> Text:
    say = Wording(lang)
    text = Text.assemble((printable(report.name), "bold"), "\n")
    text += _paragraph(document.summary(report, say), indent="")
    if not brief and isinstance(report, TracedReport):
        sections = traced.sections(report, say)
    elif not brief and isinstance(report, Report):
        sections = verdicts.sections(report, say, working)
    elif report.comparisons:
        sections = [verdicts.verification(report, say)]
    else:
        sections = [Section("headline", [document.headline(report.figures, say)])]
    for section in sections:
        text.append(f"\n{say(f'titles.{section.key}')}\n", "bold underline")
        for index, block in enumerate(section.blocks):
            if index and isinstance(section.blocks[index - 1], list):
                text.append("\n")
            text += _paragraph(block) if isinstance(block, str) else _table(block, working)
    text.rstrip()
    return text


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
