"""What was replaced in a traced model, and what the model predicted before that."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from glassformer.explanation.story.passage import Passage

if TYPE_CHECKING:
    from glassformer.explanation.records import Array, Trace


class Replaced(NamedTuple):
    name: str  # as the user gave it
    step: str  # whose value it is
    to: str  # "zeros", "mean", "other" or "array"
    heads: tuple[int, ...] | None
    positions: tuple[int, ...] | None
    other: str | None  # the text that the value or the mean comes from
    value: "Array"


class Shift(NamedTuple):
    """One token's probability."""

    id: int
    before: float
    after: float


@dataclass(frozen=True)
class Intervention:
    replaced: list[Replaced]
    # At each position: the likeliest tokens before and after, and the label. The likeliest before
    # comes first.
    shifts: list[list[Shift]]
    place: int  # the position that is told of
    losses: tuple[float, float] | None  # before and after, if any label is scored

    @property
    def mentioned(self) -> set[int]:
        return {shift.id for row in self.shifts for shift in row}

    def passages(self, trace: "Trace") -> Iterator[Passage]:
        place, names = self.place, trace.token_names
        old, new = self.shifts[place][0], max(self.shifts[place], key=lambda x: x.after)
        facts = old._asdict() | {"old": names[old.id], "new": names[new.id], "share": new.after}
        facts["token"] = trace.example.inputs.names[place]
        keys = ["shift", "shift_kept" if old.after == new.after else "shift_lost"]
        if self.losses:
            keys.append("shift_loss")
            facts |= {"loss_before": self.losses[0], "loss_after": self.losses[1]}
        yield "intervention", keys, facts

    def to_dict(self, trace: "Trace") -> dict[str, Any]:
        before, after = self.losses or (None, None)
        return {
            "replaced": [dict(zip(x._fields[:-1], x, strict=False)) for x in self.replaced],
            "at": self.place,
            "prediction": [
                shift._asdict() | {"name": trace.token_names[shift.id]}
                for shift in self.shifts[self.place]
            ],
            "loss_before": before,
            "loss_after": after,
        }
