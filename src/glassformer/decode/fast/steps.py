"""What a recording is made of."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch import Tensor

from glassformer.decode.fast.layout import OpKind
from glassformer.phrases import Phrase

Phase = Literal["source", "target", "head"]  # run for each source token, target token, or row
MATRIX_READERS = (OpKind.LINEAR, OpKind.EMBED)


class Unrecordable(Exception):
    """The model does something for which there is no kernel."""


@dataclass(eq=False)
class RecordedStep:
    """One op, which also stands for its result. A step of no kind is an input."""

    kind: OpKind | None
    phase: Phase
    width: int
    inputs: tuple["RecordedStep", ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)  # numbers and tensors, by field of Op
    table: Callable[[Tensor], Tensor] | None = None  # positions -> the rows of a POSITION step
    experts: tuple["RecordedStep", ...] = ()  # in a mixture, each expert's own linear layer


def merge_experts(runs: list[list[RecordedStep]], chosen: RecordedStep) -> list[RecordedStep]:
    """Each expert's steps for one visit -> steps for all of a token's visits.

    Only the linear layers tell the experts apart. The other steps just become wider.
    """
    if any(_outline(run) != _outline(runs[0]) for run in runs):
        raise Unrecordable(Phrase("there is no kernel for experts that are not alike"))
    for step, *others in zip(*runs, strict=True):
        if step.kind == OpKind.LINEAR:
            step.experts = tuple(replace(each, inputs=()) for each in (step, *others))
            step.inputs += (chosen,)
            sizes = {"n_experts": len(runs), "visits": chosen.width}
            step.settings = {"depth": step.settings["depth"], **sizes}
        elif "depth" in step.settings:
            raise Unrecordable(Phrase("in an expert, only linear layers may mix channels"))
        step.width *= chosen.width
    return runs[0]


def _outline(run: list[RecordedStep]) -> list[object]:
    """All but the weights."""
    return [
        (
            step.kind,
            step.width,
            [run.index(x) if x in run else x for x in step.inputs],
            {name: x for name, x in step.settings.items() if isinstance(x, int | float)},
        )
        for step in run
    ]
