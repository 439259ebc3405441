"""The engines of `--quantize`: each is made once, for as long as its weights stay the same."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from glassformer.decode.checksums import checksums_of
from glassformer.decode.fast import native
from glassformer.decode.fast.engine import FastEngine
from glassformer.decode.fast.layout import Format
from glassformer.decode.fast.record import record
from glassformer.decode.fast.steps import Unrecordable
from glassformer.edits.departures import Departures
from glassformer.errors import UserError, unknown_name
from glassformer.faster.stand_in import shallow_copy
from glassformer.model.transformer import Transformer
from glassformer.phrases import Phrase

FORMATS = {"int8": Format.INT8, "int4": Format.INT4}


class _Made(NamedTuple):
    engine: FastEngine
    name: str
    checksums: list[int]  # of the tensors that it was made from


_made: WeakKeyDictionary[Transformer, _Made] = WeakKeyDictionary()


def format_name(quantize: str | None) -> str | None:
    if quantize is not None and quantize.lower() not in FORMATS:
        raise unknown_name(Phrase("quantization"), quantize, list(FORMATS))
    return quantize and quantize.lower()


def require_cpu(name: str, device: torch.device) -> None:
    if device.type != "cpu":
        raise UserError(
            "{name} runs on the CPU, not on {device}. Use --device cpu, or no --quantize.",
            name=name,
            device=device,
        )


def quantize_for_good(
    model: Transformer, changed: Departures, name: str, identity: object = None
) -> None:
    """The model then holds no weights of its own."""
    _require_stock(name, changed)
    _made[model] = _Made(_quantize(model, name, identity), name, [])
    model.to("meta").tie_weights()


def only_format(model: Transformer) -> str | None:
    """That of a model which was quantized for good."""
    return _made[model].name if model in _made and not _made[model].checksums else None


def quantized_engine(model: Transformer, changed: Departures, name: str) -> FastEngine:
    _require_stock(name, changed)
    if (only := only_format(model)) and only != name:
        raise _refusal(name, Phrase("it was opened in {name}", name=only))
    if not only:
        require_cpu(name, model.head.weight.device)
        checksums = checksums_of(model)
        if model not in _made or _made[model][1:] != (name, checksums):
            _made[model] = _Made(_quantize(model, name), name, checksums)
    return _made[model].engine


def _require_stock(name: str, changed: Departures) -> None:
    if changed:
        raise _refusal(name, changed)


def _refusal(name: str, reason: object) -> UserError:
    return UserError(
        "This model cannot run in {name}: {reason}. Leave out --quantize.", name=name, reason=reason
    )


def _quantize(model: Transformer, name: str, identity: object = None) -> FastEngine:
    from glassformer.decode.fast.quantize import quantize

    try:
        steps = record(model)
        native.load()
    except (Unrecordable, native.CompileError) as error:
        raise _refusal(name, error) from None
    with torch.autocast("cpu", enabled=False):  # a caller's would spoil codes that may be kept
        quantize(shallow_copy(model).eval(), steps, FORMATS[name], identity)
    return FastEngine(model.config, steps)
