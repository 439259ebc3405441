"""`cost --serve`: from the options that were given to a deployment, and the type of its weights."""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from glassformer.api.costed_model import CostedModel
from glassformer.config.fields import Size, convert
from glassformer.costing.architecture import Architecture
from glassformer.costing.hardware import GPU, HERE
from glassformer.costing.serving.deployment import Deployment, gpu_counts
from glassformer.costing.serving.from_graph import served_model
from glassformer.costing.serving.record import ServedModel
from glassformer.costing.serving.report import EFFICIENCY, MEASURED_EFFICIENCY
from glassformer.costing.serving.weights import Weights
from glassformer.errors import UserError
from glassformer.phrases import Phrase
from glassformer.store.files import read_json
from glassformer.store.locate import Location

if TYPE_CHECKING:
    from glassformer.api.costed_model import Described

USUAL_SERVED_SEQ = 4096
_SERVING_OPTIONS = ("users", "cache_bits", "efficiency")
_TRAINING_OPTIONS = (
    *("batch", "accumulation", "precision", "optimizer", "adam_kernel", "attention", "recompute"),
    *("lora", "lora_alpha", "lora_targets", "stack", "sharding", "tokens", "verify"),
)
_STORED_TYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


def refuse_idle_options(serve: bool, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """An option of training would be ignored in serving, and the other way round."""
    for name in _TRAINING_OPTIONS if serve else _SERVING_OPTIONS:
        if given[name] != defaults[name]:
            flag = f"--{name.replace('_', '-')}"
            remedy = {"batch": "Use --users", "precision": "Use --quantize, as in --quantize bf16"}
            raise UserError(
                f"{flag} is an option of training. {remedy.get(name, 'Leave it out')} with --serve."
                if serve
                else Phrase("{flag} is an option of serving. Add --serve.", flag=flag)
            )


def efficiency_of(gpu: GPU | None, given: float | None) -> float:
    if given is None:
        return MEASURED_EFFICIENCY[gpu.device] if gpu and gpu.name == HERE else EFFICIENCY
    if not 0.001 <= given <= 1:
        raise UserError(f"efficiency is a share of the bandwidth, as in 0.7, not {given}.")
    return given


def deployment_of(
    model: ServedModel,
    gpu: GPU | None,
    users: int,
    seq: int | None,
    source_seq: int | None,
    quantize: str | None,
    cache_bits: int | None,
    gpus: int,
) -> Deployment:
    gpus, counts = convert("gpus", gpus, Size), gpu_counts(model.n_heads)
    if gpus not in counts:
        raise UserError(
            f"{gpus:,} GPUs cannot share this model's {model.n_heads:,} attention heads evenly. "
            f"Use --gpus {', '.join(map(str, counts))}."
        )
    on_cpu = gpu is not None and gpu.device == "cpu"
    weights = Weights(model, quantize, on_cpu)
    if cache_bits is None:  # our engine keeps its cache in fp32
        cache_bits = 32 if on_cpu and weights.width == 4 else 16
    if convert("cache_bits", cache_bits, Size) not in (8, 16, 32):
        raise UserError(f"--cache-bits is 16, 8 or 32, not {cache_bits}.")
    usual_seq = min(model.context or USUAL_SERVED_SEQ, USUAL_SERVED_SEQ)
    return Deployment(
        weights,
        convert("users", users, Size),
        convert("seq", usual_seq if seq is None else seq, Size),
        convert("source_seq", source_seq, Size | None) if model.n_layers(True) else None,
        int(cache_bits),
        gpus,
    )


def served_model_of(costed: CostedModel, given: "Described") -> ServedModel:
    """The serving formulas describe the stock blocks, so a changed model is refused."""
    if not isinstance(given, Architecture):
        return _with_stored_type(given.served_model(), costed)
    if costed.held or costed.is_edited:
        changed = costed.changed(given.config)
        if changed.departures:
            raise UserError(
                f"--serve has no figures for a changed model: {changed}. "
                "Without --serve, its weights and its cache are traced."
            )
        if changed.config != given.config:
            given = Architecture.of(changed.config)
    return _with_stored_type(served_model(given), costed)


def _with_stored_type(model: ServedModel, costed: CostedModel) -> ServedModel:
    """Weights that are at hand say what their type is, whatever a config says."""
    held, location = costed.held, costed.location
    if location and (settings := _modelopt_settings(location)):
        return model._replace(values={**model.values, "quantization_config": settings})
    if held:
        dtype: str | None = str(next(held.parameters()).dtype).removeprefix("torch.")
    else:
        dtype = _stored_type(location) if location else None
    return model._replace(values={**model.values, "dtype": dtype}) if dtype else model


def _modelopt_settings(location: Location) -> Any:
    """NVIDIA's quantized models may say so in a file of their own, and not in the config."""
    if not location.is_hugging_face or "quantization_config" in location.values:
        return None
    try:
        file = location.file("hf_quant_config.json")
    except UserError:  # offline, a cached config must do. The report names the type that it took
        return None
    return file and read_json(file).get("quantization")


def _stored_type(location: Location) -> str | None:
    """That of most tensors. A quantized model's scales would outnumber the rest."""
    from safetensors import SafetensorError, safe_open

    if "quantization_config" in location.values:
        return None
    if not location.folder or not (file := location.file("model.safetensors")):
        return None
    try:
        with safe_open(file, "numpy") as tensors:
            types = Counter(tensors.get_slice(name).get_dtype() for name in tensors.keys())  # noqa: SIM118
    except SafetensorError:
        return None
    return _STORED_TYPES.get(max(types, key=types.__getitem__, default=""))
