"""The report as one page. Each line opens to its working."""

from collections import Counter
from html import escape
from typing import Any

from glassformer.costing.report import Report
from glassformer.costing.serving.report import ServingReport
from glassformer.costing.traced import TracedReport
from glassformer.render.cost import charts, outline
from glassformer.render.cost.outline import AnyReport
from glassformer.render.cost.wording import Wording
from glassformer.render.document.page import block_html, styled, whole_page

SIGNATURE = '<meta name="generator" content="glassformer cost">'


def page(report: AnyReport, lang: str) -> str:
    return whole_page(report.name, fragment(report, lang), Wording(lang).lang, SIGNATURE)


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
    setup = f"<p class=setup>{escape(outline.summary(report, say))}</p>"
    return styled("\n".join([f"<h1>{escape(report.name)}</h1>{setup}", *parts]))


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
