"""DeepSeek-V3: latent attention, and after a few dense layers, small experts and a shared one."""

from glassformer.config.mechanisms import Latent
from glassformer.config.model import MAX_LAYERS
from glassformer.families.costed._common import GATE, OPTIONAL_BIAS, decoder_settings
from glassformer.families.family import Family
from glassformer.families.settings import Custom, Ignored, Only, Same, Values
from glassformer.families.source import Source


def _read_latent(source: Source, ours: Values) -> Values:
    latent = Latent(
        query_rank=source.get("q_lora_rank", int | None, 1536),
        rank=source.get("kv_lora_rank", int, 512),
        d_rotary=source.get("qk_rope_head_dim", int, 64),
        d_value=source.get("v_head_dim", int, 128),
    )
    n_dense = min(source.get("first_k_dense_replace", int, 3), MAX_LAYERS)
    return {
        "latent": latent,
        "head_dim": source.get("qk_nope_head_dim", int, 128) + latent.d_rotary,
        "experts.dense_layers": tuple(range(n_dense)),
    }


FAMILY = Family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    settings=(
        *decoder_settings(
            vocab_size=129_280, d_model=7168, d_ff=18_432, n_layers=61, n_heads=128, context=4096
        ),
        GATE,
        OPTIONAL_BIAS,
        Custom(_read_latent),
        Same("n_routed_experts num_local_experts", "experts.count", 256),
        Same("num_experts_per_tok", "experts.active", 8),
        Same("moe_intermediate_size", "experts.d_ff", 2048),
        Same("n_shared_experts", "experts.shared", 1),
        Only("moe_layer_freq", 1),
        Ignored("num_key_value_heads head_dim qk_head_dim rope_interleave"),
        Ignored("n_group topk_group topk_method scoring_func norm_topk_prob routed_scaling_factor"),
        Ignored("aux_loss_alpha seq_aux ep_size num_nextn_predict_layers num_mtp_layers"),
    ),
)
