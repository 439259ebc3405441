"""The fields that decide a trained model's output, with one spelling for each meaning."""

from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any

from glassformer.config.fields import kind_of
from glassformer.config.mechanisms import WindowRope
from glassformer.config.model import DEFAULTS, OF_ROPE, ModelConfig
from glassformer.families.settings import Values

_RECORDS = ("experts", "latent", "linear_attention", "relative_bias", "gate_clamp")


def behaviour(values: Mapping[str, Any]) -> Values:
    """`values` need not make a valid config, since a family's nearest may not be one."""
    kept = {key: values[key] for key in DEFAULTS if not key.endswith("dropout")}
    kept |= {key: _as_dict(key, kept[key]) for key in _RECORDS if kept[key]}
    for settle in _settle_heads, _settle_layers, _settle_idle:
        settle(kept)
    return kept


def _as_dict(key: str, record: Any) -> Values:
    declared = fields(kind_of(ModelConfig, key))
    whole = {field.name: field.default for field in declared if field.default is not MISSING}
    whole |= record if isinstance(record, dict) else vars(record)
    whole.pop("balancing_weight", None)
    return {name: sorted(set(x)) if isinstance(x, tuple) else x for name, x in whole.items()}


def _settle_heads(kept: Values) -> None:
    for of_encoder, of_decoder in ("encoder_d_ff", "d_ff"), ("encoder_heads", "n_heads"):
        if kept[of_encoder] == kept[of_decoder]:
            kept[of_encoder] = None
    kept["n_kv_heads"] = kept["n_kv_heads"] or kept["n_heads"]
    share = kept["d_model"] / kept["n_heads"]  # no head_dim equals it unless it is whole
    kept["head_dim"] = kept["head_dim"] or (int(share) if share.is_integer() else share)
    if scale := kept["attention_scale"]:  # some families store a number that it is worked out from
        scale, usual = (float(f"{x:.9g}") for x in (scale, kept["head_dim"] ** -0.5))
        kept["attention_scale"] = None if scale == usual and not kept["encoder_heads"] else scale


def _settle_layers(kept: Values) -> None:
    every_layer = list(range(kept["n_layers"]))
    layers = every_layer if kept["window_layers"] is None else sorted(set(kept["window_layers"]))
    if not layers:
        kept["window"] = None
    kept["window_layers"] = layers if kept["window"] and layers != every_layer else None
    kept["unrotated_layers"] = sorted(set(kept["unrotated_layers"]))
    for record, plain in ("experts", "dense_layers"), ("linear_attention", "softmax_layers"):
        if kept[record] and kept[record][plain] == every_layer:
            kept[record] = None


def _settle_idle(kept: Values) -> None:
    """A field that nothing reads takes a fixed value."""
    experts, usual_rope = kept["experts"], WindowRope(kept["rope_theta"], kept["rope_scaling"])
    if experts and not experts["dense_layers"] and not kept["n_encoder_layers"]:
        kept["d_ff"] = experts["d_ff"]
    idle = {
        OF_ROPE: kept["positions"] != "rotary",
        "window_rope": not kept["window"] or kept["window_rope"] == usual_rope,
        "position_offset": kept["positions"] != "learned",
        "qk_norm_over": not kept["qk_norm"],
        "final_norm": kept["norm_placement"] == "post",
    }
    for names in filter(idle.get, idle):
        kept |= {name: DEFAULTS[name] for name in names.split()}
    kept["unrotated_layers"] = list(kept["unrotated_layers"])
