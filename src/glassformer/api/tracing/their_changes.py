"""`--set` for a family that only transformers knows."""

from collections.abc import Mapping
from itertools import cycle, islice
from typing import Any

from glassformer.config.fields import convert, field_name
from glassformer.config.model import Depth
from glassformer.errors import UserError
from glassformer.verify.their_model import nested, text_config, their_config

# transformers gives these names to every family, whatever its config.json calls them.
_THEIRS = {
    "n_layers": "num_hidden_layers",
    "n_encoder_layers": "encoder_layers",
    "d_model": "hidden_size",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "d_ff": "intermediate_size",
    "context": "max_position_embeddings",
    "window": "sliding_window",
    "tie_embeddings": "tie_word_embeddings",
}


def with_changes(values: Mapping[str, Any], changes: Mapping[str, Any]) -> Mapping[str, Any]:
    """The config.json with its language model changed, by its own keys or by ours."""
    if not changes:
        return values
    config, values = text_config(their_config(values)), nested(values)
    is_nested = isinstance(values.get("text_config"), dict)
    text, wanted = dict(values["text_config"] if is_nested else values), {}
    for given, value in changes.items():
        key = _their_key(config, given)
        if key == config.attribute_map.get("num_hidden_layers", "num_hidden_layers"):
            text = _deepened(text, config.num_hidden_layers, value := convert(given, value, Depth))
        text = {k: v for k, v in text.items() if config.attribute_map.get(k) != key}
        text[key] = wanted[key] = value
    changed = {**values, "text_config": text} if is_nested else text
    config = text_config(their_config(changed))
    for key, value in wanted.items():
        if not isinstance(value, dict | list) and getattr(config, key, value) != value:
            raise UserError(
                f"transformers works out {key} from this config's other keys, and makes it "
                f"{getattr(config, key)!r:.80}. Edit a copy of the config.json."
            )
    return changed


def _their_key(config: Any, given: str) -> str:
    key = field_name(given)
    if hasattr(config, given):
        key = given
    elif key == "n_layers" and config.is_encoder_decoder:
        key = "num_decoder_layers" if hasattr(config, "num_decoder_layers") else "decoder_layers"
    elif not hasattr(config, key):
        key = _THEIRS.get(key, key)
    key = config.attribute_map.get(key, key)
    if key.startswith("_") or not hasattr(config, key) or callable(getattr(config, key)):
        raise UserError(
            f"A {config.model_type} config has no setting {given!r:.80}. "
            "Use a key of its config.json, or a size such as n_layers or d_model."
        )
    return key


def _deepened(values: Mapping[str, Any], old: int, new: int) -> dict[str, Any]:
    """A setting that has an entry for each layer is cut, or repeated."""

    def resized(key: str, value: Any) -> Any:
        if isinstance(value, str) and key.endswith("pattern") and len(value) == old:
            return "".join(islice(cycle(value), new))
        is_other_list = key == "architectures" or key.endswith("_id")
        if isinstance(value, list) and len(value) == old and not is_other_list:
            return list(islice(cycle(value), new))
        return value

    return {key: resized(key, value) for key, value in values.items()}
