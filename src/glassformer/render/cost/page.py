"""The report as one page that needs no script and no network. Each line opens to its working."""

from collections import Counter
from html import escape
from pathlib import Path
from typing import Any

from glassformer.costing.report import Report
from glassformer.costing.traced import TracedReport
from glassformer.render.cost import document, traced, verdicts
from glassformer.render.cost.charts import context_chart, timeline_chart
from glassformer.render.cost.document import Row, Section, Table
from glassformer.render.cost.wording import Wording

SIGNATURE = '<meta name="generator" content="glassformer cost">'


def page(report: Report | TracedReport, lang: str) -> str:
    return (
        f'<!doctype html>\n<html lang="{Wording(lang).lang}">'
        f'<head><meta charset="utf-8">{SIGNATURE}'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(report.name)}</title></head>\n"
        f'<body style="margin: 0">{fragment(report, lang)}</body></html>\n'
    )


def fragment(report: Report | TracedReport, lang: str) -> str:
    """Its styles reach only its own elements, so that a notebook can show it as it is."""
    say, style = Wording(lang), Path(__file__).with_name("page.css").read_text("utf-8")
    cards = "".join(
        f"<p><b>{escape(figure)}</b>{escape(label)}</p>"
        for label, figure in (row.cells for row in document.headline(report.figures, say))
    )
    levels: list[tuple[str, Counter[Any]]]
    if isinstance(report, TracedReport):
        sections, hint, growth = traced.sections(report, say), "", ""
        levels = [(phase, alive) for phase, _, alive in report.levels]
    else:
        sections = verdicts.sections(report, say, working=True)
        hint = f"<p class=hint>{escape(say('charts.hint'))}</p>"
        growth = context_chart(report, say)
        levels = [(span.phase, alive) for span, alive in report.timeline.levels()]
    parts = [
        _section(section, say, timeline_chart(levels, say)) + growth
        if section.key == "training"
        else _section(section, say, "")
        for section in sections
    ]
    return (
        f'<div class="glassformer-cost"><style>{style}</style><main><h1>{escape(report.name)}</h1>'
        f"<p>{escape(document.summary(report, say))}</p><div class=cards>{cards}</div>"
        f"{hint}\n{chr(10).join(parts)}</main></div>"
    )


def _section(section: Section, say: Wording, picture: str) -> str:
    blocks = (f"<p>{escape(b)}</p>" if isinstance(b, str) else _table(b) for b in section.blocks)
    return f"<h2>{escape(say(f'titles.{section.key}'))}</h2>{picture}{''.join(blocks)}"


def _table(rows: Table) -> str:
    layout = "pairs" if len(rows[0].cells) == 2 else "columns"
    return f'<div class="table {layout}">{"".join(map(_row, rows))}</div>'


def _row(row: Row) -> str:
    cells = "".join(f"<span>{escape(cell)}</span>" for cell in row.cells)
    if row.share is not None:
        cells += f'<span class=bar><i class="{row.tone}" style="width:{row.share:.1%}"></i></span>'
    if not row.equations:
        return f'<div class="row {row.tone}">{cells}</div>'
    equations = "".join(f"<li>{escape(str(equation))}</li>" for equation in row.equations)
    return (
        f'<details><summary class="row {row.tone}">{cells}</summary><ul>{equations}</ul></details>'
    )
