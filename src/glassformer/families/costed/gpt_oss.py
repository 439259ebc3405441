"""gpt-oss: experts with biases, attention sinks, and a short window in every other layer."""

from glassformer.families.costed._common import alternating_windows, decoder_settings
from glassformer.families.family import Family
from glassformer.families.settings import Choice, Ignored, Same

FAMILY = Family(
    "gpt_oss",
    "GptOssForCausalLM",
    fixed={"sinks": True},
    settings=(
        *decoder_settings(
            vocab_size=201_088,
            d_model=2880,
            d_ff=2880,
            n_layers=36,
            n_heads=64,
            n_kv_heads=8,
            head_dim=64,
            context=131_072,
        ),
        Choice("attention_bias", "bias", True, {True: "all", False: "ffn"}),
        alternating_windows(128, lambda _: 2),
        Same("num_local_experts num_experts", "experts.count", 128),
        Same("num_experts_per_tok", "experts.active", 4),
        Ignored("hidden_act experts_per_token initial_context_length router_aux_loss_coef"),
        Same("swiglu_limit", "gate_clamp.limit", 7.0),
        Same("swiglu_alpha", "gate_clamp.sharpness", 1.702),
    ),
)
