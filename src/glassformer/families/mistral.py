"""Mistral: a Llama with one sliding window for all its layers."""

from dataclasses import replace

from glassformer.config.fields import Size
from glassformer.families import llama
from glassformer.families.settings import Same

FAMILY = replace(
    llama.FAMILY,
    model_type="mistral",
    architecture="MistralForCausalLM",
    settings=(
        *llama.llama_settings(d_ff=14_336, context=131_072, n_kv_heads=8),
        Same("sliding_window", "window", 4096, Size | None),
    ),
)
