"""All that comes before the first step: read the data, plan, train a tokenizer, and tokenize."""

import json
import re
from collections import Counter
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import torch

from glassformer.config.fields import normalize
from glassformer.config.model import ModelConfig
from glassformer.config.workload import Workload
from glassformer.edits.departures import departures
from glassformer.errors import UserError
from glassformer.phrases import Phrase
from glassformer.text.tokenizer import Tokenizer
from glassformer.training import changed, sizing
from glassformer.training.checkpoint import checksums
from glassformer.training.clock import Clock
from glassformer.training.dataset import Dataset, read_dataset
from glassformer.training.earlier import has_changed
from glassformer.training.events import Listener, Note
from glassformer.training.fitting import fit_step
from glassformer.training.folder import RunFolder, read_settings, write_record
from glassformer.training.machine import measure_machine
from glassformer.training.origin import Origin
from glassformer.training.planning import Planner, require_settable
from glassformer.training.processes import Processes
from glassformer.training.recipe import Recipe
from glassformer.training.request import Request
from glassformer.training.tasks import require_decoder, task_of
from glassformer.training.token_store import TokenStore
from glassformer.training.tokenizing import open_companions, tokenize

_READING = 2  # raise this whenever the same files give another digest


@dataclass(frozen=True)
class RunPlan:
    recipe: Recipe
    most_steps: int
    data_digest: str
    shelf_checksums: str = ""  # of the token store's files; saved plans spell it so
    reading: int = 1  # the version of the rules by which the files were read for the digest
    # What may end the run. One of a set keeps to the clock or to its steps, even if it overfits.
    ending: Literal["any", "clock", "steps"] = "any"

    def __post_init__(self) -> None:
        normalize(self)


def prepare(
    origin: Origin, folder: RunFolder, processes: Processes, clock: Clock, listen: Listener
) -> None:
    """Leave a plan and tokenized data in the folder, or check those that a stopped run left."""
    request = origin.request
    stored = read_plan(folder) if folder.plan_file.exists() else None
    recipe = stored.recipe if stored else read_recipe(request.recipe)
    given, tokenizer = named_model(origin, recipe)
    if origin.leaves_weights_unused:
        hint = Phrase("--model takes the shape alone. To fine-tune those weights, use --from.")
        listen(Note(hint))
    if recipe:
        recipe = changed.with_same_model(origin, recipe, folder if stored else None)
    has_encoder, token_store = given.has_encoder if given else None, TokenStore(folder.data)
    is_intact = stored and stored.shelf_checksums == json.dumps(checksums(folder.data))
    if stored and is_intact and stored.reading < _READING:
        _check_earlier_run(origin, stored, folder, listen)
        return
    dataset = read_dataset(request, has_encoder, tokenizer, folder.state, listen)
    digest = dataset.digest + origin.fingerprint()
    if stored and stored.data_digest != digest:
        if stored.reading < _READING:
            raise UserError(
                f"The tokens in {folder.data} are damaged, and the files do not read as they did "
                "when the run began. Restore that folder, or start afresh with --overwrite."
            )
        raise _changed(request, folder)
    if is_intact:
        return
    if recipe:
        recipe.require_kind(dataset.task.kind)
        recipe = recipe if stored else with_changes(origin, recipe)
        tokenize(
            origin, dataset, tokenizer, recipe.model, recipe.feed.data_share, token_store, listen
        )
        most_steps = stored.most_steps if stored else recipe.schedule.steps
    else:
        planner = make_planner(origin, dataset, given, processes.device, processes.size, clock)
        recipe, most_steps = choose_recipe(origin, dataset, tokenizer, planner, token_store, listen)
        recipe = fitted(origin, recipe, planner, processes.device, listen)
    plan = RunPlan(recipe, most_steps, digest, ending=stored.ending if stored else "any")
    write_plan(origin, plan, folder)


def write_plan(origin: Origin, plan: RunPlan, folder: RunFolder) -> None:
    """Once the tokens are in the folder."""
    base = "MODEL" if origin.bundle else origin.request.base  # an object has no name
    recipe, sums = replace(plan.recipe, base=base), json.dumps(checksums(folder.data))
    plan = replace(plan, recipe=recipe, shelf_checksums=sums, reading=_READING)
    write_record(folder.plan_file, {"plan": asdict(plan)})


def choose_recipe(
    origin: Origin,
    dataset: Dataset,
    tokenizer: Tokenizer | None,
    planner: Planner,
    token_store: TokenStore,
    listen: Listener,
) -> tuple[Recipe, int]:
    """As `Planner.recipe`, with the tokenizing that this needs."""
    config = planner.shape()
    share = planner.data_share(config)
    if share < 1:
        listen(Note(describe_share(share)))
    config = tokenize(origin, dataset, tokenizer, config, share, token_store, listen)
    return planner.recipe(config, token_store, share)


