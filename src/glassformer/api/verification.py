"""`cost --verify`: run as much of a job as this machine can, and set it beside the formulas."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch

from glassformer.costing.architecture import Architecture
from glassformer.costing.figures import predict
from glassformer.costing.job import Job
from glassformer.costing.report import Comparison, Figures
from glassformer.errors import UserError
from glassformer.families.describe import text_model
from glassformer.model.devices import default_fp32, free_bytes, is_emulated, pick_device
from glassformer.verify.harnesses import Harness, OwnHarness, TransformersHarness
from glassformer.verify.measure import count_parameters, measure, measure_inference

_MOST_FLOPS = {"cpu": 5e12, "cuda": 2e15}  # of one step, so that a check takes about a minute
_EMULATED = 100  # times slower
# A job is cut down to each of these in turn, until it can be run.
_LIMITS: tuple[dict[str, int], ...] = (
    {},
    {"n_layers": 2, "n_encoder_layers": 2, "accumulation": 2},
    {"batch": 1, "seq": 512, "source_seq": 512},
    {"vocab_size": 4096},
    {"n_layers": 1, "n_encoder_layers": 1, "seq": 64, "source_seq": 64},
)


class Reduction(NamedTuple):
    """A smaller job, for a machine that cannot run the one that was given."""

    architecture: Architecture
    job: Job
    device: torch.device
    cuts: Mapping[str, int]  # of the model's sizes and the workload's
    changes: Mapping[str, int | str]  # those, and any of the devices


def compare(architecture: Architecture, job: Job, device_name: str) -> tuple[Comparison, ...]:
    """The job as it is. If that cannot be run here: its shapes alone, and then a job that can."""
    device = present(device_name)
    with torch.random.fork_rng(devices=[]), default_fp32():
        if device and job.gpus == 1 and can_run(predict(job), job, device):
            return (Comparison(job, _measure(architecture, job, device)),)
        shapes = Comparison(job, _measure_shapes(architecture, job), on_meta=True)
        for each in ever_smaller(architecture, job, device):
            if can_run(predict(each.job), each.job, each.device):
                measured = _measure(each.architecture, each.job, each.device)
                return shapes, Comparison(each.job, measured, reduced=each.changes)
        return (shapes,)


def present(name: str) -> torch.device | None:
    """None for a device that is absent, or whose allocator cannot be followed."""
    with suppress(UserError):
        device = pick_device(name)
        return device if device.type in _MOST_FLOPS else None
    return None


def can_run(figures: Figures, job: Job, device: torch.device) -> bool:
    """Whether a job with these figures fits here, and is over soon."""
    workload = job.workload
    logits = 4 * workload.batch * workload.seq * job.config.vocab_size
    needed = max(figures["memory.peak_bytes"], 16 * figures["parameters"] // 3 + 2 * logits)
    slowdown = _EMULATED if is_emulated(workload.precision, device) else 1
    is_quick = figures["flops.train_step"] * slowdown <= _MOST_FLOPS[device.type]
    return is_quick and 1.2 * needed <= free_bytes(device)


def ever_smaller(
    architecture: Architecture, job: Job, device: torch.device | None
) -> Iterator[Reduction]:
    """Each is on one device, which is the CPU if the job's own is absent."""
    moved: dict[str, int | str] = {"gpus": 1} if job.gpus > 1 else {}
    if device is None:
        device, job, moved["device"] = torch.device("cpu"), job.but(device="cpu"), "cpu"
    of_model, of_step = vars(job.config), vars(job.workload)
    cuts: dict[str, int] = {}
    for limits in _LIMITS:
        cuts = cuts | {k: n for k, n in limits.items() if ((of_model | of_step)[k] or 0) > n}
        smaller = architecture.with_changes({key: cuts[key] for key in cuts if key in of_model})
        workload = job.but(**{key: cuts[key] for key in cuts if key in of_step}).workload
        if workload.seq <= smaller.config.context:
            config = smaller.job(workload, job.stack).config
            lighter = replace(job, config=config, workload=workload, gpus=1)
            yield Reduction(smaller, lighter, device, cuts, moved | cuts)


def _harness(architecture: Architecture, job: Job, device: torch.device) -> Harness:
    if job.stack == "glassformer":
        return OwnHarness(job.config, job.workload, device)
    return TransformersHarness(
        text_model(architecture.values or {}), job.workload, device, job.adam_kernel
    )


def _measure(architecture: Architecture, job: Job, device: torch.device) -> dict[str, int]:
    return measure(_harness(architecture, job, device), job.workload, device)


def _measure_shapes(architecture: Architecture, job: Job) -> dict[str, int]:
    harness = _harness(architecture, job, torch.device("meta"))
    figures = count_parameters(harness.model)
    with suppress(RuntimeError):  # some of transformers' code needs values, which these lack
        figures |= measure_inference(harness, job.workload)
    return figures
