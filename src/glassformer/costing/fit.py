"""What fits in a number of bytes: the largest batch or context."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from itertools import count
from typing import Literal

from glassformer.config.fields import MAX_SIZE
from glassformer.config.model import ModelConfig
from glassformer.config.workload import Workload
from glassformer.costing.job import Job
from glassformer.costing.timeline import Timeline, timeline_of

Axis = Literal["batch", "seq"]


def train_step_flops(config: ModelConfig, workload: Workload) -> int:
    """The FLOPs of the matrix products that a step of our own trainer runs."""
    return timeline_of(Job(config, workload)).flops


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


def split(job: Job, rows: int) -> Job:
    """The same sequences in a step, `rows` at a time."""
    batch, accumulation = job.workload.batch, job.workload.accumulation
    return job.but(batch=rows, accumulation=min(MAX_SIZE, accumulation * -(-batch // rows)))


def largest_share(job: Job, budget: int) -> int:
    """How many of the batch's sequences fit at once, or zero."""
    batch = job.workload.batch
    return _search(partial(split, job), "batch", batch, batch, budget)
