"""A model with all that it needs to read and write text."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from glassformer.edits.apply import Applied
from glassformer.model.transformer import Transformer
from glassformer.text.tokenizer import Tokenizer


@dataclass
class Bundle:
    model: Transformer
    tokenizer: Tokenizer
    # The model's own decoding defaults, under the names of Hugging Face's generation_config.json.
    generation: Mapping[str, Any] = field(default_factory=dict)
    edit: Applied | None = None  # the last one that `load` or `train` applied to the model
