"""What fits in a number of bytes: the largest batch or context, or the cheapest change."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import count
from typing import Literal, NamedTuple

from glassformer.config.model import MAX_SIZE, ModelConfig
from glassformer.config.workload import Workload
from glassformer.costing.job import Job, Sharding
from glassformer.costing.timeline import Timeline, timeline_of
from glassformer.errors import UserError

Axis = Literal["batch", "seq"]

LORA_RANK = 16  # the rank that is suggested, which hardly changes the memory


def peak_bytes(config: ModelConfig, workload: Workload) -> int:
    """The most tensor bytes that a step of our own trainer holds at one moment."""
    return timeline_of(Job(config, workload)).peak


def train_step_flops(config: ModelConfig, workload: Workload) -> int:
    """The FLOPs of the matrix products that a step of our own trainer runs."""
    return timeline_of(Job(config, workload)).flops


def largest_micro_batch(
    config: ModelConfig, workload: Workload, budget: int, gpus: int = 1, sharding: Sharding = "ddp"
) -> int:
    """How many of the batch's sequences our trainer can take at once within `budget` bytes."""
    job = Job(config, workload, gpus=gpus, sharding=sharding)
    if rows := _largest_share(job, budget):
        return rows
    alone = _split(job, 1)
    raise UserError(
        f"Even one sequence at a time needs {timeline_of(alone).peak / 1e9:,.2f} GB, and "
        f"{budget / 1e9:,.2f} GB is free. {_advice_for_train(alone, budget)}"
    )


def _advice_for_train(job: Job, budget: int) -> str:
    """In the flags of `train`, which has LoRA only for a model that is already trained."""
    change, seq = cheapest_change(job, budget), largest(job, "seq", budget)
    round_seq = 2 ** seq.bit_length() // 2  # with some room, since free memory varies
    ways = f"--seq {round_seq}, or a smaller model" if seq else "a smaller model"
    if change is None:
        return f"Try {ways}."
    flags = " ".join(map(_as_train_spells, change.flags))
    if change.job.workload.lora_rank == job.workload.lora_rank:
        return f"Try {flags}, or {ways}."
    return f"Try {ways}. If you are fine-tuning with --from, it fits with {flags}."


def _as_train_spells(flag: str) -> str:
    name, _, value = flag.removeprefix("--").partition(" ")
    if name == "sharding":
        return f"--set parallelism={value.replace('zero3', 'fsdp')}"
    return f"--set {name}={value}" if name in ("attention", "precision") else flag


def largest(job: Job, axis: Axis, budget: int) -> int:
    """The largest batch or context within a budget, or zero."""
    most = MAX_SIZE if axis == "batch" else job.config.context
    return _search(
        lambda size: job.but(**{axis: size}), axis, getattr(job.workload, axis), most, budget
    )


def largest_for_each(job: Job, axis: Axis, budgets: Iterable[int]) -> dict[int, int]:
    """Between two budgets whose peaks lie on one curve, that curve answers without a walk."""
    ordered = sorted(set(budgets))
    found = {budget: largest(job, axis, budget) for budget in (ordered[0], ordered[-1])}
    (low, high), between = (found[ordered[0]], found[ordered[-1]]), ordered[1:-1]
    if low == high or not between:
        return found | dict.fromkeys(between, low)
    if low:
        first, last = (timeline_of(job.but(**{axis: size})) for size in (low, high))
        growth = _growth(first, axis)
        if abs(growth(high) - last.peak) < 1:
            sizes = range(1, high + 1)
            return found | {each: bisect_right(sizes, float(each), key=growth) for each in between}
    middle = len(ordered) // 2
    halves = (
        largest_for_each(job, axis, half) for half in (ordered[: middle + 1], ordered[middle:])
    )
    return {budget: size for half in halves for budget, size in half.items()}


