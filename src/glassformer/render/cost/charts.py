"""The page's pictures, as SVG: the step's timeline, and memory against one of a job's sizes.

Places are percentages of the plot. Its shapes stretch with the page, and its text keeps its size.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from html import escape
from itertools import accumulate, groupby
from typing import get_args

from glassformer.abandoning import stop_if_abandoned
from glassformer.costing.fit import Axis, largest
from glassformer.costing.hardware import GPU
from glassformer.costing.job import Job
from glassformer.costing.plan import CapacityPlan
from glassformer.costing.serving.report import ServingReport
from glassformer.costing.timeline import timeline_of
from glassformer.costing.walk.allocations import Category
from glassformer.render.axes import round_step
from glassformer.render.cost.answer import name_of
from glassformer.render.cost.wording import Wording, in_bytes

_STACKED = sorted(get_args(Category), key=lambda kind: kind not in ("weights", "optimizer"))
_LINE_TONES = ("weights", "activations", "optimizer")
_N_HALVINGS = 3  # at most, of the range that a curve is drawn over
_STRAIGHT = 0.25  # a smaller bend is about half a pixel

Point = tuple[float, float]
Curve = Callable[[int], int]  # from a size to the tensors' peak


def timeline_chart(levels: Sequence[tuple[str, Counter[str]]], say: Wording) -> str:
    """Each level is a phase of the step, and the bytes of each kind that are alive then."""
    peak = max(alive.total() for _, alive in levels)
    top, marks = _bytes_axis(peak)
    xs = [100 * index / (len(levels) - 1) for index in range(len(levels))]
    kinds = [kind for kind in _STACKED if any(alive[kind] > peak / 500 for _, alive in levels)]
    heights = [list(accumulate(alive[kind] for kind in kinds)) for _, alive in levels]
    shapes = []
    for index, kind in reversed(list(enumerate(kinds))):  # each area hides the foot of the last
        edge = [(x, _y(height[index], top)) for x, height in zip(xs, heights, strict=True)]
        shapes.append(_shape("polygon", kind, [(0, 100), *edge, (100, 100)]))
    for phase, run in groupby(range(1, len(levels)), lambda index: levels[index][0]):
        indices = list(run)
        start, end = xs[indices[0] - 1], xs[indices[-1]]
        marks.append(_line("edge", (start, 0), (start, 100)))
        marks.append(_label(((start + end) / 2, 100), say(f"charts.{phase}"), "below"))
    point = xs[max(range(len(levels)), key=lambda index: levels[index][1].total())], _y(peak, top)
    marks += _marked(point, say("charts.peak", size=in_bytes(peak)))
    legend = [(kind, say(f"kinds.{kind}")) for kind in kinds]
    return _figure(say("charts.timeline"), shapes, marks, legend)


def training_charts(made: CapacityPlan, say: Wording) -> str:
    """The job, beside the one that is advised and the one with the other kind of attention."""
    job, gpu = made.job, made.target
    other = "fused" if job.is_explicit else "explicit"
    jobs = {"job": job, other: job.but(attention=other)}
    if made.change:
        jobs["advised"] = made.change.job
    elif not job.workload.recompute:
        jobs["recomputed"] = job.but(recompute=True)

    def curve(job: Job, axis: Axis) -> Curve:
        return lambda size: timeline_of(job.but(**{axis: size})).peak

    def chart(axis: Axis, most: float) -> str:
        curves = {name: curve(each, axis) for name, each in jobs.items()}
        crossings = {name: largest(jobs[name], axis, gpu.tensor_budget) for name in jobs}
        now = getattr(job.workload, axis)
        return _growth_chart(axis, curves, crossings, now, most, gpu, say)

    return chart("seq", job.config.context) + chart("batch", math.inf)


def serving_charts(report: ServingReport, say: Wording) -> str:
    given, gpu = report.deployment, report.target
    ways = {"job": given} | ({"advised": report.advice[0]} if report.advice else {})
    charts = []
    for axis, most in ("seq", given.weights.model.context or math.inf), ("users", math.inf):
        curves: dict[str, Curve] = {
            name: lambda size, way=way, axis=axis: way.at(axis, size).peak  # type: ignore[misc]
            for name, way in ways.items()
        }
        crossings = {name: way.largest(axis, gpu) for name, way in ways.items()}  # type: ignore[arg-type]
        charts.append(_growth_chart(axis, curves, crossings, getattr(given, axis), most, gpu, say))
    return "".join(charts)


def _growth_chart(
    axis: str,
    curves: Mapping[str, Curve],
    crossings: Mapping[str, int],
    now: int,
    most: float,
    gpu: GPU,
    say: Wording,
) -> str:
    """Both axes start at zero, and end a little past the job and the point where it stops fitting.

    If the job fits at no size, that point is the advised job's.
    """
    crosser = "job" if crossings["job"] or "advised" not in curves else "advised"
    crossing, needed = crossings[crosser], gpu.needed_for(curves["job"](now))
    right = int(min(max(most, now), max(4, 1.5 * max(now, crossing))))
    top, marks = _bytes_axis(max(1.3 * gpu.bytes, 1.1 * needed))
    step = int(round_step(max(1, right / 4)))
    marks += [_label((100 * n / right, 100), f"{n:,}", "below") for n in range(0, right + 1, step)]
    marks.append(_label((50, 100), say(f"charts.{axis}"), "title"))

    @cache
    def place(name: str, size: int) -> Point:
        stop_if_abandoned()
        return 100 * size / right, _y(gpu.needed_for(curves[name](size)), top)

    tones = dict(zip(curves, _LINE_TONES, strict=False))
    shapes = []
    for name, tone in tones.items():
        # A curve goes through the points that are marked on it.
        sizes = {1, now if name == "job" else 1, crossing if name == crosser else 1} - {0}
        sizes.update(_corners(partial(place, name), 1, right, _N_HALVINGS))
        shapes.append(_shape("polyline", tone, (place(name, size) for size in sorted(sizes))))
    limit = _y(gpu.bytes, top)
    marks.append(_line("limit", (0, limit), (100, limit)))
    if 0 < crossing < most:
        x, _ = place(crosser, crossing)
        marks.append(_line("edge", (x, limit), (x, 100)))
        text = say(f"charts.largest_{crosser}", n=crossing)
        marks.append(_label((x, 100), text, f"strong {_side(x)}"))
    marks += _marked(place("job", now), say("charts.now", size=in_bytes(needed)))
    legend = [(tone, say(f"charts.{name}")) for name, tone in tones.items()]
    legend.append(("limit", say("charts.limit", gpu=name_of(gpu, say), size=in_bytes(gpu.bytes))))
    return _figure(say(f"charts.against_{axis}"), shapes[::-1], marks, legend)


def _corners(place: Callable[[int], Point], low: int, high: int, n_halvings: int) -> list[int]:
    """The sizes after `low` to draw a rising curve through.

    Each costs a walk through the step, so a stretch is halved only where it is seen to bend.
    """
    if not n_halvings or high - low < 2 or place(low)[1] < 0:
        return [high]
    middle = (low + high) // 2
    start, between, end = (place(size)[1] for size in (low, middle, high))
    if abs(start + (end - start) * (middle - low) / (high - low) - between) < _STRAIGHT:
        return [middle, high]
    halves = (low, middle), (middle, high)
    return [size for half in halves for size in _corners(place, *half, n_halvings - 1)]


def _figure(
    caption: str, shapes: Sequence[str], marks: Sequence[str], legend: Sequence[tuple[str, str]]
) -> str:
    keys = "".join(f'<span><i class="{tone}"></i>{escape(name)}</span>' for tone, name in legend)
    return (
        f"<figure><figcaption>{escape(caption)}</figcaption>"
        f'<svg class="plot" role="img" aria-label="{escape(caption)}">'
        f'<svg viewBox="0 0 100 100" preserveAspectRatio="none">{"".join(shapes)}</svg>'
        f'{"".join(marks)}</svg><p class="legend">{keys}</p></figure>'
    )


def _bytes_axis(most: float) -> tuple[int, list[str]]:
    """Its top, and its rules with their labels."""
    step = int(round_step(max(1, most / 5)))
    top, marks = step * math.ceil(most / step), []
    for size in range(0, top + 1, step):
        y = _y(size, top)
        marks += [_line("rule", (0, y), (100, y)), _label((0, y), in_bytes(size), "left")]
    return top, marks


def _y(size: int, top: int) -> float:
    return 100 - 100 * size / top


def _side(x: float) -> str:
    """A label runs towards the middle, where there is room."""
    return "after" if x < 50 else "before"


def _marked(point: Point, text: str) -> list[str]:
    dot = f'<circle cx="{point[0]:.2f}%" cy="{point[1]:.2f}%" r="4.5"/>'
    return [dot, _label(point, text, f"strong {_side(point[0])}")]


def _shape(tag: str, tone: str, points: Iterable[Point]) -> str:
    return f'<{tag} class="{tone}" points="{" ".join(f"{x:.2f},{y:.2f}" for x, y in points)}"/>'


def _line(style: str, start: Point, end: Point) -> str:
    ends = f'x1="{start[0]:.2f}%" y1="{start[1]:.2f}%" x2="{end[0]:.2f}%" y2="{end[1]:.2f}%"'
    return f'<line class="{style}" {ends}/>'


def _label(point: Point, text: str, style: str) -> str:
    return f'<text class="{style}" x="{point[0]:.2f}%" y="{point[1]:.2f}%">{escape(text)}</text>'
