"""The model -> the steps that it takes for one token, found by running it on stand-in values.

Nothing here knows the order of a transformer's parts. Each rule only names the kernel for one
layer or function, and the model's own forward pass supplies the rest.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from glassformer.decode.fast.layout import Kind
from glassformer.model.attention import ExplicitAttention, FusedAttention
from glassformer.model.cache import KVCache
from glassformer.model.layers import LayerNorm, RMSNorm, TanhGELU
from glassformer.model.positions import (
    LearnedPositions,
    RotaryAngles,
    Rotate,
    Rotation,
    SinusoidalPositions,
)
from glassformer.model.transformer import Transformer

Phase = Literal["source", "target", "head"]  # run for each source token, target token, or row


class Unrecordable(Exception):
    """The model has been changed to do something for which there is no kernel."""


@dataclass(eq=False)
class Step:
    """One op, which also stands for its result. A step of no kind is an input."""

    kind: Kind | None
    phase: Phase
    width: int
    inputs: tuple["Step", ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)  # numbers and tensors, by field of Op
    table: Callable[[Tensor], Tensor] | None = None  # positions -> the rows of a POSITION step


@torch.no_grad()
def record(model: Transformer) -> list[Step]:
    """Every step, in order. The last of a phase gives its result."""
    if has_hooks(model):
        raise Unrecordable("it has hooks")
    recorder = _Recorder(KVCache(model.config))
    twin, token = recorder.twin_of(model), torch.zeros(1, 1, dtype=torch.int64)
    memory = twin.encode(token) if model.config.has_encoder else None
    recorder.phase = "target"
    hidden = twin.decode(token, memory, cache=recorder.cache)
    recorder.phase = "head"
    twin.head(recorder.emit(None, hidden.shape))
    return recorder.steps


def has_hooks(model: nn.Module) -> bool:
    """Whether someone watches or alters the forward pass, and so needs it to really run."""
    return any(
        module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
        for module in model.modules()
    )


class _Traced(Tensor):
    """Stands for a step's result for one token, and records what is done with it."""

    step: Step
    recorder: "_Recorder"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            x, kwargs = args[0], kwargs or {}
            if isinstance(x, _Traced) and func in _FUNCTIONS:
                return _FUNCTIONS[func](x.recorder, *args, **kwargs)
            result = func(*args, **kwargs)
            if not isinstance(result, Tensor):
                return result
            if not (isinstance(x, _Traced) and func in _RESHAPES and result.is_contiguous()):
                raise Unrecordable(f"there is no kernel for {func.__name__}")
            return x.recorder.trace(result, x.step)


