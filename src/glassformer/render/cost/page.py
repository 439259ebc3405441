"""The report as one page that needs no script and no network. Each line opens to its working."""

from collections import Counter
from html import escape
from pathlib import Path
from typing import Any

from glassformer.costing.report import Report
from glassformer.costing.serving.report import ServingReport
from glassformer.costing.traced import TracedReport
from glassformer.render.cost import charts, outline
from glassformer.render.cost.document import Block, Line, Row, Table
from glassformer.render.cost.outline import AnyReport
from glassformer.render.cost.wording import Wording

SIGNATURE = '<meta name="generator" content="glassformer cost">'


def page(report: AnyReport, lang: str) -> str:
    return whole_page(report.name, fragment(report, lang), Wording(lang).lang, SIGNATURE)


def whole_page(title: str, body: str, lang: str, signature: str) -> str:
    return (
        f'<!doctype html>\n<html lang="{lang}">'
        f'<head><meta charset="utf-8">{signature}'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title></head>\n"
        f'<body style="margin: 0">{body}</body></html>\n'
    )


def styled(main: str) -> str:
    """Its styles reach only its own elements, so that a notebook can show it as it is."""
    style = Path(__file__).with_name("page.css").read_text("utf-8")
    return f'<div class="glassformer-cost"><style>{style}</style><main>{main}</main></div>'


def fragment(report: AnyReport, lang: str, with_growth: bool = True) -> str:
    """The charts of growth cost the job at dozens of sizes, which is most of the work."""
    say = Wording(lang)
    first, *rest = outline.sections(report, say, working=True)
    parts = [*map(block_html, first.blocks)]
    for section in rest:
        parts.append(f"<h2>{escape(say(f'titles.{section.key}'))}</h2>")
        if section.key == "training" and not isinstance(report, ServingReport):
            parts.append(charts.timeline_chart(_levels(report), say))
        parts += map(block_html, section.blocks)
        if section is rest[0] and with_growth:
            parts.append(_growth_charts(report, say))
    return styled(
        f"<h1>{escape(report.name)}</h1>"
        f"<p class=setup>{escape(outline.summary(report, say))}</p>\n"
        f"{chr(10).join(parts)}"
    )


def _levels(report: Report | TracedReport) -> list[tuple[str, Counter[Any]]]:
    if isinstance(report, TracedReport):
        return [(phase, alive) for phase, _, alive in report.levels]
    return [(span.phase, alive) for span, alive in report.timeline.levels()]


def _growth_charts(report: AnyReport, say: Wording) -> str:
    """A trace is of one size, so it has none."""
    if isinstance(report, TracedReport):
        return ""
    hint = f"<p class=hint>{escape(say('charts.hint'))}</p>"
    if isinstance(report, ServingReport):
        return charts.serving_charts(report, say) + hint
    return charts.training_charts(report.plan, say) + hint


def block_html(block: Block) -> str:
    if isinstance(block, str):
        return f"<p>{escape(block)}</p>"
    if isinstance(block, Line) and block.tone == "command":
        words = (f"<span>{escape(word)}</span>" for word in block.text.split(" "))
        return f"<p class=command><code>{' '.join(words)}</code></p>"
    if isinstance(block, Line):
        return f'<p class="verdict {block.tone}">{escape(block.text)}</p>'
    if len(block[0].cells) > 2:
        return _columns(block)
    return f'<div class="pairs">{"".join(map(_pair, block))}</div>'


def _columns(rows: Table) -> str:
    lines = []
    for row in rows:
        tag, (label, *cells) = "th" if row.tone == "heading" else "td", map(escape, row.cells)
        if row.equations:
            label = f"<details><summary>{label}</summary>{_equations(row)}</details>"
        line = "".join(f"<{tag}>{cell}</{tag}>" for cell in (label, *cells))
        lines.append(f'<tr class="{row.tone}">{line}</tr>')
    return f'<div class="columns"><table>{"".join(lines)}</table></div>'


def _pair(row: Row) -> str:
    cells = "".join(f"<span>{escape(cell)}</span>" for cell in row.cells)
    if row.share is not None:
        cells += f'<span class=bar><i class="{row.tone}" style="width:{row.share:.1%}"></i></span>'
    if not row.equations:
        return f'<div class="row {row.tone}">{cells}</div>'
    return f'<details><summary class="row {row.tone}">{cells}</summary>{_equations(row)}</details>'


def _equations(row: Row) -> str:
    return f"<ul>{''.join(f'<li>{escape(str(each))}</li>' for each in row.equations)}</ul>"
