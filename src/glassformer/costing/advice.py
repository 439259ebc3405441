"""What to change in a job that does not fit."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from glassformer.config.model import ModelConfig
from glassformer.config.workload import Workload
from glassformer.costing.commands import flags, settings_of, train_flags
from glassformer.costing.fit import largest, largest_share, split
from glassformer.costing.job import Job, Sharding
from glassformer.costing.states import states_of
from glassformer.costing.timeline import timeline_of
from glassformer.errors import UserError

LORA_RANK = 16  # the rank that is suggested, which hardly changes the memory
_USEFUL_SEQ = 128  # a shorter context is suggested only when nothing else helps
_GPU_COUNTS = [2**power for power in range(1, 11)]
_SHAPE_A_PASS = ("precision", "lora_rank", "quantize", "seq", "source_seq")

Ways = Callable[[Job], Iterable[Job]]


class Peaks(NamedTuple):
    """Where a job's memory is found out: in the formulas, or by tracing it."""

    least: Callable[[Job], int]  # a lower bound, which is quick
    peak: Callable[[Job], int | None]  # None if the job cannot be run
    # How many of the batch's sequences fit at once, given that one does.
    share: Callable[[Job, int], int] = lambda job, budget: 1


FORMULAS = Peaks(
    lambda job: states_of(job).total_bytes, lambda job: timeline_of(job).peak, largest_share
)


class Advice(NamedTuple):
    job: Job
    changes: dict[str, Any]  # from the job that was given, by the names of its settings
    peak: int

    @property
    def flags(self) -> tuple[str, ...]:
        """On the command line, after the ones that were given."""
        return tuple(flags({name: value or "none" for name, value in self.changes.items()}))


class Adviser:
    """Searches for a job that is like the given one, and fits in `budget` bytes."""

    def __init__(self, given: Job, budget: int, peaks: Peaks = FORMULAS) -> None:
        self.given, self.budget, self.peaks = given, budget, peaks
        length = max(given.workload.seq, given.workload.source_seq or 0)
        self.lengths = [length >> n_halvings for n_halvings in range(length.bit_length())]
        self.useful_lengths = [length, *(n for n in self.lengths[1:] if n >= _USEFUL_SEQ)]

    def cheapest_change(self, on_our_stack: Job | None = None) -> Advice | None:
        """The first of these to fit: `every_way`, our stack, a shorter context, more GPUs."""
        jobs = [self.given, *([on_our_stack] if on_our_stack else [])]
        ways = [way for job in jobs for way in every_way(job)]
        return (
            self.first_to_fit(ways, self.useful_lengths)
            or self._on_fewest_gpus(every_way, self.lengths[:1])
            or self._on_fewest_gpus(every_way, self.useful_lengths)
            or self.first_to_fit(ways, self.lengths[len(self.useful_lengths) :])
        )

    def on_more_gpus(self) -> Advice | None:
        """The same weights learn from the same sequences, with the same optimizer."""
        return self._on_fewest_gpus(_with_narrower_types, self.lengths[:1])

    def first_to_fit(self, ways: Iterable[Job], lengths: list[int]) -> Advice | None:
        """The first of the ways, at the longest of these contexts at which any fits."""
        hopeful = [
            way
            for way in dict.fromkeys(ways)
            if lengths and self._least(_shortened(way, lengths[-1])) <= self.budget
        ]
        for way in (_shortened(way, length) for length in lengths for way in hopeful):
            if self._fits(way):
                # Only a divisor of the batch keeps the number of sequences in a step.
                sizes = range(self.peaks.share(way, self.budget), 0, -1)
                fitted = split(way, next((n for n in sizes if way.workload.batch % n == 0), 1))
                return Advice(fitted, _changes(self.given, fitted), self.peaks.peak(fitted) or 0)
        return None

    def _least(self, job: Job) -> int:
        return self.peaks.least(split(job, 1))

    def _fits(self, job: Job) -> bool:
        """Whether it does with one sequence at a time."""
        # A trace takes seconds, so another type or length is traced only with recomputation.
        old, new = vars(self.given.workload), vars(job.workload)
        is_new_pass = any(old[name] != new[name] for name in _SHAPE_A_PASS)
        if self.peaks is not FORMULAS and is_new_pass and not job.workload.recompute:
            return False
        peak = self._least(job) <= self.budget and self.peaks.peak(split(job, 1))
        return bool(peak and peak <= self.budget)

    def _on_fewest_gpus(self, ways_of: Ways, lengths: list[int]) -> Advice | None:
        """They shard the model's states, so those must not be quantized."""
        optimizer = self.given.workload.optimizer.removesuffix("-8bit")
        job = self.given.but(quantize=None, optimizer=optimizer)
        counts = [count for count in _GPU_COUNTS if count >= job.gpus]
        if job.workload.device != "cuda" or not counts:
            return None
        # The last of the ways that shard everything and recompute is the leanest.
        ways = ways_of(replace(job, gpus=counts[-1]))
        *_, leanest = (way for way in ways if way.zero_stage == 3 and way.workload.recompute)
        if not self._fits(leanest := _shortened(leanest, lengths[-1])):
            return None
        fewest = next(count for count in counts if self._fits(replace(leanest, gpus=count)))
        return self.first_to_fit(ways_of(replace(job, gpus=fewest)), lengths)


