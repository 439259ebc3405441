"""The quickest way to run a step that fits into the machine's memory."""

import math
from collections.abc import Iterator
from dataclasses import replace

from glassformer.config.fields import convert
from glassformer.config.model import ModelConfig
from glassformer.config.workload import Parallelism, Workload
from glassformer.costing.advice import largest_micro_batch
from glassformer.costing.job import Sharding
from glassformer.errors import UserError
from glassformer.training.machine import Machine
from glassformer.training.recipe import Recipe, Wishes


def fit_step(
    config: ModelConfig, whole: Workload, machine: Machine, wishes: Wishes
) -> tuple[Workload, Parallelism]:
    """`whole` is one process's part of a step. It comes back as micro-batches that fit."""
    *ways, last = _ever_leaner(whole, machine, wishes)
    for workload, parallelism in ways:
        try:
            return _split(config, workload, parallelism, machine), parallelism
        except UserError:
            continue
    return _split(config, *last, machine), last[1]


def _ever_leaner(
    whole: Workload, machine: Machine, wishes: Wishes
) -> Iterator[tuple[Workload, Parallelism]]:
    choices: list[Parallelism] = ["ddp", "fsdp"] if machine.processes > 1 else ["ddp"]
    if "parallelism" in wishes:
        choices = [convert("parallelism", wishes.of(Recipe)["parallelism"], Parallelism)]
    for parallelism in choices:
        if parallelism == "fsdp" and whole.precision == "bf16":
            whole = replace(whole, precision="bf16-mixed")
        yield wishes.applied_to(whole), parallelism
        yield wishes.applied_to(replace(whole, attention="fused", recompute=True)), parallelism


def _split(
    config: ModelConfig, whole: Workload, parallelism: Parallelism, machine: Machine
) -> Workload:
    asked = replace(whole, batch=math.ceil(whole.batch / whole.accumulation))
    sharding: Sharding = "zero3" if parallelism == "fsdp" else "ddp"
    rows = largest_micro_batch(
        config, asked, machine.memory_bytes, machine.processes, sharding, machine.has_bf16
    )
    return replace(whole, batch=rows, accumulation=math.ceil(whole.batch / rows))
