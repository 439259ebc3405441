"""Running text: every token is predicted from those before it."""

from collections.abc import Sequence

import torch

from glassformer.config.model import ModelConfig
from glassformer.errors import UserError
from glassformer.step.batch import Batch
from glassformer.text.tokenizer import Tokenizer
from glassformer.training import sizing
from glassformer.training.batches import Windows, count_windows
from glassformer.training.recipe import Feed
from glassformer.training.tasks.task import Bounds, Extent, Prompt, Split, Task
from glassformer.training.token_store import TokenStore

_MIN_TOKENS = 8


class TextTask(Task):
    kind = "text"
    rules = sizing.Rules(token_splitting=sizing.Ramp(5, 0.25))
    has_even_batches = True
    scored_tokens = "training.tokens"

    def measure(
        self, config: ModelConfig, token_store: TokenStore, bounds: Bounds
    ) -> tuple[ModelConfig, Extent]:
        n_tokens = len(token_store.read("training.tokens"))
        if n_tokens < _MIN_TOKENS:
            raise UserError(
                "The text makes only {n_tokens} tokens. Give it more text.", n_tokens=n_tokens
            )
        seq = min(bounds.asked or bounds.usual, n_tokens // 4)
        extent = Extent(seq, seq, n_tokens, len(token_store.read("validation.tokens")))
        return config.replace(context=seq) if bounds.is_free else config, extent

    def batches(self, token_store: TokenStore, feed: Feed, tokenizer: Tokenizer) -> Windows:
        return Windows(token_store, feed, tokenizer)

    def steps_per_epoch(self, token_store: TokenStore, feed: Feed) -> float:
        return count_windows(len(token_store.read(self.scored_tokens)), feed.seq) / feed.batch

    def with_split_tokens(self, batch: Batch, split: Split, seq: int) -> Batch:
        labels = split(batch.labels)[:, : batch.labels.shape[1]]
        return Batch(torch.cat([batch.ids[:, :1], labels[:, :-1]], dim=1), labels)

    def prompts(self, tokenizer: Tokenizer, held_out: Sequence[Batch]) -> list[Prompt]:
        opening = tokenizer.decode(held_out[0].ids[0, :8].tolist()).strip("� \n")
        return [Prompt(opening, tokenizer.encode_prompt(opening))]
