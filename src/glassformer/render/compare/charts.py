"""A comparison's plots: the seeds' spread, the curves, and the scaling laws."""

from glassformer.comparison.findings import Findings, Group
from glassformer.phrases import say
from glassformer.render.compare.document import in_short, names_of, score_name
from glassformer.render.curve import COLOURS, Axis, Chart, Series


def charts_of(findings: Findings) -> list[Chart]:
    """The most telling come first. One is left out if no run has its figures."""
    axes = {"tokens": say("tokens read"), "flops": "FLOPs", "seconds": say("seconds of training")}
    curves = (_curves(findings, field, title) for field, title in axes.items())
    return [chart for chart in (_scaling(findings), _spread(findings), *curves) if chart]


def _colour(findings: Findings, group: Group) -> str:
    index = findings.groups.index(group)
    return COLOURS[index] if index < len(COLOURS) else f"hsl({137 * index % 360} 60% 45%)"


def _title(findings: Findings) -> str:
    if len(findings.rankings) > 1:
        return say("{score}, NOT all on the same held-out data", score=score_name(findings))
    if findings.groups[0].has_win_rate:
        return say("Held-out win rate (higher is better)")
    return say("Held-out nats a byte (lower is better)")


def _spread(findings: Findings) -> Chart | None:
    groups, names, series = findings.groups, names_of(findings), []
    if len(findings.rankings) > 1 or all(group.spread is None for group in groups):
        return None
    for place, group in enumerate(groups):
        colour, n = _colour(findings, group), len(group.scores)
        dots = [(place + 0.3 * ((i + 0.5) / n - 0.5), y) for i, y in enumerate(group.scores)]
        mean = [(place + side, group.mean) for side in (-0.3, 0.3)]
        series += [Series(dots, colour, names[group], "dots"), Series(mean, colour, style="line")]
    x = Axis(-0.5, len(groups) - 0.5, lambda _: "")
    y = Axis.around([score for group in groups for score in group.scores])
    return Chart(_title(findings), say("each seed, and their mean"), x, y, series)


def _curves(findings: Findings, field: str, title: str) -> Chart | None:
    series = []
    for group, name in names_of(findings).items():
        for run in group.runs:
            points = [(x, at.score) for at in run.curve if (x := getattr(at, field)) is not None]
            series += [Series(points, _colour(findings, group), name)] if points else []
    if not (ends := [each.points[-1][0] for each in series]) or min(ends) <= 0:
        return None
    x = Axis(0, max(ends))
    if max(ends) > 8 * min(ends):  # or the short runs would be squeezed against the axis
        series = [each._replace(points=[p for p in each.points if p[0] > 0]) for each in series]
        x = Axis.around([point[0] for each in series for point in each.points], True)
    # The first plunge would flatten the ends, which are what is compared, so it runs off the top.
    y = Axis.around([y for each in series for _, y in each.points[len(each.points) // 5 :]])
    return Chart(_title(findings), title, x._replace(spell=in_short), y, series)


def _scaling(findings: Findings) -> Chart | None:
    names, series = names_of(findings), []
    for groups, law, *_ in findings.scalings:
        line = [(x.parameters, law.at(x.parameters)) for x in (groups[0], groups[-1])]
        series.append(Series(line, COLOURS[-1], say("fitted power law"), "dashes"))
        for group in groups:
            dots = [(group.parameters, score) for score in group.scores]
            series.append(Series(dots, _colour(findings, group), names[group], "dots"))
    if not series:
        return None
    x, y = (Axis.around([p[i] for each in series for p in each.points], True) for i in (0, 1))
    title = say("parameters (both axes are logarithmic)")
    return Chart(_title(findings), title, x._replace(spell=in_short), y, series)
