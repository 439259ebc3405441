"""The quickest way to run a step that fits into the machine's memory."""

import math
from bisect import bisect_right
from dataclasses import replace

from glassformer.config.model import ModelConfig
from glassformer.config.workload import Parallelism, Workload
from glassformer.costing.advice import ever_leaner, largest_micro_batch
from glassformer.costing.fit import largest_share, split
from glassformer.costing.job import Job
from glassformer.edits.cores import switch_cores
from glassformer.edits.departures import departures
from glassformer.errors import UserError
from glassformer.model.transformer import Transformer
from glassformer.phrases import Phrase
from glassformer.training import trials
from glassformer.training.events import Listener, Note
from glassformer.training.machine import Machine
from glassformer.training.recipe import Overrides

# For a rough estimate: a weight's own bytes, its gradient's and two moments', with room for a
# copy, and the multiple of what autograd saves that the backward pass is allowed.
_BYTES_PER_WEIGHT, _HEADROOM = 20, 2


def fit_step(
    config: ModelConfig,
    whole: Workload,
    machine: Machine,
    overrides: Overrides,
    may_shard: bool = True,
) -> tuple[Workload, Parallelism]:
    """`whole` is one process's part of a step. It comes back as micro-batches that fit."""
    budget = machine.memory_bytes
    if whole.quantize and "recompute" not in overrides:
        whole = replace(whole, recompute=True)  # or the activations would outweigh what is saved
    for job in _ways(config, whole, machine, overrides, may_shard):
        if rows := largest_share(job, budget):
            break
    else:  # this refuses, and says what to change
        rows = largest_micro_batch(
            config, job.workload, budget, job.gpus, job.sharding, job.has_bf16
        )
    return _in_parts(job, rows, whole), "fsdp" if job.sharding == "zero3" else "ddp"


def fit_changed_step(
    model: Transformer, whole: Workload, machine: Machine, overrides: Overrides, listen: Listener
) -> Workload:
    """No formula describes this model. It is traced, unless a rough estimate leaves no doubt."""
    ways, budget = _ways(model.config, whole, machine, overrides, False), machine.memory_bytes
    first, changed = ways[0], departures(model)
    switch_cores(model, first.workload.attention, changed)
    room = budget - _BYTES_PER_WEIGHT * sum(p.numel() for p in model.parameters())
    roughly = room // max(1, _HEADROOM * trials.saved_bytes(model, whole.seq))
    if roughly >= first.workload.batch:
        return _in_parts(first, first.workload.batch, whole)
    for job in ways:
        if job.workload.recompute and not whole.recompute and not trials.can_recompute(model):
            continue
        if (least := _traced_peak(model, job, 1)) is None:
            text = Phrase(
                "Memory is only estimated, since the model cannot be traced: {changed}. "
                "If it runs out, raise --set accumulation, or give --recompute.",
                changed=changed,
            )
            listen(Note(text))
            return _in_parts(first, max(1, roughly), whole)
        if least <= budget:
            return _in_parts(job, _largest_traced_share(model, job, budget), whole)
    raise UserError(
        "By a trace of the changed model, even one sequence at a time needs {needed:,.2f} GB, and "
        "{free:,.2f} GB is free. Try a shorter --seq, or a smaller model.",
        needed=(least or 0) / 1e9,
        free=budget / 1e9,
    )


def _ways(
    config: ModelConfig, whole: Workload, machine: Machine, overrides: Overrides, may_shard: bool
) -> list[Job]:
    """The steps of `cost`'s advice that keep to the user's choices, and to what is learned."""
    fixed = set(overrides.of(Workload))
    if (
        not may_shard
        or overrides.parallelism
        or whole.quantize
        or whole.optimizer == "adamw-8bit"
        or ("precision" in overrides and whole.precision == "bf16")
    ):
        fixed.add("sharding")
    job = Job(
        config,
        replace(whole, batch=math.ceil(whole.batch / whole.accumulation)),
        gpus=machine.processes,
        sharding="zero3" if overrides.parallelism == "fsdp" else "ddp",
        has_bf16=machine.has_bf16,
    )
    return list(dict.fromkeys(ever_leaner(job, fixed)))


def _in_parts(job: Job, rows: int, whole: Workload) -> Workload:
    return replace(job.workload, batch=rows, accumulation=math.ceil(whole.batch / rows))


def _traced_peak(model: Transformer, job: Job, rows: int) -> int | None:
    from glassformer.verify.trace import peak_bytes  # slow to import, and few runs need it

    return peak_bytes(model, split(job, rows).workload, job.gpus, job.has_bf16)


def _largest_traced_share(model: Transformer, job: Job, budget: int) -> int:
    def peak(rows: int) -> int:
        return _traced_peak(model, job, rows) or budget + 1

    most = job.workload.batch
    return most if peak(most) <= budget else 1 + bisect_right(range(2, most), budget, key=peak)
