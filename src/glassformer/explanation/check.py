"""Work every step out again from its formula, in 64 bits and with none of the model's code.

Each formula runs on a batch of two. The first row has the inputs that the model recorded, which
tests that step alone. The second has the formulas' own results, which makes a chain from the ids
to the logits.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from glassformer.config.model import ModelConfig
from glassformer.explanation.records import Check, Step


def check(
    config: ModelConfig,
    steps: list[Step],
    values: Mapping[str, Tensor],
    weights: Mapping[str, Tensor],
    fused_logits: Tensor,
) -> Check:
    last_reader = {name: step.name for step in steps for name in step.inputs.values()}
    chain: dict[str, Tensor] = {}
    differences, sizes = {}, {}
    for step in steps:
        recorded = values[step.name]
        if step.operation == "ids":
            chain[step.name] = recorded.double()
            continue
        inputs = [torch.cat([values[name].double(), chain[name]]) for name in step.inputs.values()]
        own = [weights[name].cpu() for name in step.weights.values()]
        result = _apply(config, step, inputs, own, recorded.shape[-2])
        differences[step.name] = _largest_gap(result[:1], recorded)
        sizes[step.name] = _size(result[:1])
        chain[step.name] = result[-1:].clone()
        for name in step.inputs.values():
            if last_reader[name] == step.name and name != "head":
                del chain[name]
    gap = _largest_gap(chain["head"], fused_logits.cpu())
    return Check(differences, sizes, gap)


def _largest_gap(expected: Tensor, found: Tensor) -> float:
    if expected.shape != found.shape:
        return math.inf
    gaps = torch.where(expected == found, 0.0, (expected - found).abs())  # −∞ matches −∞
    return float(gaps.nan_to_num(nan=math.inf, posinf=math.inf).max())


def _size(x: Tensor) -> float:
    return float(x.nan_to_num(neginf=0.0).abs().max())


def _apply(
    config: ModelConfig, step: Step, inputs: list[Tensor], weights: list[Tensor], length: int
) -> Tensor:
    match step.operation, inputs:
        case "lookup", [ids]:
            return weights[0][ids.long()].double()
        case "scale", [x]:
            return x * math.sqrt(config.d_model)
        case "learned_positions", []:
            return weights[0][None, config.position_offset :][:, :length].double()
        case "waves", []:
            return _waves(config, length)
        case "add", [x, y]:
            return x + y
        case "multiply", [x, y]:
            return x * y
        case "linear", [x]:
            # In slices, since a 64-bit copy of a whole vocabulary's matrix can take gigabytes.
            product = torch.cat([x @ rows.double().T for rows in weights[0].split(4096)], dim=-1)
            return product + sum(weights[1:])
        case "norm", [x]:
            if config.norm == "layernorm":
                x = x - x.mean(dim=-1, keepdim=True)
            spread = ((x * x).mean(dim=-1, keepdim=True) + config.norm_eps).sqrt()
            return weights[0] * x / spread + sum(weights[1:])
        case "split", [x]:
            return torch.stack(x.split(config.d_head, dim=-1), dim=1)
        case "merge", [heads]:
            return torch.cat(heads.unbind(dim=1), dim=-1)
        case "rotate", [x]:
            return _rotate(config, x)
        case "scores", [q, k]:
            return q @ k[:, _shared_heads(config)].mT / math.sqrt(config.d_head)
        case "mask", [scores]:
            i, j = torch.arange(length)[:, None], torch.arange(length)
            window = config.window_of(step.layer or 0) or length
            return torch.where((j > i) | (j <= i - window), -math.inf, scores)
        case "softmax", [scores]:
            powers = (scores - scores.amax(dim=-1, keepdim=True)).exp()
            return powers / powers.sum(dim=-1, keepdim=True)
        case "mix", [attention, v]:
            return attention @ v[:, _shared_heads(config)]
        case "activation", [x]:
            return _activate(config, x)
    raise NotImplementedError(step.operation)


def _shared_heads(config: ModelConfig) -> list[int]:
    """The key/value head that each query head reads."""
    return [head * config.kv_heads // config.n_heads for head in range(config.n_heads)]


def _waves(config: ModelConfig, length: int) -> Tensor:
    channel, half = torch.arange(config.d_model), math.ceil(config.d_model / 2)
    if config.positions == "sinusoidal":
        pair, is_cosine = channel // 2, channel % 2 == 1
    else:
        pair, is_cosine = channel % half, channel >= half
    angles = torch.arange(length)[:, None] * 10_000 ** (-2 * pair.double() / config.d_model)
    return torch.where(is_cosine, angles.cos(), angles.sin())[None]


def _rotate(config: ModelConfig, x: Tensor) -> Tensor:
    speeds = [_rotary_speed(config, pair) for pair in range(config.d_head // 2)]
    angles = torch.arange(x.shape[-2])[:, None] * x.new_tensor(speeds)
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)


def _rotary_speed(config: ModelConfig, pair: int) -> float:
    speed, scaling = config.rope_theta ** (-2 * pair / config.d_head), config.rope_scaling
    if scaling is None:
        return speed
    turns = scaling.original_context * speed / math.tau
    fast = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    fast = min(1.0, max(0.0, fast))
    return fast * speed + (1 - fast) * speed / scaling.factor


def _activate(config: ModelConfig, x: Tensor) -> Tensor:
    match config.nonlinearity:
        case "relu":
            return torch.where(x > 0, x, 0.0)
        case "gelu":
            return x * (1 + (x / math.sqrt(2)).erf()) / 2
        case "gelu_tanh":
            return x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2
        case "silu":
            return x / (1 + (-x).exp())
