"""A steady-state training step from start to end, and the moment at which it holds the most."""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from glassformer.costing.formula import sizes_of
from glassformer.costing.fsdp import Exchange
from glassformer.costing.job import Job
from glassformer.costing.states import states_of
from glassformer.costing.update import update_of
from glassformer.costing.walk.allocations import Allocation, Category, Phase, Spec, Stage
from glassformer.costing.walk.glassformer import GlassformerWalk
from glassformer.costing.walk.ops import BOOL, INDEX
from glassformer.costing.walk.transformers import TransformersWalk
from glassformer.costing.walk.with_kernels import KernelWalk

Tally = Counter[tuple[Category, Spec]]  # how many tensors of each kind and size


class Span(NamedTuple):
    phase: Phase
    place: str  # such as "decoder.blocks.3"
    stage: Stage
    start: int  # the bytes alive as it begins

    @property
    def peak(self) -> int:
        return self.start + self.stage.rise

    def path_of(self, module: str) -> str:
        return f"{self.place}.{module}" if ".blocks." in self.place else module


class Timeline:
    """With accumulation it shows the first micro-batch and the last, which is like all the rest."""

    def __init__(self, job: Job) -> None:
        states = states_of(job)
        self.job, self.sizes = job, sizes_of(job.config, job.workload)
        self.spans: list[Span] = []
        self._add("start", "", states.resident)
        self._add("start", "", self._batch())
        ours = KernelWalk if job.workload.runs_kernels else GlassformerWalk
        for adding in (False, True)[: job.workload.accumulation]:
            kind = ours if job.stack == "glassformer" else TransformersWalk
            walk = kind(job, states, adding)
            walk.walk()
            first = len(self.spans)
            forward = [(place.name, walk.forward_stages[place.stage]) for place in walk.places]
            backward = [(p.name, walk.backward_stages[p.stage]) for p in reversed(walk.places)]
            if job.is_fsdp:
                exchange = Exchange(states, walk.places, adding)
                forward, backward = [*exchange.forward(forward)], [*exchange.backward(backward)]
            for name, stage in forward:
                self._add("forward", name, stage)
            for name, stage in backward:
                self._add("backward", name, stage)
            self.micro_batch = self.spans[first:]
        self._add("update", "", update_of(states))
        self.peak_index = max(range(len(self.spans)), key=lambda index: self.spans[index].peak)
        self.peak = self.spans[self.peak_index].peak

    def _add(self, phase: Phase, place: str, stage: Stage) -> None:
        start = self.spans[-1].start + self.spans[-1].stage.net if self.spans else 0
        self.spans.append(Span(phase, place, stage, start))

    def _batch(self) -> Stage:
        specs = [Spec("B·T", "1", INDEX)] * (2 if self.job.stack == "glassformer" else 1)
        if self.job.config.has_encoder:
            specs += [Spec("B·S", "1", INDEX), Spec("B·S", "1", BOOL)]
        stage = Stage()
        for spec in specs:
            size = self.sizes[spec.rows] * spec.width
            stage.note(Allocation("batch", spec, size), self.job.workload.accumulation)
        return stage

    @property
    def peak_module(self) -> str:
        span = self.spans[self.peak_index]
        return span.path_of(span.stage.rise_at)

    @property
    def flops(self) -> int:
        once = sum(span.stage.flops for span in self.micro_batch)
        return self.job.workload.accumulation * once + self.spans[-1].stage.flops

    @property
    def repeated_flops(self) -> int:
        once = sum(span.stage.repeated_flops for span in self.micro_batch)
        return self.job.workload.accumulation * once

    def saved(self) -> Tally:
        """What autograd keeps from one forward pass, apart from the weights and the batch."""
        return tally_of((each, 1) for span in self.micro_batch for _, each in span.stage.saved)

    def saved_by_module(self) -> dict[str, int]:
        """A tensor that two modules keep counts for the first."""
        totals: Counter[str] = Counter()
        for span in self.micro_batch:
            for module, allocation in span.stage.saved:
                totals[span.path_of(module)] += allocation.size
        return dict(totals)

    def alive_at_peak(self) -> Tally:
        *before, last = (span.stage for span in self.spans[: self.peak_index + 1])
        tally = tally_of(last.events[: last.rise_after])
        repeats = Counter(map(id, before))
        for stage in {id(stage): stage for stage in before}.values():
            tally.update(tally_of((each, n * repeats[id(stage)]) for each, n in stage.events))
        return tally

    def bytes_by_kind(self, tally: Tally) -> Counter[Category]:
        totals: Counter[Category] = Counter()
        for (kind, spec), count in tally.items():
            totals[kind] += count * self.sizes[spec.formula] * spec.width
        return totals

    def levels(self) -> list[tuple[Span, Counter[Category]]]:
        """The bytes of each kind at the highest point of every span, and at its end."""
        changes: dict[int, list[Counter[Category]]] = {}
        alive: Counter[Category] = Counter()
        levels = []
        for span in self.spans:
            stage = span.stage
            if id(stage) not in changes:
                parts = stage.events[: stage.rise_after], stage.events[stage.rise_after :]
                changes[id(stage)] = [self.bytes_by_kind(tally_of(events)) for events in parts]
            for change in changes[id(stage)]:
                alive.update(change)
                levels.append((span, alive.copy()))
        return levels[3:]  # from the moment when all that outlasts the step is in place


timeline_of = lru_cache(maxsize=256)(Timeline)


def tally_of(events: Iterable[tuple[Allocation, int]]) -> Tally:
    tally: Tally = Counter()
    for allocation, count in events:
        tally[allocation.kind, allocation.spec] += count
    return tally
