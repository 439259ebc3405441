"""Stored tokens -> batches. A step's batch follows from the seed and the step's number alone,
so a run needs no saved state to go on from where it was, on any number of processes."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import TypeVar
from weakref import WeakMethod

import numpy as np
import torch
from numpy.typing import NDArray

from glassformer.errors import UserError
from glassformer.phrases import Phrase
from glassformer.step.batch import IGNORE, Batch
from glassformer.text.tokenizer import Tokenizer
from glassformer.training.recipe import Feed
from glassformer.training.token_store import Ints, TokenStore

Longs = NDArray[np.int64]
Order = TypeVar("Order")


class Windows:
    """Running text, cut afresh in each epoch into windows that come in a shuffled order."""

    def __init__(self, token_store: TokenStore, feed: Feed, tokenizer: Tokenizer) -> None:
        self._feed, self._tokenizer = feed, tokenizer
        self._tokens, self._held_out = map(
            token_store.read, ("training.tokens", "validation.tokens")
        )
        if len(self._tokens) <= feed.seq:
            raise UserError(
                "seq is {seq:,}, but the text has {n:,} tokens.", seq=feed.seq, n=len(self._tokens)
            )
        self._n_windows = count_windows(len(self._tokens), feed.seq)
        self.steps_per_epoch = self._n_windows / feed.batch
        self._starts = _remembering(self._shuffled_starts, 2)

    def _shuffled_starts(self, epoch: int) -> Longs:
        random, seq = np.random.default_rng([self._feed.seed, epoch]), self._feed.seq
        spare = len(self._tokens) - self._n_windows * seq
        return random.permutation(self._n_windows) * seq + random.integers(spare)

    def batch(self, step: int) -> Batch:
        first = step * self._feed.batch
        places = (divmod(n, self._n_windows) for n in range(first, first + self._feed.batch))
        starts = np.array([self._starts(epoch)[index] for epoch, index in places])
        rows = _tensor(self._tokens[starts[:, None] + np.arange(self._feed.seq + 1)])
        return Batch(rows[:, :-1], rows[:, 1:])

    def validation(self) -> Iterator[Batch]:
        everything = windows_of(self._held_out, self._feed.seq, self._tokenizer)
        stride = -(-len(self._held_out) // self._feed.validation_tokens)
        batch = Batch(everything.ids[::stride], everything.labels[::stride])
        if not batch.n_scored:
            raise _nothing_to_score("validation")
        yield batch


def count_windows(n_tokens: int, seq: int) -> int:
    """In an epoch. One window is spare, so that each epoch can cut the text at other places."""
    return max(1, (n_tokens - 1) // seq - 1)


def windows_of(tokens: Ints, seq: int, tokenizer: Tokenizer) -> Batch:
    """Windows that do not overlap and score each token once, but for marks between documents."""
    seq = max(1, min(seq, len(tokens) - 1))
    padded = np.pad(tokens, (0, -(len(tokens) - 1) % seq), constant_values=tokenizer.end_id)
    is_mark = np.isin(padded[1:], [tokenizer.start_id, tokenizer.end_id])
    labels = np.where(is_mark, IGNORE, padded[1:])
    return Batch(_tensor(padded[:-1]).view(-1, seq), _tensor(labels).view(-1, seq))


class Ragged:
    """Rows of different lengths, stored end to end."""

    def __init__(self, token_store: TokenStore, name: str) -> None:
        self._values, self.lengths = token_store.read(name), token_store.read(f"{name}.lengths")
        self._starts = np.cumsum(self.lengths) - self.lengths

    def padded(self, rows: Longs, filler: int) -> torch.Tensor:
        columns = np.arange(self.lengths[rows].max())
        values = self._values.take(self._starts[rows, None] + columns, mode="clip")
        return _tensor(np.where(columns < self.lengths[rows, None], values, filler))


class ExampleTable:
    """The examples of one split."""

    def __init__(self, token_store: TokenStore, split: str) -> None:
        self.ids, self.labels, self.source = (
            Ragged(token_store, f"{split}.{part}") for part in ("ids", "labels", "source")
        )
        self.widths = np.maximum(self.ids.lengths, self.source.lengths)
        self._has_sources = bool(self.source.lengths.any())

    def batch(self, rows: Longs) -> Batch:
        batch = Batch(self.ids.padded(rows, 0), self.labels.padded(rows, IGNORE))
        if not self._has_sources:
            return batch
        source = self.source.padded(rows, -1)
        return batch._replace(source=source.clamp(min=0), source_real=source >= 0)

    def group(self, rows: Longs, n_tokens: float) -> list[Longs]:
        """Batches of about `n_tokens`, each of examples that are alike in length."""
        rows = rows[np.argsort(self.widths[rows], kind="stable")]
        groups, end = [], len(rows)
        while end > 0:
            size = max(1, round(n_tokens / max(1, self.widths[rows[end - 1]])))
            groups.append(rows[max(0, end - size) : end])
            end -= size
        return groups


class PreferenceTable(ExampleTable):
    """A record is stored as two rows, its chosen answer's first. In a batch it is one, (2, T)."""

    def __init__(self, token_store: TokenStore, split: str) -> None:
        super().__init__(token_store, split)
        self.widths = self.widths.reshape(-1, 2).max(axis=1)

    def batch(self, rows: Longs) -> Batch:
        both = super().batch((2 * rows[:, None] + (0, 1)).ravel())
        return Batch(both.ids.unflatten(0, (-1, 2)), both.labels.unflatten(0, (-1, 2)))


