"""A few values of one forward pass, for much less than a trace costs."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from glassformer.edits.apply import evaluating
from glassformer.explanation.interventions.spots import Spot, core_paths, kinds_of_attention
from glassformer.explanation.recording import weights_in
from glassformer.explanation.records import Array
from glassformer.model import Transformer
from glassformer.model.devices import own_random_state
from glassformer.step.batch import Batch


def values_at(
    model: Transformer, spots: Iterable[Spot], batch: Batch
) -> tuple[Tensor, dict[Spot, Tensor]]:
    """The logits and these values, in a pass that leaves the model and the random state alone.

    A spot is left out if a changed model does not come to it once, with the axes that it should.
    """
    device, modules = next(model.parameters()).device, dict(model.named_modules())
    batch, seen = batch.to(device), {spot: list[Tensor]() for spot in spots}

    def keep(values: list[Tensor], x: Tensor) -> Tensor:
        values.append(x.clone())
        return x

    with ExitStack() as hooks, torch.no_grad(), evaluating(model), own_random_state(device):
        for spot, values in seen.items():
            if spot.site.module in modules:
                hooks.enter_context(spot.hook(model, partial(keep, values)))
        logits = model(batch.ids, source=batch.source)
    once = {spot: values[0] for spot, values in seen.items() if len(values) == 1}
    return logits, {spot: x for spot, x in once.items() if _has_axes(spot, x, batch)}


@contextmanager
def attention_weights(model: Transformer) -> Iterator[dict[str, dict[int, Array]]]:
    """Fills, by kind and layer, with the weights (B, H, T, S) that a pass's cores return."""
    weights: dict[str, dict[int, Array]] = {kind: {} for kind in kinds_of_attention(model)}
    modules = dict(model.named_modules(remove_duplicate=False))
    turns: dict[nn.Module, list[tuple[str, int]]] = {}  # layers that share a core call it in turn
    for path, (kind, layer) in core_paths(model).items():
        is_linear = kind == "decoder" and model.config.has_linear_attention(layer)
        if path in modules and not is_linear:
            turns.setdefault(modules[path], []).append((kind, layer))

    def keep(core: nn.Module, arguments: Any, output: Any) -> None:
        if (found := weights_in(output)) is not None and turns[core]:
            kind, layer = turns[core].pop(0)
            weights[kind][layer] = found.detach().float().cpu().numpy()

    with ExitStack() as hooks:
        for core in turns:
            hooks.enter_context(core.register_forward_hook(keep))
        yield weights


def _has_axes(spot: Spot, x: Tensor, batch: Batch) -> bool:
    lengths = {"T": batch.ids.shape[1], "S": 0 if batch.source is None else batch.source.shape[1]}
    if x.ndim != len(spot.axes) or (spot.head_axis and x.shape[spot.head_axis] % spot.n_heads):
        return False
    if spot.head_axis == 1 and x.shape[1] != spot.n_heads:
        return False
    return all(x.shape[axis] == lengths[spot.axes[axis]] for axis in spot.token_axes)
