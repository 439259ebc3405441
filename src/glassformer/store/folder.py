"""Our model folder: config.json, model.safetensors and the tokenizer's files."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from glassformer.config.fields import build, normalize
from glassformer.errors import UserError
from glassformer.store.bundle import Bundle
from glassformer.store.files import to_json, write_files
from glassformer.store.generation import read_generation
from glassformer.store.layout import named_tensors
from glassformer.store.locate import FORMAT_VERSION, Location
from glassformer.store.tensors import write_weights
from glassformer.store.vocabulary import read_vocabulary, vocabulary_files
from glassformer.text.source_lengths import (
    SourceLengths,
    read_source_lengths,
    source_lengths_entry,
)
from glassformer.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class _Roles:
    """What config.json says of the tokenizer."""

    start_id: int
    end_ids: tuple[int, ...]
    chat_template: str | None = None

    def __post_init__(self) -> None:
        normalize(self)


def save_folder(bundle: Bundle, folder: Path) -> None:
    """The config arrives last, so a folder that has one is whole. Other files are left alone."""
    model, tokenizer = bundle.model, bundle.tokenizer
    settings = {
        "format_version": FORMAT_VERSION,
        "model": model.config.to_dict(),
        "tokenizer": vars(_Roles(tokenizer.start_id, tokenizer.end_ids, tokenizer.chat_template)),
        "generation": dict(bundle.generation),
        **source_lengths_entry(tokenizer.source_lengths),
    }
    weights = partial(write_weights, named_tensors(model))
    files = vocabulary_files(tokenizer)
    # The weights go first: Windows refuses to replace them while a loaded model has them mapped.
    write_files(
        Path(folder), {"model.safetensors": weights, **files, "config.json": to_json(settings)}
    )


def read_companions(location: Location) -> tuple[Tokenizer, dict[str, Any]]:
    """The tokenizer, and the decoding defaults."""
    values = location.values.get("tokenizer")
    if not isinstance(values, dict) or not values.get("end_ids"):
        raise UserError(f"The config of {location.name} does not give the tokenizer's end_ids.")
    roles = build(_Roles, values)
    backend, pieces = read_vocabulary(location, {})
    generation = read_generation(location.values.get("generation", {}))
    # A translator whose folder does not say is taken to know single sentences. A model that must
    # write some least length is no translator: it was fine-tuned from one that summarises.
    summarises = generation.get("min_length", 0) > 2 or generation.get("min_new_tokens", 0) > 1
    translates = location.config().has_encoder and not summarises
    lengths = read_source_lengths(location.values, SourceLengths() if translates else None)
    tokenizer = Tokenizer(
        backend, roles.start_id, roles.end_ids, roles.chat_template, pieces, lengths
    )
    return tokenizer, generation
