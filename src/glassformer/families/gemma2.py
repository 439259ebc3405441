"""Gemma 2: norms on both sides of each sublayer, bounded scores, and alternating windows."""

from dataclasses import replace

from glassformer.config.fields import Positive
from glassformer.config.model import ModelConfig
from glassformer.families import llama
from glassformer.families.rope import Rope
from glassformer.families.settings import (
    Activation,
    Custom,
    Ignored,
    Only,
    Same,
    Setting,
    Values,
)
from glassformer.families.source import Source
from glassformer.families.weights import Rule
from glassformer.families.windows import alternating_windows


def _read_scale(source: Source, ours: Values) -> Values:
    width = source.get("query_pre_attn_scalar", Positive, 256)
    return {"attention_scale": None if width == ours["head_dim"] else width**-0.5}


def _write_scale(config: ModelConfig) -> Values:
    scale = config.attention_scale
    return {"query_pre_attn_scalar": max(round(scale**-2), 1) if scale else config.d_head}


def gemma_settings(vocab_size: int, context: int) -> tuple[Setting, ...]:
    return (
        *llama.llama_keys(
            vocab_size=vocab_size,
            d_model=2304,
            d_ff=9216,
            n_layers=26,
            n_heads=8,
            n_kv_heads=4,
            head_dim=256,
            context=context,
            tie_embeddings=True,
        ),
        llama.OPTIONAL_BIAS,
        llama.WHOLE_HEADS,
        Activation("hidden_activation", "gelu_pytorch_tanh", gated=True),
        Custom(_read_scale, _write_scale),
        Only("use_bidirectional_attention", False),
        Ignored("hidden_act sliding_window_size"),
    )


SHAPE = {"norm_placement": "both", "scale_embeddings": True, "offset_gains": True}

FAMILY = replace(
    llama.FAMILY,
    model_type="gemma2",
    architecture="Gemma2ForCausalLM",
    fixed=SHAPE,
    settings=(
        *gemma_settings(vocab_size=256_000, context=8192),
        Rope(),
        alternating_windows(4096, period=2),
        Same("attn_logit_softcapping", "score_cap", 50.0, Positive | None),
        Same("final_logit_softcapping", "logit_cap", 30.0, Positive | None),
    ),
    weights=llama.weights_with(
        Rule("post_attention_layernorm", "attention_residual.output_norm"),
        Rule("pre_feedforward_layernorm", "ffn_residual.norm"),
        Rule("post_feedforward_layernorm", "ffn_residual.output_norm"),
    ),
)
