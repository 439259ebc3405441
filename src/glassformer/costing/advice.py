"""What to change in a job that does not fit."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from glassformer.config.model import ModelConfig
from glassformer.config.workload import Precision, Workload
from glassformer.costing.fit import largest, largest_share, split
from glassformer.costing.job import Job, Sharding
from glassformer.costing.states import states_of
from glassformer.costing.timeline import timeline_of
from glassformer.errors import UserError

LORA_RANK = 16  # the rank that is suggested, which hardly changes the memory
_USEFUL_SEQ = 128  # a shorter context is suggested only when nothing else helps
_SWITCHES = (
    *("stack", "adam_kernel", "attention", "sharding", "precision", "optimizer", "lora_rank"),
    *("recompute", "seq", "source_seq", "batch", "accumulation"),
)


class Advice(NamedTuple):
    job: Job
    flags: tuple[str, ...]  # on the command line, beside the ones that were given
    peak: int


def cheapest_change(
    job: Job, budget: int, on_other_stack: Callable[[Job], Job | None] | None = None
) -> Advice | None:
    """The first of these to fit: free changes, slower steps, LoRA, our stack, a shorter context.

    After them comes all that is left, which our trainer may not run. So with None, nothing fits.
    """
    if change := _first_to_fit(job, ever_leaner(job), [_length(job)], budget):
        return change
    usual, other = list(ever_leaner(job)), on_other_stack and on_other_stack(job)
    stacks = [job]
    resorts: list[Job] = []
    if other:
        stacks.append(other)
        if other.is_trainable and other.stack == "glassformer":
            usual += ever_leaner(other)
        else:
            resorts += ever_leaner(other)
    resorts += _last_resorts(stacks)
    long, short = _ever_shorter(job)
    return (
        _first_to_fit(job, usual, long, budget)
        or _first_to_fit(job, resorts, long, budget)
        or _first_to_fit(job, usual + resorts, short, budget)
    )


def largest_micro_batch(
    config: ModelConfig,
    workload: Workload,
    budget: int,
    gpus: int = 1,
    sharding: Sharding = "ddp",
    has_bf16: bool = True,
) -> int:
    """How many of the batch's sequences our trainer can take at once within `budget` bytes."""
    job = Job(config, workload, gpus=gpus, sharding=sharding, has_bf16=has_bf16)
    if rows := largest_share(job, budget):
        return rows
    alone = split(job, 1)
    raise UserError(
        f"Even one sequence at a time needs {timeline_of(alone).peak / 1e9:,.2f} GB, and "
        f"{budget / 1e9:,.2f} GB is free. {_advice_for_train(alone, budget)}"
    )


def _advice_for_train(job: Job, budget: int) -> str:
    """In the flags of `train`, which has LoRA only for a model that is already trained."""
    change = _first_to_fit(job, ever_leaner(job), _ever_shorter(job)[0], budget)
    seq = largest(job, "seq", budget)
    round_seq = 2 ** seq.bit_length() // 2  # with some room, since free memory varies
    ways = f"--seq {round_seq}, or a smaller model" if seq else "a smaller model"
    if change is None:
        return f"Try {ways}."
    # To `train`, --seq is the length of both sides.
    flags = " ".join(_as_train_spells(flag) for flag in change.flags if "source" not in flag)
    if change.job.workload.lora_rank == job.workload.lora_rank:
        return f"Try {flags}, or {ways}."
    return f"Try {ways}. If you are fine-tuning with --from, it fits with {flags}."


def _as_train_spells(flag: str) -> str:
    name, _, value = flag.removeprefix("--").partition(" ")
    if name == "sharding":
        return f"--set parallelism={value.replace('zero3', 'fsdp')}"
    return f"--set {name}={value}" if name in ("attention", "precision") else flag


def _first_to_fit(
    given: Job, ways: Iterable[Job], lengths: list[int], budget: int
) -> Advice | None:
    """At the longest of these contexts at which any does."""

    def fits(job: Job) -> bool:
        return states_of(job).resident.net <= budget and timeline_of(job).peak <= budget

    if len(lengths) > 1:  # what fails at the shortest need not be tried at each
        ways = [way for way in ways if fits(split(_shortened(way, lengths[-1]), 1))]
    for seq in lengths:
        for way in (_shortened(way, seq) for way in ways):
            if fits(split(way, 1)):
                fitted = split(way, largest_share(way, budget))
                return Advice(fitted, _flags(given, fitted), timeline_of(fitted).peak)
    return None


