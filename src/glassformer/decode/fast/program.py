"""Recorded steps -> programs for the kernels: ops in stages, with a buffer for each result."""

import ctypes
import threading
from array import array
from collections import defaultdict
from functools import cache, partial
from itertools import accumulate
from typing import get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from glassformer.decode.fast.layout import PANEL, Format, Op, OpKind
from glassformer.decode.fast.native import reads_fp16
from glassformer.decode.fast.steps import MATRIX_READERS, Phase, RecordedStep

# Beam search multiplies short rows by many tokens. That is quicker from a copy in panels, which a
# small translator gets in a few milliseconds.
MOST_COPIED = 2**23  # weights

_PRODUCTS = (OpKind.LINEAR, OpKind.LIKELIEST)  # whose work is about width × depth
_ACROSS_TOKENS = (OpKind.LINEAR, OpKind.ATTEND, OpKind.DISPATCH, OpKind.COLLECT)
# The bias of a layer that has none, whatever the default device is.
_zeros = cache(partial(torch.zeros, dtype=torch.float32, device="cpu"))


def make_programs(steps: list[RecordedStep]) -> dict[Phase, "Program"]:
    homes: dict[RecordedStep, int] = {}  # shared, since the target's steps read the source's cache
    by_phase = {phase: [s for s in steps if s.phase == phase] for phase in get_args(Phase)}
    linears = (x for step in steps for x in step.experts or [step] if x.kind == OpKind.LINEAR)
    copies = (
        bool(by_phase["source"])
        and sum(x.width * x.settings["depth"] for x in linears) <= MOST_COPIED
    )
    return {phase: Program(own, homes, copies) for phase, own in by_phase.items() if own}


class Program:
    """One phase of a model. It points at the model's own matrices, unless it `copies` them."""

    def __init__(
        self, steps: list[RecordedStep], homes: dict[RecordedStep, int], copies: bool = False
    ) -> None:
        self.copies = copies
        self.widths: list[int] = []  # of the buffers. An input, if there is one, is the first.
        self.n_cached_heads = self.d_head = 0  # the widest, where two stacks' heads differ
        self.tensors: list[Tensor] = []  # all that the ops point at, kept alive
        self.experts: list[ctypes.Array[Op]] = []  # likewise
        self.takes_input = steps[0].kind is None
        stages = _arrange(steps)
        self._find_homes([[s for s in steps if s.kind is None], *stages], homes)
        self.result = homes[steps[-1]]

        ordered = [step for stage in stages for step in stage]
        self.ops = (Op * len(ordered))(*(self._op(step, homes) for step in ordered))
        self.stages = array("q", accumulate(map(len, stages), initial=0))
        self.tables = [(op, s.table) for op, s in zip(self.ops, ordered, strict=True) if s.table]
        self.n_positions, self._growing = 0, threading.Lock()
        self.deepest = max(op.depth * (op.kind != OpKind.LIKELIEST) for op in self.ops)
        self.products = sum(op.width * op.depth for op in self.ops if op.kind in _PRODUCTS)
        self.products_per_stage = self.products // len(stages)  # both for one token

    @torch.no_grad()
    def reach(self, n_positions: int, context: int) -> None:
        """Fill the position tables at least this far. A whole context's could be very large."""
        with self._growing:
            if min(n_positions, context) > self.n_positions:
                n_positions = min(context, max(256, 2 * n_positions))
                for op, table in self.tables:
                    op.weight = self._address(table(torch.arange(n_positions)))
                self.n_positions = n_positions

    def _find_homes(self, stages: list[list[RecordedStep]], homes: dict[RecordedStep, int]) -> None:
        """A buffer is used again once the last stage that reads it is over."""
        last_read = {x: i for i, stage in enumerate(stages) for step in stage for x in step.inputs}
        free: dict[int, list[int]] = defaultdict(list)
        for i, stage in enumerate(stages):
            for step in stage:
                if step.kind == OpKind.REMEMBER:
                    homes[step] = self.n_cached_heads
                    self.n_cached_heads += step.settings["kv_heads"]
                    self.d_head = max(self.d_head, step.settings["depth"])
                elif free[step.width]:
                    homes[step] = free[step.width].pop()
                else:
                    homes[step] = len(self.widths)
                    self.widths.append(step.width)
            for x in dict.fromkeys(x for step in stage for x in step.inputs):
                if last_read[x] == i and x.kind != OpKind.REMEMBER:
                    free[x.width].append(homes[x])

    def _op(self, step: RecordedStep, homes: dict[RecordedStep, int]) -> Op:
        inputs = dict(zip("xyz", (homes[x] for x in step.inputs), strict=False))
        op = Op(kind=step.kind, out=homes.get(step, 0), width=step.width, **inputs)
        settings = dict(step.settings)
        if self.copies and step.kind == OpKind.LINEAR and "weight" in settings:
            settings |= {"format": Format.PANELS, "weight": _in_panels(settings["weight"])}
        elif step.kind in MATRIX_READERS and (narrow := _narrow_format(settings.get("weight"))):
            settings |= {"format": narrow, "weight": settings["weight"].detach().view(torch.int16)}
        if step.kind == OpKind.LINEAR and not step.experts and settings.get("bias") is None:
            settings["bias"] = _zeros(step.width)
        for name, value in settings.items():
            setattr(op, name, self._address(value) if isinstance(value, Tensor) else value)
        if step.experts:
            self.experts.append((Op * op.n_experts)(*(self._op(x, homes) for x in step.experts)))
            op.experts = ctypes.addressof(self.experts[-1])
        return op

    def _address(self, tensor: Tensor) -> int:
        tensor = tensor.detach()
        self.tensors.append((tensor.float() if tensor.is_floating_point() else tensor).contiguous())
        return self.tensors[-1].data_ptr()


def _in_panels(weight: Tensor) -> Tensor:
    rows = weight.detach()
    if spare := -len(rows) % PANEL:
        rows = F.pad(rows, (0, 0, 0, spare))
    return rows.unflatten(0, (-1, PANEL)).mT


def _narrow_format(weight: Tensor | None) -> Format | None:
    if weight is None or weight.itemsize != 2:
        return None
    return Format.BF16 if weight.dtype == torch.bfloat16 else Format.FP16 if reads_fp16() else None


def _arrange(steps: list[RecordedStep]) -> list[list[RecordedStep]]:
    """Threads meet after each stage, so each step joins the earliest stage that can take it.

    A stage holds steps of one kind that work across tokens, or any that work on one token at a
    time. Only these last may read one another's results, since one thread takes a token through
    them all.
    """
    stages: list[list[RecordedStep]] = []
    stage_of: dict[RecordedStep, int] = {}
    for step in steps:
        if step.kind is None:
            continue
        i = max((stage_of.get(x, -1) for x in step.inputs), default=-1)
        i = max(0, i) if _sort(step) is None else i + 1
        while i < len(stages) and _sort(stages[i][0]) != _sort(step):
            i += 1
        if i == len(stages):
            stages.append([])
        stages[i].append(step)
        stage_of[step] = i
    return stages


def _sort(step: RecordedStep) -> OpKind | None:
    return step.kind if step.kind in _ACROSS_TOKENS else None
