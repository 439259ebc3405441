"""Llama, and what the families that grew from it share."""

from glassformer.config.model import ModelConfig
from glassformer.families.family import Family
from glassformer.families.rope import Rope
from glassformer.families.settings import Activation, Custom, Only, Same, Setting, Values
from glassformer.families.source import Source
from glassformer.families.weights import Rule, within


def llama_settings(
    vocab_size: int, d_ff: int, context: int, n_kv_heads: int | None, head_dim: int | None = None
) -> tuple[Setting, ...]:
    """The common keys. The arguments are the defaults in which the families differ."""
    return (
        Same("vocab_size", "vocab_size", vocab_size),
        Same("hidden_size", "d_model", 4096),
        Same("intermediate_size", "d_ff", d_ff),
        Same("num_hidden_layers", "n_layers", 32),
        Same("num_attention_heads", "n_heads", 32),
        Same("num_key_value_heads", "n_kv_heads", n_kv_heads, int | None),
        Same("head_dim", "head_dim", head_dim),
        Same("max_position_embeddings", "context", context),
        Activation("hidden_act", "silu", gated=True),
        Same("rms_norm_eps", "norm_eps", 1e-6),
        Same("tie_word_embeddings", "tie_embeddings", False),
        Same("attention_dropout", "attention_dropout", 0.0),
        Rope(),
        Only("rope_interleaved", False, same_cost=True),
    )


def _read_bias(source: Source, ours: Values) -> Values:
    attention, ffn = (source.get(key, bool, False) for key in ("attention_bias", "mlp_bias"))
    return {"bias": [["none", "ffn"], ["attention", "all"]][attention][ffn]}


def _write_bias(config: ModelConfig) -> Values:
    return {"attention_bias": config.has_bias("out"), "mlp_bias": config.has_bias("ffn")}


def _write_width(config: ModelConfig) -> Values:
    """This family alone insists that the heads divide the width, even when head_dim is given."""
    return {"hidden_size": config.d_model + -config.d_model % config.n_heads}


FAMILY = Family(
    "llama",
    "LlamaForCausalLM",
    settings=(
        *llama_settings(vocab_size=32_000, d_ff=11_008, context=2048, n_kv_heads=None),
        Custom(_read_bias, _write_bias),
        Custom(lambda source, ours: {}, _write_width),
    ),
    weights=(
        Rule("model.embed_tokens", "decoder.embedding.tokens"),
        *within(
            "model.layers.{}",
            "decoder.blocks.{}",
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
