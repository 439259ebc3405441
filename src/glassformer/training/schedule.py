"""The learning rate over time: up, flat, then straight down to zero at the last step."""

from dataclasses import dataclass, replace
from typing import Annotated

from glassformer.config.fields import Range, normalize
from glassformer.errors import UserError


@dataclass(frozen=True)
class Schedule:
    """A run against the clock moves its last step as it learns its real speed.

    Every such move is kept, so the same rates can be replayed without a clock.
    """

    ends: tuple[tuple[int, ...], ...]  # (from this step on, the run has this many steps)
    warmup: Annotated[int, Range(0)] = 0
    cooldown: Annotated[float, Range(1e-3, 1)] = 0.7  # the share of the run in which the rate falls

    def __post_init__(self) -> None:
        normalize(self)
        valid = all(len(end) == 2 and 0 <= end[0] <= end[1] and end[1] for end in self.ends)
        if not (valid and self.ends and self.ends[0][0] == 0):
            raise UserError("ends must be [step, total] pairs, beginning at step 0.")

    @property
    def steps(self) -> int:
        return self.ends[-1][1]

    def ending_at(self, steps: int, decided_at: int) -> "Schedule":
        return replace(self, ends=(*self.ends, (decided_at, steps)))

    def rate(self, step: int) -> float:
        """The share of the full rate at which `step`, counted from zero, learns."""
        level, start, end = 1.0, float("inf"), 0  # a line from `level` at `start` to 0 at `end`

        def level_at(moment: int) -> float:
            return level if moment <= start else level * (end - moment) / (end - start)

        for decided_at, steps in self.ends:
            if decided_at > step:
                break
            level, end = level_at(decided_at), steps
            start = decided_at if level < 1 else max(decided_at, (1 - self.cooldown) * steps)
        return level_at(step) * min(1.0, (step + 1) / (self.warmup + 1))
