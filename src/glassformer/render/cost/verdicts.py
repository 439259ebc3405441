"""The sections that answer a question: will it fit, and are the formulas right?"""

from glassformer.costing.advice import Advice
from glassformer.costing.hardware import ALLOCATOR_PERCENT
from glassformer.costing.plan import CapacityPlan, Fit
from glassformer.costing.report import BaseReport, Comparison, Report
from glassformer.costing.traced import TracedReport
from glassformer.costing.working import Equation
from glassformer.render.cost import document
from glassformer.render.cost.document import Row, Section, Table
from glassformer.render.cost.wording import Wording, in_bytes, in_flops, in_gib


def sections(report: Report, say: Wording, working: bool) -> list[Section]:
    """The whole report, in order."""
    makers = (document.parameters, document.compute, document.training, document.inference, plan)
    found = [make(report, say) for make in makers]
    found += [document.symbols(report, found, say)] if working else []
    found += [verification(report, say)] if report.comparisons else []
    return [*found, document.notes(report, say)]


def plan(report: Report | TracedReport, say: Wording) -> Section:
    made = report.plan
    if made is None:
        is_asked = report.gpu or report.tokens
        key = "too_large" if report.fits is False else "no_verdict" if is_asked else "name_a_gpu"
        return Section("plan", [say(f"trace.{key}")])
    share = f"{made.tensor_bytes}·{ALLOCATOR_PERCENT}/100"
    needs = [
        Row((say("plan.tensors"), in_bytes(made.tensor_bytes))),
        Row(
            (say("plan.allocator", percent=ALLOCATOR_PERCENT), in_bytes(made.allocator_bytes)),
            equations=[Equation("", share, share, made.allocator_bytes)],
        ),
        Row((say("plan.context"), in_bytes(made.context_bytes))),
        Row((say("plan.needed"), in_bytes(made.needed_bytes)), tone="total"),
        Row((say("plan.in_gib"), in_gib(made.needed_bytes))),
    ]
    columns = ["gpu", "memory", "fits"]
    if not made.is_traced:
        columns += ["batch", "seq"]
    if made.tokens:
        columns.append("time")
    table = [Row([say(f"plan.{column}") for column in columns], tone="heading")]
    table += [_fit(fit, made, say) for fit in made.fits]
    return Section("plan", [needs, table, *_advice(made, say)])


def _fit(fit: Fit, made: CapacityPlan, say: Wording) -> Row:
    verdict = say("plan.yes" if fit.fits else "plan.no")
    cells = [
        fit.gpu.name,
        in_gib(fit.gpu.bytes),
        say("plan.emulated", verdict=verdict) if fit.gpu in made.without_bf16 else verdict,
    ]
    if not made.is_traced:
        cells += [f"{n:,}" if n else "–" for n in (fit.largest_batch, fit.largest_context)]
    equations = []
    if made.tokens:
        cells.append(say.duration(fit.seconds) if fit.seconds else "–")
    if fit.seconds:
        rate = fit.gpu.peak_flops(made.job.workload.precision)
        time = f"{made.flops:.4g} / ({made.job.gpus}·{rate:.4g}·{made.utilization})"
        equations = [Equation(fit.gpu.source, time, time, round(fit.seconds))]
    return Row(cells, tone="good" if fit.fits else "bad", equations=equations)


def _advice(made: CapacityPlan, say: Wording) -> list[str]:
    lines, gpu = [], made.target
    if made.without_bf16:
        names = say("setup.comma").join(each.name for each in made.without_bf16)
        lines.append(say("plan.no_bf16", gpus=names))
    if made.is_traced:
        lines.append(say("trace.no_advice"))
    elif made.change:
        lines.append(_change(made.change, made, say))
    elif not made.fits_target:
        lines.append(say("plan.hopeless" if gpu.has_bf16 else "plan.hopeless_fp32", gpu=gpu.name))
    elif made.job.obstacle in ("model", "sharding"):  # whoever chose transformers knows of that
        lines.append(say(f"obstacles.{made.job.obstacle}"))
    if made.flops:
        lines += _timing(made, say)
    return lines


def _change(change: Advice, made: CapacityPlan, say: Wording) -> str:
    """One paragraph, so that nobody reads the advice without what stands in its way."""
    flags, peak = " ".join(change.flags), in_bytes(change.peak)
    sentences = [say("plan.change", gpu=made.target.name, flags=flags, peak=peak)]
    if change.job.workload.lora_rank and not made.job.workload.lora_rank:
        sentences.append(say("plan.lora"))
    if change.job.obstacle:
        sentences.append(say(f"obstacles.{change.job.obstacle}"))
    return say("setup.space").join(sentences)


def _timing(made: CapacityPlan, say: Wording) -> list[str]:
    precision = "fp32" if made.job.workload.precision == "fp32" else "bf16"
    lines = [say("plan.work", tokens=made.tokens, flops=in_flops(made.flops or 0))]
    if any(fit.seconds for fit in made.fits):
        share = f"{100 * made.utilization:.3g}%"
        lines.append(say("plan.timed", n=made.job.gpus, share=share, precision=precision))
        if precision == "fp32" and made.target.has_bf16:
            lines.append(say("plan.slow"))
    else:
        lines.append(say("plan.untimed", gpu=made.target.name, precision=precision))
    return lines


def verification(report: BaseReport, say: Wording) -> Section:
    blocks: list[Table | str] = []
    for each in report.comparisons:
        if not each.measured:
            blocks.append(say("check.unmeasured"))
            continue
        changes = ", ".join(f"{key}={value}" for key, value in each.reduced.items())
        scope = "meta" if each.on_meta else "reduced" if each.reduced else "whole"
        blocks += [say(f"check.{scope}", device=each.job.workload.device, changes=changes)]
        blocks += [_compared(each, say)]
        if held := each.measured.get("memory.allocator_peak_bytes"):
            blocks.append(say(f"check.allocator_{each.job.workload.device}", size=in_bytes(held)))
    first = report.comparisons[0]
    is_whole = first.measured and not first.on_meta
    verdict = "differs" if not report.agrees else "agrees" if is_whole else "agrees_in_part"
    if report.agrees is not None:
        blocks.append(say(f"{'check' if first.traced is None else 'trace'}.{verdict}"))
    return Section("check", blocks)


def _compared(comparison: Comparison, say: Wording) -> Table:
    heading = ["", *(say(f"check.{column}") for column in ("predicted", "measured", "error"))]
    rows = [Row(heading, tone="heading")]
    for key, predicted, measured, agrees in comparison.rows():
        error = f"{predicted / max(1, measured) - 1:+.2%}"
        cells = (
            say(f"figures.{key.replace('.', '_')}"),
            f"{predicted:,}",
            f"{measured:,}",
            say("check.exact") if predicted == measured else error,
        )
        rows.append(Row(cells, tone="good" if agrees else "bad"))
    return rows
