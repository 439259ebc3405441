"""The facts that a step's words quote: from the config, and from the step's own values."""

import math
from typing import Any

import numpy as np

from glassformer.config.workload import Workload
from glassformer.costing.formula import sizes_of
from glassformer.explanation.records import Array, Step, Trace

_WITH_LENGTHS = ("embedding", "add")  # parts of the diagram
_ONE_TOKEN = Workload(seq=1)
_NORMS = {"layernorm": "LayerNorm", "rmsnorm": "RMSNorm"}
_ACTIVATIONS = {"relu": "ReLU", "gelu": "GELU", "gelu_tanh": "GELU", "silu": "SiLU"}
_GATES = {"relu": "ReGLU", "gelu": "GeGLU", "gelu_tanh": "GeGLU", "silu": "SwiGLU"}


def step_facts(trace: Trace, step: Step) -> dict[str, Any]:
    config = trace.config_at(step)
    facts: dict[str, Any] = dict(sizes_of(config, _ONE_TOKEN)) | {
        "group": config.n_heads // config.kv_heads,
        "scale": config.attention_scale,
        "limit": config.value_of("gate_clamp.limit"),
        "reach": config.value_of("relative_bias.max_distance"),
        "V": (step.stack == "encoder" and config.source_vocab_size) or config.vocab_size,
        "n": step.shape[1],
        "axis": step.axes[-1],
        "width": step.shape[-1],
        "root": math.sqrt(step.shape[-1]),
        "module": step.module,
        "gap": trace.check.differences.get(step.name, 0.0),
        "which": step.name.rpartition(".")[2][0].upper(),  # Q, K or V, in a step of their heads
        "norm": _NORMS[config.norm],
        "activation": _ACTIVATIONS[config.nonlinearity],
        "gated": _GATES[config.nonlinearity],
        "network": (_GATES if config.is_gated else _ACTIVATIONS)[config.nonlinearity],
    }
    for more in step.asides.values():
        facts |= more
    return facts if step.origin else facts | _measured(trace, step)


def _measured(trace: Trace, step: Step) -> dict[str, float]:
    value, inputs = trace[step.name], [trace[name] for name in step.inputs.values()]
    facts = {}
    if step.operation != "ids" and (step.part in _WITH_LENGTHS or step.topic == "output_norm"):
        lengths = map(_mean_length, [value, *inputs])
        facts = dict(zip(("length", "input_length", "other_length"), lengths, strict=False))
    if step.operation == "activation":
        facts["negative"] = (inputs[0] < 0).mean()
    if step.operation == "cap":
        facts |= {"before": np.abs(inputs[0]).max(), "after": np.abs(value).max()}
    if step.operation == "merge":
        facts["heads"] = inputs[0].shape[1]
    if step.operation in ("sigmoid", "decay"):
        shares = np.exp(value) if step.operation == "decay" else value
        facts |= {"least": shares.min(), "most": shares.max()}
    if step.variant == "sinks" and step.operation == "softmax":
        facts["sunk"] = max(0.0, 1 - value.sum(axis=-1).mean())
    if step.topic == "placed":
        facts["ratio"] = _ratio(*inputs)
    positions = trace.values.get(f"{step.stack}.embedding.positions")
    if step.topic == "scaled" and positions is not None:
        facts["position_length"] = _mean_length(positions)
        facts["ratio_before"] = _ratio(inputs[0], positions)
        facts["ratio_after"] = _ratio(value, positions)
    return facts


def _mean_length(vectors: Array) -> float:
    return float(np.linalg.norm(vectors, axis=-1).mean())


def _ratio(vectors: Array, others: Array) -> float:
    return _mean_length(vectors) / _mean_length(others) if others.any() else math.inf
