"""Decoding by calling a stock model's own modules, with a KV cache. It runs on any device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from glassformer.decode.state import Logits, Rows, check_rows
from glassformer.model.cache import KVCache
from glassformer.model.devices import limited_threads
from glassformer.model.transformer import Transformer


class EagerEngine:
    def __init__(self, model: Transformer) -> None:
        self.model, self.config = model, model.config

    def start(self, n_rows: int, sources: Rows | None = None) -> "EagerState":
        return EagerState(self.model, n_rows, sources)


class EagerState:
    """Rows are padded on the left, so that their newest tokens share a column."""

    without_gradients: Callable[..., Any] = torch.inference_mode

    def __init__(self, model: Transformer, n_rows: int, sources: Rows | None) -> None:
        self.model, self.device = model, next(model.parameters()).device
        self.history: list[list[int]] = [[] for _ in range(n_rows)]
        self.sources = sources
        self.real: Tensor | None = None  # (B, T), or None while no row is padded
        self.memory: Tensor | None = None
        self.source_real: Tensor | None = None
        self.forget_cache()
        with limited_threads(), self.without_gradients():
            self.encode()

    def encode(self) -> None:
        if self.sources is not None:
            source, self.source_real = pad_left(self.sources, self.device)
            self.memory = self.model.encode(source, self.source_real)

    def feed(self, tokens: Rows) -> Logits:
        config, counts = self.model.config, set(map(len, tokens))
        history = [[*old, *new] for old, new in zip(self.history, tokens, strict=True)]
        check_rows(tokens, config.vocab_size, max(map(len, history)), config.context)
        self.history = history
        if len(counts) > 1 or self.cache.length + max(counts) > config.context:
            self.forget_cache()  # padding inside a row would use up its window and its context
        with limited_threads(), self.without_gradients():
            ids, real = pad_left(tokens if self.cache.length else history, self.device)
            if not self.cache.length:
                self.real = real
            elif self.real is not None:
                self.real = torch.cat([self.real, torch.ones_like(ids, dtype=torch.bool)], dim=1)
            return self.last_logits(ids).float().cpu().numpy()

    def last_logits(self, ids: Tensor) -> Tensor:
        hidden = self.model.decode(
            ids, self.memory, real=self.real, source_real=self.source_real, cache=self.cache
        )
        return self.model.head(hidden[:, -1:].contiguous())[:, 0]  # (B, V)

    def select(self, rows: Sequence[int]) -> None:
        self.history = [self.history[row].copy() for row in rows]
        self.sources = self.sources and [self.sources[row] for row in rows]
        index = torch.as_tensor(rows, dtype=torch.int64, device=self.device)
        self.cache.select(index)
        self.real, self.memory, self.source_real = (
            None if x is None else x[index] for x in (self.real, self.memory, self.source_real)
        )

    def forget_cache(self) -> None:
        """The next call reads each row from its start."""
        self.cache = KVCache(self.model.config)


def pad_left(rows: Rows, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """Ids (B, T), and which of them are real: None if all are."""
    pads = [max(map(len, rows)) - len(row) for row in rows]
    padded = [[0] * n + list(row) for n, row in zip(pads, rows, strict=True)]
    ids = torch.tensor(padded, dtype=torch.int64, device=device)
    if not any(pads):
        return ids, None
    columns = torch.arange(ids.shape[1], device=device)
    return ids, columns >= torch.tensor(pads, device=device)[:, None]
