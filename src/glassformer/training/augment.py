"""Noise on a batch, so that data which is seen many times is never seen quite the same."""

import json
from functools import partial

import torch
from torch import Tensor

from glassformer.step.batch import IGNORE, Batch
from glassformer.text.tokenizer import Tokenizer
from glassformer.training.recipe import Recipe
from glassformer.training.tasks import task_of


class Augmenter:
    def __init__(self, recipe: Recipe, tokenizer: Tokenizer) -> None:
        self._task, self._feed = task_of(recipe.kind), recipe.feed
        self._halves = _halves(tokenizer) if recipe.feed.token_splitting else None

    def __call__(self, batch: Batch, rate: float) -> Batch:
        # Splitting fades with the rate, so the model ends on the tokens that it will be given.
        if share := self._feed.token_splitting * rate:
            batch = self._task.with_split_tokens(
                batch, partial(self._split, share=share), self._feed.seq
            )
        if share := self._feed.input_noise:
            ids = batch.ids
            others = ids.flatten()[torch.randint(ids.numel(), ids.shape)]
            batch = batch._replace(ids=ids.where(torch.rand(ids.shape) >= share, others))
        return batch

    def _split(self, rows: Tensor, share: float) -> Tensor:
        """Write some tokens as their two halves. Rows are padded with IGNORE, before and after."""
        assert self._halves is not None
        halves = self._halves[rows.clamp(min=0)]  # (B, T, 2)
        is_split = (torch.rand(rows.shape) < share) & (halves[..., 0] != IGNORE) & (rows != IGNORE)
        unsplit = torch.stack([rows, torch.full_like(rows, IGNORE)], dim=-1)
        spread = halves.where(is_split[..., None], unsplit).flatten(1)  # (B, 2T), with gaps
        is_gap = spread == IGNORE
        return spread.gather(1, is_gap.argsort(dim=1, stable=True))[:, : (~is_gap).sum(1).max()]


def _halves(tokenizer: Tokenizer) -> Tensor:
    """(V, 2): the two tokens that each was merged from, unless that would cut a character."""
    model = json.loads(tokenizer.backend.to_str())["model"]
    pieces = tokenizer.pieces(range(tokenizer.vocab_size))
    halves = [(IGNORE, IGNORE)] * tokenizer.vocab_size
    for left, right in model.get("merges", ()):
        pair = model["vocab"][left], model["vocab"][right]
        if not any("�" in pieces[half] for half in pair):
            halves[model["vocab"][left + right]] = pair
    return torch.tensor(halves)
