"""A finished run, read from its folder. No weights are opened."""

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from glassformer.config.fields import convert
from glassformer.costing.fit import train_step_flops
from glassformer.errors import UserError
from glassformer.store.files import read_bytes
from glassformer.training.folder import RunFolder, read_settings
from glassformer.training.recipe import Change, Recipe
from glassformer.training.summary import Summary


class Point(NamedTuple):
    """One validation, and what the steps before it took."""

    score: float
    tokens: int | None
    flops: int | None
    seconds: float | None


@dataclass(frozen=True)
class Run:
    folder: Path
    recipe: Recipe
    summary: Summary
    curve: tuple[Point, ...]
    tokenizer: str  # a digest of its file

    @property
    def score(self) -> float:
        """Nats a byte, or for preferences, which lower no such loss, the win rate."""
        wins = self.summary.win_rate
        return self.summary.nats_per_byte if wins is None else wins

    @property
    def spent(self) -> Point:
        return self.curve[-1] if self.curve else Point(self.score, None, None, None)

    def settings(self) -> dict[str, Any]:
        """All that went into it, under the names that --set and --vary take."""
        recipe, summary = self.recipe, self.summary
        values = recipe.settings() | {"from": recipe.base, "edit": _edit(recipe.change)}
        values |= {"kind": recipe.kind, "device": recipe.workload.device}
        return values | {"data": summary.trained_on, "tokenizer": self.tokenizer}


class Missing(NamedTuple):
    """A run that has no result."""

    folder: Path
    diverged_at: int | None = None  # the step; unset, it has not finished


def find_runs(paths: Sequence[Path]) -> tuple[list[Run], list[Missing]]:
    """Each path is a run's folder, or the parent of several. One named twice counts once."""
    found = {x.folder.resolve(): x for path in paths for x in _runs_in(RunFolder(path))}.values()
    return [x for x in found if isinstance(x, Run)], [x for x in found if isinstance(x, Missing)]


def _runs_in(folder: RunFolder) -> Iterator[Run | Missing]:
    parent = RunFolder(folder.path.parent)
    # A folder's own files stand for it, since a shell's `set/*` names them too.
    if folder.path in (parent.members_file, parent.page_file, parent.recipe_file):
        folder = parent if folder.path.is_file() else folder
    if not folder.path.is_dir():
        raise UserError("There is no folder {path}.", path=folder.path)
    if own := _run_in(folder):
        yield own
        return
    listed = folder.read_members()
    others = sorted(x.name for x in folder.path.iterdir() if x.is_dir())
    names, n_found = dict.fromkeys([*listed, *others]), 0
    for name in names:
        path, step = folder.path / name, listed.get(name)
        if run := Missing(path, step) if step is not None else _run_in(RunFolder(path)):
            n_found += 1
            yield run
    if not n_found:
        raise UserError(
            "{path} has no recipe.json, and nor has any folder in it. Name folders that "
            "`train` has left, or the one that holds them. `eval` scores any other model.",
            path=folder.path,
        )


def _run_in(folder: RunFolder) -> Run | Missing | None:
    if not folder.recipe_file.is_file():
        is_stopped = folder.request_file.is_file() and not folder.members_file.exists()
        return Missing(folder.path) if is_stopped else None
    recipe = read_settings(Recipe, folder.recipe_file, "recipe")
    summary = read_settings(Summary, folder.recipe_file, "summary")
    tokenizer = folder.path / "tokenizer.json"
    digest = zlib.crc32(tokenizer.read_bytes()) if tokenizer.is_file() else 0
    return Run(folder.path, recipe, summary, _curve(folder.metrics_file, recipe), f"{digest:08x}")


def _curve(path: Path, recipe: Recipe) -> tuple[Point, ...]:
    if not path.is_file():
        return ()
    try:
        lines = [json.loads(line) for line in read_bytes(path).splitlines() if line.strip()]
        steps = [line for line in lines if "loss" in line]
        return tuple(_point(x, steps, recipe) for x in lines if "nats_per_byte" in x)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise UserError(
            "{path} is damaged. Restore it, or remove it to do without curves.", path=path
        ) from None


def _point(line: Mapping[str, Any], steps: Sequence[Mapping[str, Any]], recipe: Recipe) -> Point:
    if line.get("tokens") is None:
        line = {**line, **_worked_out(line["step"], steps, recipe)}
    wins = line.get("win_rate")
    return Point(
        convert("score", line["nats_per_byte"] if wins is None else wins, float),
        convert("tokens", line.get("tokens"), int | None),
        convert("flops", line.get("flops"), int | None),
        convert("seconds", line.get("training_seconds"), float | None),
    )


def _worked_out(step: int, steps: Sequence[Mapping[str, Any]], recipe: Recipe) -> dict[str, Any]:
    """For a run of an earlier release, which kept only the time. Steps on text are all alike."""
    times = [line["seconds"] for line in steps if line["step"] <= step] or [0]
    found = {"training_seconds": times[-1] - times[0]}
    if recipe.kind == "text":
        found["tokens"] = step * recipe.feed.batch * recipe.feed.seq
    if recipe.kind == "text" and not recipe.change:
        whole = replace(recipe.workload, batch=recipe.feed.batch, accumulation=1)
        found["flops"] = step * train_step_flops(recipe.model, whole)
    return found


def _edit(change: Change | None) -> str | None:
    """Its name, and a digest, since two edits may share a name."""
    if not change:
        return None
    name = (change.edit or change.departures).removeprefix("edit=")
    name = PureWindowsPath(name).name if name.startswith("--edit ") else name  # either slash
    return f"{name}#{(change.digest or change.structure)[:6]}"
