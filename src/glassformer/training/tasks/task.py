"""What every task says, and what those share whose data comes as separate examples."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from glassformer.config.model import ModelConfig
from glassformer.errors import UserError
from glassformer.step.batch import Batch
from glassformer.step.learner import MakeObjective
from glassformer.step.objective import CrossEntropy
from glassformer.text.account import Account
from glassformer.text.messages import Record
from glassformer.text.tokenizer import Tokenizer
from glassformer.training.batches import Buckets, ExampleTable, Windows, require_scored
from glassformer.training.examples import SPLITS, EncodedExample
from glassformer.training.recipe import Feed, Recipe
from glassformer.training.shown import Example
from glassformer.training.sizing import MAX_SEQ, Rules
from glassformer.training.token_store import TokenStore

Split = Callable[[Tensor], Tensor]  # writes some of each row's tokens as their two halves
Kind = TypeVar("Kind", bound=Record)


class Bounds(NamedTuple):
    """What the user and the model have already settled about the length of a sequence."""

    asked: int | None  # with --seq
    usual: int  # where the data has no lengths of its own
    is_named: bool  # the shape is one that the user gave
    is_free: bool  # the model's context may follow the data


class Extent(NamedTuple):
    """How much tokenized data there is."""

    seq: int  # the longest sequence
    mean_length: float
    n_tokens: int
    n_held_out: int


class Prompt(NamedTuple):
    """Some held-out data, for a model to go on from."""

    text: str  # as it is shown
    ids: list[int]
    wanted: list[int] | None = None  # the answer that the data has
    source: list[int] | None = None


class Task(ABC):
    kind: str  # as a recipe spells it
    rules: Rules
    has_encoder = False
    has_reference = False  # its objective compares the model with the one that it started as
    has_even_batches = False  # all of one shape, so that they can be compiled
    n_sequences = 1  # in one example, which must go through the model together
    scored_tokens: str  # the name of the array that holds them

    def objective(self, recipe: Recipe) -> MakeObjective:
        return CrossEntropy

    def tokenizer(self, plain: Tokenizer) -> Tokenizer:
        """The one that this data is written with, and that is saved with the model."""
        return plain

    @abstractmethod
    def measure(
        self, config: ModelConfig, token_store: TokenStore, bounds: Bounds
    ) -> tuple[ModelConfig, Extent]:
        """The config with a context that suits the data, and how much data there is."""

    @abstractmethod
    def batches(
        self, token_store: TokenStore, feed: Feed, tokenizer: Tokenizer
    ) -> Windows | Buckets: ...

    @abstractmethod
    def steps_per_epoch(self, token_store: TokenStore, feed: Feed) -> float: ...

    def with_split_tokens(self, batch: Batch, split: Split, seq: int) -> Batch:
        return batch

    @abstractmethod
    def prompts(self, tokenizer: Tokenizer, held_out: Sequence[Batch]) -> list[Prompt]:
        """The few by which a run shows what its model has learned."""


class ExampleTask(Task, Generic[Kind]):
    """Each example is a row of a batch, among others of about its length."""

    scored_tokens = "training.labels"
    table = ExampleTable

    @abstractmethod
    def rows(
        self, tokenizer: Tokenizer, examples: Sequence[Kind], account: Account
    ) -> Iterator[EncodedExample]: ...

    @abstractmethod
    def shown(self, tokenizer: Tokenizer, example: Kind) -> Example:
        """An example as the preview shows it."""

    @abstractmethod
    def prompt(self, tokenizer: Tokenizer, example: Batch) -> Prompt: ...

    def prompts(self, tokenizer: Tokenizer, held_out: Sequence[Batch]) -> list[Prompt]:
        """Batches come longest first. The shorter half is quicker to answer, and to read."""
        examples = [example for batch in held_out for example in batch.split(1)]
        places = dict.fromkeys(len(examples) * sixths // 6 for sixths in (3, 4, 5))
        return [self.prompt(tokenizer, examples[place]) for place in places]

    def measure(
        self, config: ModelConfig, token_store: TokenStore, bounds: Bounds
    ) -> tuple[ModelConfig, Extent]:
        widths, held_out = (self.table(token_store, split).widths for split in SPLITS)
        may_grow = bounds.is_free and not bounds.is_named
        limit = MAX_SEQ if may_grow else min(config.context, MAX_SEQ)
        # A few freak examples should not set the memory that every batch is allowed.
        every = np.concatenate([widths, held_out])
        seq = bounds.asked or min(limit, int(every.max()), 4 * int(np.quantile(every, 0.99)))
        longest = int(every.max()) if may_grow else min(config.context, int(every.max()))
        n_lost = int(((every > seq) & (every <= longest)).sum())
        if not bounds.asked and n_lost > (every <= seq).sum():
            raise UserError(
                "{n_lost:,} of the {n:,} examples are longer than the usual {seq:,} tokens. Give "
                "--seq {longest} to keep them, or --seq {seq} to leave them out.",
                n_lost=n_lost,
                n=len(every),
                seq=seq,
                longest=longest,
            )
        if may_grow and not bounds.asked:
            config = config.replace(context=max(64, 2 ** math.ceil(math.log2(1.25 * seq))))
        kept = widths[widths <= seq] if widths.min() <= seq else widths
        kept, held_out = self.n_sequences * kept, self.n_sequences * held_out
        return config, Extent(seq, float(kept.mean()), int(kept.sum()), int(held_out.sum()))

    def batches(self, token_store: TokenStore, feed: Feed, tokenizer: Tokenizer) -> Buckets:
        return self._buckets(token_store, feed)

    def steps_per_epoch(self, token_store: TokenStore, feed: Feed) -> float:
        return self._buckets(token_store, feed).steps_per_epoch

    def _buckets(self, token_store: TokenStore, feed: Feed) -> Buckets:
        require_scored(token_store)
        training, held_out = (self.table(token_store, split) for split in SPLITS)
        return Buckets(training, held_out, feed)
