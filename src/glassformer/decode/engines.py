"""Which engine runs a model."""

import warnings
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from glassformer.config.model import ModelConfig
from glassformer.decode.eager import EagerEngine
from glassformer.decode.fast import native
from glassformer.decode.fast.engine import FastEngine
from glassformer.decode.fast.record import mechanism_without_kernel, record
from glassformer.decode.fast.steps import RecordedStep, Unrecordable
from glassformer.decode.memory import needing_memory
from glassformer.decode.state import Engine
from glassformer.edits.apply import Edit
from glassformer.edits.code import while_code_is_unchanged
from glassformer.edits.departures import Departures, departures
from glassformer.errors import UserError, unknown_name
from glassformer.faster.stand_in import faster_twin, shallow_copy
from glassformer.model.cache import KVCache
from glassformer.model.devices import pick_device
from glassformer.model.nf4 import nf4_sizes
from glassformer.model.transformer import Transformer
from glassformer.phrases import Phrase
from glassformer.store.bundle import Bundle
from glassformer.store.load import load, load_companions, load_edited, locate_trained
from glassformer.text.files import Notify

# A first job waits for the kernels if it would take longer than this without them. That is twice
# what compiling takes, since they save only a part of a job's time, and a text may end early.
LONG_JOB_SECONDS = 12.0
_REMEDY = "Use a smaller one, or --quantize int8 on the CPU."

# Each model's int8 engine, with the checksums of the tensors that it was made from.
_quantized: WeakKeyDictionary[Transformer, tuple[list[int], FastEngine]] = WeakKeyDictionary()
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
    """Like `load`. In int8 the bundle keeps no other weights, so it serves `open_engine` alone."""
    if not _is_int8(quantize) or isinstance(model, Bundle):
        bundle = load(model, device, edit=edit)
        _require_decoder(bundle.model.config)
        return bundle
    _require_cpu(pick_device(device or "cpu"))
    location = locate_trained(model)
    _require_decoder(location.config())
    dtype = torch.float32 if edit else None  # as stored, a large model is only mapped
    network, _ = load_edited(location, torch.device("cpu"), dtype, edit=edit)
    _require_stock(departures(network))
    _quantized[network] = ([], _quantize(network))
    network.to("meta").tie_weights()
    return Bundle(network, *load_companions(location, network.config))


def open_engine(
    bundle: Bundle,
    quantize: str | None = None,
    note: Notify = warnings.warn,
    size: JobSize | None = None,
    seed: int | None = None,
) -> Engine:
    """The fastest engine for the model as it is now. Open one for each job."""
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
    if _is_int8(quantize) or (weight.is_meta and model in _quantized):
        _require_stock(changed)
        return _int8_engine(model)
    if changed:
        return own_code(changed)
    if nf4_sizes(model):  # the other engines would hold its matrices unquantized
        return EagerEngine(faster_twin(model).eval())
    if weight.is_cuda:
        from glassformer.decode.graphed import GraphedEngine, can_be_graphed

        if can_be_graphed(model.config):
            return GraphedEngine(faster_twin(model).eval())
    if not weight.is_cpu or weight.dtype != torch.float32 or mechanism_without_kernel(model.config):
        return EagerEngine(faster_twin(model).eval())
    try:
        steps = _steps_of(model)
    except Unrecordable as error:  # the source is edited in a way that the probe does not show
        return own_code(error)
    if _has_kernels(model, size or JobSize(), note):
        return FastEngine(model.config, steps)
    return WithoutKernels(faster_twin(model).eval())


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


def _is_int8(quantize: str | None) -> bool:
    if quantize is not None and quantize.lower() != "int8":
        raise unknown_name(Phrase("quantization"), quantize, ["int8"])
    return quantize is not None


def _require_cpu(device: torch.device) -> None:
    if device.type != "cpu":
        raise UserError(
            "int8 runs on the CPU, not on {device}. Use --device cpu, or no --quantize.",
            device=device,
        )


def _require_stock(changed: Departures) -> None:
    if changed:
        raise _no_int8(changed)


def _no_int8(reason: object) -> UserError:
    return UserError(
        "This model cannot run in int8: {reason}. Leave out --quantize.", reason=reason
    )


def _int8_engine(model: Transformer) -> FastEngine:
    weight = model.head.weight
    if not (weight.is_meta and model in _quantized):
        _require_cpu(weight.device)
        checksums = [_checksum(tensor) for tensor in model.state_dict().values()]
        if model not in _quantized or _quantized[model][0] != checksums:
            _quantized[model] = (checksums, _quantize(model))
    return _quantized[model][1]


def _checksum(tensor: Tensor) -> int:
    """As quick as a sum, which would not notice rows or columns that change places."""
    if tensor.ndim == 2:
        tensor = tensor @ torch.arange(1, tensor.shape[1] + 1).cos().to(tensor.dtype)
    return hash(tensor.float().numpy().tobytes())


def _quantize(model: Transformer) -> FastEngine:
    from glassformer.decode.fast.quantize import to_int8

    try:
        steps = record(model)
        to_int8(shallow_copy(model).eval(), steps)
        native.load()
    except (Unrecordable, native.CompileError) as error:
        raise _no_int8(error) from None
    return FastEngine(model.config, steps)
