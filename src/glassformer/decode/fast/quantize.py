"""Replaces the matrices of recorded steps with codes and scales, all in one block of memory."""

import copy
import math
from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from glassformer.decode.fast import weight_cache
from glassformer.decode.fast.calibration import usual_inputs
from glassformer.decode.fast.engine import FastEngine
from glassformer.decode.fast.layout import LINE, Format, OpKind
from glassformer.decode.fast.rounding import Shapes, encode, shapes_of
from glassformer.decode.fast.steps import MATRIX_READERS, RecordedStep
from glassformer.model.transformer import Transformer
from glassformer.phrases import Phrase
from glassformer.store.notes import note_once

_NOTED_BYTES = 2**28  # which take long enough that a user would wonder


@torch.no_grad()
def quantize(
    model: Transformer, steps: list[RecordedStep], format: Format, identity: object = None
) -> None:
    """Afterwards the steps hold nothing of the model's, so that it can be freed.

    Weights that have an `identity`, which changes whenever they do, are kept for the next time.
    """
    exact = {x for step in steps if step.kind == OpKind.CHOOSE for x in _last_linears(step)}
    layers = list(chain.from_iterable(each.experts or [each] for each in steps))
    readers = {step: None for step in layers if step.kind in MATRIX_READERS and step not in exact}
    # A tied matrix is held once.
    matrices = {id(step.settings["weight"]): step.settings["weight"] for step in readers}
    fields = dict(
        zip(matrices, _encoded(model, steps, [*matrices.values()], format, identity), strict=True)
    )
    for step in layers:
        step.table = copy.deepcopy(step.table)
        if step not in readers:
            step.settings |= {k: x.clone() for k, x in step.settings.items() if torch.is_tensor(x)}
            continue
        step.settings |= fields[id(step.settings.pop("weight"))] | {"format": format}
        typical, bias = step.settings.pop("typical_output"), step.settings.get("bias")
        if step.kind == OpKind.LINEAR:
            step.settings["bias"] = typical if bias is None else typical + bias


def _last_linears(step: RecordedStep) -> list[RecordedStep]:
    """Those before a choice of experts stay exact: they are small, and a wrong choice is not."""
    if step.kind == OpKind.LINEAR:
        return [step]
    return [linear for x in step.inputs for linear in _last_linears(x)]


def _encoded(
    model: Transformer,
    steps: list[RecordedStep],
    matrices: Sequence[Tensor],
    format: Format,
    identity: object,
) -> list[dict[str, Tensor]]:
    shapes = [shapes_of(len(weight), weight.shape[1], format) for weight in matrices]
    size = sum(_room(*each) for own in shapes for each in own.values())
    place = weight_cache.place_for((identity, model.config, format), size) if identity else None
    if place and (kept := weight_cache.read(place, size)) is not None:
        return _divided(kept, shapes)
    if place and not weight_cache.make_room(place, size):
        place = None
    if place and size > _NOTED_BYTES:
        note_once(Phrase("Quantizing, once. The result is kept in {folder}.", folder=place.parent))
    memory = np.zeros(size + LINE, np.uint8)  # NumPy asks for large pages
    block = memory[-memory.ctypes.data % LINE :][:size]
    fields, inputs = _divided(block, shapes), usual_inputs(model, FastEngine(model.config, steps))
    for weight, own in zip(matrices, fields, strict=True):
        encode(weight, inputs.get(id(weight)), own)
    if place:
        weight_cache.write(place, block)
    return fields


def _room(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return -(-math.prod(shape) * dtype.itemsize // LINE) * LINE


def _divided(block: weight_cache.Block, shapes: Sequence[Shapes]) -> list[dict[str, Tensor]]:
    pieces = iter(
        torch.from_numpy(block).split([_room(*x) for own in shapes for x in own.values()])
    )

    def take(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return next(pieces).view(dtype)[: math.prod(shape)].view(shape)

    return [{name: take(*each) for name, each in own.items()} for own in shapes]
