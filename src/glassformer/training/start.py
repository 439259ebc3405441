"""The model that a run starts from, a new one or one to fine-tune, and the one that it ends as."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from glassformer.config.model import ModelConfig
from glassformer.edits.added import added_parameters, noting_added
from glassformer.edits.apply import Applied, Edit, apply_edit, require_runs
from glassformer.edits.copying import copy_of
from glassformer.edits.cores import use_edited_core
from glassformer.edits.departures import departures
from glassformer.model.initialize import start_quietly
from glassformer.model.lora import merge_lora
from glassformer.model.transformer import Transformer
from glassformer.step.outline import Outlining, outline_of
from glassformer.store.layout import named_tensors, names_of_each
from glassformer.store.load import load_edited, load_model, locate_trained
from glassformer.training.origin import Origin
from glassformer.training.recipe import Recipe
from glassformer.training.trials import learns_from_zeros

_CPU = torch.device("cpu")


class Start(NamedTuple):
    model: Transformer
    edit: Applied | None = None
    new: frozenset[Tensor] = frozenset()  # the parameters that a user has added


def starting_point(origin: Origin, recipe: Recipe, is_sharded: bool = False) -> Start:
    """The same weights in every process, in fp32 on the CPU. If sharded, each has its own rows."""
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
    elif base:
        model, applied = load_edited(locate_trained(base), _CPU, torch.float32, config, edit, seed)
    else:
        model, applied = _new_model(config, edit, seed, is_sharded)
    if not edit and not departures(model):
        return Start(model, applied)
    names = added if edit else added_parameters(model)
    return Start(model, applied, frozenset(map(model.get_parameter, names)))


def end_point(
    origin: Origin, recipe: Recipe, is_sharded: bool, weights: dict[str, Tensor]
) -> Start:
    """A model with no adapters and no faster equals, which holds a trainer's `best_weights`."""
    if is_sharded:  # they are complete, and too large to copy
        with torch.device("meta"):
            model = Transformer(recipe.model)
        names = names_of_each(model).items()
        state = {alias: weights[name] for name, aliases in names for alias in aliases}
        model.load_state_dict(state, assign=True)
        model.tie_weights()
        use_edited_core(model)
        return Start(model.eval())
    start = starting_point(origin, recipe)
    own = named_tensors(start.model)
    adapted = {name.rpartition(".")[0] for name in weights.keys() - own.keys()}
    merged = merge_lora(own | weights, adapted)
    with torch.no_grad():
        for name, tensor in own.items():
            tensor.copy_(merged[name])
    start.model.eval()
    return start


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
