"""A quick measure of the machine, and the settings that suit it."""

import time
from contextlib import nullcontext
from dataclasses import dataclass, replace
from importlib.util import find_spec
from shutil import which

import torch

from glassformer.config.model import ModelConfig
from glassformer.config.optimizer import OptimizerConfig
from glassformer.config.workload import AttentionKernel, DeviceType, Precision, Workload
from glassformer.costing.fit import train_step_flops
from glassformer.edits.apply import blaming
from glassformer.host import free_memory
from glassformer.model.devices import device_type, has_fast_bf16
from glassformer.model.transformer import Transformer
from glassformer.phrases import Phrase
from glassformer.step.batch import Batch
from glassformer.step.learner import Learner

_PASSES_SHARE = 0.8  # of a run, that goes to its forward and backward passes at full speed


@dataclass(frozen=True)
class Machine:
    device: DeviceType
    processes: int
    precision: Precision
    memory_bytes: int  # that one process may fill
    can_compile: bool
    prefers_explicit: bool  # attention, since the fused kernel misses the fast products of a CPU
    flops_per_second: float | None = None  # that training reaches in all processes, if measured
    seconds_per_layer: float = 0.0  # the least that a step takes, however small its batch
    has_bf16: bool = True  # in hardware


def measure_machine(
    device: torch.device, processes: int, precision: Precision | None, timed: bool
) -> Machine:
    if precision is None:
        narrow: Precision = "bf16" if device.type == "cpu" else "bf16-mixed"
        without_bf16: Precision = "fp16-mixed" if device.type == "cuda" else "fp32"
        precision = narrow if has_fast_bf16(device) else without_bf16
    if device.type == "cuda":
        memory = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    else:
        memory = free_memory() // processes
    # Triton builds its launchers with the system's C compiler.
    can_compile = bool(device.type == "cuda" and find_spec("triton") and which("cc"))
    is_wide_cpu = device.type == "cpu" and has_fast_bf16(device)
    kind, room = device_type(device), int(0.85 * memory)
    machine = Machine(kind, processes, precision, room, can_compile, is_wide_cpu)
    machine = replace(machine, has_bf16=has_fast_bf16(device))
    return _timed(machine, device) if timed else machine


def _timed(machine: Machine, device: torch.device) -> Machine:
    """Time real forward and backward passes of one small layer."""
    d_model, rows = (128, 16) if device.type == "cpu" else (384, 256)
    config = ModelConfig(512, d_model, 1, d_model // 64, 2 * d_model, context=128, qk_norm=True)
    attention: AttentionKernel = "explicit" if machine.prefers_explicit else "fused"
    workload = Workload(rows, 128, precision=machine.precision, optimizer="sgd")
    workload = replace(workload, attention=attention, device=machine.device)
    learner = Learner(Transformer(config), workload, OptimizerConfig(), device)

    def seconds(n_rows: int) -> float:
        ids, started = torch.randint(512, (n_rows, 128)), time.perf_counter()
        with (
            blaming(Phrase("The changed blocks do not run"))
            if learner.departures
            else nullcontext()
        ):
            learner.step([Batch(ids, ids)]).item()
        return time.perf_counter() - started

    speed = _PASSES_SHARE * train_step_flops(config, workload) / min(map(seconds, [rows] * 4))
    # A GPU takes as long for one row as for many, since it waits for Python to hand it the work.
    least = 0.0 if device.type == "cpu" else min(map(seconds, [1] * 4))
    return replace(machine, flops_per_second=machine.processes * speed, seconds_per_layer=least)
