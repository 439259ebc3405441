"""Trace a job, and hold it against a real step, whichever kind of model it is for."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch

from glassformer.api.verification import can_run, ever_smaller, present
from glassformer.costing.architecture import Architecture
from glassformer.costing.job import Job
from glassformer.costing.report import Comparison, Figures
from glassformer.costing.traced import Level
from glassformer.edits.apply import blaming
from glassformer.errors import UserError
from glassformer.model.devices import default_fp32
from glassformer.verify.harnesses import Harness
from glassformer.verify.measure import count_parameters, measure, measure_training
from glassformer.verify.trace import undisturbed


class Traced(NamedTuple):
    """With no levels, the step could not be traced, and only the parameters are known."""

    figures: Figures
    levels: Sequence[Level] = ()
    flops_by_component: Mapping[str, int] = {}
    obstacle: str | None = None  # where tensors without data would not do
    varies: bool = False  # sizes depend on values, so that no two steps need be alike


class Subject(Protocol):
    def describe(self) -> dict[str, Any]:
        """Those fields of a `TracedReport` that are the same for every job."""

    def trace(self, job: Job, reads_prompt: bool = True) -> Traced: ...

    def least_bytes(self, job: Job) -> int:
        """What the job holds at the least, found without a trace."""

    def cut_down(self, cuts: Mapping[str, int], job: Job, device: torch.device) -> "Subject | None":
        """The smaller model of `job`, or None if even that is plainly too much for the device."""

    def harness(self, job: Job, device: torch.device) -> Harness:
        """With data."""


def trace_job(
    subject: Subject, job: Job, on_gpu: Job | None, verify_on: str | None
) -> dict[str, Any]:
    """The fields of a `TracedReport`. `on_gpu` is the job that its plan is for."""

    @cache
    def peak_of(other: Job) -> int | None:
        with suppress(UserError), undisturbed():
            return subject.trace(other, reads_prompt=False).figures.get("memory.peak_bytes")
        return None

    with undisturbed():
        traced = for_gpu = subject.trace(job)
        if on_gpu and on_gpu != job and traced.levels:
            for_gpu = subject.trace(on_gpu, reads_prompt=False)
        comparisons = tuple(_compare(subject, job, traced, verify_on)) if verify_on else ()
    return subject.describe() | {
        "figures": traced.figures,
        "levels": traced.levels,
        "flops_by_component": traced.flops_by_component,
        "obstacle": traced.obstacle,
        "gpu_figures": for_gpu.figures,
        "gpu_at_peak": max((alive for *_, alive in for_gpu.levels), key=Counter.total, default={}),
        "comparisons": comparisons,
        "peak_of": peak_of,
        "least_of": subject.least_bytes,
    }


def _compare(subject: Subject, job: Job, traced: Traced, device_name: str) -> Iterator[Comparison]:
    """The job as it is. If that cannot be run here, a smaller one, which is traced anew."""
    device = present(device_name)
    if device and job.gpus == 1 and traced.levels and can_run(traced.figures, job, device):
        yield _beside_real_step(subject, job, traced, device)
        return
    yield Comparison(job, {}, traced=traced.figures)
    for each in ever_smaller(Architecture.of(job.config), job, device):
        # An edit or a family may well fail with fewer layers, and then there is none to run.
        with suppress(UserError):
            if (smaller := subject.cut_down(each.cuts, each.job, each.device)) is None:
                continue
            again = smaller.trace(each.job)
            if again.levels and can_run(again.figures, each.job, each.device):
                comparison = _beside_real_step(smaller, each.job, again, each.device)
                yield comparison._replace(reduced=each.changes)
                return


def _beside_real_step(
    subject: Subject, job: Job, traced: Traced, device: torch.device
) -> Comparison:
    with blaming("The real step failed"), default_fp32():
        harness = subject.harness(job, device)
        if "memory.kv_cache_bytes" in traced.figures:
            measured = measure(harness, job.workload, device)
        else:
            measured = count_parameters(harness.model) | measure_training(harness, device)
    return Comparison(job, measured, traced=traced.figures, varies=traced.varies)