def _search(job_at: Callable[[int], Job], axis: Axis, size: int, most: int, budget: int) -> int:
    """What is alive at one size's peak is a polynomial in that size, whose root is the next try."""
    low, high = 0, most + 1  # the largest that is known to fit, and the smallest known not to
    for n_tries in count():
        timeline = timeline_of(job_at(size))
        low, high = (size, high) if timeline.peak <= budget else (low, size)
        guess = bisect_right(range(1, most + 1), float(budget), key=_growth(timeline, axis))
        if high - low == 1 or guess == size == low:
            break
        size = min(max(guess, low + 1), high - 1) if n_tries < 8 else (low + high) // 2
    return low


@lru_cache(maxsize=16)
def _growth(timeline: Timeline, axis: Axis) -> Callable[[int], float]:
    workload, by_power = timeline.job.workload, Counter[int]()
    symbols = {"B"} if axis == "batch" else {"T", "Tk"} if workload.source_seq else {"T", "Tk", "S"}
    for (_, spec), n_tensors in timeline.alive_at_peak().items():
        if n_tensors:
            power = sum(symbol in symbols for symbol in spec.formula.split("·"))
            by_power[power] += n_tensors * spec.width * timeline.sizes[spec.formula]
    now = getattr(workload, axis)
    return lambda size: sum(held * (size / now) ** power for power, held in by_power.items())


class Change(NamedTuple):
    job: Job
    flags: tuple[str, ...]  # on the command line, beside the ones that were given
    peak: int


def cheapest_change(job: Job, budget: int) -> Change | None:
    """The first of these to fit: free changes, slower steps, and last, a different training."""
    for changed in _ever_leaner(job):
        if timeline_of(_split(changed, 1)).peak <= budget:
            fitted = _split(changed, _largest_share(changed, budget))
            return Change(fitted, _flags(job, fitted), timeline_of(fitted).peak)
    return None


def _ever_leaner(job: Job) -> Iterator[Job]:
    given = job
    yield job
    if job.adam == "foreach" and job.workload.optimizer == "adamw" and not job.workload.lora_rank:
        yield (job := replace(job, adam_kernel="fused"))
    if job.workload.attention == "explicit":
        yield (job := job.but(attention="fused"))
    for sharded in _ever_more_sharded(job):
        yield (job := sharded)
    narrow = job.but(precision="bf16")
    if narrow.is_hypothetical and not given.is_hypothetical:
        narrow = replace(narrow, sharding="ddp")
    yield from (job.but(recompute=True), narrow, narrow.but(recompute=True))
    if not job.workload.lora_rank:  # adapters are so small that AdamW's kernel hardly matters
        for each in (job, narrow, narrow.but(recompute=True), job.but(recompute=True)):
            yield replace(each.but(lora_rank=LORA_RANK), adam_kernel=given.adam_kernel)


def _ever_more_sharded(job: Job) -> list[Job]:
    """Our own trainer has stage 3 alone, and only over fp32 weights."""
    stages: tuple[Sharding, ...] = ("zero1", "zero2", "zero3")
    if job.gpus == 1 or job.zero_stage == 3:
        return []
    if job.stack == "transformers":
        return [replace(job, sharding=stage) for stage in stages[job.zero_stage :]]
    wide = job.but(precision="bf16-mixed") if job.workload.precision == "bf16" else job
    return [replace(wide, sharding="zero3")]


def _split(job: Job, rows: int) -> Job:
    """The same sequences in a step, `rows` at a time."""
    batch, accumulation = job.workload.batch, job.workload.accumulation
    return job.but(batch=rows, accumulation=min(MAX_SIZE, accumulation * -(-batch // rows)))


def _largest_share(job: Job, budget: int) -> int:
    batch = job.workload.batch
    return _search(partial(_split, job), "batch", batch, batch, budget)


def _flags(before: Job, after: Job) -> tuple[str, ...]:
    old, new = (vars(job) | vars(job.workload) for job in (before, after))
    names = ("adam_kernel", "attention", "sharding", "precision", "lora_rank", "recompute")
    changed = [name for name in (*names, "batch", "accumulation") if new[name] != old[name]]
    return tuple(_flag(name, new[name]) for name in changed)


def _flag(name: str, value: object) -> str:
    option = "--lora" if name == "lora_rank" else f"--{name.replace('_', '-')}"
    return option if value is True else f"{option} {value}"
