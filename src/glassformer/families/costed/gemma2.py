"""Gemma 2: norms on both sides of each sublayer, bounded scores, and alternating windows."""

from glassformer.families.costed._common import (
    OPTIONAL_BIAS,
    alternating_windows,
    decoder_settings,
)
from glassformer.families.family import Family
from glassformer.families.settings import Activation, Ignored, Only, Same, Setting


def gemma_settings(vocab_size: int, context: int) -> tuple[Setting, ...]:
    return (
        *decoder_settings(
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
        OPTIONAL_BIAS,
        Activation("hidden_activation", "gelu_pytorch_tanh", gated=True),
        Only("use_bidirectional_attention", False),
        Ignored("hidden_act query_pre_attn_scalar sliding_window_size"),
    )


SHAPE = {"norm_placement": "both", "scale_embeddings": True}

FAMILY = Family(
    "gemma2",
    "Gemma2ForCausalLM",
    fixed=SHAPE,
    settings=(
        *gemma_settings(vocab_size=256_000, context=8192),
        alternating_windows(4096, lambda _: 2),
        Same("attn_logit_softcapping", "score_cap", 50.0, float | None),
        Same("final_logit_softcapping", "logit_cap", 30.0, float | None),
    ),
)
