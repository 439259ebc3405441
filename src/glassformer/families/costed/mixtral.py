"""Mixtral: a Mistral whose feed-forward networks are experts."""

from glassformer.config.fields import Count
from glassformer.families.family import Family
from glassformer.families.llama import GATE, llama_keys
from glassformer.families.rope import Rope
from glassformer.families.settings import Only, Same


def expert_keys(
    count: int, active: int, count_keys: str = "num_local_experts num_experts"
) -> tuple[Same, ...]:
    return (
        Same(count_keys, "experts.count", count, Count),
        Same("num_experts_per_tok", "experts.active", active),
        Same("router_aux_loss_coef", "experts.balancing_weight", 0.001),
    )


FAMILY = Family(
    "mixtral",
    "MixtralForCausalLM",
    settings=(
        *llama_keys(d_ff=14_336, n_kv_heads=8, context=131_072, norm_eps=1e-5),
        GATE,
        Rope(1_000_000.0),
        Same("sliding_window", "window", None),
        *expert_keys(count=8, active=2),
        Only("router_jitter_noise", 0.0),
    ),
)
