"""Mixtral: a Mistral whose feed-forward networks are experts."""

from glassformer.families.costed._common import GATE, decoder_settings
from glassformer.families.family import Family
from glassformer.families.settings import Ignored, Only, Same

FAMILY = Family(
    "mixtral",
    "MixtralForCausalLM",
    settings=(
        *decoder_settings(
            vocab_size=32_000,
            d_model=4096,
            d_ff=14_336,
            n_layers=32,
            n_heads=32,
            n_kv_heads=8,
            head_dim=None,
            context=131_072,
        ),
        GATE,
        Same("sliding_window", "window", None),
        Same("num_local_experts num_experts", "experts.count", 8),
        Same("num_experts_per_tok", "experts.active", 2),
        Only("router_jitter_noise", 0.0),
        Ignored("router_aux_loss_coef"),
    ),
)