def _ever_shorter(job: Job) -> tuple[list[int], list[int]]:
    """The longer side's length and its halves: those that are still of use, and the rest."""
    seq = _length(job)
    lengths = [seq >> n_halvings for n_halvings in range(seq.bit_length())]
    n_useful = max(1, sum(length >= _USEFUL_SEQ for length in lengths))
    return lengths[:n_useful], lengths[n_useful:]


def _length(job: Job) -> int:
    return max(job.workload.seq, job.workload.source_seq or 0)


def _shortened(job: Job, length: int) -> Job:
    seq, source_seq = job.workload.seq, job.workload.source_seq
    return job.but(seq=min(seq, length), source_seq=source_seq and min(source_seq, length))


def ever_leaner(given: Job, fixed: Collection[str] = ()) -> Iterator[Job]:
    """The ways to save memory, cheapest first, which `train` takes and `cost` advises.

    They keep to the job's own stack, to what the GPU has, and to the settings that are `fixed`.
    """

    def but(job: Job, **changes: object) -> Job:
        return job.but(**{name: value for name, value in changes.items() if name not in fixed})

    job = given if given.has_bf16 else but(given, precision="fp32")
    if job.is_hypothetical:
        job = _fully_sharded(job)
    yield job
    if job.adam == "foreach" and job.workload.optimizer == "adamw" and not job.workload.lora_rank:
        yield (job := replace(job, adam_kernel="fused"))
    if job.workload.attention == "explicit":
        yield (job := but(job, attention="fused"))
    if "sharding" not in fixed:
        for sharded in _ever_more_sharded(job):
            yield (job := sharded)
    narrow = but(job, precision="bf16") if job.has_bf16 else job
    if narrow.is_hypothetical:
        narrow = replace(narrow, sharding="ddp")
    yield from (but(job, recompute=True), narrow, but(narrow, recompute=True))
    if not 0 < (job.workload.lora_rank or 0) <= LORA_RANK:
        # Adapters are so small that AdamW's kernel hardly matters.
        for each in (job, narrow, but(narrow, recompute=True), but(job, recompute=True)):
            yield replace(but(each, lora_rank=LORA_RANK), adam_kernel=given.adam_kernel)


def _ever_more_sharded(job: Job) -> list[Job]:
    stages: tuple[Sharding, ...] = ("zero1", "zero2", "zero3")
    if job.gpus == 1 or job.zero_stage == 3:
        return []
    if job.stack == "transformers":
        return [replace(job, sharding=stage) for stage in stages[job.zero_stage :]]
    return [_fully_sharded(job)]


def _fully_sharded(job: Job) -> Job:
    """Our own trainer has stage 3 alone, and only over fp32 weights."""
    wide = job.but(precision="bf16-mixed") if job.workload.precision == "bf16" else job
    return replace(wide, sharding="zero3")


def _last_resorts(stacks: list[Job]) -> list[Job]:
    """Every sharding and precision with all the savings, and then with the least of everything."""
    savings = {"recompute": True, "attention": "fused", "lora_rank": LORA_RANK}
    least = savings | {"lora_rank": 1, "optimizer": "sgd", "batch": 1, "accumulation": 1}
    job = stacks[0]
    shardings: list[Sharding] = ["ddp", "zero3"] if job.gpus > 1 else [job.sharding]
    precisions: list[Precision] = ["bf16-mixed", "bf16"] if job.has_bf16 else ["fp32"]
    ways = [
        replace(each, sharding=sharding, workload=replace(each.workload, precision=precision))
        for each, sharding, precision in product(stacks, shardings, precisions)
    ]
    ways.sort(key=lambda way: way.obstacle is not None)
    return [way.but(**changes) for changes in (savings, least) for way in ways]


def _flags(before: Job, after: Job) -> tuple[str, ...]:
    old, new = (vars(job) | vars(job.workload) for job in (before, after))
    if before.is_deepspeed and not after.is_deepspeed and old["precision"] == "bf16":
        old["precision"] = None  # it may have been given as bf16-mixed, which is the same there
    return tuple(_flag(name, new[name]) for name in _SWITCHES if new[name] != old[name])


def _flag(name: str, value: object) -> str:
    option = "--lora" if name == "lora_rank" else f"--{name.replace('_', '-')}"
    return option if value is True else f"{option} {value}"
