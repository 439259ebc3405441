"""A batch of sequences being decoded. Sampling and beam search see nothing but this."""

from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from glassformer.errors import UserError

if TYPE_CHECKING:
    from glassformer.config.model import ModelConfig

Logits = NDArray[np.float32]  # (rows, V), valid until the state's next call
Rows = Sequence[Sequence[int]]  # token ids, in rows that may differ in length


class State(Protocol):
    """The caller keeps each row within the model's context.

    A state may also offer `likeliest(count)`, a faster `candidates.likeliest` of its last logits.
    """

    def feed(self, tokens: Rows) -> Logits:
        """Append one or more tokens to each row, and return the logits for what follows each."""

    def select(self, rows: Sequence[int]) -> None:
        """Keep these rows, in this order. A row may be repeated."""


class Engine(Protocol):
    """A way to run one model.

    An engine may also offer `map(work, tasks)`, a faster `map` over tasks that each start a state,
    and `logits_along(ids)`, a faster way to the logits after each token of one text.
    """

    config: "ModelConfig"

    def start(self, n_rows: int, sources: Rows | None = None) -> State:
        """Empty rows. For a model with an encoder, each row reads its own source."""


def check_rows(rows: Rows, vocab_size: int, longest: int, context: int) -> list[int]:
    """All the ids in one list. Compiled code trusts them, so nothing out of range gets past."""
    if not all(map(len, rows)):
        raise UserError("A row is empty: give each at least 1 token.")
    if longest > context:
        raise UserError(f"A row has {longest} tokens, but the model's context is {context}.")
    ids = list(chain.from_iterable(rows))
    for token in (min(ids), max(ids)):
        if not 0 <= token < vocab_size:
            raise UserError(f"Token id {token} is outside the vocabulary of {vocab_size}.")
    return ids


def round_up(n: int) -> int:
    """To a power of two."""
    return 1 << (n - 1).bit_length()
