"""llama.cpp's architectures. Each is a little narrower than the family that it is for."""

from collections.abc import Iterator
from typing import NamedTuple

import gguf

from glassformer.config.mechanisms import RopeScaling
from glassformer.config.model import ModelConfig
from glassformer.errors import UserError
from glassformer.families.behaviour import behaviour
from glassformer.families.registry import read_family
from glassformer.families.rope import yarn_gain
from glassformer.phrases import Phrase
from glassformer.store.notes import note_once
from glassformer.store.targets import fitting_family


class _Architecture(NamedTuple):
    name: str
    takes: str = ""  # fields beside `_OF_ALL`; the rest must be as the family has them by default
    scalings: str = "linear yarn"  # of RoPE


_OF_ALL = """vocab_size d_model n_layers n_heads d_ff context n_kv_heads head_dim norm_eps
    tie_embeddings window window_layers rope_theta rope_scaling"""
_BY_FAMILY = {
    "llama": _Architecture("llama", "bias", "linear yarn llama3"),
    "qwen2": _Architecture("qwen2"),
    "qwen3": _Architecture("qwen3"),
    "gpt2": _Architecture("gpt2"),
    "smollm3": _Architecture("smollm3", "unrotated_layers"),
    "gemma3_text": _Architecture("gemma3", "window_rope attention_scale logit_cap", "linear"),
    "phi3": _Architecture("phi3", "rotary_share", "longrope"),
    "mixtral": _Architecture("llama", "experts", "linear yarn llama3"),
    "qwen3_moe": _Architecture("qwen3moe", "experts"),
}
# Up to the window's length, a model computes the same without its window. So a file may take that
# length for its context, if it is at least this.
_USEFUL_CONTEXT = 1024


def gguf_architecture(config: ModelConfig, own_family: str | None = None) -> str:
    """The one that computes just what `config` does, and of several, that of its own family."""
    for field in "n_encoder_layers", "encoder_only":
        if getattr(config, field):
            raise _refusal(field, getattr(config, field), "decoder-only models")
    # No other family has Gemma's norms, and no other architecture has windows.
    fitted = config if config.norm_placement == "both" else config.replace(window=None)
    first = "phi3" if config.value_of("rope_scaling.kind") == "longrope" else own_family
    families = sorted(_BY_FAMILY, key=lambda name: name != first)
    family = fitting_family(fitted, families, "GGUF").model_type
    architecture = _BY_FAMILY[family]
    own, usual = (behaviour(vars(x)) for x in (config, read_family({"model_type": family}).config))
    for field in own:
        if own[field] != usual[field] and field not in f"{_OF_ALL} {architecture.takes}".split():
            raise _refusal(field, own[field], f"{family} shapes with {usual[field]}")
    for field, holds, supported in _limits(config, architecture):
        if not holds:
            raise _refusal(field, config.value_of(field), f"{family} shapes {supported}")
    return architecture.name


def _limits(config: ModelConfig, architecture: _Architecture) -> Iterator[tuple[str, bool, str]]:
    """What llama.cpp's code takes for granted: a field, whether it is so, and that in words."""
    name, scaling = architecture.name, scaling_of(config)
    if scaling:
        kinds = architecture.scalings.split()
        yield "rope_scaling.kind", scaling.kind in kinds, f"scaled by {' or '.join(kinds)}"
        yield "rope_scaling", scaling.kind != "yarn" or _is_usual_yarn(scaling), "with plain YaRN"
    if name in ("qwen2", "phi3"):
        fills = config.d_head * config.n_heads == config.d_model
        yield "head_dim", fills, "whose heads fill d_model"
    if name == "smollm3":
        is_usual = set(config.unrotated_layers) == set(range(3, config.n_layers, 4))
        yield "unrotated_layers", is_usual, "whose every fourth layer has no RoPE"
    if (experts := config.experts) and any(map(config.has_experts, range(config.n_layers))):
        yield "experts.dense_layers", not experts.dense_layers, "with experts in every layer"
        yield "experts.normalize", experts.normalize, "whose chosen experts' scores sum to 1"
    if name != "gemma3":
        shortest = min(config.context, _USEFUL_CONTEXT)
        yield "window", _reach(config) >= shortest, "without a short sliding window"
    elif _windowed(config):
        is_regular = _period(config) is not None
        yield "window_layers", is_regular, "that have a layer with no window at regular steps"
        field = "window_rope.scaling" if config.window_rope else "rope_scaling"
        yield field, not config.value_of(field), "with no scaled RoPE in the windows"


