"""Settings that a recipe holds and its run never reads, so that varying them would show nothing."""

from typing import Any

from glassformer.config.model import OF_ROPE
from glassformer.training.recipe import Recipe
from glassformer.training.tasks import task_of


def settings_in_effect(recipe: Recipe) -> dict[str, Any]:
    """Equal for two recipes that spell one run in two ways."""
    config, workload, tuning = recipe.model, recipe.workload, recipe.tuning
    task, feed = task_of(recipe.kind), recipe.feed
    has_window = bool(config.window and config.window < feed.seq)
    is_read = {
        "parallelism": False,  # a set runs in one process
        "muon_rate momentum": workload.optimizer == "muon",
        "beta1 beta2 eps": workload.optimizer != "sgd",
        "embedding_rate": not workload.lora_rank,
        "attention": not config.needs_explicit_attention,
        "dpo_beta": task.has_reference,
        "label_smoothing": not task.has_reference,
        "token_splitting": task.has_even_batches or task.has_encoder,
        OF_ROPE: config.positions == "rotary",
        "position_offset": config.positions == "learned",
        "context": config.positions == "learned",  # otherwise only `seq` is
        "window window_layers window_rope": has_window,
        "qk_norm_over": config.qk_norm,
        "final_norm": config.norm_placement != "post",
    }
    idle = {key for keys, is_used in is_read.items() if not is_used for key in keys.split()}
    unset = {
        "n_kv_heads": config.kv_heads,
        "head_dim": config.d_head,
        "encoder_d_ff": config.encoder_d_ff or config.d_ff,
        "encoder_heads": config.encoder_heads or config.n_heads,
        "attention_scale": config.attention_scale or config.d_head**-0.5,
        "embedding_rate": tuning.rate if tuning.embedding_rate is None else tuning.embedding_rate,
        "clip": tuning.clip or None,
        "lora_alpha": workload.lora_scale,
    }
    settings = (recipe.settings() | unset).items()
    return {key: value for key, value in settings if key.partition(".")[0] not in idle}
