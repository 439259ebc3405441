"""The model that a run starts from, a new one or one to fine-tune, and the one that it ends as."""

from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from glassformer.config.model import ModelConfig
from glassformer.edits.added import added_parameters, noting_added
from glassformer.edits.apply import Applied, Edit, apply_edit, require_runs
from glassformer.edits.copying import copy_of
from glassformer.edits.cores import use_edited_core
from glassformer.edits.departures import departures
from glassformer.errors import UserError
from glassformer.model.blank import blank_model
from glassformer.model.initialize import start_quietly
from glassformer.model.lora import merge
from glassformer.model.transformer import Transformer
from glassformer.step.outline import Outlining, outline_of
from glassformer.store.adapted import install, merged_files, open_as_stored, open_in_nf4, widen
from glassformer.store.edited import read_edit_record
from glassformer.store.layout import named_tensors, names_of_each
from glassformer.store.load import load_edited, load_model, locate_trained
from glassformer.store.locate import Location
from glassformer.training.origin import Origin
from glassformer.training.recipe import Recipe
from glassformer.training.spill import spilled
from glassformer.training.trials import learns_from_zeros

_CPU = torch.device("cpu")


class Start(NamedTuple):
    model: Transformer
    edit: Applied | None = None
    new: frozenset[Tensor] = frozenset()  # the parameters that a user has added


def starting_point(
    origin: Origin, recipe: Recipe, is_sharded: bool = False, device: torch.device = _CPU
) -> Start:
    """The same weights in every process, in fp32 on the CPU. If sharded, each has its own rows.

    A base that is to be quantized goes from its files to NF4, on the `device`.
    """
    config, seed, base = recipe.model, recipe.feed.seed, origin.request.base
    torch.default_generator.manual_seed(seed)
    added: set[str] = set()
    edit = origin.edit and noting_added(origin.edit, added)
    if origin.model is not None:
        model = copy_of(origin.model).to(_CPU, torch.float32)
        model.zero_grad()
        applied = origin.bundle.edit if origin.bundle else None
        if edit:
            applied = apply_edit(model, edit, seed)
        require_runs(model)
    elif base and is_sharded:
        return Start(load_model(locate_trained(base), _CPU, torch.float32, config, outline_of))
    elif recipe.workload.quantize and (stored := stored_base(origin, recipe)):
        use_edited_core(model := open_in_nf4(stored, config, device))
        applied = None
    elif base:
        if (location := locate_trained(base)).is_adapted and recipe.workload.quantize:
            raise UserError(
                f"{location.name} has an adapter, which an edit needs merged, and rounding to NF4 "
                "would then wipe much of it out. Leave out --quantize."
            )
        model, applied = load_edited(location, _CPU, torch.float32, config, edit, seed)
    else:
        model, applied = _new_model(config, edit, seed, is_sharded)
    if not edit and not departures(model):
        return Start(model, applied)
    names = added if edit else added_parameters(model)
    return Start(model, applied, frozenset(map(model.get_parameter, names)))


def end_point(
    origin: Origin, recipe: Recipe, is_sharded: bool, weights: dict[str, Tensor]
) -> Start:
    """The model to save, which holds a trainer's `best_weights` and the NF4 that it trained on.

    Its adapters are not merged, and it has no faster equals.
    """
    scale = recipe.workload.lora_scale
    if base := stored_base(origin, recipe):
        start = Start(open_as_stored(base, recipe.model), read_edit_record(base).applied)
        use_edited_core(start.model)
        if departures(start.model):  # its source is edited, so it will be run as it is saved
            widen(start.model)
        install(start.model, weights, scale)
        return start
    if is_sharded:  # they are complete, and too large to copy
        return Start(_holding(weights, recipe.model))
    start = starting_point(origin, recipe)
    own = named_tensors(start.model)
    with torch.no_grad():
        for name in own.keys() & weights.keys():
            own[name].copy_(weights[name])
    install(start.model, {name: weights[name] for name in weights.keys() - own.keys()}, scale)
    start.model.eval()
    return start


def stored_base(origin: Origin, recipe: Recipe) -> Location | None:
    """The files of the model that LoRA adapts, if they hold just that model."""
    if not (recipe.workload.lora_rank and origin.request.base) or origin.is_users_own:
        return None
    location = locate_trained(origin.request.base)
    return None if location.departures else location


def ready_to_write(saved: Transformer, recipe: Recipe, spill_in: Path | None) -> Transformer:
    """What `end_point` gave, for the run's samples, in no more memory than training took."""
    if not recipe.workload.lora_rank:
        return saved
    if spill_in:
        merged = ((name, file.take(name)) for name, file in merged_files(saved).items())
        return _holding(spilled(merged, spill_in), recipe.model)
    widen(saved)
    if not recipe.workload.quantize:
        merge(saved)
    return saved


def _holding(weights: dict[str, Tensor], config: ModelConfig) -> Transformer:
    model = blank_model(config)
    names = names_of_each(model).items()
    state = {alias: weights[name] for name, aliases in names for alias in aliases}
    model.load_state_dict(state, assign=True)
    model.tie_weights()
    use_edited_core(model)
    return model.eval()


def _new_model(
    config: ModelConfig, edit: Edit | None, seed: int, is_sharded: bool, outputs: float = 0.0
) -> tuple[Transformer, Applied | None]:
    """Some matrices start at zero, unless a change to the model would keep them there."""
    torch.default_generator.manual_seed(seed)
    with Outlining() if is_sharded else nullcontext():
        start_quietly(model := Transformer(config), outputs)
    use_edited_core(model)
    applied = apply_edit(model, edit, seed) if edit else None
    if not is_sharded and (edit or departures(model)):
        require_runs(model)
        if not outputs and not learns_from_zeros(model):
            return _new_model(config, edit, seed, is_sharded, outputs=0.5)
    return model, applied
