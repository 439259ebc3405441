"""The model -> the steps that it takes for one token, found by running it on stand-in values.

Nothing here knows the order of a transformer's parts. Each rule only names the kernel for one
layer or function, and the model's own forward pass supplies the rest.
"""

from collections.abc import Callable
from functools import partial
from traceback import walk_tb
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from glassformer.config.model import ModelConfig
from glassformer.decode.fast.layout import OpKind
from glassformer.decode.fast.steps import Phase, RecordedStep, Unrecordable, merge_experts
from glassformer.model.attention import ExplicitAttention, FusedAttention
from glassformer.model.cache import AttentionCache, KVCache
from glassformer.model.experts import Choice, MixtureOfExperts
from glassformer.model.layers import LayerNorm, RMSNorm, TanhGELU
from glassformer.model.masks import Mask
from glassformer.model.positions import (
    LearnedPositions,
    RotaryAngles,
    Rotate,
    RotateNeighbours,
    Rotation,
    SinusoidalPositions,
)
from glassformer.model.scores import DistanceBias, Sinks
from glassformer.model.transformer import Transformer
from glassformer.phrases import Phrase

_LONGEST_MASK = 2**17  # that is looked at, since a context may have no end


def mechanism_without_kernel(config: ModelConfig) -> str | None:
    """A stock model that has one cannot be recorded."""
    lacking = {
        Phrase("latent attention"): config.latent,
        Phrase("linear attention"): any(map(config.has_linear_attention, range(config.n_layers))),
        "segments": config.segments,
        Phrase("dynamic RoPE scaling"): any(x.kind == "dynamic" for x in config.scalings_by_length),
    }
    return next((name for name, is_on in lacking.items() if is_on), None)


@torch.no_grad()
def record(model: Transformer) -> list[RecordedStep]:
    """Every step of a model with no departures, in order. The last of a phase gives its result."""
    if mechanism := mechanism_without_kernel(model.config):
        raise Unrecordable(Phrase("there is no kernel for {what}", what=mechanism))
    recorder = _Recorder(KVCache(model.config))
    twin, token = recorder.twin_of(model, ""), recorder.token
    try:
        memory = twin.encode(token) if model.config.has_encoder else None
        recorder.phase = "target"
        hidden = twin.decode(token, memory, cache=recorder.cache)
        recorder.phase = "head"
        twin.head(recorder.emit(None, hidden.shape))
        _require_plain_masks(twin.decoder)
    except (Unrecordable, TypeError) as error:  # a rule takes only the arguments that it follows
        reason = error if isinstance(error, Unrecordable) else Phrase("an argument has no kernel")
        modules = (frame.f_locals.get("self") for frame, _ in walk_tb(error.__traceback__))
        paths = [recorder.paths[id(x)] for x in modules if id(x) in recorder.paths]
        place = paths[-1] if paths else Phrase("the model")
        raise Unrecordable(Phrase("in {place}, {reason}", place=place, reason=reason)) from error
    return recorder.steps


def _require_plain_masks(decoder: Any) -> None:
    """The first token's mask hides nothing. So the masks of a full context's last are looked at."""
    config, cache = decoder.config, KVCache(decoder.config)
    cache.length = min(config.context, _LONGEST_MASK) - 1
    for own in cache.own:
        own.keys = torch.empty(1, 1, min(own.window or cache.length, cache.length), 0)

    def block(own: AttentionCache, x: Tensor, mask: Mask, *others: Any) -> Tensor:
        ages = torch.arange(own.length, -1, -1)
        found = mask.flatten() if isinstance(mask, Tensor) else ages >= 0
        if found.dtype != torch.bool or not found.equal(ages < (own.window or config.context)):
            raise Unrecordable(Phrase("there is no kernel for this mask"))
        return x

    vars(decoder).update(
        embedding=lambda *_: torch.zeros(1, 1, config.d_model),
        blocks=[partial(block, own) for own in cache.own],
        rotary=None,
        window_rotary=None,
        relative_bias=None,
        norm=None,
        exit=None,
    )
    decoder(torch.zeros(1, 1, dtype=torch.int64), cache=cache)


