"""A report as sections of rows and sentences, in one language, for any medium."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import get_args

from glassformer.costing import working
from glassformer.costing.hardware import HERE
from glassformer.costing.inference import kv_cache
from glassformer.costing.parts import Component
from glassformer.costing.report import BaseReport, Report
from glassformer.costing.serving.report import ServingReport
from glassformer.costing.states import states_of
from glassformer.costing.timeline import Tally, tally_of
from glassformer.costing.traced import TracedReport
from glassformer.costing.walk.allocations import Category
from glassformer.costing.working import Equation
from glassformer.render.cost.wording import Wording, in_bytes, in_flops
from glassformer.render.document.blocks import Row, Section, Table

_PLACES = {
    "loss": r"^$|loss",
    "head": r"head$",
    "norm": r"norm|\bln",
    "ffn": r"ffn|mlp|feed_forward|experts",
    "attention": r"attention|attn|cross",
    "embedding": r"embed|wte",
}


def summary(report: BaseReport, say: Wording) -> str:
    job, workload = report.job, report.job.workload
    switches = (
        workload.source_seq and say("setup.source", n=workload.source_seq),
        workload.accumulation > 1 and say("setup.accumulation", n=workload.accumulation),
        workload.precision,
        f"AdamW ({job.adam})"
        if workload.optimizer == "adamw"
        else say(f"setup.{workload.optimizer}"),
        say("setup.explicit" if job.is_explicit else "setup.fused"),
        workload.recompute and say("setup.recompute"),
        workload.lora_rank and say("setup.lora", n=workload.lora_rank),
        workload.lora_targets and say("setup.targets", names=",".join(workload.lora_targets)),
        workload.quantize and say("setup.nf4"),
        job.gpus > 1 and say("setup.gpus", n=job.gpus, sharding=job.sharding),
        say("setup.stack", stack=job.stack, device=workload.device),
    )
    size = say("setup.size", batch=workload.batch, seq=workload.seq)
    return say("setup.comma").join([size, *(each for each in switches if isinstance(each, str))])


def headline(report: Report | TracedReport, say: Wording) -> Table:
    figures = report.figures
    shown: dict[str, Callable[[int], str]] = {
        "parameters": "{:,}".format,
        "flops.train_step": in_flops,
        "memory.peak_bytes": in_bytes,
    }
    rows = [
        Row((say(f"figures.{key.replace('.', '_')}"), show(figures[key])))
        for key, show in shown.items()
        if key in figures
    ]
    cache = figures.get("memory.kv_cache_bytes")
    return [*rows, cache_row(report, cache, say)._replace(tone="")] if cache else rows


def parameters(report: Report, say: Wording) -> Section:
    totals = report.totals
    rows = [
        Row(
            (say(f"components.{name}"), f"{count:,}"),
            count / totals.total,
            "weights",
            working.of_component(totals, name, "parameters"),
        )
        for name in get_args(Component)
        if (count := totals.parameters[name])
    ]
    rows.append(Row((say("parameters.total"), f"{totals.total:,}"), tone="total"))
    if totals.active != totals.total:
        idle = f"Nt − {totals.parameters['experts']}·(X − K)/X"
        equations = [Equation("", idle, report.sizes.filled_in(idle), totals.active)]
        rows.append(Row((say("parameters.active"), f"{totals.active:,}"), equations=equations))
    if totals.adapters:
        equations = working.of_component(totals, "adapters", "parameters")
        rows.append(Row((say("parameters.adapters"), f"{totals.adapters:,}"), equations=equations))
    return Section("parameters", [[*rows, *layers(totals.by_layer, say)]])


def layers(parameters: Mapping[str, int], say: Wording) -> Iterator[Row]:
    """Layers of one size share a row, which names the first few runs of them."""
    spans = defaultdict(list)
    for alike, run in groupby(parameters, lambda path: (path[:7], parameters[path])):
        first, *rest = (path.rpartition(".")[2] for path in run)
        spans[alike].append(f"{first}–{rest[-1]}" if rest else first)
    for (stack, count), runs in spans.items():
        named = say("setup.list").join(runs if len(runs) <= 3 else [*runs[:2], "…"])
        yield Row((say(f"parameters.{stack}", layers=named), f"{count:,}"))


def compute(report: Report, say: Wording) -> Section:
    totals, forward = report.totals, report.totals.flops.total()
    rows = [
        Row(
            (say(f"components.{name}"), in_flops(count)),
            count / forward,
            "activations",
            working.of_component(totals, name, "flops"),
        )
        for name in get_args(Component)
        if (count := totals.flops[name])
    ]
    rows.append(Row((say("figures.flops_forward"), in_flops(forward)), tone="total"))
    for name, equation in working.of_flops(report).items():
        tone = "total" if name == "train_step" else ""
        if equation.value:
            cells = say(f"compute.{name}"), in_flops(equation.value)
            rows.append(Row(cells, tone=tone, equations=[equation]))
    return Section("compute", [rows])


def training(report: Report, say: Wording) -> Section:
    """Each part at its own largest, and then what is really alive together."""
    timeline, states = report.timeline, states_of(report.job)
    span, peak = timeline.spans[timeline.peak_index], timeline.peak
    parts = tally_of(states.resident.events + states.gradients) + timeline.saved()
    moment = say(f"training.{span.phase}", module=place_of(timeline.peak_module, say))
    total = Row((say("figures.memory_peak_bytes"), in_bytes(peak)), tone="total")
    at_peak = [*_kinds(report, timeline.alive_at_peak(), say), total]
    return Section(
        "training",
        [moment, at_peak, say("training.parts"), [*_kinds(report, parts, say, "wholes")]],
    )


def place_of(module: str, say: Wording) -> str:
    """A module's path in words, as far as it has any."""
    topics = (topic for topic, pattern in _PLACES.items() if re.search(pattern, module))
    topic, layer = next(topics, None), re.search(r"\.(\d+)\b", module)
    if not layer:
        return say(f"places.{topic}") if topic else module
    stack = "encoder" if "encoder" in module else "decoder"
    return say(f"places.{stack}", n=layer[1], part=say(f"places.{topic or 'block'}"))


