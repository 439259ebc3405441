"""Curves as SVG pictures that stand alone: a run's loss, and the plots of a comparison."""

import math
from collections.abc import Callable, Iterator, Sequence
from html import escape
from typing import Literal, NamedTuple

from rich.cells import cell_len, chop_cells

from glassformer.phrases import Phrase
from glassformer.render.axes import round_step
from glassformer.render.terminal import printable
from glassformer.training.events import Stepped, Validated

COLOURS = ("#2f6fde", "#e0700f", "#1f9d55", "#c9358a", "#7a52c7", "#0f9bab", "#8a6a2f", "#555e6d")
_LEFT, _RIGHT, _TOP = 56, 20, 38  # the margins around the plot
_CELL, _ROW = 7.2, 19  # a letter's width and a line's height, in the legend

Point = tuple[float, float]


class Series(NamedTuple):
    points: Sequence[Point]
    colour: str
    name: str = ""  # in the legend
    style: Literal["line", "dots", "both", "dashes"] = "both"


class Axis(NamedTuple):
    low: float
    high: float
    spell: Callable[[float], str] = "{:g}".format
    is_logarithmic: bool = False

    @classmethod
    def around(cls, values: Sequence[float], is_logarithmic: bool = False) -> "Axis":
        low, high = min(values), max(values)
        if is_logarithmic:
            margin = 1.001 * (high / low) ** 0.08
            return cls(low / margin, high * margin, is_logarithmic=True)
        return cls(low - 0.07 * (high - low) - 1e-3, high + 0.07 * (high - low) + 1e-3)

    def share(self, value: float) -> float:
        scale = math.log if self.is_logarithmic else float
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))

    def ticks(self) -> list[float]:
        """About five round numbers."""
        if self.is_logarithmic and (ratio := self.high / self.low) > 8:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)))
            digits = (1,) if ratio > 1000 else (1, 3) if ratio > 50 else (1, 2, 5)
            marks = (digit * 10.0**power for power in powers for digit in digits)
            return [mark for mark in marks if self.low <= mark <= self.high]
        gap = round_step((self.high - self.low) / 6)
        return [n * gap for n in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]


class Chart(NamedTuple):
    title: str
    x_title: str
    x: Axis
    y: Axis
    series: Sequence[Series]


def picture(charts: Sequence[Chart], width: int = 400, height: int = 290) -> str:
    """Charts of this size, side by side, over one legend."""
    parts = [
        f'<g transform="translate({index * width})">{"".join(_draw(chart, width, height))}</g>'
        for index, chart in enumerate(charts)
    ]
    named = {each.name: each for chart in charts for each in chart.series if each.name}
    width, x, y = width * len(charts), 16.0, height + 12
    for name, each in named.items():
        lines = chop_cells(printable(name), int((width - 50) / _CELL))
        needed = 34 + _CELL * max(map(cell_len, lines))
        if x > 16 and x + needed > width:
            x, y = 16, y + _ROW
        parts.append(f'<path d="M{x:.0f} {y - 4}h14" {_stroke(each, 3)}/>')
        parts += [_text(x + 19, y + _ROW * n, line, "start") for n, line in enumerate(lines)]
        x, y = x + needed, y + _ROW * (len(lines) - 1)
    height = y + 12
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" role="img" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13">\n'
        f"<title>{escape(charts[0].title)}</title>\n"
        f'<rect width="{width}" height="{height}" fill="white"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def loss_curve(steps: Sequence[Stepped], validations: Sequence[Validated], title: str) -> str:
    training = [(point.step, point.loss) for point in steps]
    held_out = [(point.step, point.validation_loss) for point in validations]
    last = max(step for step, _ in training + held_out)
    x = Axis(0, last, lambda step: f"{step:,.0f}" if step == round(step) else "")
    # The plunge of the first few steps would flatten all that follows, so it runs off the top.
    y = Axis.around([loss for _, loss in training[len(training) // 25 :] + held_out])
    series = [
        Series(training, COLOURS[0], Phrase("training"), "line"),
        Series(held_out, COLOURS[1], Phrase("validation")),
    ]
    return picture([Chart(title, Phrase("step"), x, y, series)], 640, 360)


def _draw(chart: Chart, width: int, height: int) -> Iterator[str]:
    across, down = width - _LEFT - _RIGHT, height - _TOP - 46

    def place(x: float, y: float) -> Point:
        return round(across * chart.x.share(x), 1), round(down - down * chart.y.share(y), 1)

    yield _text(16, 22, chart.title, "start", "#1f2430")
    for tick in chart.y.ticks():
        y = _TOP + place(chart.x.low, tick)[1]
        yield f'<path d="M{_LEFT} {y:.1f}h{across}" stroke="#e6e6e6"/>'
        yield _text(_LEFT - 8, y + 4, chart.y.spell(tick), "end")
    for tick in chart.x.ticks():
        yield _text(_LEFT + place(tick, chart.y.low)[0], _TOP + down + 18, chart.x.spell(tick))
    yield _text(_LEFT + across / 2, height - 9, chart.x_title)
    # An inner picture cuts off what leaves it, and this one has room for a dot on its edge.
    box = f'width="{across + 8}" height="{down}" viewBox="-4 0 {across + 8} {down}"'
    yield f'<svg x="{_LEFT - 4}" y="{_TOP}" {box} style="overflow: hidden">'
    for each in chart.series:
        places = [place(*point) for point in each.points]
        if each.style != "dots":
            path = " ".join(f"{x},{y}" for x, y in places)
            yield f'<polyline points="{path}" fill="none" {_stroke(each, 1.4)}/>'
        if each.style in ("dots", "both"):
            look = f'r="{4 if each.style == "dots" else 2.2}" fill="{each.colour}" opacity=".8"'
            yield from (f'<circle cx="{x}" cy="{y}" {look}/>' for x, y in places)
    yield "</svg>"


def _stroke(series: Series, width: float) -> str:
    dashes = ' stroke-dasharray="5 3"' if series.style == "dashes" else ""
    return f'stroke="{series.colour}" stroke-width="{width}"{dashes}'


def _text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#444") -> str:
    where = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text {where} fill="{colour}">{escape(words)}</text>'
