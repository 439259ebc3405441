"""Where a job fits, what would make it fit, and how long it would take."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple, get_args

from glassformer.costing.advice import Advice, cheapest_change
from glassformer.costing.architecture import Architecture
from glassformer.costing.fit import Axis, largest_for_each
from glassformer.costing.hardware import CONTEXT_BYTES, GPU, GPUS, allocator_allowance
from glassformer.costing.job import Job
from glassformer.costing.timeline import timeline_of

_USUAL_GPU = next(gpu for gpu in GPUS if gpu.name == "RTX-4090")


class Fit(NamedTuple):
    gpu: GPU
    fits: bool
    # A trace knows one size alone, so it leaves these two unknown.
    largest_batch: int | None  # at the job's context; zero if even one sequence is too much
    largest_context: int | None  # at the job's batch
    seconds: float | None  # for the tokens asked about, if the GPU's speed is known


def on_gpu(job: Job, gpu: GPU | None) -> Job:
    return replace(job.but(device="cuda"), has_bf16=(gpu or _USUAL_GPU).has_bf16)


class CapacityPlan:
    """It assumes CUDA's kernels, whichever device the rest of the report is for.

    With the `traced` figures of the job `on_gpu`, it uses no formula and so gives no advice.
    """

    def __init__(
        self,
        job: Job,
        gpu: GPU | None,
        tokens: int | None,
        utilization: float,
        architecture: Architecture | None = None,
        traced: Mapping[str, int] | None = None,
    ) -> None:
        # With no GPU named, advice is for a common one that the job does not fit.
        self.target = gpu or _USUAL_GPU
        self.job = job = on_gpu(job, gpu)
        self.tokens, self.utilization, self.is_traced = tokens, utilization, bool(traced)
        self.tensor_bytes = traced["memory.peak_bytes"] if traced else timeline_of(job).peak
        step_flops = traced["flops.train_step"] if traced else timeline_of(job).flops
        self.allocator_bytes = allocator_allowance(self.tensor_bytes)
        self.context_bytes = CONTEXT_BYTES
        self.needed_bytes = self.tensor_bytes + self.allocator_bytes + self.context_bytes
        self.flops = tokens and step_flops * tokens // job.workload.step_tokens
        runs = groupby([gpu] if gpu else GPUS, self._job_on)
        self.fits = [fit for alike, gpus in runs for fit in self._fits(alike, list(gpus))]
        self.fits_target = self.tensor_bytes <= self.target.tensor_budget
        self.change: Advice | None = None
        if not (self.fits_target or traced):
            other = architecture.on_other_stack if architecture else None
            self.change = cheapest_change(job, self.target.tensor_budget, other)

    @property
    def without_bf16(self) -> list[GPU]:
        """The GPUs that lack the precision that was asked for."""
        is_narrow = self.job.workload.precision != "fp32"
        return [fit.gpu for fit in self.fits if is_narrow and not fit.gpu.has_bf16]

    def _job_on(self, gpu: GPU) -> Job:
        workload = self.job.workload
        uses_bf16 = workload.precision != "fp32" or workload.optimizer == "muon"
        return replace(self.job, has_bf16=gpu.has_bf16) if uses_bf16 else self.job

    def _fits(self, job: Job, gpus: list[GPU]) -> Iterator[Fit]:
        if self.is_traced:
            for gpu in gpus if job == self.job else ():  # the others would run other kernels
                fits = self.tensor_bytes <= gpu.tensor_budget
                yield Fit(gpu, fits, None, None, self._seconds(gpu))
            return
        budgets = [gpu.tensor_budget for gpu in gpus]
        batches, contexts = (largest_for_each(job, axis, budgets) for axis in get_args(Axis))
        for gpu, budget in zip(gpus, budgets, strict=True):
            fits = timeline_of(job).peak <= budget
            yield Fit(gpu, fits, batches[budget], contexts[budget], self._seconds(gpu))

    def _seconds(self, gpu: GPU) -> float | None:
        rate = gpu.peak_flops(self.job.workload.precision)
        if not (self.flops and rate):
            return None
        return self.flops / (self.job.gpus * rate * self.utilization)
