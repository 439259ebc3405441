"""One traced pass of transformers' model, and the step that the model states make of it.

The optimizer and the sharding are the same for every family, so their formulas serve here too.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from glassformer.costing.job import Job
from glassformer.costing.states import States, Weight, by_kind
from glassformer.costing.traced import Level
from glassformer.costing.update import update_of
from glassformer.costing.walk.allocations import Spec
from glassformer.costing.walk.ops import BF16, FP32, INDEX


class HeldTensor(NamedTuple):
    """A parameter or a buffer."""

    layer: str | None  # the path of the one that it is in
    rows: int
    columns: int
    width: int
    trained: bool


class TracedPass(NamedTuple):
    held: Sequence[HeldTensor]
    levels: Sequence[Level]  # above the model states. Its "gradients" are the finished ones
    flops: int
    saved_bytes: int


class TracedStates(States):
    def __init__(self, job: Job, held: Sequence[HeldTensor]) -> None:
        self._held = held
        super().__init__(job)

    def _list_weights(self) -> None:
        parts: dict[Any, dict[str, list[Weight]]] = self.parts
        for layer, run in groupby(self._held, lambda tensor: tensor.layer):
            weights = [
                Weight(Spec(str(x.rows), str(x.columns), x.width), x.trained, False) for x in run
            ]
            parts.setdefault(layer, {}).setdefault("", []).extend(weights)
            self.weights += weights

    def _buffers(self) -> list[Spec]:
        return []


def whole_step(job: Job, traced: TracedPass) -> tuple[dict[str, int], list[Level]]:
    """The figures, under the keys of the report's JSON, and the levels."""
    states, workload = TracedStates(job, traced.held), job.workload
    resident = by_kind(states.resident.events)
    length = workload.seq + (workload.source_seq or workload.seq) * job.config.has_encoder
    resident["batch"] = INDEX * workload.batch * length * workload.accumulation
    # With several devices, only a share of each finished gradient stays, or none of it.
    kept, made = by_kind(states.gradients)["gradients"], traced.levels[-1][2]["gradients"]
    levels: list[Level] = []
    for phase, module, alive in traced.levels:
        finished = kept if workload.accumulation > 1 else alive["gradients"] * kept // max(1, made)
        held = {"gradients": resident["gradients"] + finished}
        levels.append((phase, module, Counter({**alive, **resident, **held})))
    at_update, update = resident + Counter(gradients=kept), update_of(states)
    at_update.update(by_kind(update.events[: update.rise_after]))
    levels += [("update", "", at_update), ("update", "", resident)]
    figures = {f"memory.{kind}_bytes": size for kind, size in states.bytes_by_kind().items()}
    return figures | {
        "flops.train_step": traced.flops * workload.accumulation,
        "memory.saved_activation_bytes": traced.saved_bytes,
        "memory.peak_bytes": max(alive.total() for *_, alive in levels),
    }, levels


def least_bytes(job: Job, states: States, widens_logits: bool) -> int:
    """What a step holds as the optimizer runs, or as the loss holds the logits three times over."""
    workload = job.workload
    width = FP32 if widens_logits or workload.precision == "fp32" else BF16
    logits = 3 * width * workload.batch * workload.seq * job.config.vocab_size
    return max(states.total_bytes + update_of(states).rise, states.resident.net + logits)
