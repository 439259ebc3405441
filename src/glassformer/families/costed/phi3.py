"""Phi-3: a Llama with one matrix for queries, keys and values, and one for SwiGLU's halves."""

from glassformer.families.family import Family
from glassformer.families.llama import GATE, llama_keys
from glassformer.families.rope import Rope
from glassformer.families.settings import Ignored, Same

_EARLY_NAMES = {"su": "longrope", "yarn": "longrope"}

FAMILY = Family(
    "phi3",
    "Phi3ForCausalLM",
    fixed={"embedding_dropout": 0.0},
    settings=(
        *llama_keys(vocab_size=32_064, d_model=3072, d_ff=8192, context=4096, norm_eps=1e-5),
        GATE,
        Rope(default_share=1.0, default_original=4096, other_kinds=_EARLY_NAMES),
        Same("sliding_window", "window", None),
        Same("resid_pdrop", "dropout", 0.0),
        Ignored("embd_pdrop full_attn_mod interpolate_factor"),
    ),
)