class Buckets:
    """Examples in batches by length, which wastes little on padding. Too long ones are left out."""

    def __init__(self, training: ExampleTable, held_out: ExampleTable, feed: Feed) -> None:
        self._training, self._held_out, self._feed = training, held_out, feed
        self.n_examples = len(training.widths)
        self._rows = np.flatnonzero(self._training.widths <= feed.seq)
        if not len(self._rows) or self._held_out.widths.min() > feed.seq:
            shortest = max(self._training.widths.min(), self._held_out.widths.min())
            raise UserError(
                "No example fits into {seq} tokens: that takes {shortest} or more. Raise --seq, "
                "or shorten the examples.",
                seq=feed.seq,
                shortest=shortest,
            )
        self.n_left_out = sum(
            int((table.widths > feed.seq).sum()) for table in (self._training, self._held_out)
        )
        self._held_out_rows = np.flatnonzero(held_out.widths <= feed.seq)
        ends = held_out.widths[self._held_out_rows].cumsum()
        self.n_held_out, self.n_held_out_tokens = len(ends), int(ends[-1])
        self.n_validated = min(len(ends), int(np.searchsorted(ends, feed.validation_tokens)) + 1)
        self._n_tokens = feed.batch * float(self._training.widths[self._rows].mean())
        self._groups = _remembering(self._shuffled_groups, 1)
        self.steps_per_epoch = len(self._groups(0))

    def _shuffled_groups(self, epoch: int) -> list[Longs]:
        random = np.random.default_rng([self._feed.seed, epoch])
        groups = self._training.group(random.permutation(self._rows), self._n_tokens)
        return [groups[index] for index in random.permutation(len(groups))]

    def rows(self, step: int) -> Longs:
        epoch, index = divmod(step, self.steps_per_epoch)
        return self._groups(epoch)[index]

    def batch(self, step: int) -> Batch:
        return self._training.batch(self.rows(step))

    def validation(self) -> Iterator[Batch]:
        rows = self._held_out_rows[: self.n_validated]
        return map(self._held_out.batch, self._held_out.group(rows, self._n_tokens))


def require_scored(token_store: TokenStore) -> None:
    """A loss over no tokens would be 0, which looks like a perfect model."""
    for split in ("training", "validation"):
        if token_store.read(f"{split}.labels").max(initial=IGNORE) == IGNORE:
            raise _nothing_to_score(split)


def _nothing_to_score(split: str) -> UserError:
    data = Phrase("The training data") if split == "training" else Phrase("The validation data")
    return UserError(
        "{data} has no token to score, so it has no loss. `train --preview` shows what is scored, "
        "and what is left out and why.",
        data=data,
    )


def _remembering(shuffle: Callable[[int], Order], n_epochs: int) -> Callable[[int], Order]:
    """A cache that does not keep the method's object alive, and with it the mapped files."""
    method = WeakMethod(shuffle)
    return lru_cache(n_epochs)(lambda epoch: method()(epoch))  # type: ignore[misc]


def _tensor(values: NDArray[np.integer]) -> torch.Tensor:
    return torch.from_numpy(values.astype(np.int64))
