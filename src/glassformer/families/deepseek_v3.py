"""DeepSeek-V3: latent attention, and after a few dense layers, small experts and a shared one."""

import math
from dataclasses import replace

from glassformer.config.fields import Count, NonNegative, Size
from glassformer.config.mechanisms import Latent
from glassformer.config.model import ModelConfig
from glassformer.families import llama
from glassformer.families.experts import each_expert, fused_experts
from glassformer.families.rope import Rope, table_in, yarn_gain
from glassformer.families.settings import Custom, Ignored, Only, Same, Values
from glassformer.families.source import Source
from glassformer.families.weights import Rule, within
from glassformer.phrases import Phrase

_ROPE = Rope()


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


def _write_latent(config: ModelConfig) -> Values:
    if (latent := config.latent) is None:
        return {}
    return {
        "q_lora_rank": latent.query_rank,
        "kv_lora_rank": latent.rank,
        "qk_rope_head_dim": latent.d_rotary,
        "qk_nope_head_dim": config.d_head - latent.d_rotary,
        "v_head_dim": latent.d_value,
        "num_key_value_heads": config.n_heads,
    }


def _read_scale(source: Source, ours: Values) -> Values:
    """A scaled RoPE sharpens the whole of each score, and not only the channels that it turns."""
    weight = Source(table_in(source, {})).get("mscale_all_dim", NonNegative)
    if not weight or not ours["rope_scaling"]:
        return {}
    gain = yarn_gain(ours["rope_scaling"].factor, weight)
    return {"attention_scale": gain * gain * ours["head_dim"] ** -0.5}


def _write_scale(config: ModelConfig) -> Values:
    scaling, gain = config.rope_scaling, ((config.attention_scale or 0) * config.d_head**0.5) ** 0.5
    if not scaling or scaling.factor <= 1 or gain <= 1:
        return {}
    gains = {"mscale_all_dim": gain, "mscale": gain * scaling.attention_factor}
    weights = {key: round(10 * (gains[key] - 1) / math.log(scaling.factor), 12) for key in gains}
    return {"rope_scaling": _ROPE.write(config)["rope_scaling"] | weights}


def _read_normalize(source: Source, ours: Values) -> Values:
    """Absent, it is on. A null is off."""
    return {"experts.normalize": bool(source.get("norm_topk_prob", bool | None, True))}


def _write_normalize(config: ModelConfig) -> Values:
    return {"norm_topk_prob": bool(config.value_of("experts.normalize"))}


def _read_dense_layers(source: Source, ours: Values) -> Values:
    n_dense = min(source.get("first_k_dense_replace", Count, 3), ours["n_layers"])
    return {"experts.dense_layers": tuple(range(n_dense))}


def _write_dense_layers(config: ModelConfig) -> Values:
    layers = range(config.n_layers)
    return {"first_k_dense_replace": next(filter(config.has_experts, layers), len(layers))}


_ATTENTION = within(
    "self_attn",
    "attention",
    Rule("q_proj", "q q_position", joined="by_head"),
    Rule("q_a_proj", "q_pack"),
    Rule("q_a_layernorm", "q_pack_norm"),
    Rule("q_b_proj", "q q_position", joined="by_head", when="latent.query_rank"),
    Rule("kv_a_proj_with_mqa", "kv_pack k_position"),
    Rule("kv_a_layernorm", "kv_pack_norm"),
    Rule("kv_b_proj", "k v", joined="by_head"),
)
_SHARED = (Rule(f"mlp.shared_experts.{x}_proj", f"ffn.shared.{x}") for x in ("gate", "up", "down"))
_CHOICE = Rule("mlp.gate.e_score_correction_bias", "ffn.router.choice.bias")

FAMILY = replace(
    llama.FAMILY,
    model_type="deepseek_v3",
    architecture="DeepseekV3ForCausalLM",
    fixed={"experts.scoring": "sigmoid", "experts.choice_bias": True},
    settings=(
        *llama.llama_keys(
            lacks="n_kv_heads head_dim",
            vocab_size=129_280,
            d_model=7168,
            d_ff=18_432,
            n_layers=61,
            n_heads=128,
            context=4096,
        ),
        llama.GATE,
        llama.OPTIONAL_BIAS,
        _ROPE,
        Same("rope_interleave", "rope_interleaved", True),
        Custom(_read_latent, _write_latent),
        Custom(_read_scale, _write_scale),
        Custom(_read_dense_layers, _write_dense_layers),
        Same("n_routed_experts num_local_experts", "experts.count", 256, Count),
        Same("num_experts_per_tok", "experts.active", 8),
        Same("moe_intermediate_size", "experts.d_ff", 2048),
        Same("n_shared_experts", "experts.shared", 1),
        Same("n_group", "experts.groups", 8),
        Same("topk_group", "experts.active_groups", 4),
        Custom(_read_normalize, _write_normalize),
        Same("aux_loss_alpha", "experts.balancing_weight", 0.001),
        Same("routed_scaling_factor", "experts.scale", 2.5),
        Only("moe_layer_freq", 1),
        Ignored("qk_head_dim topk_method scoring_func seq_aux ep_size"),
        Ignored("num_nextn_predict_layers num_mtp_layers"),
    ),
    weights=(*llama.weights_with(*_ATTENTION, *_SHARED, _CHOICE), *each_expert("mlp")),
    fused=fused_experts("mlp"),
    left_out={r"model\.layers\.\d+\.(?=eh_proj)": Phrase("the layers for multi-token prediction")},
)
