"""Gemma 3's language model: Gemma 2 with norms on queries and keys, and more windows."""

from glassformer.families.costed import gemma2
from glassformer.families.costed._common import alternating_windows
from glassformer.families.family import Family
from glassformer.families.settings import Ignored, Same

FAMILY = Family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    fixed=gemma2.SHAPE | {"qk_norm": True},
    settings=(
        *gemma2.gemma_settings(vocab_size=262_208, context=131_072),
        alternating_windows(4096, lambda source: source.get("sliding_window_pattern", int, 6)),
        Same("final_logit_softcapping", "logit_cap", None, float | None),
        Ignored("attn_logit_softcapping"),
    ),
)
