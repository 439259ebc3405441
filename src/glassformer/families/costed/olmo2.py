"""OLMo 2: norms on each sublayer's output instead of its input, and across all heads at once."""

from glassformer.families.costed._common import GATE, OPTIONAL_BIAS, decoder_settings
from glassformer.families.family import Family

FAMILY = Family(
    "olmo2",
    "Olmo2ForCausalLM",
    fixed={"norm_placement": "output", "qk_norm": True, "qk_norm_over": "all"},
    settings=(
        *decoder_settings(
            vocab_size=50_304,
            d_model=4096,
            d_ff=11_008,
            n_layers=32,
            n_heads=32,
            n_kv_heads=None,
            head_dim=None,
            context=2048,
        ),
        GATE,
        OPTIONAL_BIAS,
    ),
)
