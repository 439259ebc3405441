"""The trace of a model of our blocks that its user has changed."""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch

from glassformer.api.changed_model import ChangedModel
from glassformer.api.tracing.job import Traced
from glassformer.api.verification import can_run
from glassformer.costing.figures import predict
from glassformer.costing.job import Job
from glassformer.costing.states import states_of
from glassformer.edits.apply import blaming
from glassformer.errors import UserError
from glassformer.host import free_memory
from glassformer.phrases import Phrase
from glassformer.verify.dataless import needs_values
from glassformer.verify.harnesses import OwnHarness
from glassformer.verify.measure import parameter_sizes
from glassformer.verify.trace import harness_for, trace_prompt, trace_step, undisturbed


class TracedEdit:
    def __init__(self, model: ChangedModel) -> None:
        self._model = model
        with undisturbed():
            self._sizes, self._growth = parameter_sizes(model.example), model.growth

    def describe(self) -> dict[str, Any]:
        model = self._model
        return {
            "departures": [*model.departures, *((name, "frozen", "") for name in model.frozen)],
            "parameters_by_component": _by_component(self._sizes),
            "parameters_by_layer": _by_layer(self._sizes),
        }

    def trace(self, job: Job, reads_prompt: bool = True) -> Traced:
        """Without data if that will do, else for real if the machine can, and else not at all."""
        self._require_possible(job)
        model, workload = self._model, job.workload
        counted = {"parameters": sum(self._sizes.values())}

        def run(harness: OwnHarness, mode: Any, limit: int | None = None) -> Traced:
            with mode:
                step = trace_step(harness, workload, job.gpus, job.has_bf16, limit)
                figures, flops = (
                    trace_prompt(harness, workload, limit) if reads_prompt else ({}, {})
                )
            levels = [(*moment, alive) for moment, alive in step.levels]
            return Traced(counted | step.figures | figures, levels, _by_component(flops))

        try:
            with blaming():
                blank, mode = model.without_data()
                return run(harness_for(blank, workload, model.new), mode)
        except UserError as error:
            is_runnable = can_run(self._estimate(job), job, torch.device("cpu"))
            if not (is_runnable or needs_values(error)):
                raise
            place = re.search(r"\(line (\d+) of (.*)\)$", str(error))
            obstacle = str(error)
            if place:
                obstacle = Phrase("line {line} of {code}", line=place[1], code=place[2])
        if is_runnable:
            with suppress(MemoryError), blaming():
                room = free_memory() * 2 // 3
                harness = harness_for(model.with_data(), workload, model.new)
                return run(harness, nullcontext(), room)._replace(obstacle=obstacle, varies=True)
        return Traced(counted, obstacle=obstacle, varies=True)

    def least_bytes(self, job: Job) -> int:
        """The stock model's weights, and as much of its optimizer as is sure to learn."""
        states = states_of(job).bytes_by_kind()
        held = states["weights"] + (0 if self._model.frozen else states["optimizer"])
        return int(min(1.0, self._growth) * held)

    def cut_down(
        self, cuts: Mapping[str, int], job: Job, device: torch.device
    ) -> "TracedEdit | None":
        is_possible = can_run(self._estimate(job), job, device)
        return TracedEdit(self._model.resized(job.config)) if is_possible else None

    def harness(self, job: Job, device: torch.device) -> OwnHarness:
        return OwnHarness(self._model.with_data().to(device), job.workload, device, self._model.new)

    def _estimate(self, job: Job) -> dict[str, int]:
        """The stock model's figures on a CPU, grown in step with the parameters."""
        stock = predict(replace(job.but(device="cpu"), gpus=1))
        return {key: int(max(1.0, self._growth) * value) for key, value in stock.items()}

    def _require_possible(self, job: Job) -> None:
        model = self._model
        if job.stack == "transformers":
            raise UserError(f"transformers cannot run this model: {model}. Leave out --stack.")
        if job.config.context > model.config.context:
            raise UserError(
                f"This model reads at most {model.config.context:,} tokens. Shorten --seq, or pass "
                "its config with the change as edit=."
            )
        if job.zero_stage:
            raise UserError(
                f"A changed model cannot be sharded, since no process holds it whole: {model}. "
                "Use --sharding ddp."
            )


def _by_component(counts: Mapping[str, int]) -> Counter[str]:
    """What stands in a stock module's place counts as that, whatever it is made of."""
    totals: Counter[str] = Counter()
    for path, count in counts.items():
        totals[_component_of(path.split("."))] += count
    return +totals


def _by_layer(counts: Mapping[str, int]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for name, count in counts.items():
        if name.startswith(("encoder.blocks.", "decoder.blocks.")):
            totals[".".join(name.split(".")[:3])] += count
    return totals


def _component_of(names: list[str]) -> str:
    if names[0] == "head":
        return "head"
    if "ffn" in names:
        return "ffn"
    if {"norm", "q_norm", "k_norm"} & {*names}:
        return "norm"
    if {"attention", "cross"} & {*names}:
        return "scores" if "core" in names else "attention"
    return "embedding" if "embedding" in names else "other"
