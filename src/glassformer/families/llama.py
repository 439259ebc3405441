"""Llama, and what the families that grew from it share."""

from typing import Any

from glassformer.config.fields import Size
from glassformer.config.model import ModelConfig
from glassformer.families.family import Family
from glassformer.families.rope import Rope
from glassformer.families.settings import (
    Activation,
    Choice,
    Custom,
    Only,
    Same,
    Setting,
    Values,
    Written,
)
from glassformer.families.source import Source
from glassformer.families.weights import Rule, within

# Our field -> their key, and Llama's default.
_KEYS = {
    "vocab_size": ("vocab_size", 32_000),
    "d_model": ("hidden_size", 4096),
    "d_ff": ("intermediate_size", 11_008),
    "n_layers": ("num_hidden_layers", 32),
    "n_heads": ("num_attention_heads", 32),
    "n_kv_heads": ("num_key_value_heads", None),
    "head_dim": ("head_dim", None),
    "context": ("max_position_embeddings", 2048),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "tie_embeddings": ("tie_word_embeddings", False),
    "attention_dropout": ("attention_dropout", 0.0),
}
GATE = Activation("hidden_act", "silu", gated=True)
OPTIONAL_BIAS = Choice("attention_bias", "bias", False, {False: "none", True: "attention"})


def llama_keys(lacks: str = "", **defaults: Any) -> tuple[Same, ...]:
    """Llama's plain keys, for a family with other `defaults`, and without the fields it `lacks`."""
    kinds = {"n_kv_heads": Size | None}  # a null is one for each query head, whatever the default
    return tuple(
        Same(theirs, ours, defaults.get(ours, default), kinds.get(ours))
        for ours, (theirs, default) in _KEYS.items()
        if ours not in lacks.split()
    )


def llama_settings(**defaults: Any) -> tuple[Setting, ...]:
    """Those keys, with Llama's gate and its RoPE."""
    return (*llama_keys(**defaults), GATE, Rope(), Only("rope_interleaved", False, same_cost=True))


def _read_bias(source: Source, ours: Values) -> Values:
    attention, ffn = (source.get(key, bool, False) for key in ("attention_bias", "mlp_bias"))
    if attention:
        return {"bias": "all" if ffn else "attention"}
    return {"bias": "ffn" if ffn else "none"}


def _write_bias(config: ModelConfig) -> Values:
    return {"attention_bias": config.has_bias("out"), "mlp_bias": config.has_bias("ffn")}


def _write_width(config: ModelConfig) -> Values:
    """Llama and Gemma insist that the heads divide the width, even when head_dim is given."""
    return {"hidden_size": config.d_model + -config.d_model % config.n_heads}


BIASES = Custom(_read_bias, _write_bias)
WHOLE_HEADS = Written(_write_width)


def in_layers(*rules: Rule) -> tuple[Rule, ...]:
    return within("model.layers.{}", "decoder.blocks.{}", *rules)


def weights_with(*rules: Rule) -> tuple[Rule, ...]:
    """Llama's weights, for a family whose layers differ by these rules."""
    return (*FAMILY.weights, *in_layers(*rules))


FAMILY = Family(
    "llama",
    "LlamaForCausalLM",
    settings=(*llama_settings(), BIASES, WHOLE_HEADS),
    weights=(
        Rule("model.embed_tokens", "decoder.embedding.tokens"),
        *in_layers(
            Rule("input_layernorm", "attention_residual.norm"),
            Rule("self_attn.q_proj", "attention.q"),
            Rule("self_attn.k_proj", "attention.k"),
            Rule("self_attn.v_proj", "attention.v"),
            Rule("self_attn.q_norm", "attention.q_norm"),
            Rule("self_attn.k_norm", "attention.k_norm"),
            Rule("self_attn.o_proj", "attention.out"),
            Rule("post_attention_layernorm", "ffn_residual.norm"),
            Rule("mlp.gate_proj", "ffn.gate"),
            Rule("mlp.up_proj", "ffn.up"),
            Rule("mlp.down_proj", "ffn.down"),
        ),
        Rule("model.norm", "decoder.norm"),
        Rule("lm_head", "head"),
    ),
    derived=r".*\.rotary_emb\.inv_freq",
)