class _Recorder:
    def __init__(self, cache: KVCache) -> None:
        self.steps: list[Step] = []
        self.phase: Phase = "source"
        self.cache = cache

    def twin_of(self, module: Any) -> Any:
        """A copy that shares the weights, in which each layer with a rule runs the rule instead."""
        twin = copy.copy(module)
        twin._modules = module._modules | {
            name: self.twin_of(child) for name, child in module.named_children()
        }
        if type(module) in _LAYERS:
            twin.forward = partial(_LAYERS[type(module)], self, module)
        return twin

    def trace(self, tensor: Tensor, step: Step) -> _Traced:
        traced = tensor.as_subclass(_Traced)
        traced.step, traced.recorder = step, self
        return traced

    def emit(self, kind: Kind | None, shape: Any, *inputs: Any, **settings: Any) -> _Traced:
        if not all(isinstance(x, _Traced) for x in inputs):
            raise Unrecordable("a value comes from outside the forward pass")
        result, steps = torch.zeros(shape), tuple(x.step for x in inputs)
        # A step runs when its input does: so cross-attention's keys are made once, with the source.
        phase = steps[0].phase if steps else self.phase
        self.steps.append(Step(kind, phase, result.numel(), steps, settings))
        return self.trace(result, self.steps[-1])

    def embed(self, layer: nn.Embedding, ids: Tensor) -> Tensor:
        return self.emit(Kind.EMBED, (1, 1, layer.embedding_dim), weight=layer.weight)

    def positions(self, table: Callable[[Tensor], Tensor], positions: Tensor) -> Tensor:
        """Whatever depends on the position alone becomes a table, which the layer itself fills."""
        result = self.emit(Kind.POSITION, table(positions).shape)
        result.step.table = table
        return result

    def angles(self, layer: RotaryAngles, positions: Tensor, dtype: torch.dtype) -> Rotation:
        cos = self.positions(lambda p: layer(p).cos, positions)
        return Rotation(cos, self.positions(lambda p: layer(p).sin, positions))

    def rotate(self, layer: Rotate, x: Tensor, rotation: Rotation) -> Tensor:
        pairs = rotation.cos.shape[-1]
        return self.emit(Kind.ROTATE, x.shape, x, *rotation, depth=x.shape[-1], pairs=pairs)

    def norm(self, layer: LayerNorm | RMSNorm, x: Tensor) -> Tensor:
        kind = Kind.LAYER_NORM if isinstance(layer, LayerNorm) else Kind.RMS_NORM
        weights = dict(layer.named_parameters())
        return self.emit(kind, x.shape, x, depth=x.shape[-1], number=layer.eps, **weights)

    def attend(self, layer: nn.Module, q: Any, k: Any, v: Any, mask: Any) -> tuple[Tensor, None]:
        heads = {"kv_heads": k.shape[1], "depth": k.shape[-1]}
        window = next((own.window for own in self.cache.own if own.keys is k), None)
        keys, values = (self.emit(Kind.REMEMBER, x.shape, x, **heads) for x in (k, v))
        reach = {"window": window or 0, "cross": k.step.phase != q.step.phase}
        return self.emit(Kind.ATTEND, q.shape, q, keys, values, **heads, **reach), None

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        width, depth = weight.shape
        shape = (*x.shape[:-1], width)
        return self.emit(Kind.LINEAR, shape, x, depth=depth, weight=weight, bias=bias)

    def add(self, x: Tensor, y: Any) -> Tensor:
        return self._pair(Kind.ADD, x, y)

    def multiply(self, x: Tensor, y: Any) -> Tensor:
        if isinstance(y, int | float):
            return self.emit(Kind.SCALE, x.shape, x, number=y)
        return self._pair(Kind.MULTIPLY, x, y)

    def _pair(self, kind: Kind, x: Any, y: Any) -> Tensor:
        if not isinstance(y, _Traced) or (x.shape, x.step.phase) != (y.shape, y.step.phase):
            raise Unrecordable("there is no kernel that broadcasts")
        return self.emit(kind, x.shape, x, y)

    def gelu(self, x: Tensor, approximate: str = "none") -> Tensor:
        return self.emit(Kind.GELU_TANH if approximate == "tanh" else Kind.GELU, x.shape, x)


_LAYERS: dict[type, Callable[..., Any]] = {
    nn.Embedding: _Recorder.embed,
    LearnedPositions: _Recorder.positions,
    SinusoidalPositions: _Recorder.positions,
    RotaryAngles: _Recorder.angles,
    Rotate: _Recorder.rotate,
    LayerNorm: _Recorder.norm,
    RMSNorm: _Recorder.norm,
    TanhGELU: lambda recorder, layer, x: recorder.gelu(x, "tanh"),
    FusedAttention: _Recorder.attend,
    ExplicitAttention: _Recorder.attend,
}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    F.linear: _Recorder.linear,
    Tensor.add: _Recorder.add,
    Tensor.mul: _Recorder.multiply,
    F.gelu: _Recorder.gelu,
    F.relu: lambda recorder, x, inplace: recorder.emit(Kind.RELU, x.shape, x),
    F.silu: lambda recorder, x, inplace: recorder.emit(Kind.SILU, x.shape, x),
}
# For a single token, these leave the numbers as they lie.
_RESHAPES = {
    Tensor.view,
    Tensor.reshape,
    Tensor.flatten,
    Tensor.unflatten,
    Tensor.transpose,
    Tensor.to,
}
