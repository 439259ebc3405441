"""Which engine runs a model."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter
from weakref import WeakKeyDictionary

import torch

from glassformer.decode.eager import EagerEngine, EagerState
from glassformer.decode.fast import native
from glassformer.decode.fast.engine import FastEngine
from glassformer.decode.fast.quantize import to_int8
from glassformer.decode.fast.record import Unrecordable, has_hooks, record
from glassformer.decode.graphed import GraphedEngine
from glassformer.decode.memory import needing_memory
from glassformer.decode.state import Engine, Logits, Rows, State
from glassformer.errors import UserError, unknown_name
from glassformer.faster.stand_in import with_faster_equals
from glassformer.model.devices import pick_device
from glassformer.model.transformer import Transformer
from glassformer.store.bundle import Bundle
from glassformer.store.load import load, load_companions, load_model, locate_trained

COMPILE_SECONDS = 6.0  # about
_REMEDY = "Use a smaller one, or --quantize int8 on the CPU."

# Each model's int8 engine, with the sums of the tensors that it was made from.
_quantized: WeakKeyDictionary[Transformer, tuple[list[float], FastEngine]] = WeakKeyDictionary()


@needing_memory("load this model", _REMEDY)
def load_to_decode(
    model: str | Path | Bundle, device: str | None = None, quantize: str | None = None
) -> Bundle:
    """Like `load`. In int8 the bundle keeps no other weights, so it serves `open_engine` alone."""
    if not _is_int8(quantize) or isinstance(model, Bundle):
        return load(model, device)
    _require_cpu(pick_device(device or "cpu"))
    location = locate_trained(model)
    network = load_model(location, torch.device("cpu"), dtype=None)  # mapped, if it is large
    _quantized[network] = ([], _quantize(network))
    return Bundle(network.to("meta"), *load_companions(location, network.config))


@needing_memory("run this model", _REMEDY)
def open_engine(bundle: Bundle, quantize: str | None = None) -> Engine:
    """The fastest engine for the model as it is now. Open one for each job."""
    model, weight = bundle.model, bundle.model.head.weight
    if weight.is_meta and model in _quantized:
        return _quantized[model][1]
    if _is_int8(quantize):
        _require_cpu(weight.device)
        sums = [float(tensor.sum()) for tensor in model.state_dict().values()]
        if model not in _quantized or _quantized[model][0] != sums:
            _quantized[model] = (sums, _quantize(model))
        return _quantized[model][1]
    if weight.is_cuda and not has_hooks(model):
        return GraphedEngine(with_faster_equals(model))
    if not weight.is_cpu or weight.dtype != torch.float32:
        return EagerEngine(model)
    try:
        fast = FastEngine(model.config, record(model))
    except Unrecordable:
        return EagerEngine(model)
    return fast if native.is_compiled() else FirstRunEngine(EagerEngine(model), fast)


def _is_int8(quantize: str | None) -> bool:
    if quantize is not None and quantize.lower() != "int8":
        raise unknown_name("quantization", quantize, ["int8"])
    return quantize is not None


def _require_cpu(device: torch.device) -> None:
    if device.type != "cpu":
        raise UserError(
            f"int8 runs on the CPU, not on {device}. Use --device cpu, or no --quantize."
        )


def _quantize(model: Transformer) -> FastEngine:
    try:
        steps = record(model)
        to_int8(model, steps)
        native.load()
    except (Unrecordable, native.CompileError) as error:
        raise UserError(f"This model cannot run in int8: {error}. Leave out --quantize.") from None
    return FastEngine(model.config, steps)


class FirstRunEngine:
    """Runs the model itself while the kernels are compiled, and changes over when they are ready.

    Only a job that has already taken as long as compiling does will stop and wait for them.
    """

    def __init__(self, eager: EagerEngine, fast: FastEngine) -> None:
        self.config, self.eager, self.fast = eager.config, eager, fast
        self.patience = COMPILE_SECONDS

    def start(self, n_rows: int, sources: Rows | None = None) -> State:
        if self.is_ready():
            return self.fast.start(n_rows, sources)
        return _FirstRunState(self, self.eager.start(n_rows, sources))

    def is_ready(self) -> bool:
        if self.patience <= 0:
            try:
                native.load()
            except native.CompileError as error:
                warnings.warn(f"Decoding without the fast kernels: {error}", stacklevel=1)
                self.patience = float("inf")
        return native.is_compiled()


class _FirstRunState:
    def __init__(self, engine: FirstRunEngine, state: State) -> None:
        self.engine, self.state = engine, state

    def feed(self, tokens: Rows) -> Logits:
        if isinstance(self.state, EagerState) and self.engine.is_ready():
            tokens = [[*old, *new] for old, new in zip(self.state.history, tokens, strict=True)]
            self.state = self.engine.fast.start(len(tokens), self.state.sources)
        start = perf_counter()
        logits = self.state.feed(tokens)
        self.engine.patience -= perf_counter() - start
        return logits

    def select(self, rows: Sequence[int]) -> None:
        self.state.select(rows)