def _kinds(report: Report, tally: Tally, say: Wording, labels: str = "kinds") -> Iterator[Row]:
    sizes, totals = report.timeline.sizes, report.timeline.bytes_by_kind(tally)
    for kind in get_args(Category):
        if totals[kind] or kind in ("gradients", "scores"):
            cells = say(f"{labels}.{kind}"), in_bytes(totals[kind])
            equations = working.of_tensors(sizes, tally, [kind])
            yield Row(cells, totals[kind] / report.peak_bytes, kind, equations)


def weights(report: BaseReport, say: Wording, shows_working: bool = True) -> Table:
    rows = []
    for bits, size in report.weights_by_bits().items():
        equations = [Equation("", f"Nt·{bits}/8", f"{report.parameters}·{bits}/8", size)]
        cells = say("inference.weights", bits=bits), in_bytes(size)
        rows.append(Row(cells, equations=equations if shows_working else ()))
    return rows


def cache_row(report: BaseReport, size: int, say: Wording) -> Row:
    return Row((say("inference.cache", type=report.cache_type), in_bytes(size)), tone="total")


def inference(report: Report, say: Wording) -> Section:
    rows = weights(report, say)
    rows.append(cache_row(report, report.figures["memory.kv_cache_bytes"], say))
    for layer, count in Counter(kv_cache(report.job)).items():
        label = say(f"inference.{layer.kind}", n=count, window=layer.window)
        equations = [working.equation(report.totals.sizes, layer.formula)]
        rows.append(Row((label, in_bytes(layer.bytes)), equations=equations))
    return Section("inference", [rows, say("inference.serve")])


def notes(report: BaseReport | ServingReport, say: Wording) -> Section:
    return Section("notes", [*caveats(report, say), say("notes.units")])


def caveats(report: BaseReport | ServingReport, say: Wording) -> list[str]:
    found, gpu = list(report.caveats), report.gpu
    if gpu and gpu.device != "cuda":
        found = [key for key in found if "cuda" not in key]
    if gpu and (gpu.name == HERE or gpu.device == "mps"):
        found.append("here" if gpu.name == HERE else "unified")
    keys = f"{', '.join(report.job.ignored):.200}" if isinstance(report, BaseReport) else ""
    if isinstance(report, Report) and report.job.config.experts:
        found.append("even_routing")
    return [say(f"notes.{key}", keys=keys) for key in found]


def symbols(report: Report, shown: Sequence[Section], say: Wording) -> Section:
    tables = (block for section in shown for block in section.blocks if isinstance(block, list))
    equations = [each for table in tables for row in table for each in row.equations]
    values = working.symbols_in(equations, report.sizes)
    rows = [
        Row((f"{name:<4} {say(f'symbols.{name}')}", f"{size:,}")) for name, size in values.items()
    ]
    return Section("symbols", [rows, say("symbols.reading")])
