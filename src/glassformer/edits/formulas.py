"""Run the graph's textbook code in 64 bits, with none of the model's."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from glassformer.graph.experts import ChosenExperts
from glassformer.graph.layers import Linear, Lookup
from glassformer.graph.node import INPUT, Node
from glassformer.graph.positions import Waves

_VALUES_AT_ONCE = 2**18  # of a matrix, so that their 64-bit copy stays in the processor's cache


def compute(
    node: Node, values: Mapping[str, Tensor], weights: Mapping[str, Tensor], length: int
) -> Tensor:
    """A node's result, from the values of those before it. `length` is that of its stack's ids."""
    inputs = [values[name].cpu() for name in node.inputs.values()]
    if isinstance(node, ChosenExperts):  # only the weights of those that were chosen are read
        experts = [partial(_expert, node, weights, n) for n in range(node.mixture.count)]
        return node.compute(torch, *_wide(inputs), experts)
    own = [weights[weight.name].detach().cpu() for weight in node.weights.values()]
    if isinstance(node, Lookup):
        return node.compute(torch, *inputs, *own).double()
    if isinstance(node, Linear) and len(own[0]) > (n_rows := rows_at_once(own[0])):
        slices = zip(*(weight.split(n_rows) for weight in own), strict=True)
        return torch.cat([node.compute(torch, *_wide([*inputs, *rows])) for rows in slices], dim=-1)
    if node.reads_positions:  # waves are as precise as their t, which is an index to the others
        own.append(
            torch.arange(length, dtype=torch.double if isinstance(node, Waves) else None)[None]
        )
    return node.compute(torch, *_wide([*inputs, *own]))


def chain(
    nodes: Sequence[Node],
    given: Mapping[str, Tensor],
    weights: Mapping[str, Tensor],
    lengths: Mapping[str, int],
) -> Tensor:
    """The last node's result, each from the results before it. `lengths` are by stack."""
    values, last_reader = dict(given), {name: n for n in nodes for name in n.inputs.values()}
    for node in nodes:
        if node.name not in given:
            values[node.name] = compute(node, values, weights, lengths.get(node.stack, 0))
        for name in node.inputs.values():
            if last_reader[name] is node:
                values.pop(name, None)
    return values[nodes[-1].name]


def rows_at_once(matrix: Tensor) -> int:
    return max(1, _VALUES_AT_ONCE * len(matrix) // max(1, matrix.numel()))


def widen(tensor: Tensor) -> Tensor:
    """On the CPU, and in 64 bits unless it holds ids."""
    return tensor.cpu().double() if tensor.is_floating_point() else tensor.cpu()


def largest_gap(expected: Tensor, found: Tensor) -> float:
    if expected.shape != found.shape:
        return math.inf
    if (gap := largest(expected - found)) < math.inf:
        return gap
    gaps = torch.where(expected == found, 0.0, (expected - found).abs())  # −∞ matches −∞
    return float(gaps.nan_to_num(nan=math.inf, posinf=math.inf).max())


def size_of(x: Tensor) -> float:
    """The largest magnitude, beside which a gap is rounding or not."""
    return size if (size := largest(x)) < math.inf else largest(x.nan_to_num(neginf=0.0))


def largest(x: Tensor) -> float:
    """The largest magnitude, in one pass. NaN counts as infinite."""
    least, most = map(float, x.aminmax())
    return math.inf if math.isnan(least) else max(abs(least), abs(most))


def _expert(node: ChosenExperts, weights: Mapping[str, Tensor], n: int, X: Tensor) -> Tensor:
    own = {key: weights[each.name.format(n)] for key, each in node.weights.items()}
    return chain(node.network, {INPUT: X}, own, {})


def _wide(tensors: Sequence[Tensor]) -> list[Tensor]:
    return list(map(widen, tensors))
