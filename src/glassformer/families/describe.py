"""A Hugging Face config as a `Blueprint`, and one of our configs in Hugging Face's words."""

from collections.abc import Mapping
from dataclasses import fields
from itertools import cycle, islice
from typing import Any

from glassformer.config.fields import build, convert
from glassformer.config.model import MAX_LAYERS, ModelConfig
from glassformer.errors import UserError
from glassformer.families.blueprint import Blueprint, Experts, Idiom
from glassformer.families.registry import RUNNABLE, find_family, read_family
from glassformer.families.settings import ACTIVATIONS, Same, Values
from glassformer.families.source import Source, unsupported

# Keys whose part of a model, or of a step, the figures leave out. The report says so.
_LEFT_OUT = {
    "vision_config": "vision",
    "quantization_config": "quantization",
    "num_nextn_predict_layers": "extra_heads",
    "layerdrop": "layerdrop",
    "encoder_layerdrop": "layerdrop",
    "decoder_layerdrop": "layerdrop",
    "output_router_logits": "router_loss",
    "reorder_and_upcast_attn": "upcast_scores",
}
# How transformers writes the runnable families, where that is not as it writes Llama.
_IDIOMS: dict[str, Values] = {
    "gpt2": {"activation_name": "gelu_new", "fused_qkv": True, "fp32_softmax": False},
    "bart": {"activation_name": "gelu", "fp32_softmax": False},
    "marian": {"activation_name": "gelu", "fp32_softmax": False},
}


def read_blueprint(values: Mapping[str, Any]) -> Blueprint:
    plain, found = _set_aside(text_model(values))
    reading = read_family(plain)
    config, family = reading.config, reading.family
    found = _IDIOMS.get(family.model_type, {}) | found | dict(reading.extras)
    found.setdefault("embedding_dropout", config.dropout if config.has_encoder else 0.0)
    idiom = Idiom(**_take(found, [field.name for field in fields(Idiom)]))
    if idiom.activation_name not in ACTIVATIONS:
        raise unsupported(
            "activation", idiom.activation_name, f"These are: {', '.join(ACTIVATIONS)}."
        )
    experts = _take(found, [key for key in found if key.startswith("experts_")])
    if experts.get("experts_count"):
        sizes = {key.removeprefix("experts_"): value for key, value in experts.items()}
        found["experts"] = build(Experts, {"d_ff": config.d_ff} | sizes)
    if config.source_vocab_size and plain.get("share_encoder_decoder_embeddings", True):
        found["unused_embedding"] = True
    other_gate = config.activation == "swiglu" and ACTIVATIONS[idiom.activation_name] != "silu"
    return Blueprint(
        config,
        family.model_type,
        idiom,
        runnable=bool(family.weights) and not found and not other_gate,
        left_out=tuple(dict.fromkeys(part for key, part in _LEFT_OUT.items() if values.get(key))),
        obstacles=reading.obstacles,
        ignored=reading.ignored,
        has_own_code=bool(values.get("auto_map")),
        **found,
    )


def text_model(values: Mapping[str, Any]) -> Values:
    """The config of the language model, if it is nested in that of a larger model."""
    text = values.get("text_config")
    if not isinstance(text, dict):
        return dict(values)
    return {"model_type": f"{find_family(values.get('model_type')).model_type}_text"} | text


def _set_aside(values: Values) -> tuple[Values, Values]:
    """Take out the settings that can be costed, but that a runnable family would refuse."""
    source, found = Source(dict(values)), {}
    values.pop("quantization_config", None)
    if name := source.get("hidden_act activation_function", str):
        found["activation_name"] = name
        if str(values.get("model_type")).lower() in RUNNABLE:
            values.pop("hidden_act", None)
    for size, ours, default in ("ffn_dim", "d_ff", 4096), ("attention_heads", "heads", 16):
        encoder, decoder = (source.get(f"{s}_{size}", int, default) for s in ("encoder", "decoder"))
        if encoder != decoder:
            found[f"encoder_{ours}"], values[f"encoder_{size}"] = encoder, decoder
    return values, found


def _take(found: Values, keys: list[str]) -> Values:
    return {key: found.pop(key) for key in keys if key in found}


def changed(values: Mapping[str, Any], changes: Mapping[str, Any]) -> tuple[Values, Values]:
    """The config with those changes that it has a key for, by its name or ours, and the rest."""
    outer, values, rest = dict(values), text_model(values), {}
    settings = find_family(values.get("model_type")).settings if changes else ()
    links = [link for link in settings if isinstance(link, Same)]
    for key, value in changes.items():
        name = key.lower().replace("-", "_")
        link = next((link for link in links if name in (link.ours, *link.theirs.split())), None)
        if link:
            values = {k: v for k, v in values.items() if k not in link.theirs.split()}
            values[link.theirs.split()[0]] = value
            if link.ours == "n_layers" and isinstance(values.get("layer_types"), list):
                depth = min(max(0, convert(key, value, int)), MAX_LAYERS)
                values["layer_types"] = list(islice(cycle(values["layer_types"]), depth))
        elif name in values:
            values[name] = value
        else:
            rest[key] = value
    return outer | {"text_config": values} if outer.get("text_config") else values, rest


def in_their_words(config: ModelConfig) -> Values:
    """The config.json of the first family that can express `config`."""
    misfits = {name: find_family(name).misfits(config) for name in RUNNABLE}
    nearest = min(RUNNABLE, key=lambda name: len(misfits[name]))
    if misfits[nearest]:
        raise UserError(
            f"transformers has no model of this shape. The nearest, {nearest}, differs in "
            f"{', '.join(misfits[nearest])}. Use --stack glassformer."
        )
    return find_family(nearest).write(config)
