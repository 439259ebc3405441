"""Train a set of runs that differ only in what is named, and compare them."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from inspect import signature
from pathlib import Path
from typing import Any

from rich.text import Text

from glassformer.api.compare import Comparison, compare
from glassformer.api.pages import page_path
from glassformer.api.running import beginning, check_paths, closing_files, run_in
from glassformer.api.train import train
from glassformer.config.fields import convert
from glassformer.errors import UserError
from glassformer.language import in_language, speaking
from glassformer.phrases import Phrase, localize, say
from glassformer.render.compare.page import SIGNATURE
from glassformer.render.document.text import block_text
from glassformer.render.training import ProgressDisplay
from glassformer.store.files import is_unused
from glassformer.training.clock import Clock
from glassformer.training.events import Event, Listener, Note, Planned, Stepped
from glassformer.training.folder import RunFolder, read_record
from glassformer.training.grid import Grid, Values, describe, varied_twice
from glassformer.training.interrupts import Diverged, Interrupted, Signals
from glassformer.training.request import Files, Held, Request, Steps

_OUT_OF_TIME = -1  # in place of a signal's number, so that a run stops and saves as for Ctrl-C
_STOPPING_SECONDS = 2  # to save a checkpoint and the page


@dataclass(frozen=True, repr=False, kw_only=True)
class Varied(Comparison):
    folder: Path
    seconds: float  # of this call
    resume_command: str | None = None  # if the time ran out first
    was_finished: bool = False  # before the call to `resume`

    def to_dict(self) -> dict[str, Any]:
        first = self.runs[0].summary
        own = {"steps": first.steps, "parameters": first.parameters, "seconds": self.seconds}
        return own | {"folder": str(self.folder)} | super().to_dict()

    def text(self) -> Text:
        with speaking(self.lang):
            lines = [say("These runs had already finished.")] if self.was_finished else []
            lines.append(say("The plots are in {page}.", page=RunFolder(self.folder).page_file))
            if self.resume_command:
                lines.append(localize(_out_of_time(self.resume_command)))
        return super().text() + "\n\n" + block_text(" ".join(lines))[:-1]


@in_language
def vary(values: Values, files: Files = (), **options: Any) -> Varied:
    """Train one run under `out` for each combination of `values`, such as {"seed": [0, 1]}.

    The recipe is chosen once, for the first values. A key is a setting, "steps" or "edit", or a
    tuple of those that change together. `minutes` is for the set. The rest is as for `train`.
    """
    started, grid = time.monotonic(), Grid.of(values)
    (bound := signature(train).bind(files, **options)).apply_defaults()
    given = bound.arguments
    if lengths := [convert("steps", x, Steps) for x in grid.values_of("steps")]:
        if given["minutes"] or given["steps"] or given["epochs"]:
            raise UserError("The steps are varied, so leave out --minutes, --steps and --epochs.")
        given["steps"] = max(lengths)
    request = replace(Request.among(given), vary=grid.to_json())
    held = Held.of(given["edit"], given["model"], given["base"])
    for key in grid.keys:
        if key in request.overrides or (key == "edit" and held.edit is not None):
            raise varied_twice(key)
    folder = RunFolder(Path(given["out"]).expanduser())
    check_paths(request, folder.path)
    _check_room(request, grid, folder, given["overwrite"])
    with beginning(request, folder, given["overwrite"]):
        return go_on(request, held, grid, folder, started, given["progress"])


# So that help() and a notebook's completion show the options by name.
vary.__signature__ = signature(vary).replace(  # type: ignore[attr-defined]
    parameters=[signature(vary).parameters["values"], *signature(train).parameters.values()]
)


def _check_room(request: Request, grid: Grid, folder: RunFolder, overwrite: bool) -> None:
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError("A set of runs is trained by one process. Start it without torchrun.")
    if folder.recipe_file.exists() or folder.checkpoints:
        raise UserError("{path} holds a single run. Give the set another --out.", path=folder.path)
    page_path(folder.page_file, SIGNATURE)
    earlier = folder.read_members()
    for name in [*earlier, *(combination.name for combination in grid.combinations())]:
        path = folder.path / name
        if request.base and Path(request.base).resolve() == path.resolve():
            raise UserError("--from and --out are the same folder. Fine-tune into a new one.")
        is_taken = path.exists() and not (path.is_dir() and is_unused(path))
        if path.is_symlink() or path.is_file() or (is_taken and not (overwrite or earlier)):
            raise UserError("{path} is in the way. Use another --out.", path=path)


def stored_grid(request: Request, given: Values | None, folder: RunFolder) -> Grid:
    """Of a set that is resumed. Its edits come from the user, and never from the folder."""
    grid = Grid.from_json(request.vary)
    again = Grid.of(given) if given else Grid([])
    edits = again.values_of("edit")
    others = [x for x in Grid.from_json(again.to_json()).axes if "edit" not in x.keys]
    if len(edits) != len(grid.values_of("edit")) or any(x not in grid.axes for x in others):
        raise UserError(
            "A folder holds all settings and no code, so --vary gives only a set's edits again: "
            "`{command}`.",
            command=folder.stored_resume_command,
        )
    return grid.with_edits(edits)


def go_on(
    request: Request,
    held: Held,
    grid: Grid,
    folder: RunFolder,
    started: float,
    progress: bool | Listener,
) -> Varied:
    """Plan the set unless that is done, and train the runs that have not finished."""
    folder.request, clock, said = request, Clock(started, request.seconds), set[object]()
    with Signals(folder.resume_command).installed(), closing_files():
        # The request is safe on disk before these import torch.
        from glassformer.training.pace import set_length
        from glassformer.training.sweep import plan_sweep, remove_run

        if is_new := not folder.plan_file.exists():
            with _listening(progress, said) as listen:
                plan_sweep(request, held, grid, folder, clock, listen)
        every, diverged = grid.combinations(), folder.read_members()
        members, stopped = [folder.member(name) for name in diverged], None
        for index, (combination, member) in enumerate(zip(every, members, strict=True)):
            if diverged[member.path.name] is not None:
                continue
            if member.is_finished:
                with member.locked():  # a kill may have cut its clearing up short
                    member.clear_state()
                continue
            if clock.seconds and not member.checkpoints:
                set_length(member, index, clock, next((x for x in members if x.is_finished), None))
            own = held._replace(edit=combination.settings.get("edit", held.edit))
            own_request = replace(member.read_request().with_edit(own.edit), device=request.device)
            signals = Signals(folder.resume_command)
            # A resumed set has no deadline, since by then its runs' length is settled.
            watch = _watching(clock, folder, index, signals) if is_new and clock.seconds else None
            what = describe(combination.settings)
            title = Phrase("Run {i} of {n}: {what}", i=index + 1, n=len(every), what=what)
            try:
                with member.locked(), _listening(progress, said, watch) as listen:
                    listen(Note(title))
                    run_in(own_request, own, member, time.monotonic(), listen, signals, is_new)
            except Diverged as error:
                folder.write_members(diverged := diverged | {member.path.name: error.step})
                remove_run(member)
            except Interrupted:
                if signals.caught != _OUT_OF_TIME:
                    raise
                stopped = folder.resume_command
                break
            # A signal may have come too late to stop that run.
            if signals.caught > 0 and member is not members[-1]:
                raise Interrupted(signals.caught, folder.resume_command)
        if not stopped:
            folder.clear_state()
        result = report(folder, started, stopped)
        result.save_html(folder.page_file)
        return result


def report(folder: RunFolder, started: float, resume_command: str | None = None) -> Varied:
    if not any(folder.member(name).is_finished for name in folder.read_members()):
        if resume_command:
            raise UserError(_out_of_time(resume_command))
        raise UserError("Every run diverged. Train again with lower rates, and --overwrite.")
    found = compare(folder.path)
    seconds = round(time.monotonic() - started, 2)
    return Varied(
        found.runs,
        found.missing,
        found.lang,
        folder=folder.path,
        seconds=seconds,
        resume_command=resume_command,
    )


def _out_of_time(command: str) -> str:
    return Phrase(
        "The time ran out before the last run, and all need the same steps. To finish: {command}",
        command=command,
    )


def _watching(clock: Clock, folder: RunFolder, index: int, signals: Signals) -> Listener:
    """Stops a set that the machine has slowed, unless finishing is as quick as stopping."""
    step_seconds = read_record(folder.plan_file, "pace")["step_seconds"]
    deadline, later = (clock.seconds or 0) - _STOPPING_SECONDS, sum(step_seconds[index + 1 :])
    is_settled = any(folder.member(name).is_finished for name in folder.read_members())

    def watch(event: Event) -> None:
        if is_settled and isinstance(event, Stepped) and not signals.caught:
            left = event.seconds_left + event.steps * later
            if clock.elapsed > deadline and left > _STOPPING_SECONDS:
                signals.caught = _OUT_OF_TIME

    return watch


@contextmanager
def _listening(
    progress: bool | Listener, said: set[object], watch: Listener | None = None
) -> Iterator[Listener]:
    """The runs have most of their plan and their notes in common, so each is shown once."""
    with ProgressDisplay() as display:

        def listen(event: Event) -> None:
            topic = event if isinstance(event, Note) else isinstance(event, Planned) and Planned
            if callable(progress):
                progress(event)
            elif progress and not (topic and topic in said):
                display(event)
            said.add(topic)
            if watch:
                watch(event)

        yield listen
