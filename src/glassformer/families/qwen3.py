"""Qwen3: a Llama that normalises its queries and keys, with Qwen2's windows."""

from dataclasses import replace

from glassformer.families import llama, qwen2

FAMILY = replace(
    llama.FAMILY,
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    fixed={"qk_norm": True},
    settings=(
        *llama.llama_settings(
            vocab_size=151_936, d_ff=22_016, context=32_768, n_kv_heads=32, head_dim=128
        ),
        llama.OPTIONAL_BIAS,
        qwen2.WINDOWS,
    ),
)
