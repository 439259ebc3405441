"""Plan a set of runs: one recipe, and for each combination a copy that changes only what is named.

Each becomes an ordinary run that has been prepared and not begun, in a folder of its own.
"""

import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from glassformer.config.presets import PRESETS
from glassformer.costing.fit import train_step_flops
from glassformer.edits.departures import Departures, departures
from glassformer.errors import UserError
from glassformer.model.blank import blank_model
from glassformer.model.devices import default_fp32, limited_threads, own_random_state, pick_device
from glassformer.phrases import Phrase
from glassformer.text.tokenizer import Tokenizer
from glassformer.training import trials
from glassformer.training.changed import with_same_model
from glassformer.training.clock import Clock
from glassformer.training.dataset import Dataset, read_dataset
from glassformer.training.events import Listener, Note
from glassformer.training.folder import RunFolder, link_or_copy, write_record
from glassformer.training.grid import Combination, Grid, describe
from glassformer.training.idle import settings_in_effect
from glassformer.training.origin import Origin
from glassformer.training.pace import Pace, measure_pace
from glassformer.training.planning import N_CURVE_POINTS, Planner, require_settable
from glassformer.training.prepare import (
    RunPlan,
    choose_recipe,
    fitted,
    make_planner,
    named_model,
    read_recipe,
    with_changes,
    write_plan,
)
from glassformer.training.recipe import Overrides, Recipe, spell_settings
from glassformer.training.request import Held, Request
from glassformer.training.snapshots import remove_snapshots
from glassformer.training.start import starting_point
from glassformer.training.tasks import require_decoder
from glassformer.training.token_store import TokenStore
from glassformer.training.tokenizing import open_companions, tokenize

_CUTTING = {"seq", "context", "vocab_size"}  # settings that cut the held-out data in other places
_ALL_HELD_OUT = 2**18  # tokens
# Settings that the sizing rules derive from others. In a set, all keep the first run's.
_DERIVED = "d_ff n_heads rate embedding_rate muon_rate weight_decay clip warmup"


@dataclass
class Member:
    combination: Combination
    origin: Origin
    recipe: Recipe
    token_store: TokenStore


def plan_sweep(
    request: Request, held: Held, grid: Grid, folder: RunFolder, clock: Clock, listen: Listener
) -> None:
    """Whatever can be refused is refused before anything in the folder is replaced."""
    device = pick_device(request.device)
    with own_random_state(device), limited_threads(), default_fp32():
        members, plan = _members(request, held, grid, folder, clock, device, listen)
        pace = Pace()
        if clock.seconds:
            pace = measure_pace([(x.origin, x.recipe, x.token_store) for x in members], device)
    _share_validation(members, request, grid, pace.steps_in(clock))
    if folder.is_beside_old_run:
        folder.replace_old_run(leads=True)
    names = [member.combination.name for member in members]
    for name in {*folder.read_members(), *names}:
        remove_run(folder.member(name))
    folder.page_file.unlink(missing_ok=True)
    folder.write_members(dict.fromkeys(names))
    for member in members:
        _write(member, plan, folder)
    write_record(folder.plan_file, {"pace": asdict(pace)})


def remove_run(folder: RunFolder) -> None:
    if folder.path.is_dir() and not folder.path.is_symlink():
        with folder.locked():
            remove_snapshots(folder)
            folder.clear()
        with suppress(OSError):  # the user has put something there
            folder.path.rmdir()


def _members(
    request: Request,
    held: Held,
    grid: Grid,
    folder: RunFolder,
    clock: Clock,
    device: torch.device,
    listen: Listener,
) -> tuple[list[Member], RunPlan]:
    """Their recipes, and the plan of the first, which is chosen as if it ran alone."""
    stock = _edited_classes() if "edit" in grid.keys else None
    every, recipe = grid.combinations(), read_recipe(request.recipe)
    origins = [_origin(request, held, x, x.changes) for x in every]
    first = _origin(request, held, every[0], every[0].changes | _common_changes(request, grid))
    given, tokenizer = named_model(first, recipe)
    has_encoder, is_built = given.has_encoder if given else None, first.model is not None
    dataset = read_dataset(request, has_encoder, tokenizer, folder.state, listen)
    for origin in origins:
        require_settable(origin.request.overrides, dataset.task, request.is_fine_tuning, is_built)
    planner = make_planner(first, dataset, given, device, 1, _even_share(clock, len(every)))
    store = TokenStore(folder.data)
    if recipe:
        recipe.require_kind(dataset.task.kind)
        recipe = replace(recipe, change=None) if "edit" in grid.keys else recipe
        recipe = with_changes(first, with_same_model(first, recipe, None))
        tokenize(first, dataset, tokenizer, recipe.model, recipe.feed.data_share, store, listen)
        most_steps = recipe.schedule.steps
    else:
        recipe, most_steps = choose_recipe(first, dataset, tokenizer, planner, store, listen)
        if clock.seconds:  # dearer combinations leave the first less than an even share
            planner = planner.with_flops_times(_relative_cost(recipe, every, request))
            recipe, most_steps = planner.recipe(recipe.model, store, recipe.feed.data_share)
        for note in _notes_on_derived_settings(planner, recipe, origins, every, store):
            listen(Note(note))
        recipe = fitted(first, recipe, planner, device, listen)
    with_tokens = _tokenizing(first, dataset, tokenizer, every[0], recipe, folder, listen)
    members = []
    for combination, origin in zip(every, origins, strict=True):
        own, store = with_tokens(combination, _changed(recipe, combination, request))
        whole = replace(own.workload, batch=own.workload.batch * own.workload.accumulation)
        own_planner = replace(planner, overrides=origin.request.overrides)
        own = fitted(origin, replace(own, workload=whole, change=None), own_planner, device, listen)
        require_decoder(own.model)
        # This refuses a `seq` that the data cannot fill.
        dataset.task.batches(store, own.feed, open_companions(origin, dataset.task, store)[0])
        members.append(Member(combination, origin, own, store))
    if stock is not None and _edited_classes() != stock:
        raise UserError(
            "An edit patches a class, and so would change the other runs too. Make it change only "
            "the model that it is given."
        )
    _share_workload(members, grid)
    _require_different(members, grid)
    digest = dataset.digest + first.fingerprint()
    return members, RunPlan(recipe, most_steps, digest, ending="steps")