def ever_leaner(given: Job, fixed: Collection[str] = ()) -> Iterator[Job]:
    """The ways to save memory that change no result, cheapest first. `train` takes them unasked.

    They keep to the job's own stack, and to the settings that are `fixed`.
    """

    def but(job: Job, **changes: object) -> Job:
        return job.but(**{name: value for name, value in changes.items() if name not in fixed})

    yield (job := _fully_sharded(given) if given.is_hypothetical else given)
    if job.adam == "foreach" and job.workload.optimizer == "adamw" and not job.workload.lora_rank:
        yield (job := replace(job, adam_kernel="fused"))
    if job.workload.attention == "explicit":
        yield (job := but(job, attention="fused"))
    if "sharding" not in fixed:
        for sharded in _ever_more_sharded(job):
            yield (job := sharded)
    yield but(job, recompute=True)


def every_way(given: Job) -> Iterator[Job]:
    """After the free ways come 16 bits, AdamW in 8, LoRA, and LoRA over weights in 4 bits."""
    plain = list(_with_narrower_types(given))
    yield from plain
    workload = given.workload
    # The last of each precision and sharding has every free saving.
    bases = {(w.workload.precision, w.workload.recompute): w for w in plain}.values()
    if workload.optimizer == "adamw" and not workload.lora_rank:
        yield from (_unsharded(way).but(optimizer="adamw-8bit") for way in bases)
    rank = min(workload.lora_rank or LORA_RANK, LORA_RANK)
    # Adapters are so small that AdamW's kernel hardly matters.
    adapted = [replace(way.but(lora_rank=rank), adam_kernel=given.adam_kernel) for way in bases]
    yield from sorted(adapted, key=lambda way: way.workload.recompute)
    yield from (_unsharded(way).but(quantize="nf4") for way in adapted[-2:])


def _with_narrower_types(given: Job) -> Iterator[Job]:
    """`ever_leaner`, and then the same in the 16 bits that the device has."""
    narrow = "bf16" if given.has_bf16 else "fp16-mixed" if given.workload.device == "cuda" else None
    if given.workload.precision.startswith("bf16") and not given.has_bf16:
        given = given.but(precision=narrow or "fp32")
    *first, last = ever_leaner(given)
    yield from (*first, last)
    for precision in ("bf16-mixed", "bf16") if last.is_fsdp and given.has_bf16 else (narrow,):
        for way in (first[-1], last) if precision else ():
            narrower = way.but(precision=precision)
            yield _unsharded(narrower) if narrower.is_hypothetical else narrower


def _ever_more_sharded(job: Job) -> list[Job]:
    stages: tuple[Sharding, ...] = ("zero1", "zero2", "zero3")
    if job.gpus == 1 or job.zero_stage == 3 or job.is_quantized:
        return []
    if job.stack == "transformers":
        return [replace(job, sharding=stage) for stage in stages[job.zero_stage :]]
    return [_fully_sharded(job)]


def _unsharded(job: Job) -> Job:
    return replace(job, sharding="ddp") if job.gpus > 1 else job


def _fully_sharded(job: Job) -> Job:
    """Our own trainer has stage 3 alone, and only over fp32 weights."""
    wide = job.but(precision="bf16-mixed") if job.workload.precision == "bf16" else job
    return replace(wide, sharding="zero3")


def _shortened(job: Job, length: int) -> Job:
    seq, source_seq = job.workload.seq, job.workload.source_seq
    return job.but(seq=min(seq, length), source_seq=source_seq and min(source_seq, length))


def _changes(before: Job, after: Job) -> dict[str, Any]:
    old, new = settings_of(before), settings_of(after)
    if before.is_deepspeed and not after.is_deepspeed and old["precision"] == "bf16":
        old["precision"] = None  # it may have been given as bf16-mixed, which is the same there
    return {name: value for name, value in new.items() if value != old[name]}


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
    adviser = Adviser(job, budget)
    change = adviser.first_to_fit(every_way(job), adviser.useful_lengths)
    seq = largest(job, "seq", budget)
    round_seq = 2 ** seq.bit_length() // 2  # with some room, since free memory varies
    ways = f"--seq {round_seq}, or a smaller model" if seq else "a smaller model"
    if change is None:
        return f"Try {ways}."
    spelled = " ".join(train_flags(change.changes))
    if change.job.workload.lora_rank and not job.workload.lora_rank:
        return f"Try {ways}. If you are fine-tuning with --from, it fits with {spelled}."
    return f"Try {spelled}, or {ways}."
