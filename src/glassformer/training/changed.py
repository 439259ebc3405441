"""Plan a run for a model that a user has changed, and know that model again when it resumes."""

from dataclasses import replace

import torch

from glassformer.config.workload import Parallelism
from glassformer.edits.cores import use_edited_core
from glassformer.edits.departures import departures
from glassformer.errors import UserError
from glassformer.model.blank import blank_model
from glassformer.model.transformer import Transformer
from glassformer.phrases import Phrase
from glassformer.store.load import locate_trained
from glassformer.training import trials
from glassformer.training.events import Listener, Note
from glassformer.training.fitting import fit_changed_step
from glassformer.training.folder import RunFolder
from glassformer.training.machine import Machine
from glassformer.training.origin import Origin
from glassformer.training.recipe import Change, Overrides, Recipe
from glassformer.training.start import Start, starting_point

_TOLERANCE = 1e-3  # of the largest logit. Another processor rounds otherwise.


def refuse_sharding(origin: Origin, parallelism: Parallelism | None) -> None:
    if origin.is_users_own and parallelism == "fsdp":
        raise UserError(
            "Under FSDP the model is never held whole, so it can be neither edited nor passed in. "
            "Use --set parallelism=ddp."
        )


def trial_model(origin: Origin, recipe: Recipe) -> Start | None:
    """The model that the run would start from, unless its config says all that there is to say."""
    base = origin.request.base
    if not origin.is_users_own and not (base and locate_trained(base).departures):
        use_edited_core(blank := blank_model(recipe.model))
        if recipe.parallelism == "fsdp" or not departures(blank):
            return None
    return starting_point(origin, recipe)


def adapt(
    recipe: Recipe,
    model: Transformer,
    machine: Machine,
    device: torch.device,
    overrides: Overrides,
    listen: Listener,
) -> Recipe:
    """Of the ways to save time or memory, keep those that are shown to suit this model."""
    changed, whole = departures(model), recipe.workload
    for text in trials.mistakes(model):
        listen(Note(text))
    if whole.precision == "fp16-mixed" and "precision" not in overrides:
        whole = replace(whole, precision="fp32")  # no short trial shows that nothing overflows
    if whole.precision != "fp32" and "precision" not in overrides:
        # Plain bf16 would narrow a user's buffers too, and a count in bf16 stops at 256.
        whole = replace(whole, precision="bf16-mixed")
        if not trials.runs_in_mixed_precision(model, device):
            whole = replace(whole, precision="fp32")
            text = Phrase(
                "The run uses fp32, since the model fails in bf16: {changed}.",
                changed=changed,
            )
            listen(Note(text))
    if recipe.compile and "compile" not in overrides:
        text = Phrase(
            "The run is not compiled, since {changed}. To try: --set compile=true.",
            changed=changed,
        )
        listen(Note(text))
        recipe = replace(recipe, compile=False)
    return replace(recipe, workload=fit_changed_step(model, whole, machine, overrides, listen))


def require_recomputable(recipe: Recipe, model: Transformer) -> None:
    if recipe.workload.recompute and not trials.can_recompute(model):
        raise UserError(
            "Recomputation runs each block twice, and in this model a second run changes what is "
            "learned: {departures}. Leave out --recompute.",
            departures=departures(model),
        )


def change_of(origin: Origin, start: Start) -> Change:
    return Change(
        origin.request.edit_in_words,
        str(departures(start.model)),
        start.edit.digest if origin.edit and start.edit else None,
        trials.structure_of(start.model),
        trials.sample_logits(start.model),
    )


def with_same_model(origin: Origin, recipe: Recipe, resumed: RunFolder | None) -> Recipe:
    """A stock model's recipe may be tried on a changed model. Nothing else may differ."""
    if resumed:
        run = Phrase("The run in {path}", path=resumed.path)
        way_out = Phrase("start afresh with --overwrite")
    else:
        run, way_out = Phrase("The recipe"), Phrase('remove "change" from its file')
    if origin.model is not None and origin.model.config != recipe.model:
        raise UserError(
            "{run} is for a model with another config. Give the one that it had.", run=run
        )
    start = trial_model(origin, recipe)
    found = change_of(origin, start) if start else None
    if recipe.change:
        remedy = Phrase("Give the one that it had, or {remedy}.", remedy=way_out)
        _require_same_change(recipe.change, found, run, remedy)
    elif found and resumed:
        raise UserError(
            "{run} began with the stock model, but here {departures}. Undo that to resume.",
            run=run,
            departures=found.departures,
        )
    if start:
        require_recomputable(recipe, start.model)
    return replace(recipe, change=found)


def _require_same_change(saved: Change, found: Change | None, run: str, remedy: str) -> None:
    """`run` names the run or the recipe that `saved` is from."""
    if found is None or (saved.edit and not found.edit):
        again = saved.edit or Phrase("that model")
        raise UserError(
            "{run} is of a model that its config alone does not give ({departures}). It holds no "
            "code, so give {again} again.",
            run=run,
            departures=saved.departures,
            again=again,
        )
    if saved.structure != found.structure and saved.departures != found.departures:
        difference = Phrase(
            "there {saved}, and here {found}", saved=saved.departures, found=found.departures
        )
    elif saved.structure != found.structure:
        difference = Phrase("this one has other modules or tensors")
    elif not _are_close(saved.logits, found.logits):
        difference = Phrase("with the same weights, this one gives other logits")
    elif saved.digest != found.digest:
        difference = Phrase("the function edit has other code or settings")
    else:
        return
    what = Phrase("edit") if found.edit else Phrase("model")
    raise UserError(
        "{run} is of another {what}: {difference}. {remedy}",
        run=run,
        what=what,
        difference=difference,
        remedy=remedy,
    )


def _are_close(saved: tuple[float, ...], found: tuple[float, ...]) -> bool:
    room = _TOLERANCE * max(map(abs, saved), default=0)
    gaps = (abs(a - b) for a, b in zip(saved, found, strict=True))
    return len(saved) == len(found) and all(gap <= room for gap in gaps)