def _origin(
    request: Request, held: Held, combination: Combination, changes: dict[str, Any]
) -> Origin:
    edit = combination.settings.get("edit", held.edit)
    changes = json.loads(request.changes) | changes
    own = replace(request, vary=None, changes=json.dumps(changes)).with_edit(edit)
    return Origin(own, held._replace(edit=edit))


def _common_changes(request: Request, grid: Grid) -> dict[str, Any]:
    """One context holds each `seq`, and each way to cut the held-out data scores all of it."""
    room: dict[str, Any] = {}
    if "seq" in grid.keys and not (request.is_fine_tuning or request.holds or request.recipe):
        room["context"] = max(Overrides({"seq": x}).seq or 1 for x in grid.values_of("seq"))
    if not _CUTTING.isdisjoint(grid.keys):
        room["validation_tokens"] = _ALL_HELD_OUT
    return {k: x for k, x in room.items() if k not in request.overrides and k not in grid.keys}


def _even_share(clock: Clock, n_runs: int) -> Clock:
    """One that ends when the first run would, if the time that is left were split evenly."""
    seconds = clock.seconds and clock.elapsed + (clock.seconds - clock.elapsed) / n_runs
    return Clock(clock.started, seconds)


def _edited_classes() -> Departures:
    return departures(blank_model(PRESETS["tiny-llama"]))


def _changed(recipe: Recipe, combination: Combination, request: Request) -> Recipe:
    changes = combination.changes | ({"seq": recipe.feed.seq} if "seq" in request.overrides else {})
    return recipe.changed(Overrides(changes), combination.settings.get("steps"))


def _relative_cost(recipe: Recipe, every: Sequence[Combination], request: Request) -> float:
    """The FLOPs of the first one's step, as a share of the mean."""
    recipes = (_changed(recipe, combination, request) for combination in every)
    flops = [train_step_flops(each.model, each.workload) for each in recipes]
    return flops[0] * len(flops) / sum(flops)


def _notes_on_derived_settings(
    planner: Planner,
    recipe: Recipe,
    origins: Sequence[Origin],
    every: Sequence[Combination],
    token_store: TokenStore,
) -> Iterator[str]:
    """What a run of the same length would get if it were trained alone, and here does not."""
    shared, first = recipe.settings(), every[0].settings
    for origin, combination in zip(origins, every, strict=True):
        news = {key: x for key, x in combination.settings.items() if x != first[key]}
        differs_in_one = sum(map(bool, combination.places)) == 1
        if not differs_in_one or news.keys() & {"seed", "edit", "steps", *_CUTTING}:
            continue
        with suppress(UserError):  # the combination is refused later, if it must be
            overrides = Overrides({"batch": recipe.feed.batch} | json.loads(origin.request.changes))
            alone = replace(planner, overrides=overrides, steps=shared["steps"])
            config = alone.shape().replace(vocab_size=recipe.model.vocab_size)
            own = settings_in_effect(alone.recipe(config, token_store, recipe.feed.data_share)[0])
            keys = [x for x in _DERIVED.split() if x in own and x not in combination.settings]
            if keys := [x for x in keys if own[x] != settings_in_effect(recipe).get(x, own[x])]:
                yield Phrase(
                    "Trained alone, {what} would get {own}. Here it keeps {shared}.",
                    what=describe(news),
                    own=spell_settings({key: own[key] for key in keys}),
                    shared=spell_settings({key: shared[key] for key in keys}),
                )


