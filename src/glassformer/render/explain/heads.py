"""Maps of the heads: in the terminal, in a notebook, and as the page's data."""

import html
from collections.abc import Iterator
from typing import Any

import numpy as np

from glassformer.explanation.interventions.head_maps import (
    TITLES,
    HeadMap,
    HeadMaps,
    as_lists,
    previous_token_map,
)
from glassformer.explanation.records import Array, Trace
from glassformer.language import LANGUAGES, speaking
from glassformer.phrases import Phrase, localize, say
from glassformer.render.explain import screen

N_RANKED = 8
_KINDS = {
    "decoder": Phrase("Decoder self-attention"),
    "cross": Phrase("Cross-attention"),
    "encoder": Phrase("Encoder self-attention"),
}
_SHADES = "·░▒▓█"


def show_maps(maps: HeadMaps) -> None:
    screen.paragraph(f"{maps.model} · {maps.text}", "bold")
    for note in maps.all_notes:
        screen.paragraph(localize(note), "italic")
    for each in maps.maps.values():
        screen.heading(localize(TITLES[each.name]))
        screen.paragraph(localize(each.description))
        for kind, table in each.values.items():
            screen.caption(
                [*_caption(each, kind), say("layers down, heads across"), say("a dot is near zero")]
            )
            _show_grid(table, _limit(each), is_signed=each.baseline is not None)
        screen.caption([say("The largest, as LAYER.HEAD")])
        screen.bars([(head, abs(x), _number(each, x)) for head, x in each.ranking()[:N_RANKED]])


def maps_text(maps: HeadMaps) -> str:
    lines = [f"{maps.model} · {maps.text}", *map(localize, maps.all_notes)]
    for name, each in maps.maps.items():
        lines += [f"[{name!r}] {localize(each.description)}", f"    {_ranked(each)}"]
    return "\n".join(lines)


def maps_html(maps: HeadMaps) -> str:
    """Plain tables, which need no script, and so also show where a notebook is only read."""
    parts = [f"<p><b>{html.escape(maps.model)}</b> · {html.escape(maps.text)}</p>"]
    parts += [f"<p><i>{html.escape(localize(note))}</i></p>" for note in maps.all_notes]
    for each in maps.maps.values():
        title, description = (
            html.escape(localize(x)) for x in (TITLES[each.name], each.description)
        )
        parts.append(f"<h4>{title}</h4><p>{description}</p><p><code>{_ranked(each)}</code></p>")
        parts += ["".join(_table_html(each, kind)) for kind in each.values]
    return "\n".join(parts)


def heads_data(trace: Trace) -> dict[str, Any] | None:
    """The maps that were asked for, and the one that needs no further pass."""
    maps = dict(trace.heads.maps) if trace.heads else {}
    weights = {
        str(kind): dict(zip(layers, trace.attention(f"{kind}_weights")[:, None], strict=True))
        for kind in reversed(trace.config.stacks)
        if (layers := [x for x in trace.layers_with(f"{kind}_weights") if x is not None])
    }
    if (free := previous_token_map(weights, trace.depths, trace.config.main_stack)).values:
        maps.setdefault(free.name, free)
    if not maps:
        return None
    return {
        "wereAsked": bool(trace.heads),
        "gaps": [_in_each_language(gap) for gap in trace.heads.gaps] if trace.heads else [],
        "maps": list(map(_map_data, maps.values())),
    }


def _map_data(each: HeadMap) -> dict[str, Any]:
    return {
        "name": each.name,
        "title": _in_each_language(TITLES[each.name]),
        "description": _in_each_language(each.description),
        "isSigned": each.baseline is not None,
        "values": {kind: as_lists(table, 4) for kind, table in each.values.items()},
    }


def _in_each_language(phrase: str) -> dict[str, str]:
    found = {}
    for language in LANGUAGES:
        with speaking(language):
            found[str(language)] = localize(phrase)
    return found


def _caption(each: HeadMap, kind: str) -> list[str]:
    return [] if [*each.values] == [each.main] else [localize(_KINDS[kind])]


def _limit(each: HeadMap) -> float:
    sizes = (abs(value) for _, value in each.ranking() if np.isfinite(value))
    return 1.0 if each.baseline is None else next(sizes, 0.0) or 1.0


def _number(each: HeadMap, value: float) -> str:
    return f"{value:.3f}" if each.baseline is None else f"{value:+.3g}".replace("-", "−")


def _ranked(each: HeadMap) -> str:
    return ",  ".join(f"{head}: {_number(each, x)}" for head, x in each.ranking()[:N_RANKED])


def _show_grid(table: Array, limit: float, is_signed: bool) -> None:
    """Numbers if the heads fit side by side, and otherwise a shade for each."""
    n_heads = table.shape[1]
    size = 6 if 6 * n_heads + 5 <= screen.width() else 3
    per_panel = (screen.width() - 5) // size
    for first in range(0, n_heads, per_panel):
        heads = range(first, min(n_heads, first + per_panel))
        screen.line("     ", ("".join(f"{head:>{size}}" for head in heads), "dim"))
        for layer, row in enumerate(table):
            cells = (_cell(float(row[head]), limit, is_signed, size) for head in heads)
            screen.line((f"{layer:>5}", "dim"), *cells)


def _cell(value: float, limit: float, is_signed: bool, size: int) -> tuple[str, str]:
    if np.isnan(value):
        return " " * size, ""
    level = round(4 * min(1.0, abs(value) / limit) ** 0.7)
    sign = "−" if value < 0 else "+" if is_signed else ""
    digits = screen.number(abs(value)).removeprefix("0") if limit >= 0.1 else _SHADES[level]
    text = (sign + (digits if size > 3 else _SHADES[level])) if level else "·"
    colour = "blue" if value < 0 else "red" if is_signed else "magenta"
    return text.rjust(size), "dim" if not level else f"bold {colour}" if level > 2 else colour


def _table_html(each: HeadMap, kind: str) -> Iterator[str]:
    table, limit = each.values[kind], _limit(each)
    yield '<table style="border-collapse:collapse;font-size:80%;text-align:center">'
    yield f"<caption>{''.join(_caption(each, kind))}</caption><tr><th>{say('layer ╲ head')}</th>"
    yield from (f"<th>{head}</th>" for head in range(table.shape[1]))
    for layer, row in enumerate(table):
        yield f"</tr><tr><th>{layer}</th>"
        for value in row:
            colour = "60,120,230" if value < 0 else "230,90,50"
            strength = 0 if np.isnan(value) else 0.85 * min(1.0, abs(value) / limit)
            text = "" if np.isnan(value) else f"{value:z.2f}" if limit >= 0.1 else f"{value:.1e}"
            style = f"padding:2px 5px;background:rgba({colour},{strength:.2f})"
            yield f'<td style="{style}">{text}</td>'
    yield "</tr></table>"
