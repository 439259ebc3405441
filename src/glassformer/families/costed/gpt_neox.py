"""GPT-NeoX and Pythia: attention beside the feed-forward network, and RoPE on part of each head."""

from glassformer.families.costed._common import decoder_settings, rotary_share
from glassformer.families.family import Family
from glassformer.families.settings import Activation, Choice, Ignored, Only, Same

FAMILY = Family(
    "gpt_neox",
    "GPTNeoXForCausalLM",
    fixed={"norm": "layernorm"},
    settings=(
        Only("head_dim", None),
        *decoder_settings(
            vocab_size=50_432, d_model=6144, d_ff=24_576, n_layers=44, n_heads=64, context=2048
        ),
        Activation("hidden_act", "gelu"),
        Same("hidden_dropout", "dropout", 0.0),
        Same("use_parallel_residual", "parallel", True),
        Choice("attention_bias", "bias", True, {True: "all", False: "ffn"}),
        rotary_share("rotary_pct partial_rotary_factor", 0.25),
        Ignored("rotary_emb_base layer_norm_eps attention_probs_dropout_prob hidden_dropout_prob"),
    ),
)
