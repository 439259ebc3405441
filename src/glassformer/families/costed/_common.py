"""Settings that several of these families share."""

from collections.abc import Callable
from typing import Any

from glassformer.config.model import MAX_LAYERS
from glassformer.families.settings import Activation, Choice, Custom, Ignored, Same, Setting, Values
from glassformer.families.source import Source, unsupported

_FULL, _SLIDING = "full_attention", "sliding_attention"

ATTENTION_BIAS = {False: "none", True: "attention"}
OPTIONAL_BIAS = Choice("attention_bias", "bias", False, ATTENTION_BIAS)
GATE = Activation("hidden_act", "silu", gated=True)
# However RoPE's angles are chosen, they cost the same.
ANY_ROPE = Ignored(
    "rope_theta rope_scaling rope_parameters rope_local_base_freq original_max_position_embeddings"
)


def decoder_settings(**defaults: Any) -> tuple[Setting, ...]:
    """Llama's keys for those of our fields that are given a default."""
    keys = {
        "vocab_size": "vocab_size",
        "d_model": "hidden_size",
        "d_ff": "intermediate_size",
        "n_layers": "num_hidden_layers",
        "n_heads": "num_attention_heads",
        "n_kv_heads": "num_key_value_heads",
        "head_dim": "head_dim",
        "context": "max_position_embeddings",
        "tie_embeddings": "tie_word_embeddings",
        "attention_dropout": "attention_dropout",
    }
    defaults = {"tie_embeddings": False, "attention_dropout": 0.0} | defaults
    kinds = {"n_kv_heads": int | None}
    links = (Same(keys[ours], ours, value, kinds.get(ours)) for ours, value in defaults.items())
    return (*links, ANY_ROPE, Ignored("rms_norm_eps"))


def rotary_share(spellings: str, default: float) -> Custom:
    def read(source: Source, ours: Values) -> Values:
        table = source.get("rope_scaling rope_parameters", Any, {})
        share = source.get(spellings, float, default)
        if isinstance(table, dict):
            share = Source(table).get("partial_rotary_factor", float, share)
        if not 0 < share <= 1:
            raise unsupported(spellings.split()[0], share, "It must lie between 0 and 1.")
        return {"rotary_share": share}

    return Custom(read)


def alternating_windows(default: int, period: Callable[[Source], int]) -> Custom:
    """Unless `layer_types` says otherwise, the last layer of each period sees everything."""

    def read(source: Source, ours: Values) -> Values:
        window, every = source.get("sliding_window", int | None, default), max(1, period(source))
        layers = range(min(ours["n_layers"], MAX_LAYERS))
        usual = [_SLIDING if (layer + 1) % every else _FULL for layer in layers]
        kinds = source.get("layer_types", tuple[str, ...], usual)
        if len(kinds) != len(layers) or not set(kinds) <= {_FULL, _SLIDING}:
            rule = f"It needs {len(layers)} entries, each {_FULL} or {_SLIDING}."
            raise unsupported("layer_types", kinds, rule)
        sliding = tuple(layer for layer in layers if kinds[layer] == _SLIDING)
        return {"window": window, "window_layers": sliding}

    return Custom(read)
