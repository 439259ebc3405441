"""Which engine runs a model."""

import warnings
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from glassformer.config.model import ModelConfig
from glassformer.decode.eager import EagerEngine
from glassformer.decode.fast import native
from glassformer.decode.fast.engine import FastEngine
from glassformer.decode.fast.record import mechanism_without_kernel, record
from glassformer.decode.fast.steps import RecordedStep, Unrecordable
from glassformer.decode.memory import needing_memory
from glassformer.decode.quantized import (
    format_name,
    only_format,
    quantize_for_good,
    quantized_engine,
    require_cpu,
)
from glassformer.decode.state import Engine
from glassformer.edits.apply import Edit
from glassformer.edits.code import while_code_is_unchanged
from glassformer.edits.copying import copy_of
from glassformer.edits.departures import Departures, departures
from glassformer.faster.stand_in import faster_twin
from glassformer.language import localizing
from glassformer.model.cache import KVCache
from glassformer.model.devices import pick_device
from glassformer.model.nf4 import nf4_sizes
from glassformer.model.transformer import Transformer
from glassformer.phrases import Phrase
from glassformer.store.bundle import Bundle
from glassformer.store.load import load, load_companions, load_edited, locate_trained
from glassformer.store.tensors import identity_of
from glassformer.text.files import Notify

# A first job waits for the kernels if it would take longer than this without them. That is twice
# what compiling takes, since they save only a part of a job's time, and a text may end early.
LONG_JOB_SECONDS = 12.0
_REMEDY = "Use a smaller one, or --quantize int8 on the CPU."

_READ_AS_STORED = (torch.float32, torch.bfloat16, torch.float16)

# Each model's steps, with all that they depend on.
_recorded: WeakKeyDictionary[Transformer, tuple[object, list[RecordedStep]]] = WeakKeyDictionary()
_code_version = while_code_is_unchanged(object)


class JobSize(NamedTuple):
    """About how much there is to decode."""

    n_steps: int = 0  # passes through the model
    n_tokens: int = 0  # read and written, in all rows

    def eager_seconds(self, model: Transformer) -> float:
        """On a laptop. A step pays for Python and for reading the weights, a token for its sums."""
        n_weights = sum(parameter.numel() for parameter in model.parameters())
        step = 3e-4 * model.config.n_layers + 2e-10 * n_weights
        return self.n_steps * step + self.n_tokens * 2e-11 * n_weights


@needing_memory("load this model", _REMEDY)
def load_to_decode(
    model: str | Path | Bundle,
    device: str | None = None,
    quantize: str | None = None,
    edit: Edit | str | Path | None = None,
) -> Bundle:
    """Like `load`, but the bundle serves `open_engine` alone.

    On a CPU its weights stay as they are stored, and under `quantize` it keeps no others.
    """
    name = format_name(quantize)
    if name and isinstance(model, str | PathLike):
        require_cpu(name, pick_device(device or "cpu"))
    elif (
        not isinstance(model, str | PathLike)
        or edit is not None
        or pick_device(device).type != "cpu"
    ):
        bundle = load(model, device, edit=edit)
        _require_decoder(bundle.model.config)
        return bundle
    location = locate_trained(model)
    _require_decoder(location.config())
    dtype = torch.float32 if edit else None  # as stored, a large model is only mapped
    identity = None if edit or not name else identity_of(location)
    network, applied = load_edited(location, torch.device("cpu"), dtype, edit=edit)
    companions, changed = load_companions(location, network.config), departures(network)
    if name:
        quantize_for_good(network, changed, name, identity)
    elif changed or not _can_use_kernels(network):
        network.float()
    return Bundle(network, *companions, applied)


def _can_use_kernels(stock: Transformer) -> bool:
    with suppress(Unrecordable):
        return _are_read_as_stored(stock) and not nf4_sizes(stock) and bool(_steps_of(stock))
    return False


def _are_read_as_stored(model: Transformer) -> bool:
    return all(x.is_cpu and x.dtype in _READ_AS_STORED for x in model.parameters())


def open_engine(
    bundle: Bundle,
    quantize: str | None = None,
    note: Notify = warnings.warn,
    size: JobSize | None = None,
    seed: int | None = None,
) -> Engine:
    """The fastest engine for the model as it is now. Open one for each job."""
    note = localizing(note, None)
    return choose_engine(bundle.model, departures(bundle.model), quantize, note, size, seed)


@needing_memory("run this model", _REMEDY)
def choose_engine(
    model: Transformer,
    changed: Departures,
    quantize: str | None,
    note: Notify,
    size: JobSize | None = None,
    seed: int | None = None,  # of any random numbers that a changed model draws
) -> Engine:
    def own_code(reason: object) -> Engine:
        from glassformer.decode.checked import CheckedEngine

        note(
            Phrase("Decoding runs the model's own code, which is slower: {reason}.", reason=reason)
        )
        return CheckedEngine(model, changed, note, seed)

    _require_decoder(model.config)
    weight = next(model.parameters())
    if name := format_name(quantize) or only_format(model):
        return quantized_engine(model, changed, name)
    if changed:
        return own_code(changed)
    if nf4_sizes(model):  # the other engines would hold its matrices unquantized
        return EagerEngine(faster_twin(model).eval())
    if weight.is_cuda:
        from glassformer.decode.graphed import GraphedEngine, can_be_graphed

        if can_be_graphed(model.config):
            return GraphedEngine(faster_twin(model).eval())
    if not _are_read_as_stored(model) or mechanism_without_kernel(model.config):
        return EagerEngine(faster_twin(model).eval())
    try:
        steps = _steps_of(model)
    except Unrecordable as error:  # the source is edited in a way that the probe does not show
        return own_code(error)
    if _has_kernels(model, size or JobSize(), note):
        return FastEngine(model.config, steps)
    # The kernels compute in fp32 whatever holds the weights, and a first job must agree with them.
    is_narrow = any(x.dtype != torch.float32 for x in model.parameters())
    return WithoutKernels(faster_twin(copy_of(model).float() if is_narrow else model).eval())


class WithoutKernels(EagerEngine):
    """For a first run. A job that comes in parts may ask for another engine at the next."""


def _require_decoder(config: ModelConfig) -> None:
    KVCache(config)  # which refuses an encoder alone, and says what to do with one


def _steps_of(stock: Transformer) -> list[RecordedStep]:
    """Recording takes longer than a short text. Steps point at tensors, so values may change."""
    tensors = [x for m in stock.modules() for x in (*m._parameters.values(), *m._buffers.values())]
    # The steps keep these tensors alive, so no other takes one's id.
    key = stock.config, _code_version(), list(map(id, tensors))
    if stock not in _recorded or _recorded[stock][0] != key:
        _recorded[stock] = key, record(stock)
    return _recorded[stock][1]


def _has_kernels(model: Transformer, size: JobSize, note: Notify) -> bool:
    """A short job does without them, while another process compiles them for the next."""
    if native.is_compiled():
        return True
    if size.eager_seconds(model) < LONG_JOB_SECONDS:
        return False
    try:
        native.load()
    except native.CompileError as error:
        note(Phrase("Decoding without the fast kernels: {error}", error=error))
        return False
    return True
