"""Phi-3: a Llama with one matrix for queries, keys and values, and one for SwiGLU's halves."""

from glassformer.families.costed._common import GATE, decoder_settings, rotary_share
from glassformer.families.family import Family
from glassformer.families.settings import Ignored, Same

FAMILY = Family(
    "phi3",
    "Phi3ForCausalLM",
    fixed={"embedding_dropout": 0.0},
    settings=(
        *decoder_settings(
            vocab_size=32_064,
            d_model=3072,
            d_ff=8192,
            n_layers=32,
            n_heads=32,
            n_kv_heads=None,
            head_dim=None,
            context=4096,
        ),
        GATE,
        rotary_share("partial_rotary_factor", 1.0),
        Same("sliding_window", "window", None),
        Same("resid_pdrop", "dropout", 0.0),
        Ignored("embd_pdrop full_attn_mod interpolate_factor"),
    ),
)