def _tokenizing(
    origin: Origin,
    dataset: Dataset,
    tokenizer: Tokenizer | None,
    first: Combination,
    shared: Recipe,
    folder: RunFolder,
    listen: Listener,
) -> Callable[[Combination, Recipe], tuple[Recipe, TokenStore]]:
    """The data is tokenized again only for another vocabulary, or another share of it."""

    def asked(combination: Combination) -> tuple[Any, ...]:
        return tuple(str(combination.settings.get(key)) for key in ("vocab_size", "data_share"))

    made = {asked(first): (shared.model, TokenStore(folder.data))}

    def with_tokens(combination: Combination, recipe: Recipe) -> tuple[Recipe, TokenStore]:
        if (key := asked(combination)) not in made:
            store, share = TokenStore(folder.state / f"data-{len(made)}"), recipe.feed.data_share
            config = tokenize(origin, dataset, tokenizer, recipe.model, share, store, listen)
            made[key] = config, store
        config, store = made[key]
        source_size = recipe.model.source_vocab_size and config.vocab_size
        config = replace(recipe.model, vocab_size=config.vocab_size, source_vocab_size=source_size)
        return replace(recipe, model=config) if "vocab_size" in first.settings else recipe, store

    return with_tokens


def _share_workload(members: Sequence[Member], grid: Grid) -> None:
    """If one needs a more careful or a leaner step, all take it, since it changes the rounding."""
    workloads = [member.recipe.workload for member in members]
    by_care = "fp32", "bf16-mixed", "fp16-mixed", "bf16"
    shared: dict[str, Any] = {
        "precision": min((x.precision for x in workloads), key=by_care.index),
        "attention": "fused" if any(x.attention == "fused" for x in workloads) else "explicit",
        "recompute": any(x.recompute for x in workloads),
    }
    if not {"batch", "accumulation", *_CUTTING} & {*grid.keys}:
        leanest = min(workloads, key=lambda workload: workload.batch)
        shared |= {"batch": leanest.batch, "accumulation": leanest.accumulation}
    shared = {key: value for key, value in shared.items() if key not in grid.keys}
    is_compiled = all(member.recipe.compile for member in members)
    for member in members:
        member.recipe = replace(member.recipe, workload=replace(member.recipe.workload, **shared))
        if "compile" not in grid.keys:
            member.recipe = replace(member.recipe, compile=is_compiled)


def _share_validation(
    members: Sequence[Member], request: Request, grid: Grid, fitting: int | None
) -> None:
    """A comparison is worth a curve, even where a run alone would save itself the time."""
    if "validate_every" in request.overrides or "validate_every" in grid.keys:
        return
    steps = [member.recipe.schedule.steps for member in members]
    least = min(*steps, fitting or steps[0])
    every = max(1, least // N_CURVE_POINTS, (max(steps) - min(steps)) // (3 * N_CURVE_POINTS))
    for member in members:
        member.recipe = member.recipe.changed(Overrides({"validate_every": every}))


def _require_different(members: Sequence[Member], grid: Grid) -> None:
    """In a grid, two values need to differ only beside some values of the other settings."""
    effects = [
        repr((settings_in_effect(x.recipe), "edit" in grid.keys and _identity(x))) for x in members
    ]
    for index, axis in enumerate(grid.axes):
        places = [member.combination.places[index] for member in members]
        seen: dict[tuple[str, ...], int] = {}
        for place in range(len(axis.values)):
            runs = tuple(x for x, at in zip(effects, places, strict=True) if at == place)
            if (earlier := seen.setdefault(runs, place)) != place:
                raise UserError(
                    "{a} and {b} would make the same run, since in this recipe the difference "
                    "changes nothing. Leave one out, or --set what it depends on.",
                    a=describe(axis.settings(earlier)),
                    b=describe(axis.settings(place)),
                )


def _identity(member: Member) -> object:
    """Of the model that a run starts from. An edit may change only weights, or gradients."""
    model, edit, _ = starting_point(member.origin, member.recipe)
    weights = [zlib.crc32(x.detach().float().numpy().tobytes()) for x in model.parameters()]
    code = edit.digest if edit and departures(model) else None
    return trials.structure_of(model), trials.sample_logits(model), weights, code


def _write(member: Member, first: RunPlan, parent: RunFolder) -> None:
    folder, request = parent.member(member.combination.name), member.origin.request
    for file in (parent.state / member.token_store.folder.name).iterdir():
        link_or_copy(file, folder.data / file.name)
    recipe = member.recipe
    if request.seconds:
        n_runs = len(parent.read_members())
        request = replace(request, minutes=max(0.001, request.seconds / 60 / n_runs))
    else:
        request = replace(request, steps=recipe.schedule.steps, epochs=None, recipe=None)
    folder.write_request(request)
    plan = replace(first, recipe=recipe, most_steps=request.steps or first.most_steps)
    write_plan(member.origin, plan, folder)
