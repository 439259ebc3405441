"""Ways to decode that assume less of a model than `EagerState` does, and take longer."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from glassformer.decode.eager import EagerState, pad_left
from glassformer.decode.state import Logits, Rows
from glassformer.errors import UserError
from glassformer.model.cache import KVCache
from glassformer.model.transformer import Transformer


def forward_logits(model: Transformer, row: Sequence[int], source: Sequence[int] | None) -> Logits:
    """What follows one whole row, (V,). Every other way of decoding is held to this."""
    last = logits_along(model, row, source)[-1]
    return last.float().cpu().numpy().copy()  # a view would keep every position's alive


def logits_along(model: Transformer, row: Sequence[int], source: Sequence[int] | None) -> Tensor:
    """What follows each of a row's tokens, (T, V)."""
    device = next(model.parameters()).device
    ids = torch.tensor([row], device=device)
    logits = model(ids, source=None if source is None else torch.tensor([source], device=device))
    wanted = (1, len(row), model.config.vocab_size)
    if not torch.is_tensor(logits) or logits.shape != wanted:
        found = tuple(logits.shape) if torch.is_tensor(logits) else type(logits).__name__
        raise UserError(f"The changed model must give logits of shape {wanted}, not {found}.")
    return logits[0]


class WholeRows:
    """No cache, no padding and no batch: each row is read from its start for every token."""

    def __init__(self, model: Transformer, n_rows: int, sources: Rows | None) -> None:
        self.model = model
        self.history: list[list[int]] = [[] for _ in range(n_rows)]
        self.sources: Sequence[Sequence[int] | None] = sources or [None] * n_rows

    def feed(self, tokens: Rows) -> Logits:
        self.history = [[*old, *new] for old, new in zip(self.history, tokens, strict=True)]
        rows = zip(self.history, self.sources, strict=True)
        return np.stack([forward_logits(self.model, row, source) for row, source in rows])

    def select(self, rows: Sequence[int]) -> None:
        self.history = [self.history[row] for row in rows]
        self.sources = [self.sources[row] for row in rows]


class ThroughParts(EagerState):
    """Calls `encode`, `decode` and `head`, as for a stock model."""

    # A tensor that a user's module keeps from inference mode could not be trained on afterwards.
    without_gradients = torch.no_grad

    def forget_cache(self) -> None:
        config = self.model.config
        n_layers = max(config.n_layers, len(self.model.stack.blocks))  # an edit may add blocks
        self.cache = KVCache(config.replace(n_layers=n_layers))


class ThroughForward(ThroughParts):
    """Calls the model itself, so that its hooks and a subclass's `forward` run too."""

    def encode(self) -> None:
        """`forward` does so at each call."""

    def last_logits(self, ids: Tensor) -> Tensor:
        given = {"real": self.real}
        if self.sources is not None:
            given["source"], given["source_real"] = pad_left(self.sources, self.device)
        arguments = {name: value for name, value in given.items() if value is not None}
        return self.model(ids, cache=self.cache, **arguments)[:, -1]


class RowsApart:
    """A cache for each row, so that none is padded or has neighbours."""

    def __init__(
        self, kind: type[EagerState], model: Transformer, n_rows: int, sources: Rows | None
    ) -> None:
        self.states = [kind(model, 1, sources and [sources[row]]) for row in range(n_rows)]

    def feed(self, tokens: Rows) -> Logits:
        rows = zip(self.states, tokens, strict=True)
        return np.concatenate([state.feed([new]) for state, new in rows])

    def select(self, rows: Sequence[int]) -> None:
        self.states = [_branch(self.states[row]) for row in rows]


def _branch(state: EagerState) -> EagerState:
    """The two share their tensors, which a step replaces and never writes to."""
    twin = copy.copy(state)
    twin.cache = cache = copy.copy(state.cache)
    cache.own, cache.cross = (list(map(copy.copy, layers)) for layers in (cache.own, cache.cross))
    return twin
