"""transformers 5 writes that every T5 has a tied head, and unties it on finding one stored."""

from pathlib import Path
from typing import Any

from glassformer.store.files import MAX_JSON_BYTES, WEIGHT_FILES, read_bytes


def with_true_ties(values: dict[str, Any], folder: Path | None = None) -> dict[str, Any]:
    """The weights say which it is. Without them, a T5 that does not scale its output is untied."""
    if values.get("model_type") != "t5" or "scale_decoder_outputs" not in values:
        return values
    if folder and not any((folder / name).is_file() for name in WEIGHT_FILES):
        return values
    names = _stored_names(folder) if folder else None
    is_untied = b'"lm_head.weight"' in names if names else not values["scale_decoder_outputs"]
    return values | {"tie_word_embeddings": False} if is_untied else values


def _stored_names(folder: Path) -> bytes | None:
    """The JSON that lists them, which a safetensors file has after its length."""
    whole, index = (folder / name for name in WEIGHT_FILES[:2])
    if whole.is_file():
        with whole.open("rb") as file:
            return file.read(min(int.from_bytes(file.read(8), "little"), MAX_JSON_BYTES))
    return read_bytes(index) if index.is_file() else None