def with_changes(origin: Origin, recipe: Recipe) -> Recipe:
    """A given recipe, with exactly the settings that the user has named beside it."""
    request, task, is_built = origin.request, task_of(recipe.kind), origin.model is not None
    require_settable(request.overrides, task, request.is_fine_tuning, is_built)
    if (new := recipe.changed(request.overrides, request.steps)) == recipe:
        return recipe
    require_decoder(new.model)
    changed.refuse_sharding(origin, new.parallelism)
    return changed.with_same_model(origin, replace(new, change=None), None)


def fitted(
    origin: Origin, recipe: Recipe, planner: Planner, device: torch.device, listen: Listener
) -> Recipe:
    """With a way to run its step that suits the model and fits the machine."""
    machine, overrides = planner.machine, planner.overrides
    if start := changed.trial_model(origin, recipe):
        recipe = replace(recipe, change=changed.change_of(origin, start))
    if start and departures(start.model):
        changed.require_recomputable(recipe, start.model)
        return changed.adapt(recipe, start.model, machine, device, overrides, listen)
    fit = partial(fit_step, recipe.model, machine=machine, overrides=overrides, may_shard=not start)
    workload, parallelism = fit(recipe.workload)
    if workload.batch < planner.task.n_sequences and "recompute" not in overrides:
        workload, parallelism = fit(replace(recipe.workload, recompute=True))
    return replace(recipe, workload=workload, parallelism=parallelism)


def named_model(
    origin: Origin, recipe: Recipe | None
) -> tuple[ModelConfig | None, Tokenizer | None]:
    """The shape that the user or the recipe names, and the tokenizer of a base model."""
    if recipe and recipe.base and not origin.request.is_fine_tuning:
        raise UserError("The recipe is for fine-tuning. Add --from {base}.", base=recipe.base)
    if recipe and not recipe.base and origin.request.is_fine_tuning:
        raise UserError("The recipe is not for fine-tuning. Leave out --from.")
    changed.refuse_sharding(origin, (recipe or origin.request.overrides).parallelism)
    # This comes first, since it settles which commit of a Hub model the config comes from.
    companions = origin.companions()
    if config := recipe.model if recipe else origin.config():
        require_decoder(config)
    return config, companions[0] if companions else None


def describe_share(share: float) -> str:
    return Phrase(
        "The run cannot read all of the data, so it uses {share:.2g}%.", share=100 * share
    )


def read_plan(folder: RunFolder) -> RunPlan:
    return read_settings(RunPlan, folder.plan_file, "plan")


def read_recipe(path: str | None) -> Recipe | None:
    if not path:
        return None
    file = RunFolder(Path(path)).recipe_file if Path(path).is_dir() else Path(path)
    return read_settings(Recipe, file, "recipe")


def _check_earlier_run(origin: Origin, plan: RunPlan, folder: RunFolder, listen: Listener) -> None:
    request, token_store = origin.request, TokenStore(folder.data)
    digest = plan.data_digest.removesuffix(origin.fingerprint())
    if digest == plan.data_digest:
        raise _changed(request, folder)
    tokenizer, _ = open_companions(origin, task_of(plan.recipe.kind), token_store)
    if has_changed(request, plan.recipe, digest, tokenizer, token_store, folder.state, listen):
        raise _changed(request, folder)


def _changed(request: Request, folder: RunFolder) -> UserError:
    what = "The data or the base model" if request.is_fine_tuning else "The data"
    return UserError(
        f"{what} has changed since the run in {folder.path} began. Put the old files back, or "
        "start afresh with --overwrite."
    )


def make_planner(
    origin: Origin,
    dataset: Dataset,
    given: ModelConfig | None,
    device: torch.device,
    n_processes: int,
    clock: Clock,
) -> Planner:
    request, overrides = origin.request, origin.request.overrides
    precision = overrides.applied_to(Workload()).precision if "precision" in overrides else None
    machine = measure_machine(device, n_processes, precision, timed=clock.seconds is not None)
    if clock.seconds and machine.flops_per_second:
        flops = machine.flops_per_second * max(0.2, clock.seconds - clock.elapsed - 1)
    elif request.epochs:
        flops = sizing.flops_for_reading(request.epochs * max(1, dataset.n_bytes))
    else:
        flops = sizing.flops_for_steps(request.steps or 1)
    scale = sizing.RunScale(flops, dataset.n_bytes, _count_wide_characters(dataset))
    is_built = origin.model is not None
    return Planner(
        dataset.task,
        scale,
        machine,
        overrides,
        request.steps,
        given,
        request.is_fine_tuning,
        is_built,
        request.epochs,
    )


def _count_wide_characters(dataset: Dataset) -> int:
    """How many different characters of several bytes are common enough to deserve a token."""
    counts = Counter(re.findall(r"[^\x00-\x7f]", "".join(dataset.sample(2**20))))
    return sum(count >= 3 for count in counts.values())
