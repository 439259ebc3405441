"""The page's two pictures, as SVG: the step's timeline, and memory against context."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape
from itertools import accumulate, groupby
from typing import get_args

from glassformer.costing.report import Report
from glassformer.costing.timeline import timeline_of
from glassformer.costing.walk.allocations import Category
from glassformer.render.axes import round_step
from glassformer.render.cost.wording import Wording, in_bytes

_WIDTH, _HEIGHT = 760, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 68, 740, 26, 262
_STACKED = sorted(get_args(Category), key=lambda kind: kind not in ("weights", "optimizer"))
_VARIANTS = {  # each with the colour of a kind of memory
    "explicit": ("scores", {"attention": "explicit", "recompute": False}),
    "fused": ("weights", {"attention": "fused", "recompute": False}),
    "recomputed": ("activations", {"attention": "fused", "recompute": True}),
}

Point = tuple[float, float]


def timeline_chart(levels: Sequence[tuple[str, Counter[str]]], say: Wording) -> str:
    """Each level is a phase of the step, and the bytes of each kind that are alive then."""
    peak = max(alive.total() for _, alive in levels)
    spacing = int(round_step(max(1, peak / 4)))
    top = spacing * math.ceil(peak / spacing)
    xs = [_between(_LEFT, _RIGHT, index / (len(levels) - 1)) for index in range(len(levels))]
    kinds = [kind for kind in _STACKED if any(alive[kind] > peak / 500 for _, alive in levels)]
    heights = [list(accumulate(alive[kind] for kind in kinds)) for _, alive in levels]
    marks = []
    for index, kind in reversed(list(enumerate(kinds))):  # each area hides the foot of the last
        edge = [(x, _y(height[index] / top)) for x, height in zip(xs, heights, strict=True)]
        points = _points([(_LEFT, _BOTTOM), *edge, (_RIGHT, _BOTTOM)])
        marks.append(f'<polygon class="{kind}" points="{points}"/>')
    marks += [_rule(_y(size / top), in_bytes(size)) for size in range(0, top + 1, spacing)]
    for phase, run in groupby(range(1, len(levels)), lambda index: levels[index][0]):
        indices = list(run)
        start, end = xs[indices[0] - 1], xs[indices[-1]]
        marks.append(f'<path class="edge" d="M{start:.1f} {_TOP}V{_BOTTOM + 6}"/>')
        marks.append(
            _label(min((start + end) / 2, _RIGHT - 6), _BOTTOM + 20, say(f"charts.{phase}"))
        )
    x = xs[max(range(len(levels)), key=lambda index: levels[index][1].total())]
    marks.append(f'<circle class="peak" cx="{x:.1f}" cy="{_y(peak / top):.1f}" r="4"/>')
    caption = say("charts.peak", size=in_bytes(peak))
    marks.append(_label(min(max(x, 120), _RIGHT - 40), _y(peak / top) - 10, caption, "strong"))
    return _figure(say("charts.timeline"), marks, [(kind, say(f"kinds.{kind}")) for kind in kinds])


def context_chart(report: Report, say: Wording) -> str:
    """Both axes are logarithmic, so growth with T² climbs twice as steeply as growth with T."""
    job = report.job
    longest = min(max(4 * job.workload.seq, 32_768), max(2, job.config.context))
    lengths = sorted({max(1, longest >> halvings) for halvings in range(9)})
    peaks = {
        name: [timeline_of(job.but(seq=length, **changes)).peak for length in lengths]
        for name, (_, changes) in _VARIANTS.items()
    }
    low = math.floor(math.log2(min(map(min, peaks.values())) / 1e9))
    high = max(low + 1, math.ceil(math.log2(max(map(max, peaks.values())) / 1e9)))
    span = math.log(lengths[-1] / lengths[0])
    xs = [_between(_LEFT, _RIGHT - 10, math.log(length / lengths[0]) / span) for length in lengths]
    powers = range(low, high + 1, 1 + (high - low) // 7)
    marks = [_rule(_y((n - low) / (high - low)), in_bytes(1e9 * 2**n)) for n in powers]
    marks += [_label(x, _BOTTOM + 18, f"{n:,}") for x, n in zip(xs, lengths, strict=True)]
    marks.append(_label((_LEFT + _RIGHT) / 2, _BOTTOM + 35, say("charts.tokens")))
    for name, (colour, _) in _VARIANTS.items():
        ys = [_y((math.log2(peak / 1e9) - low) / (high - low)) for peak in peaks[name]]
        marks.append(f'<polyline class="{colour}" points="{_points(zip(xs, ys, strict=True))}"/>')
        for x, y, peak in zip(xs, ys, peaks[name], strict=True):
            tip = f"<title>{in_bytes(peak)}</title>"
            marks.append(
                f'<circle class="{colour}" cx="{x:.1f}" cy="{y:.1f}" r="3.5">{tip}</circle>'
            )
    legend = [(colour, say(f"charts.{name}")) for name, (colour, _) in _VARIANTS.items()]
    return _figure(say("charts.context", batch=job.workload.batch), marks, legend)


def _figure(caption: str, marks: Sequence[str], legend: Sequence[tuple[str, str]]) -> str:
    keys = "".join(f'<span><i class="{tone}"></i>{escape(name)}</span>' for tone, name in legend)
    return (
        f"<figure><figcaption>{escape(caption)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(caption)}">'
        f'{"".join(marks)}</svg><p class="legend">{keys}</p></figure>'
    )


def _between(start: float, end: float, share: float) -> float:
    return start + (end - start) * share


def _y(share: float) -> float:
    return _between(_BOTTOM, _TOP, share)


def _points(points: Iterable[Point]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)


def _rule(y: float, text: str) -> str:
    line = f'<path class="rule" d="M{_LEFT} {y:.1f}H{_RIGHT}"/>'
    return line + _label(_LEFT - 6, y + 4, text, "end")


def _label(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text class="{style}" x="{x:.1f}" y="{y:.1f}">{escape(text)}</text>'
