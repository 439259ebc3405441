"""Two sections: how far a job could go on each GPU, and whether the formulas are right."""

from glassformer.costing.plan import CapacityPlan, Fit
from glassformer.costing.report import BaseReport, Comparison
from glassformer.costing.working import Equation
from glassformer.render.cost.answer import name_of
from glassformer.render.cost.wording import Wording, in_bytes, in_flops, in_gib
from glassformer.render.document.blocks import Block, Row, Section, Table


def plan(made: CapacityPlan, say: Wording) -> Section:
    columns = ["gpu", "fits", "memory"]
    if not made.is_traced:
        columns += ["batch", "seq"]
    if made.tokens:
        columns.append("time")
    table = [Row([say(f"plan.{column}") for column in columns], tone="heading")]
    blocks: list[Block] = [table + [_fit(fit, made, say) for fit in made.fits]]
    lacking = [fit.gpu.name for fit in made.fits if made.lacks_bf16(fit.gpu)]
    if lacking and not made.gpu:
        blocks.append(say("plan.no_bf16", gpus=say("setup.list").join(lacking)))
    return Section("plan", [*blocks, *(_timing(made, say) if made.flops else ())])


def _fit(fit: Fit, made: CapacityPlan, say: Wording) -> Row:
    verdict = say("plan.yes" if fit.fits else "plan.no")
    cells = [
        fit.gpu.name,
        say("plan.emulated", verdict=verdict) if made.lacks_bf16(fit.gpu) else verdict,
        in_gib(fit.gpu.bytes),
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


def _timing(made: CapacityPlan, say: Wording) -> list[str]:
    precision = made.job.workload.precision.removesuffix("-mixed")
    lines = [say("plan.work", tokens=made.tokens, flops=in_flops(made.flops or 0))]
    if any(fit.seconds for fit in made.fits):
        share = f"{100 * made.utilization:.3g}%"
        lines.append(say("plan.timed", n=made.job.gpus, share=share, precision=precision))
        if precision == "fp32" and made.target.has_bf16:
            lines.append(say("plan.slow"))
    else:
        lines.append(say("plan.untimed", gpu=name_of(made.target, say), precision=precision))
    return lines


def verification(report: BaseReport, say: Wording) -> Section:
    blocks: list[Block] = []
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
