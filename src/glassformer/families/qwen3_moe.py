"""Qwen3 with experts, in every layer or in some."""

from dataclasses import replace

from glassformer.config.fields import Size
from glassformer.config.model import ModelConfig
from glassformer.families import llama
from glassformer.families.experts import each_expert, expert_keys, fused_experts
from glassformer.families.qwen2 import switched_window
from glassformer.families.rope import Rope
from glassformer.families.settings import Custom, Ignored, Same, Values
from glassformer.families.source import Source


def _write_window(config: ModelConfig) -> Values:
    return {"use_sliding_window": bool(config.window), "sliding_window": config.window}


def _read_dense_layers(source: Source, ours: Values) -> Values:
    step = source.get("decoder_sparse_step", Size, 1)
    dense = set(source.get("mlp_only_layers", tuple[int, ...], ()))
    layers = range(ours["n_layers"])
    return {"experts.dense_layers": tuple(i for i in layers if i in dense or (i + 1) % step)}


def _write_dense_layers(config: ModelConfig) -> Values:
    return {"mlp_only_layers": [i for i in range(config.n_layers) if not config.has_experts(i)]}


FAMILY = replace(
    llama.FAMILY,
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    fixed={"qk_norm": True},
    settings=(
        *llama.llama_keys(
            vocab_size=151_936, d_model=2048, d_ff=6144, n_layers=24, n_kv_heads=4, context=32_768
        ),
        llama.GATE,
        llama.OPTIONAL_BIAS,
        Rope(),
        Custom(lambda source, ours: {"window": switched_window(source)}, _write_window),
        *expert_keys(count=128, active=8, count_keys="num_experts num_local_experts"),
        Same("moe_intermediate_size", "experts.d_ff", 768),
        Same("norm_topk_prob", "experts.normalize", False),
        Custom(_read_dense_layers, _write_dense_layers),
        Ignored("max_window_layers"),
    ),
    weights=(*llama.FAMILY.weights, *each_expert("mlp")),
    fused=fused_experts("mlp"),
)
