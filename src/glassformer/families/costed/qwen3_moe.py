"""Qwen3 with experts, in every layer or in some."""

from glassformer.config.model import MAX_LAYERS
from glassformer.families.costed._common import GATE, OPTIONAL_BIAS, decoder_settings
from glassformer.families.family import Family
from glassformer.families.settings import Custom, Ignored, Same, Values
from glassformer.families.source import Source


def _read_layers(source: Source, ours: Values) -> Values:
    step = max(1, source.get("decoder_sparse_step", int, 1))
    dense = set(source.get("mlp_only_layers", tuple[int, ...], ()))
    layers = range(min(ours["n_layers"], MAX_LAYERS))
    window = source.get("sliding_window", int | None, 4096)
    return {
        "experts.dense_layers": tuple(i for i in layers if i in dense or (i + 1) % step),
        "window": window if source.get("use_sliding_window", bool, False) else None,
    }


FAMILY = Family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    fixed={"qk_norm": True},
    settings=(
        *decoder_settings(
            vocab_size=151_936,
            d_model=2048,
            d_ff=6144,
            n_layers=24,
            n_heads=32,
            n_kv_heads=4,
            head_dim=None,
            context=32_768,
        ),
        GATE,
        OPTIONAL_BIAS,
        Same("num_local_experts num_experts", "experts.count", 128),
        Same("num_experts_per_tok", "experts.active", 8),
        Same("moe_intermediate_size", "experts.d_ff", 768),
        Custom(_read_layers),
        Ignored("max_window_layers norm_topk_prob router_aux_loss_coef"),
    ),
)
