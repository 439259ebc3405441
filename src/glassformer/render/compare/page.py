"""A comparison as one page that needs no script and no network."""

from html import escape
from pathlib import Path

from glassformer.comparison.findings import Findings
from glassformer.phrases import LANGUAGE, say
from glassformer.render.compare.charts import charts_of
from glassformer.render.compare.document import each_run, summary
from glassformer.render.curve import picture
from glassformer.render.document.page import block_html, styled, whole_page

SIGNATURE = '<meta name="generator" content="glassformer compare">'


def page(findings: Findings) -> str:
    return whole_page(_title(findings), fragment(findings), LANGUAGE.get(), SIGNATURE)


def fragment(findings: Findings) -> str:
    style = Path(__file__).with_name("page.css").read_text("utf-8")
    plots = "".join(picture([chart]) for chart in charts_of(findings))
    return styled(
        f'<div class="comparison"><style>{style}</style><h1>{escape(_title(findings))}</h1>'
        f"{''.join(map(block_html, summary(findings)))}<div class=plots>{plots}</div>"
        f"<h2>{escape(say('Each run'))}</h2>{block_html(each_run(findings))}</div>"
    )


def _title(findings: Findings) -> str:
    return say("{n:,} {n:run|runs} compared", n=len(findings.runs))
