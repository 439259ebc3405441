"""Settings that are each valid, and that cannot hold together."""

from typing import TYPE_CHECKING

from glassformer.errors import UserError

if TYPE_CHECKING:
    from glassformer.config.model import ModelConfig

LAYER_LISTS = (
    "window_layers",
    "unrotated_layers",
    "experts.dense_layers",
    "linear_attention.softmax_layers",
)
_OF_A_SOURCE = ("source_vocab_size", "encoder_d_ff", "encoder_heads", "encoder_layer_dropout")
_EXCLUDES = {
    "encoder_only": ("n_encoder_layers", "window", "linear_attention"),
    "encoder_heads": ("n_kv_heads", "head_dim", "latent"),
    "latent": ("qk_norm",),
    "linear_attention": ("relative_bias",),
}


def check_conflicts(config: "ModelConfig") -> None:
    for name in _OF_A_SOURCE:
        if getattr(config, name) and not config.has_encoder:
            raise UserError("{name} needs an encoder: set n_encoder_layers as well.", name=name)
    for name, others in _EXCLUDES.items():
        for other in others if getattr(config, name) else ():
            if getattr(config, other):
                raise UserError(
                    "{name} cannot go with {other}. Unset one of them.", name=name, other=other
                )
    for path in LAYER_LISTS:
        for layer in config.value_of(path) or ():
            if not 0 <= layer < config.n_layers:
                raise UserError(
                    "{path} has {layer}, but n_layers is {n_layers}.",
                    path=path,
                    layer=layer,
                    n_layers=config.n_layers,
                )
    if config.gate_clamp and config.activation != "swiglu":
        raise UserError(
            "gate_clamp changes SwiGLU, and the activation is {activation}.",
            activation=config.activation,
        )
    if config.parallel and config.norm_placement == "post":
        raise UserError("Parallel sublayers have no sum of their own for a post-norm to follow.")
    _check_heads(config)
    if config.positions == "rotary":
        _check_rope(config)


def _check_heads(config: "ModelConfig") -> None:
    for name in "n_heads", "encoder_heads":
        if config.head_dim is None and config.d_model % (getattr(config, name) or 1):
            raise UserError(
                "{name} ({heads}) must divide d_model ({d_model}), unless head_dim is set.",
                name=name,
                heads=getattr(config, name),
                d_model=config.d_model,
            )
    if config.n_heads % config.kv_heads:
        raise UserError(
            "n_kv_heads ({kv_heads}) must divide n_heads ({n_heads}).",
            kv_heads=config.kv_heads,
            n_heads=config.n_heads,
        )
    if config.latent and config.kv_heads < config.n_heads:
        raise UserError("Latent attention unpacks a key for every head. Unset n_kv_heads.")
    if config.latent and config.latent.d_rotary >= config.d_head:
        raise UserError(f"latent.d_rotary must be less than a head's width, {config.d_head}.")


def _check_rope(config: "ModelConfig") -> None:
    width = config.d_rotary
    if config.encoder_heads not in (None, config.n_heads):
        raise UserError(
            "With rotary positions both stacks need the same heads. Unset encoder_heads."
        )
    if width % 2 and width == config.d_head:
        raise UserError(
            "Rotary positions turn channels in pairs, so the head width must be even, not "
            "{width}. Change head_dim, d_model or n_heads.",
            width=width,
        )
    if width % 2 or not width:
        raise UserError(
            f"Rotary positions turn channels in pairs, and cannot turn {width} of a "
            f"head's {config.d_head}. Change {'latent' if config.latent else 'rotary_share'}."
        )
    for scaling in config.rope_scaling, config.value_of("window_rope.scaling"):
        if scaling and scaling.kind == "longrope":
            counts = {len(scaling.short_factors), len(scaling.long_factors)}
            if counts != {width // 2}:
                raise UserError(f"LongRoPE needs a factor for each of the {width // 2} pairs.")