class _Traced(Tensor):
    """Stands for a step's result for one token, and records what is done with it."""

    step: RecordedStep
    recorder: "_Recorder"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            x, kwargs = args[0], kwargs or {}
            if isinstance(x, _Traced) and func in _FUNCTIONS:
                return _FUNCTIONS[func](x.recorder, *args, **kwargs)
            result = func(*args, **kwargs)
            if not isinstance(result, Tensor) and func not in _READS:
                return result
            if not (isinstance(x, _Traced) and func in _RESHAPES and _lies_alike(x, result)):
                raise Unrecordable(Phrase("there is no kernel for {what}", what=func.__name__))
            return x.recorder.trace(result, x.step)


def _lies_alike(x: Tensor, y: Tensor) -> bool:
    is_same_memory = (x.data_ptr(), x.nbytes) == (y.data_ptr(), y.nbytes)
    return is_same_memory and x.dtype == y.dtype and y.is_contiguous()


class _Recorder:
    def __init__(self, cache: KVCache) -> None:
        self.steps: list[RecordedStep] = []
        self.phase: Phase = "source"
        self.cache, self.token = cache, torch.zeros(1, 1, dtype=torch.int64)
        self.paths: dict[int, str] = {}  # of the twin's modules, by their ids
        self.bias: tuple[Tensor, dict[str, Any]] | None = None  # its stand-in, and its settings

    def twin_of(self, module: Any, path: str) -> Any:
        """In eval mode, on the same weights. Each layer with a rule runs the rule instead."""
        kind = type(module)
        if kind.__base__ is vars(kind).get("stands_for"):  # a faster equal of a textbook layer
            kind = kind.__base__
        twin, prefix = _copy_as(kind, module), path and f"{path}."
        vars(twin)["_modules"] = {
            name: None if child is None else self.twin_of(child, prefix + name)
            for name, child in module._modules.items()
        }
        if kind in _LAYERS:
            vars(twin)["forward"] = partial(_LAYERS[kind], self, _copy_as(kind, module))
        if kind is MixtureOfExperts:
            vars(twin)["_visit"] = partial(self.visit, twin.experts)
        self.paths[id(twin)] = path
        return twin

    def trace(self, tensor: Tensor, step: RecordedStep) -> _Traced:
        traced = tensor.as_subclass(_Traced)
        traced.step, traced.recorder = step, self
        return traced

    def emit(self, kind: OpKind | None, shape: Any, *inputs: Any, **settings: Any) -> _Traced:
        if not all(isinstance(x, _Traced) for x in inputs):
            raise Unrecordable(Phrase("a value comes from outside the forward pass"))
        result, steps = torch.zeros(shape), tuple(x.step for x in inputs)
        # A step runs when its input does: so cross-attention's keys are made once, with the source.
        phase = steps[0].phase if steps else self.phase
        self.steps.append(RecordedStep(kind, phase, result.numel(), steps, settings))
        return self.trace(result, self.steps[-1])

    def embed(self, layer: nn.Embedding, ids: Tensor) -> Tensor:
        if ids is not self.token:
            raise Unrecordable(Phrase("the kernels look up only the ids that they are given"))
        return self.emit(OpKind.EMBED, (1, 1, layer.embedding_dim), weight=layer.weight)

    def positions(
        self, table: Callable[[Tensor], Tensor], positions: Tensor, n_short: int = 0
    ) -> Tensor:
        """Whatever depends on the position alone becomes a table, which the layer itself fills."""
        result = self.emit(OpKind.POSITION, table(positions).shape, n_short=n_short)
        result.step.table = table
        return result

    def angles(self, layer: RotaryAngles, positions: Tensor, dtype: torch.dtype) -> Rotation:
        """LongRoPE's table has the rows for short texts, and below them those for long ones."""
        scaling = layer.scaling
        n_short = scaling.original_context if scaling in self.cache.scalings else 0

        def table(part: int, positions: Tensor) -> Tensor:
            if not n_short or len(positions) <= n_short:
                return layer(positions)[part]
            return torch.cat([layer(positions[:n_short])[part], layer(positions)[part]])

        cos, sin = (self.positions(partial(table, part), positions, n_short) for part in (0, 1))
        return Rotation(cos, sin)

    def rotate(self, layer: Rotate | RotateNeighbours, x: Tensor, rotation: Rotation) -> Tensor:
        pairing = {"pairs": rotation.cos.shape[-1], "interleaved": type(layer) is RotateNeighbours}
        return self.emit(OpKind.ROTATE, x.shape, x, *rotation, depth=x.shape[-1], **pairing)

    def distance_bias(self, layer: DistanceBias, n_queries: int, n_keys: int) -> Tensor:
        """Arbitrary numbers, by which `attend` knows a mask that holds this bias and no more."""
        reach = min(layer.max_distance, self.cache.config.context)
        buckets = layer.buckets(torch.arange(-reach, reach + 1))
        stand_in = torch.arange(1, 1 + layer.weight.shape[1]).cos().view(1, -1, 1, 1)
        self.bias = stand_in, {"bias": layer.weight, "buckets": buckets, "reach": reach}
        return stand_in.clone()

    def norm(self, layer: LayerNorm | RMSNorm, x: Tensor) -> Tensor:
        kind = OpKind.LAYER_NORM if isinstance(layer, LayerNorm) else OpKind.RMS_NORM
        settings = {"number": layer.eps, "offset": layer.offset, **layer._parameters}
        return self.emit(kind, x.shape, x, depth=x.shape[-1], **settings)

    def attend(
        self,
        layer: nn.Module,
        q: Any,
        k: Any,
        v: Any,
        mask: Any,
        scale: float | None = None,
        cap: float | None = None,
        sinks: Tensor | None = None,
    ) -> tuple[Tensor, None]:
        scoring = {"number": scale or q.shape[-1] ** -0.5, "cap": cap or 0, "sinks": sinks}
        # The kernels hide the future in a decoder's own keys, and nothing else.
        is_causal = any(own.keys is k for own in self.cache.own)
        if self.bias and type(mask) is Tensor and mask.equal(self.bias[0]):
            scoring |= self.bias[1]
        elif isinstance(mask, Tensor) or mask != ("causal" if is_causal else None):
            raise Unrecordable(Phrase("there is no kernel for this mask"))
        if not all(isinstance(x, _Traced) for x in (q, k, v)):
            raise Unrecordable(Phrase("a value comes from outside the forward pass"))
        heads = {"kv_heads": k.shape[1], "depth": k.shape[-1]}
        window = next((own.window for own in self.cache.own if own.keys is k), None)
        keys, values = (self.emit(OpKind.REMEMBER, x.shape, x, **heads) for x in (k, v))
        reach = {"window": window or 0, "cross": k.step.phase != q.step.phase}
        return self.emit(OpKind.ATTEND, q.shape, q, keys, values, **heads, **reach, **scoring), None

    def choose(self, layer: Choice, scores: Tensor) -> Tensor:
        mixture = layer.mixture
        groups = {"groups": mixture.groups, "active_groups": mixture.active_groups}
        settings = {"depth": scores.numel(), "bias": layer.bias, **groups}
        return self.emit(OpKind.CHOOSE, (1, 1, mixture.active), scores, **settings)

    def visit(self, experts: nn.ModuleList, x: Tensor, chosen: Any) -> Tensor:
        """Every expert is recorded, on a stand-in for one row of its queue."""
        shape = (*chosen.shape, x.numel())
        sizes = {"depth": x.numel(), "n_experts": len(experts), "visits": chosen.numel()}
        queues = self.emit(OpKind.DISPATCH, shape, x, chosen, **sizes)
        row = self.trace(torch.zeros(x.shape), queues.step)
        steps, runs, results = self.steps, list[list[RecordedStep]](), []
        for expert in experts:
            self.steps = []
            results.append(expert(row))
            runs.append(self.steps)
        self.steps = steps + merge_experts(runs, chosen.step)
        return self.emit(OpKind.COLLECT, shape, results[0], chosen, **sizes)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if isinstance(weight, _Traced) or isinstance(bias, _Traced):
            raise Unrecordable(Phrase("there is no kernel for weights that depend on the input"))
        width, depth = weight.shape
        if x.numel() != depth:
            raise Unrecordable(Phrase("there is no kernel for a linear layer on each head"))
        shape = (*x.shape[:-1], width)
        return self.emit(OpKind.LINEAR, shape, x, depth=depth, weight=weight, bias=bias)

    def add(self, x: Tensor, y: Any) -> Tensor:
        if isinstance(y, int | float):
            return self.emit(OpKind.SCALE, x.shape, x, number=1, offset=y)
        return self._pair(OpKind.ADD, x, y)

    def multiply(self, x: Tensor, y: Any) -> Tensor:
        if isinstance(y, int | float):
            return self.emit(OpKind.SCALE, x.shape, x, number=y)
        if isinstance(y, _Traced) and x.shape == (*y.shape[:-1], 1):
            return self.emit(OpKind.WEIGH, y.shape, y, x, depth=y.shape[-1])
        return self._pair(OpKind.MULTIPLY, x, y)

    def divide(self, x: Tensor, y: Any) -> Tensor:
        if isinstance(y, int | float):
            return self.multiply(x, 1 / y)
        if y.numel() > 1:
            raise Unrecordable(Phrase("the kernels divide only by one number"))
        return self.emit(OpKind.DIVIDE, x.shape, x, y, depth=x.numel())

    def clamp(self, x: Tensor, min: float = -torch.inf, max: float = torch.inf) -> Tensor:
        return self.emit(OpKind.CLAMP, x.shape, x, offset=float(min), number=float(max))

    def sum(self, x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
        if x.shape[:dim].numel() > 1:
            raise Unrecordable(Phrase("there is no kernel for a sum within each head"))
        return self.emit(OpKind.SUM, x.sum(dim, keepdim).shape, x, depth=x.numel())

    def softmax(self, x: Tensor, dim: int) -> Tensor:
        if x.shape[dim] != x.numel():
            raise Unrecordable(Phrase("there is no kernel for a softmax within each head"))
        return self.emit(OpKind.SOFTMAX, x.shape, x, depth=x.numel())

    def gather(self, x: Tensor, dim: int, index: Any) -> Tensor:
        is_choice = isinstance(index, _Traced) and index.step.kind == OpKind.CHOOSE
        if not (is_choice and index.step.settings["depth"] == x.shape[dim] == x.numel()):
            raise Unrecordable(Phrase("the kernels gather only for the chosen experts"))
        return self.emit(OpKind.GATHER, index.shape, x, index, depth=x.numel())

    def _pair(self, kind: OpKind, x: Any, y: Any) -> Tensor:
        if not isinstance(y, _Traced) or (x.shape, x.step.phase) != (y.shape, y.step.phase):
            raise Unrecordable(Phrase("there is no kernel that broadcasts"))
        return self.emit(kind, x.shape, x, y)

    def gelu(self, x: Tensor, approximate: str = "none") -> Tensor:
        return self.emit(OpKind.GELU_TANH if approximate == "tanh" else OpKind.GELU, x.shape, x)

    def activate(self, kind: OpKind, x: Tensor, inplace: bool = False) -> Tensor:
        if inplace:
            raise Unrecordable(Phrase("no kernel works in place"))
        return self.emit(kind, x.shape, x)


def _copy_as(kind: Any, module: nn.Module) -> Any:
    twin = object.__new__(kind)
    vars(twin).update(vars(module), training=False)
    return twin


_LAYERS: dict[type, Callable[..., Any]] = {
    nn.Embedding: _Recorder.embed,
    LearnedPositions: _Recorder.positions,
    SinusoidalPositions: _Recorder.positions,
    RotaryAngles: _Recorder.angles,
    Rotate: _Recorder.rotate,
    RotateNeighbours: _Recorder.rotate,
    DistanceBias: _Recorder.distance_bias,
    Sinks: lambda recorder, layer: layer.weight,
    Choice: _Recorder.choose,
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
    Tensor.div: _Recorder.divide,
    Tensor.clamp: _Recorder.clamp,
    Tensor.sum: _Recorder.sum,
    Tensor.softmax: _Recorder.softmax,
    Tensor.gather: _Recorder.gather,
    Tensor.sigmoid: lambda recorder, x: recorder.activate(OpKind.SIGMOID, x),
    torch.tanh: lambda recorder, x: recorder.activate(OpKind.TANH, x),
    F.gelu: _Recorder.gelu,
    F.relu: lambda recorder, x, inplace: recorder.activate(OpKind.RELU, x, inplace),
    F.silu: lambda recorder, x, inplace: recorder.activate(OpKind.SILU, x, inplace),
}
# These would hand the model a stand-in's zeros to branch on.
_READS = {Tensor.item, Tensor.tolist, Tensor.__bool__, Tensor.__float__, Tensor.__int__}
# For a single token, these leave the numbers as they lie.
_RESHAPES = {
    Tensor.view,
    Tensor.reshape,
    Tensor.flatten,
    Tensor.unflatten,
    Tensor.transpose,
    Tensor.to,
    Tensor.__getitem__,
}
