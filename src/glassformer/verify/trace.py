"""What any model's step costs, found by running it. With no data, that takes no memory."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from glassformer.config.workload import Workload
from glassformer.edits.added import added_parameters
from glassformer.edits.apply import blaming
from glassformer.edits.copying import copy_of
from glassformer.edits.probe import ONE_AT_A_TIME
from glassformer.errors import UserError
from glassformer.model.devices import default_fp32, onednn_stays_exact
from glassformer.model.transformer import Transformer
from glassformer.verify.cuda import CudaKernels, cuda_workspace
from glassformer.verify.dataless import LARGEST_REAL, WithoutData, allowing_fakes, needs_values
from glassformer.verify.harnesses import Harness, OwnHarness
from glassformer.verify.instruments import bytes_held
from glassformer.verify.measure import Figures, serving
from glassformer.verify.recorder import Snapshot, StepRecorder, levels_of
from glassformer.verify.repeats import LikeLayers


class StepTrace(NamedTuple):
    figures: Figures  # under the keys of the report's JSON
    levels: list[Snapshot]


class PromptTrace(NamedTuple):
    figures: Figures
    flops_by_module: dict[str, int]


def peak_bytes(
    model: Transformer, workload: Workload, processes: int = 1, has_bf16: bool = True
) -> int | None:
    """The most tensor bytes that our trainer's step holds, in each of DDP's `processes`.

    The model is left as it is. None if its code reads values, as routing to experts does.
    """
    try:
        with undisturbed(), blaming():
            mode, new = WithoutData(), added_parameters(model)
            harness = harness_for(copy_without_data(model, mode), workload, new)
            with mode:
                trace = trace_step(harness, workload, processes, has_bf16)
    except UserError as error:
        if needs_values(error):
            return None
        raise
    return trace.figures["memory.peak_bytes"]


@contextmanager
def undisturbed() -> Iterator[None]:
    """The caller's modes and random numbers do not touch a trace, nor it them."""
    onednn_stays_exact()  # or the first step would ask, and the probe's products be counted
    with (
        ONE_AT_A_TIME,
        allowing_fakes(),
        default_fp32(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.random.fork_rng(devices=[]),
    ):
        torch.default_generator.manual_seed(0)
        yield


def copy_without_data(model: Transformer, mode: WithoutData) -> Transformer:
    """Small buffers keep their values."""

    def convert(tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter) or tensor.is_meta or tensor.nbytes > LARGEST_REAL:
            return mode.like(tensor)
        return tensor.to("cpu", torch.float32 if tensor.is_floating_point() else None, copy=True)

    return copy_of(model, convert)


def harness_for(model: Transformer, workload: Workload, new: Collection[str] = ()) -> OwnHarness:
    """All passes after the second are like it."""
    brief = replace(one_pass(workload), accumulation=min(2, workload.accumulation))
    return OwnHarness(model, brief, torch.device("cpu"), new, workload.runs_kernels)


def one_pass(workload: Workload) -> Workload:
    """On the CPU, whichever device is meant."""
    if workload.batch * max(workload.seq, workload.source_seq or 0) > LARGEST_REAL:
        raise UserError(
            f"A trace takes at most {LARGEST_REAL:,} tokens in one pass. "
            "Lower --batch, and raise --accumulation."
        )
    return replace(workload, device="cpu", accumulation=1)


def trace_step(
    harness: Harness,
    workload: Workload,
    processes: int = 1,
    has_bf16: bool = True,
    limit: int | None = None,
) -> StepTrace:
    """One step of a harness that has at most two passes, and whose optimizer has made its state."""
    on_cuda, n_traced = workload.device == "cuda", min(2, workload.accumulation)
    recorder = StepRecorder(limit, cuda_workspace if on_cuda else None)
    weights = list(chain(harness.model.parameters(), harness.model.buffers()))
    trained = [parameter for parameter in harness.model.parameters() if parameter.requires_grad]
    # DDP keeps a bucket for the gradients. With one pass in a step, each moves there when done.
    buckets = {id(p): torch.empty_like(p) for p in trained} if processes > 1 else {}
    gradients: dict[int, int] = {}

    def finish(parameter: Tensor) -> None:
        assert parameter.grad is not None
        gradients[id(parameter)] = parameter.nbytes
        recorder.hold("gradients", [parameter.grad])
        if buckets and n_traced == 1:
            parameter.grad = buckets[id(parameter)].copy_(parameter.grad)

    recorder.hold("optimizer", harness.optimizer_state())
    recorder.hold("weights", weights)
    recorder.hold("batch", harness.batch)
    recorder.hold("gradients" if n_traced == 1 else "copies", buckets.values())
    with ExitStack() as hooks:
        for parameter in trained:
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(finish))
        with recorder.watching(harness.model), CudaKernels(has_bf16) if on_cuda else nullcontext():
            harness.step()
    levels = levels_of(recorder.stretches())
    for _, alive in levels:
        alive["batch"] = alive["batch"] * workload.accumulation // n_traced
    update = sum(flops for moment, flops in recorder.flops.items() if moment.phase == "update")
    passes = (recorder.flops.total() - update) * workload.accumulation // n_traced
    figures = {
        "flops.train_step": passes + update,
        "memory.weights_bytes": bytes_held(weights),
        "memory.gradients_bytes": sum(gradients.values()),
        "memory.optimizer_bytes": bytes_held(harness.optimizer_state()),
        "memory.saved_activation_bytes": recorder.saved.total(),
        "memory.peak_bytes": max(alive.total() for _, alive in levels),
    }
    return StepTrace(figures, levels)


def trace_prompt(
    harness: Harness, workload: Workload, limit: int | None = None, layers: LikeLayers | None = None
) -> PromptTrace:
    """One forward pass. A model whose code cannot fill a cache gets no figure for one."""
    figures: Figures = {}
    layers = layers or LikeLayers()
    with serving(harness.model, workload):
        try:
            with (recorder := StepRecorder(limit)).watching(harness.model), layers.skipping():
                figures["memory.kv_cache_bytes"] = sum(
                    x.nbytes * layers.count(recorder.maker_of(x)) for x in harness.read_prompt()
                )
        except (TypeError, AttributeError, IndexError, NotImplementedError):
            with (recorder := StepRecorder(limit)).watching(harness.model), layers.skipping():
                harness.forward()
    flops = {moment.module: n for moment, n in layers.totals(recorder.flops).items() if n}
    return PromptTrace(figures | {"flops.forward": sum(flops.values())}, flops)
