"""The model that a run starts from, a new one or one to fine-tune, and the one that it ends as."""

from contextlib import nullcontext

import torch
from torch import Tensor

from glassformer.model.initialize import start_quietly
from glassformer.model.lora import merge_lora
from glassformer.model.transformer import Transformer
from glassformer.step.outline import Outlining, outline_of
from glassformer.store.bundle import Bundle
from glassformer.store.layout import names_of_each
from glassformer.store.load import load_model, locate_trained
from glassformer.training.prepare import open_companions
from glassformer.training.recipe import Recipe
from glassformer.training.request import Request
from glassformer.training.shelf import Shelf
from glassformer.training.team import Team


def starting_point(request: Request, recipe: Recipe, shelf: Shelf, team: Team) -> Bundle:
    """The same weights in every process, in fp32 on the CPU. Under FSDP, each has its own rows."""
    torch.default_generator.manual_seed(recipe.feed.seed)
    is_sharded = team.shards(recipe.parallelism)
    if request.base:
        location, convert = locate_trained(request.base), outline_of if is_sharded else None
        model = load_model(location, torch.device("cpu"), torch.float32, recipe.model, convert)
    else:
        with Outlining() if is_sharded else nullcontext():
            start_quietly(model := Transformer(recipe.model))
    return Bundle(model, *open_companions(request, recipe.kind, shelf))


def end_point(
    request: Request, recipe: Recipe, shelf: Shelf, team: Team, weights: dict[str, Tensor]
) -> Bundle:
    """A plain model that holds a trainer's `best_weights`."""
    if team.shards(recipe.parallelism):  # they are complete, and too large to copy
        with torch.device("meta"):
            model = Transformer(recipe.model)
        names = names_of_each(model).items()
        state = {alias: weights[name] for name, aliases in names for alias in aliases}
        model.load_state_dict(state, assign=True)
        model.tie_weights()
        return Bundle(model.eval(), *open_companions(request, recipe.kind, shelf))
    bundle = starting_point(request, recipe, shelf, team)
    own = dict(bundle.model.named_parameters())
    weights = merge_lora(own | weights, {name.rpartition(".")[0] for name in weights.keys() - own})
    bundle.model.eval().load_state_dict(weights, strict=False)
    return bundle
