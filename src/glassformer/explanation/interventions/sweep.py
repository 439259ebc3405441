"""Replace each head's output in turn, and measure how the model's answer moves."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from glassformer.abandoning import stop_if_abandoned
from glassformer.explanation.interventions.metric import Metric
from glassformer.explanation.interventions.spots import Spot
from glassformer.model import KVCache, Transformer
from glassformer.model.devices import own_random_state
from glassformer.step.batch import Batch

MAX_TOKENS = 2_048  # of one pass. More would be no quicker, and would take more memory

Outputs = Mapping[Spot, Tensor]  # what each core's heads are to give: (1, H, T or 1, E or 1)


class Head(NamedTuple):
    spot: Spot
    number: int


def heads_of(outputs: Outputs) -> list[Head]:
    return [Head(spot, index) for spot in outputs for index in range(spot.n_heads)]


@torch.no_grad()
def one_by_one(model: Transformer, batch: Batch, metric: Metric, outputs: Outputs) -> Tensor:
    """The change in the metric for each head, by the model's own forward pass and nothing less."""

    def measure() -> Tensor:
        stop_if_abandoned()
        with own_random_state(batch.ids.device):  # every pass draws the same noise
            return metric.of_logits(model(batch.ids, source=batch.source)[:, metric.places])

    found = []
    for spot, index in heads_of(outputs):
        with spot.hook(model, partial(_put, outputs[spot], [index])):
            found.append(measure())
    return torch.cat(found) - measure()


class GrowingBatch:
    """What `one_by_one` gives, for a stock model, in one pass through the blocks.

    Row 0 is the model as it is. A head's row is copied from it on reaching that head's layer, so
    nothing below is computed again, and each weight is read once for all the heads.
    """

    def __init__(
        self, model: Transformer, batch: Batch, metric: Metric, start: int, may_trim: bool
    ) -> None:
        """No output differs before the position `start`. `may_trim` if no hook needs every row."""
        config = model.config
        self.model, self.batch, self.metric, self.may_trim = model, batch, metric, may_trim
        # In a decoder, later positions change no earlier one, unless RoPE follows the length.
        is_causal = not (config.encoder_only or config.scalings_by_length)
        self.start = min(start, *metric.places) if is_causal and not config.has_encoder else 0
        self.end = max(metric.places) + 1 if is_causal else batch.ids.shape[1]
        self.cache = KVCache(config) if self.start else None

    @torch.no_grad()
    def changes(self, outputs: Outputs) -> Tensor:
        model, batch = self.model, self.batch
        if self.cache and not self.cache.length:
            model.decode(batch.ids[:, : self.start], cache=self.cache)
        length = max(self.end - self.start, 0 if batch.source is None else batch.source.shape[1])
        heads, size = heads_of(outputs), max(1, MAX_TOKENS // length)
        groups = (heads[first : first + size] for first in range(0, len(heads), size))
        return torch.cat([self._run(group, outputs) for group in groups])

    def _run(self, heads: Sequence[Head], outputs: Outputs) -> Tensor:
        """The heads are of one kind of attention, in the order of their layers."""
        model, batch = self.model, self.batch
        places = [place - self.start for place in self.metric.places]
        with ExitStack() as hooks:
            for spot in dict.fromkeys(head.spot for head in heads):
                indices = [head.number for head in heads if head.spot == spot]
                block = model.get_submodule(spot.name.rsplit(".", 2)[0])
                hooks.enter_context(block.register_forward_pre_hook(partial(_grow, len(indices))))
                output = outputs[spot]
                if output.shape[2] > 1 and "T" in spot.axes:
                    output = output[:, :, self.start : self.end]
                hooks.enter_context(spot.hook(model, partial(_put, output, indices)))
            for block in model.stack.blocks:
                hooks.enter_context(block.register_forward_pre_hook(_share))
            if self.may_trim:  # after the last attention, no other position is read
                last = model.stack.blocks[-1].get_submodule("ffn_residual")
                hooks.enter_context(last.register_forward_pre_hook(partial(_keep, places)))
            memory = None if batch.source is None else model.encode(batch.source)
            n_rows = 1 if memory is None else len(memory)
            ids = batch.ids[:, self.start : self.end].expand(n_rows, -1)
            x = model.decode(ids, memory, cache=copy(self.cache))
        found = self.metric.of_vectors(x if self.may_trim else x[:, places], model.head)
        return found[1:] - found[0]


def _put(output: Tensor, heads: list[int], x: Tensor) -> Tensor:
    """Each of the last rows has one head replaced."""
    x = x.clone()
    x[range(len(x) - len(heads), len(x)), heads] = output[0, heads]
    return x


def _grow(n_more: int, block: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    x, *rest = arguments
    return torch.cat([x, x[:1].expand(n_more, -1, -1)]), *rest


def _share(block: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Every row reads the one source, and a copy of the one cache, which so stays as it is."""
    stop_if_abandoned()
    x, mask, rotation, memory, memory_mask, cache, memory_cache = arguments
    if memory is not None:
        memory = memory.expand(len(x), -1, -1)
    if cache is not None:
        cache = copy(cache)
        cache.select(x.new_zeros(len(x), dtype=torch.int64))
    return x, mask, rotation, memory, memory_mask, cache, memory_cache


def _keep(places: list[int], residual: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(x[:, places] if isinstance(x, Tensor) else x for x in arguments)
