"""DeepSeek-V3: latent attention, and after a few dense layers, small experts and a shared one."""

from glassformer.config.fields import Count, NonNegative, Size
from glassformer.config.mechanisms import Latent
from glassformer.families.family import Family
from glassformer.families.llama import GATE, OPTIONAL_BIAS, llama_keys
from glassformer.families.rope import Rope, table_in, yarn_gain
from glassformer.families.settings import Custom, Ignored, Only, Same, Values
from glassformer.families.source import Source


def _read_latent(source: Source, ours: Values) -> Values:
    latent = Latent(
        query_rank=source.get("q_lora_rank", Size | None, 1536),
        rank=source.get("kv_lora_rank", Size, 512),
        d_rotary=source.get("qk_rope_head_dim", Size, 64),
        d_value=source.get("v_head_dim", Size, 128),
    )
    # Their code works these two out from the others, but believes a config that disagrees.
    if (d_rotary := source.get("head_dim", int, latent.d_rotary)) != latent.d_rotary:
        source.cannot_run("head_dim", d_rotary)
    if ours["n_heads"] // (kv_heads := source.get("num_key_value_heads", Size, 128)) > 1:
        source.cannot_run("num_key_value_heads", kv_heads)
    d_plain = source.get("qk_nope_head_dim", Count, 128)
    return {"latent": latent, "head_dim": d_plain + latent.d_rotary}


def _read_scale(source: Source, ours: Values) -> Values:
    """A scaled RoPE sharpens the whole of each score, and not only the channels that it turns."""
    weight = Source(table_in(source, {})).get("mscale_all_dim", NonNegative)
    if not weight or not ours["rope_scaling"]:
        return {}
    gain = yarn_gain(ours["rope_scaling"].factor, weight)
    return {"attention_scale": gain * gain * ours["head_dim"] ** -0.5}


def _read_normalize(source: Source, ours: Values) -> Values:
    """Absent, it is on. A null is off."""
    return {"experts.normalize": bool(source.get("norm_topk_prob", bool | None, True))}


def _read_dense_layers(source: Source, ours: Values) -> Values:
    n_dense = min(source.get("first_k_dense_replace", Count, 3), ours["n_layers"])
    return {"experts.dense_layers": tuple(range(n_dense))}


FAMILY = Family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    fixed={"experts.scoring": "sigmoid", "experts.choice_bias": True},
    settings=(
        *llama_keys(
            lacks="n_kv_heads head_dim",
            vocab_size=129_280,
            d_model=7168,
            d_ff=18_432,
            n_layers=61,
            n_heads=128,
            context=4096,
        ),
        GATE,
        OPTIONAL_BIAS,
        Rope(),
        Same("rope_interleave", "rope_interleaved", True),
        Custom(_read_latent),
        Custom(_read_scale),
        Custom(_read_dense_layers),
        Same("n_routed_experts num_local_experts", "experts.count", 256, Count),
        Same("num_experts_per_tok", "experts.active", 8),
        Same("moe_intermediate_size", "experts.d_ff", 2048),
        Same("n_shared_experts", "experts.shared", 1),
        Same("n_group", "experts.groups", 8),
        Same("topk_group", "experts.active_groups", 4),
        Custom(_read_normalize),
        Same("routed_scaling_factor", "experts.scale", 2.5),
        Only("moe_layer_freq", 1),
        Ignored("qk_head_dim topk_method scoring_func aux_loss_alpha seq_aux ep_size"),
        Ignored("num_nextn_predict_layers num_mtp_layers"),
    ),
)
