"""How a set of runs shares its time.

The first run goes against the clock, for the share that leaves the others as many steps. They then
repeat its schedule. So a short trial needs to tell only how the runs' speeds compare.
"""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import torch

from glassformer.config.fields import NonNegative, normalize
from glassformer.training.clock import Clock
from glassformer.training.folder import RunFolder, read_settings, write_record
from glassformer.training.origin import Origin
from glassformer.training.prepare import read_plan
from glassformer.training.processes import Processes
from glassformer.training.recipe import Recipe
from glassformer.training.reference import PreferenceTrainer
from glassformer.training.start import starting_point
from glassformer.training.tasks import task_of
from glassformer.training.token_store import TokenStore
from glassformer.training.tokenizing import open_companions
from glassformer.training.trainer import Trainer

_USABLE = 0.88  # of the time. The rest is for a machine that slows down after the first run
_TRIAL_SECONDS, _TRIAL_STEPS = 0.3, 6  # a trial ends at the first of these
_CLOSING_SECONDS = 0.4  # to write a run's sample and its files


@dataclass(frozen=True)
class Pace:
    step_seconds: tuple[NonNegative, ...] = ()  # of each run; none, if the set is not timed
    overhead: NonNegative = 0.0  # the seconds that a run takes besides its steps

    def __post_init__(self) -> None:
        normalize(self)

    def steps_in(self, clock: Clock, first: int = 0) -> int | None:
        """That each run from the `first` on can take."""
        if clock.seconds is None:
            return None
        each = self.step_seconds[first:]
        left = _USABLE * (clock.seconds - clock.elapsed) - len(each) * self.overhead
        return max(1, int(left / sum(each)))


def measure_pace(runs: Sequence[tuple[Origin, Recipe, TokenStore]], device: torch.device) -> Pace:
    """Runs that differ only in numbers, such as the seed and the rates, share a trial."""
    trials: dict[object, tuple[float, float]] = {}
    found = []
    for origin, recipe, token_store in runs:
        edit = recipe.change and recipe.change.digest
        kind = recipe.model, recipe.workload, replace(recipe.feed, seed=0), recipe.compile, edit
        if kind not in trials:
            trials[kind] = _trial(origin, recipe, token_store, device)
        found.append(trials[kind])
    opening = min(opening for opening, _ in found)  # which the end of a run takes again
    return Pace(tuple(step for _, step in found), 2 * opening + _CLOSING_SECONDS)


def _trial(
    origin: Origin, recipe: Recipe, token_store: TokenStore, device: torch.device
) -> tuple[float, float]:
    """The seconds that it takes to get ready, and those of a step."""
    started, task = time.monotonic(), task_of(recipe.kind)
    start = starting_point(origin, recipe, device=device)
    tokenizer, _ = open_companions(origin, task, token_store)
    make_trainer = PreferenceTrainer if task.has_reference else Trainer
    trainer = make_trainer(start, tokenizer, recipe, token_store, Processes(device))
    opening, times = time.monotonic() - started, list[float]()
    trainer.get_ready(1, Clock(started, None), lambda event: None)
    while len(times) < 2 or (len(times) < _TRIAL_STEPS and sum(times[1:]) < _TRIAL_SECONDS):
        started = time.monotonic()
        trainer.step(0, rate=0.0)
        times.append(time.monotonic() - started)
    return opening, max(1e-6, min(times))


def set_length(folder: RunFolder, index: int, clock: Clock, model: RunFolder | None) -> None:
    """Of a timed set's run that has not begun. It repeats a finished `model`, or sets the pace."""
    plan, request = read_plan(folder), folder.read_request()
    if model:
        ends = read_settings(Recipe, model.recipe_file, "recipe").schedule.ends
        recipe = replace(plan.recipe, schedule=replace(plan.recipe.schedule, ends=ends))
        plan = replace(plan, recipe=recipe, most_steps=recipe.schedule.steps, ending="steps")
    else:
        assert folder.parent
        pace = read_settings(Pace, folder.parent.plan_file, "pace")
        seconds = pace.overhead + (pace.steps_in(clock, index) or 1) * pace.step_seconds[index]
        folder.write_request(replace(request, minutes=seconds / 60))
        plan = replace(plan, ending="clock")
    write_record(folder.plan_file, {"plan": asdict(plan)})
