"""What a report opens with: the verdict, what takes the memory, and a command that fits."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from glassformer.costing.advice import Advice
from glassformer.costing.hardware import ALLOCATOR_PERCENT, GPU, HERE, allocator_allowance
from glassformer.costing.job import Job
from glassformer.costing.plan import CapacityPlan
from glassformer.costing.report import Report
from glassformer.costing.timeline import timeline_of
from glassformer.costing.traced import TracedReport
from glassformer.costing.working import Equation
from glassformer.render.cost.wording import Wording, in_bytes, in_gib
from glassformer.render.document.blocks import Block, Line, Row, Section, Table

_GROUPS = {"weights": "weights", "optimizer": "optimizer", "gradients": "optimizer"}


def verdict(tensor_bytes: int, gpu: GPU, is_named: bool, gpus: int, say: Wording) -> Line:
    needed = gpu.needed_for(tensor_bytes)
    need = say("answer.each" if gpus > 1 else "answer.one", size=_both_units(needed, say), n=gpus)
    if not is_named:
        return Line(say("answer.needs", need=need), "total")
    fits = tensor_bytes <= gpu.tensor_budget
    has = say(f"answer.has_{gpu.device}", gpu=name_of(gpu, say), size=_both_units(gpu.bytes, say))
    key, tone = ("answer.fits", "good") if fits else ("answer.too_large", "bad")
    return Line(say(key, need=need, has=has, gap=in_bytes(abs(gpu.bytes - needed))), tone)


def name_of(gpu: GPU, say: Wording) -> str:
    if gpu.name == HERE:
        return say("answer.here")
    return say("answer.sized", size=gpu.name) if gpu.name.endswith("GiB") else gpu.name


def _both_units(size: int, say: Wording) -> str:
    """GPUs are sold by the GiB."""
    return say("answer.both_units", gb=in_bytes(size), gib=in_gib(size))


def needs(parts: Sequence[tuple[Row, int]], gpu: GPU, say: Wording) -> Table:
    """Each row has its label alone. The allowances follow, so that the rows add up to the need."""
    tensors = sum(size for _, size in parts)
    allowance, needed = allocator_allowance(tensors), gpu.needed_for(tensors)
    share = f"{tensors}·{ALLOCATOR_PERCENT}/100"
    label = say("plan.allocator", percent=ALLOCATOR_PERCENT)
    allowances = [
        (Row([label], equations=[Equation("", share, share, allowance)]), allowance),
        (Row([say("plan.context")]), gpu.context_bytes),
    ]
    rows = [
        row._replace(
            cells=(*row.cells, in_bytes(size)), share=size / needed, tone=row.tone or "temporaries"
        )
        for row, size in (*parts, *allowances)
        if size
    ]
    return [*rows, Row((say("plan.needed"), in_bytes(needed)), tone="total")]


def other_gpus(gpus: Sequence[GPU], is_other: bool, say: Wording) -> str:
    names = say("setup.list").join(gpu.name for gpu in gpus)
    return say(f"answer.{'others' if is_other else 'all'}{'' if gpus else '_none'}", gpus=names)


def training_answer(report: Report | TracedReport, say: Wording) -> Section:
    made = report.plan
    if made is None:
        return Section("answer", _without_a_plan(report, say))
    blocks: list[Block] = [
        verdict(made.tensor_bytes, made.target, bool(report.gpu), made.job.gpus, say),
        needs(_what_takes_it(_at_peak(report, made), say), made.target, say),
    ]
    others = other_gpus(made.other_gpus, bool(report.gpu), say)
    advice = [*_advice(report, made, say)]
    blocks += [*advice, others] if report.gpu else [others, *advice]
    return Section("answer", [*blocks, *_assumptions(made, say)])


def _without_a_plan(report: Report | TracedReport, say: Wording) -> list[Block]:
    if report.fits is False:
        return [Line(say("trace.too_large"), "bad")]
    if report.gpu or not report.peak_bytes:
        return [Line(say("trace.no_verdict"), "total")]
    size = _both_units(report.peak_bytes, say)
    return [Line(say("answer.tensors_alone", size=size), "total"), say("trace.name_a_gpu")]


def _at_peak(report: Report | TracedReport, made: CapacityPlan) -> Mapping[str, int]:
    if isinstance(report, TracedReport):
        return report.gpu_at_peak
    timeline = timeline_of(made.job)
    return {**timeline.bytes_by_kind(timeline.alive_at_peak())}  # type: ignore[dict-item]


def _what_takes_it(alive: Mapping[str, int], say: Wording) -> list[tuple[Row, int]]:
    totals = Counter(dict.fromkeys(("weights", "optimizer", "activations"), 0))
    for kind, size in alive.items():
        totals[_GROUPS.get(kind, "activations")] += size
    return [(Row([say(f"groups.{group}")], tone=group), size) for group, size in totals.items()]


def _advice(report: Report | TracedReport, made: CapacityPlan, say: Wording) -> Iterator[Block]:
    if made.change:
        yield from _command("change" if report.gpu else "example", made.change, report, made, say)
    elif not made.fits_target:
        yield say("plan.hopeless", gpu=name_of(made.target, say))
    elif made.job.obstacle in ("model", "sharding"):  # whoever chose transformers knows of that
        yield _obstacle(made.job, say)
    if made.scaled and report.gpu:
        yield from _command("scaled", made.scaled, report, made, say)


def _command(
    key: str, advice: Advice, report: Report | TracedReport, made: CapacityPlan, say: Wording
) -> Iterator[Block]:
    """What stands in the advice's way comes before it, so that nobody reads it without."""
    job, gpu = advice.job, made.target
    size = in_bytes(gpu.needed_for(advice.peak))
    sentences = [say(f"plan.{key}", n=job.gpus, gpu=name_of(gpu, say), size=size)]
    if job.workload.lora_rank and not made.job.workload.lora_rank:
        sentences.append(say("plan.lora"))
    if "seq" in advice.changes:
        sentences.append(say("plan.shorter", seq=job.workload.seq))
    if job.obstacle and key != "scaled":  # it has just been said
        sentences.append(_obstacle(job, say))
    yield say("setup.space").join(sentences)
    cost, train = report.commands(advice, gpu)
    yield Line(cost, "command")
    if train and key == "change":
        yield from (say("plan.train"), Line(train, "command"))


def _obstacle(job: Job, say: Wording) -> str:
    is_ours = job.obstacle == "model" and job.stack == "glassformer"
    return say(f"obstacles.{'files' if is_ours else job.obstacle}")


def _assumptions(made: CapacityPlan, say: Wording) -> Iterator[str]:
    job, gpu = made.job, made.target
    if made.lacks_bf16(gpu) and gpu.device == "cuda":
        yield say("plan.no_bf16", gpus=name_of(gpu, say))
    if job.workload.optimizer == "adamw" and job.adam != "fused" and not job.workload.lora_rank:
        sentences = [say("answer.adam", kernel=job.adam)]
        if peak := made.peak_of(replace(job, adam_kernel="fused")):
            key = "fused_fits" if peak <= gpu.tensor_budget and not made.fits_target else "fused"
            size = in_bytes(gpu.needed_for(peak))
            sentences.append(say(f"answer.{key}", size=size, gpu=name_of(gpu, say)))
        yield say("setup.space").join(sentences)
