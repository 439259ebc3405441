"""The report as terminal text."""

from rich.text import Text

from glassformer.costing.report import BaseReport
from glassformer.render.cost import document, outline, verdicts
from glassformer.render.cost.outline import DETAILS, AnyReport
from glassformer.render.cost.wording import Wording
from glassformer.render.document.blocks import Line, Section
from glassformer.render.document.text import block_text, paragraph
from glassformer.render.terminal import printable, results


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
    text = Text.assemble((printable(name), "bold"), "\n", paragraph(summary, indent=""))
    for section in sections:
        title = "" if section.key == "answer" else f"{say(f'titles.{section.key}')}\n"
        text.append(f"\n{title}", "bold underline")
        for before, block in zip([None, *section.blocks], section.blocks, strict=False):
            if isinstance(before, list | Line):
                text.append("\n")
            text += block_text(block, working)
    text.rstrip()
    return text
