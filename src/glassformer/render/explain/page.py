"""Trace -> one HTML file that needs nothing else."""

import base64
import hashlib
import html
from collections.abc import Sequence
from importlib.resources import files
from string import Template

from glassformer.explanation.records import Trace
from glassformer.language import Language
from glassformer.render.explain.packing import to_json
from glassformer.render.explain.page_data import page_data

_ASSETS = files(__package__) / "assets"
SIGNATURE = '<meta name="generator" content="glassformer explain">'

# They share one scope, which every view sees.
_SHARED = (
    *("data", "state", "address", "elements", "redraw"),
    *("pen", "figure", "reading", "scrolling", "saving"),
    *("scales", "layout", "heatmap", "charts"),
    *("heads", "diagram", "operands", "product", "derivatives", "walk", "frame", "keys"),
)
# Each is a script in assets/views, with a style sheet if it needs one. A script names its chapter,
# and within a chapter the tabs stand in this order.
_VIEWS = (
    *("tokenizing", "forward", "experts", "attention", "maps"),
    *("prediction", "intervention", "lens", "choosing", "beam", "decoding"),
    *("backward", "training", "growth", "check", "parameters"),
)


def page(trace: Trace, language: Language, live: Sequence[str] = ()) -> str:
    """`live` names the further views of a served page, which alone may fetch from its server."""
    views = [f"views/{name}" for name in (*_VIEWS, *live)]
    script = "\n".join(
        [
            *(_asset(f"{name}.js") for name in _SHARED),
            *(f"{{\n{_asset(f'{name}.js')}}}" for name in views),  # each keeps its names to itself
            _asset("main.js"),
        ]
    )
    sheets = [f"{name}.css" for name in ("page", *views) if (_ASSETS / f"{name}.css").is_file()]
    return Template(_asset("page.html")).substitute(
        signature=SIGNATURE,
        language=language,
        style="\n".join(map(_asset, sheets)),
        data=page_json(trace),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        connect="'self'" if live else "'none'",
    )


def page_json(trace: Trace) -> str:
    """What the page's `show` takes."""
    return to_json(page_data(trace))


def framed_page(trace: Trace, language: Language) -> str:
    """The page inside a frame, which keeps it and a notebook out of each other's way."""
    return (
        '<iframe title="glassformer explain" sandbox="allow-scripts allow-downloads" '
        f'style="width:100%;height:820px;border:0" srcdoc="{html.escape(page(trace, language))}">'
        "</iframe>"
    )


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text("utf-8")
