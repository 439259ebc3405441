"""Qwen3 with experts, in every layer or in some."""

from glassformer.config.fields import Size
from glassformer.families.costed.mixtral import expert_keys
from glassformer.families.family import Family
from glassformer.families.llama import GATE, OPTIONAL_BIAS, llama_keys
from glassformer.families.qwen2 import switched_window
from glassformer.families.rope import Rope
from glassformer.families.settings import Custom, Ignored, Same, Values
from glassformer.families.source import Source


def _read_dense_layers(source: Source, ours: Values) -> Values:
    step = source.get("decoder_sparse_step", Size, 1)
    dense = set(source.get("mlp_only_layers", tuple[int, ...], ()))
    layers = range(ours["n_layers"])
    return {"experts.dense_layers": tuple(i for i in layers if i in dense or (i + 1) % step)}


FAMILY = Family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    fixed={"qk_norm": True},
    settings=(
        *llama_keys(
            vocab_size=151_936, d_model=2048, d_ff=6144, n_layers=24, n_kv_heads=4, context=32_768
        ),
        GATE,
        OPTIONAL_BIAS,
        Rope(),
        Custom(lambda source, ours: {"window": switched_window(source)}),
        *expert_keys(count=128, active=8, count_keys="num_experts num_local_experts"),
        Same("moe_intermediate_size", "experts.d_ff", 768),
        Same("norm_topk_prob", "experts.normalize", False),
        Custom(_read_dense_layers),
        Ignored("max_window_layers"),
    ),
)