def scaling_of(config: ModelConfig) -> RopeScaling | None:
    return config.rope_scaling if config.positions == "rotary" else None


def _is_usual_yarn(scaling: RopeScaling) -> bool:
    ramp = scaling.low_freq_factor, scaling.high_freq_factor, scaling.whole_pairs
    return ramp == (1, 32, True) and scaling.attention_factor == yarn_gain(scaling.factor)


def _windowed(config: ModelConfig) -> list[int]:
    return [layer for layer in range(config.n_layers) if config.window_of(layer)]


def _reach(config: ModelConfig) -> int:
    """The longest text of which every layer sees all."""
    return min(config.context, config.window or 0) if _windowed(config) else config.context


def _period(config: ModelConfig) -> int | None:
    """The last layer of each period has no window. Older builds know only a period of 6.

    There must be such a layer, or llama.cpp crashes.
    """
    layers, windowed = range(config.n_layers), _windowed(config)
    periods = [n for n in (6, *layers, len(layers)) if 1 < n <= len(layers)]
    return next((n for n in periods if [i for i in layers if (i + 1) % n] == windowed), None)


def add_shape(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    context = config.context if writer.arch == "gemma3" else _reach(config)
    if context < config.context:
        note_once(
            Phrase(
                "llama.cpp has no sliding window for this model, so the file's context is the "
                "window, {window:,} tokens, and not {context:,}. Within that it computes the same.",
                window=context,
                context=config.context,
            )
        )
    experts = config.experts if config.has_experts(0) else None
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(context)
    writer.add_embedding_length(config.d_model)
    writer.add_feed_forward_length((experts or config).d_ff)
    writer.add_block_count(config.n_layers)
    writer.add_head_count(config.n_heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.d_head)
    writer.add_value_length(config.d_head)
    if config.norm == "rmsnorm":
        writer.add_layer_norm_rms_eps(config.norm_eps)
    else:
        writer.add_layer_norm_eps(config.norm_eps)
    if config.positions == "rotary":
        _add_rope(writer, config)
    if experts:
        writer.add_expert_count(experts.count)
        writer.add_expert_used_count(experts.active)
        writer.add_expert_feed_forward_length(experts.d_ff)
    if config.logit_cap:
        writer.add_final_logit_softcapping(config.logit_cap)
    if writer.arch == "gemma3" and _windowed(config):
        writer.add_sliding_window(config.window or 0)
        writer.add_sliding_window_pattern(_period(config) or 0)
        writer.add_rope_freq_base_swa(config.value_of("window_rope.theta") or config.rope_theta)


def _add_rope(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    """Llama 3's scaling and LongRoPE are tensors, of a factor for each pair of channels."""
    writer.add_rope_dimension_count(config.d_rotary)
    writer.add_rope_freq_base(config.rope_theta)
    if (scaling := config.rope_scaling) is None:
        return
    if scaling.kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(scaling.kind))
        writer.add_rope_scaling_factor(scaling.factor)
    if scaling.kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(scaling.original_context)
    if scaling.kind == "longrope":
        writer.add_rope_scaling_attn_factors(scaling.attention_factor)
        note_once(
            Phrase(
                "llama.cpp chooses LongRoPE's factors by the size of its context, and not by the "
                "text's length. For texts up to {original_context:,} tokens, run it with -c "
                "{original_context}.",
                original_context=scaling.original_context,
            )
        )


def _refusal(field: str, value: object, supported: str) -> UserError:
    return UserError(
        f"GGUF cannot express {field} = {value}: it is written for {supported}. Try --to hf."
    )
