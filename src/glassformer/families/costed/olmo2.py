"""OLMo 2: norms on each sublayer's output instead of its input, and across all heads at once."""

from glassformer.families.family import Family
from glassformer.families.llama import GATE, OPTIONAL_BIAS, llama_keys
from glassformer.families.rope import Rope
from glassformer.families.settings import Setting

SHARED_SETTINGS: tuple[Setting, ...] = (
    *llama_keys(vocab_size=50_304, norm_eps=1e-5),
    GATE,
    OPTIONAL_BIAS,
)

FAMILY = Family(
    "olmo2",
    "Olmo2ForCausalLM",
    fixed={"norm_placement": "output", "qk_norm": True, "qk_norm_over": "all"},
    settings=(*SHARED_SETTINGS, Rope()),
)
