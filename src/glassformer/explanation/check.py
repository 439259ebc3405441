"""Work every step out again from its formula, in 64 bits and with none of the model's code."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from glassformer.edits.formulas import chain, compute, largest_gap, size_of
from glassformer.explanation.records import Check
from glassformer.graph.node import Node


def check(
    nodes: Sequence[Node],
    values: Mapping[str, Tensor],
    weights: Mapping[str, Tensor],
    fused_logits: Tensor,
) -> Check:
    """Each step alone, from the inputs that the model recorded, and then all of them in a chain."""
    ids = {node.name: values[node.name] for node in nodes if node.operation == "ids"}
    lengths = {node.stack: ids[node.name].shape[1] for node in nodes if node.name in ids}
    differences, sizes = {}, {}
    for node in nodes:
        if node.name not in ids:
            expected = compute(node, values, weights, lengths.get(node.stack, 0))
            differences[node.name] = largest_gap(expected, values[node.name])
            sizes[node.name] = size_of(expected)
    logits = chain(nodes[:-1], ids, weights, lengths)
    return Check(differences, sizes, largest_gap(logits, fused_logits.cpu()))
