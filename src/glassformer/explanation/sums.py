"""Each step written out: its code, and its costs as arithmetic, such as 50 × 16 = 800."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import nn

from glassformer.costing.formula import Sizes
from glassformer.explanation.outline import Outline
from glassformer.explanation.records import Step
from glassformer.graph.node import Node

_HEADS = ("H", "Hs", "Hv")


def written_out(steps: list[Step], model: nn.Module, outline: Outline) -> list[Step]:
    """Parameters go by the model's own tensors. FLOPs that no formula gives have no sum."""
    shapes = {name: tensor.shape for name, tensor in model.named_parameters()}
    nodes = [None if step.origin else outline.nodes.get(step.name) for step in steps]
    return [
        replace(_summed(step, node, outline.sizes, shapes), code=node.code if node else "")
        for step, node in zip(steps, nodes, strict=True)
    ]


def _summed(
    step: Step, node: Node | None, sizes: Sizes, shapes: Mapping[str, Sequence[int]]
) -> Step:
    counts = Counter(tuple(shapes[name]) for name in step.tensors)
    terms = [[n, *shape] if n > 1 else list(shape) for shape, n in counts.items()]
    step = replace(step, parameter_sum=_worked(terms, step.parameters))
    if not (step.flops and node) or sizes[node.flops] != step.flops:
        return step
    formula = [_factors(term, node) for term in node.flops.split(" + ")]
    step = replace(
        step, flop_sum=_worked([[sizes[x] for x in term] for term in formula], step.flops)
    )
    if (heads := node.axes[1]) not in _HEADS:
        return step
    of_one = [[sizes[x] for x in term if x != heads] for term in formula]
    return replace(step, head_flop_sum=_worked(of_one, step.flops // sizes[heads]))


def _factors(term: str, node: Node) -> list[str]:
    """The batch of one is left out, and a matrix's side, such as H·E, stays one number."""
    term = f"·{term}·".replace("·B·", "·")
    for side in next((weight.shape for weight in node.weights.values()), ()):
        term = term.replace(f"·{side}·", f"·{side.replace('·', '*')}·", 1)
    return [factor.replace("*", "·") for factor in term.strip("·").split("·")]


def _worked(terms: list[list[int]], total: int) -> str:
    arithmetic = " + ".join(" × ".join(f"{n:,}" for n in term or [1]) for term in terms)
    return arithmetic if arithmetic in ("", f"{total:,}") else f"{arithmetic} = {total:,}"
