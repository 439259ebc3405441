"""A run's tokenizer, which is trained or else its base model's, and the tokens of its data."""

import shutil
from dataclasses import replace
from typing import Any

import tokenizers

from glassformer.config.model import ModelConfig
from glassformer.text.bpe import MIN_VOCAB_SIZE, train_tokenizer, wrap_backend
from glassformer.text.tokenizer import Tokenizer
from glassformer.training.batches import require_scored
from glassformer.training.contents import report
from glassformer.training.corpus import Corpus
from glassformer.training.dataset import Dataset
from glassformer.training.events import Listener
from glassformer.training.origin import Origin
from glassformer.training.source_lengths import record_source_lengths, with_source_lengths
from glassformer.training.tasks import Task
from glassformer.training.token_store import TokenStore

_TOKENIZER = "tokenizer.json"


def tokenize(
    origin: Origin,
    dataset: Dataset,
    base_tokenizer: Tokenizer | None,
    config: ModelConfig,
    share: float,
    token_store: TokenStore,
    listen: Listener,
) -> ModelConfig:
    """Tokenize the data. Returns the config with the size of the vocabulary that came out."""
    shutil.rmtree(token_store.folder, ignore_errors=True)
    token_store.folder.mkdir()
    if base_tokenizer:
        tokenizer = dataset.task.tokenizer(base_tokenizer)
    else:
        backend = new_tokenizer(dataset, config, share, origin.model is not None).backend
        (token_store.folder / _TOKENIZER).write_text(backend.to_str(), encoding="utf-8")
        size = backend.get_vocab_size()
        if origin.model is None:  # an object keeps its rows, even if some are left over
            source_size = config.source_vocab_size and size
            config = replace(config, vocab_size=size, source_vocab_size=source_size)
        tokenizer, _ = open_companions(origin, dataset.task, token_store)
    if isinstance(dataset, Corpus):
        dataset.encode(tokenizer, token_store, share)
        return config
    report(dataset.encode(tokenizer, token_store, share), listen)
    require_scored(token_store)
    if dataset.task.has_encoder or not origin.request.data.files:
        record_source_lengths(dataset.pairs(), tokenizer, token_store.folder)
    return config


def new_tokenizer(dataset: Dataset, config: ModelConfig, share: float, is_built: bool) -> Tokenizer:
    # The sample does not depend on the vocabulary's size, which may come out smaller than
    # was asked: a recipe then still gives the same tokenizer.
    sample = dataset.sample(round(min(2**25, max(2**21, share * dataset.n_bytes / 4))))
    size = max(MIN_VOCAB_SIZE, config.smallest_vocab_size if is_built else config.vocab_size)
    return train_tokenizer(sample, size, end_sources=dataset.task.has_encoder)


def open_companions(
    origin: Origin, task: Task, token_store: TokenStore
) -> tuple[Tokenizer, dict[str, Any]]:
    """The run's tokenizer, and the decoding defaults that come with a base model."""
    if inherited := origin.companions():
        tokenizer, generation = inherited
    else:
        backend = tokenizers.Tokenizer.from_file(str(token_store.folder / _TOKENIZER))
        tokenizer, generation = wrap_backend(backend), {}
    is_new_translator = task.has_encoder and not inherited
    tokenizer = with_source_lengths(tokenizer, token_store.folder, is_new_translator)
    return task.tokenizer(tokenizer), generation
