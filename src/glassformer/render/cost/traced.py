"""The sections of a traced report, which has measurements where the other has formulas."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping

from glassformer.costing.traced import TracedReport
from glassformer.render.cost import document
from glassformer.render.cost.wording import Wording, in_bytes, in_flops
from glassformer.render.document.blocks import Row, Section, Table

_MOST_DEPARTURES = 8
_STATES = {
    "weights": "memory.weights_bytes",
    "gradients": "memory.gradients_bytes",
    "optimizer": "memory.optimizer_bytes",
    "activations": "memory.saved_activation_bytes",
}


def sections(report: TracedReport, say: Wording) -> list[Section]:
    found = [changes(report, say), _parameters(report, say)]
    if report.levels:
        found += [_compute(report, say), _training(report, say), _inference(report, say)]
    return found


def method(report: TracedReport, say: Wording) -> str:
    key = "without_data" if not report.obstacle else "with_data" if report.levels else "untraced"
    if report.source:
        key = "family" if report.levels else "family_untraced"
    return say(f"trace.{key}", obstacle=report.obstacle, source=report.source)


def changes(report: TracedReport, say: Wording) -> Section:
    """The same change in several blocks takes one line."""
    alike: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for path, kind, detail in report.departures:
        alike[re.sub(r"\.\d+", ".*", path), kind, detail].append(path or say("trace.model"))
    lines = []
    for (_, kind, detail), (first, *rest) in list(alike.items())[:_MOST_DEPARTURES]:
        line = say(f"departures.{kind}", path=first, detail=detail)
        lines.append("• " + (say("trace.alike", line=line, n=len(rest)) if rest else line))
    if n_more := sum(map(len, list(alike.values())[_MOST_DEPARTURES:])):
        lines.append("• " + say("trace.more", n=n_more))
    return Section("trace", [method(report, say), *lines])


def _parameters(report: TracedReport, say: Wording) -> Section:
    rows = _shares(report.parameters_by_component, "{:,}".format, "weights", say)
    rows.append(Row((say("parameters.total"), f"{report.parameters:,}"), tone="total"))
    if report.idle_parameters:
        active = report.parameters - report.idle_parameters
        rows.append(Row((say("parameters.active"), f"{active:,}")))
    layers = document.layers(report.parameters_by_layer, say)
    return Section("parameters", [[*rows, *layers]])


def _compute(report: TracedReport, say: Wording) -> Section:
    rows = _shares(report.flops_by_component, in_flops, "activations", say)
    forward, step = (in_flops(report.figures[f"flops.{key}"]) for key in ("forward", "train_step"))
    rows.append(Row((say("figures.flops_forward"), forward), tone="total"))
    return Section("compute", [[*rows, Row((say("compute.train_step"), step), tone="total")]])


def _shares(
    counts: Mapping[str, int], shown: Callable[[int], str], tone: str, say: Wording
) -> Table:
    total = sum(counts.values())
    return [
        Row((say(f"components.{name}"), shown(count)), count / total, tone)
        for name, count in counts.items()
    ]


def _training(report: TracedReport, say: Wording) -> Section:
    phase, module, alive = report.at_peak
    peak = alive.total()

    def rows(sizes: Mapping[str, int], labels: str = "kinds") -> Table:
        return [Row((say(f"{labels}.{k}"), in_bytes(n)), n / peak, k) for k, n in sizes.items()]

    moment = say(f"training.{phase}", module=document.place_of(module, say))
    total = Row((say("figures.memory_peak_bytes"), in_bytes(peak)), tone="total")
    at_peak = rows({key: alive[key] for key in [*_STATES, *alive] if alive[key]})
    parts = rows({category: report.figures[key] for category, key in _STATES.items()}, "wholes")
    return Section("training", [moment, [*at_peak, total], say("training.parts"), parts])


def _inference(report: TracedReport, say: Wording) -> Section:
    rows = document.weights(report, say, shows_working=False)
    if (cache := report.figures.get("memory.kv_cache_bytes")) is None:
        return Section("inference", [rows, say("trace.no_cache")])
    rows.append(document.cache_row(report, cache, say))
    return Section("inference", [rows, say("inference.serve")])
