"""A Hugging Face config as `cost` reads it, and one of our configs in Hugging Face's words."""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import Any

from glassformer.config.fields import convert, field_name
from glassformer.config.model import Depth, ModelConfig
from glassformer.config.workload import Workload
from glassformer.errors import UserError
from glassformer.families.family import Family, Misfits, Reading
from glassformer.families.registry import MULTIMODAL, RUNNABLE, find_family, read_family
from glassformer.families.settings import Same, Values

# Keys whose part of a model, or of a step, the figures leave out. The report says so.
_LEFT_OUT = {
    "vision_config": "vision",
    "audio_config": "audio",
    "quantization_config": "quantization",
    "num_nextn_predict_layers": "extra_heads",
    "mtp_num_hidden_layers": "extra_heads",
    "layerdrop": "layerdrop",
    "encoder_layerdrop": "layerdrop",
    "decoder_layerdrop": "layerdrop",
    "output_router_logits": "router_loss",
    "reorder_and_upcast_attn": "upcast_scores",
}


def is_known(model_type: object) -> bool:
    return field_name(str(model_type)) in RUNNABLE + MULTIMODAL


def read_for_cost(values: Mapping[str, Any]) -> Reading:
    """The language model, as it is before any quantization."""
    plain = text_model(values)
    plain.pop("quantization_config", None)
    return read_family(plain)


def left_out(values: Mapping[str, Any], workload: Workload | None = None) -> tuple[str, ...]:
    text = values.get("text_config")
    said = {**values, **text} if isinstance(text, dict) else dict(values)
    if workload and workload.quantize and is_in_nf4(values):
        del said["quantization_config"]
    return tuple(dict.fromkeys(part for key, part in _LEFT_OUT.items() if said.get(key)))


def is_in_nf4(values: Mapping[str, Any]) -> bool:
    """Whether its weights are stored in bitsandbytes' 4 bits, on which adapters can be trained."""
    stored = values.get("quantization_config")
    return isinstance(stored, dict) and bool(stored.get("load_in_4bit"))


def text_model(values: Mapping[str, Any]) -> Values:
    """The config of the language model, if it is nested in that of a larger model."""
    text = values.get("text_config")
    if not isinstance(text, dict):
        return dict(values)
    return {"model_type": f"{find_family(values.get('model_type')).model_type}_text"} | text


def changed(values: Mapping[str, Any], changes: Mapping[str, Any]) -> tuple[Values, Values]:
    """The config with those changes that it has a key for, by its name or ours, and the rest."""
    outer, values, rest = dict(values), text_model(values), {}
    settings = find_family(values.get("model_type")).settings
    links = [link for link in settings if isinstance(link, Same)]
    for key, value in changes.items():
        name = field_name(key)
        link = next((link for link in links if name in link.names), None)
        if link:
            values = {k: v for k, v in values.items() if k not in link.theirs.split()}
            values[link.theirs.split()[0]] = value
            if link.ours == "n_layers" and isinstance(values.get("layer_types"), list):
                depth = convert(key, value, Depth)
                values["layer_types"] = list(islice(cycle(values["layer_types"]), depth))
        elif name in values:
            values[name] = value
        else:
            rest[key] = value
    return outer | {"text_config": values} if outer.get("text_config") else values, rest


def nearest_family(config: ModelConfig, model_types: Sequence[str]) -> tuple[Family, Misfits]:
    """The first family that can express `config`, or else the one that comes closest."""
    fits = [(family, family.misfits(config)) for family in map(find_family, model_types)]
    stacks = {"n_encoder_layers", "encoder_only"}  # a family with other stacks is never near
    return min(fits, key=lambda fit: (not stacks.isdisjoint(fit[1]), len(fit[1])))


def in_their_words(config: ModelConfig) -> Values:
    """The config.json of the first family that can express `config`."""
    family, misfits = nearest_family(config, RUNNABLE)
    if misfits:
        raise UserError(
            f"transformers has no model of this shape. The nearest, {family.model_type}, differs "
            f"in {', '.join(misfits)}. Use --stack glassformer."
        )
    return family.write(config)
