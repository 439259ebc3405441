"""Hold a user's module to the formulas of its slot, forward and backward.

It is run twice: as it is, and with random gains and biases. Fresh gains are all 1 and fresh biases
0, so a module that forgets them is right on the example.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from glassformer.edits.formulas import compute, largest, largest_gap, size_of
from glassformer.edits.watching import in_graph_order
from glassformer.explanation.checks.chain_rule import ChainRule, relative_gap
from glassformer.explanation.checks.matching import Assignment, Dimensions, Matching
from glassformer.explanation.checks.verdicts import STEP_TOLERANCE, Finding, is_rounding
from glassformer.explanation.outline import Outline
from glassformer.explanation.recording import ModuleCall, first_tensor, map_tensors
from glassformer.graph.node import Node

MAX_TRIES, MAX_WORK = 256, 100_000_000  # the second counts weights, over all tries
MAX_UNNAMED = 300  # tensors to be matched by shape


class Gap(NamedTuple):
    largest: float
    size: float  # of the formula's value

    @property
    def is_rounding(self) -> bool:
        return is_rounding(self.largest, self.size, STEP_TOLERANCE)


class Fit(NamedTuple):
    """Which of a module's tensors were taken for which of the formulas' weights."""

    matching: Matching
    assignment: Assignment
    flip: bool
    random: Mapping[Tensor, Tensor]  # the stand-ins for its gains and biases

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: self.matching.tensors[own] for name, own in self.assignment.items()}

    def weights(self, values: Mapping[Tensor, Tensor]) -> dict[str, Tensor]:
        """Its tensors, or `values` in their place, as the formulas name and take them."""
        return self.matching.weights(self.assignment, self.flip, values)


class Mark(NamedTuple):
    gaps: Mapping[str, Gap] = {}  # on the example, for each node whose value the module shows
    fit: Fit | None = None
    finding: Finding | None = None


class _Run(NamedTuple):
    inputs: Mapping[str, Tensor]  # by node
    results: Mapping[str, Tensor]


def mark(
    outline: Outline, call: ModuleCall, inputs: Mapping[str, Tensor], device: torch.device
) -> Mark:
    """`inputs` are the real values of the nodes that the slot reads."""
    nodes = outline.inside[call.path]
    matching = Matching(call.module, call.path, _wanted(outline, nodes, call))
    tied = {w.name for node in nodes for w in node.weights.values() if not w.is_counted}
    if matching.unnamed and (matching.has_spare_matrices or len(matching.unnamed) > MAX_UNNAMED):
        return Mark(finding="unmatched")
    if matching.lacks_weights:  # though it may read a tied matrix where that is kept
        return Mark(finding="unmatched" if tied.issuperset(matching.unnamed) else "lacks")

    generator = torch.Generator().manual_seed(0)
    tensors = [*call.module.parameters(), *map(matching.tensors.__getitem__, matching.by_name)]
    random = {
        x: (0.5 + 0.5 * torch.randn(x.shape, generator=generator)).to(x)
        for x in tensors
        if x.squeeze().ndim < 2
    }
    try:
        with torch.no_grad():
            as_it_is = _run(outline, call, inputs, device)
            with _holding(random):
                at_random = _run(outline, call, inputs, device) if random else as_it_is
    except Exception:  # its code may hold on to the values that it had, or to the first call
        return Mark(finding="unmatched")

    n_weights = sum(map(math.prod, matching.wanted.values()))
    limit, best = min(MAX_TRIES, max(2, MAX_WORK // (n_weights + 1))), None
    for n_tried, candidate in enumerate(matching.candidates()):
        if n_tried == limit:
            return best if best and best.finding else Mark(finding="unmatched")
        if candidate is None:
            continue
        fit = Fit(matching, *candidate, random)
        gaps = _gaps(outline, nodes, as_it_is, fit.weights({}))
        if not all(gap.is_rounding for gap in gaps.values()):
            best = best or Mark(gaps, fit)
            continue
        again = _gaps(outline, nodes, at_random, fit.weights(random))
        if all(gap.is_rounding for gap in again.values()):
            return Mark(gaps, fit, "unmatched" if matching.has_spare_matrices else None)
        best = Mark(gaps, fit, "random")
    return best or Mark(finding="unmatched")


def differs_backward(
    outline: Outline, call: ModuleCall, inputs: Mapping[str, Tensor], fit: Fit
) -> bool:
    """Whether its inputs' gradients are not the formulas', under the random gains and biases."""
    if not fit.random:
        return False
    generator, leaves = torch.Generator().manual_seed(0), list[Tensor]()

    def as_leaf(x: Tensor) -> Tensor:
        if x.is_floating_point():
            leaves.append(x := x.detach().requires_grad_())
        return x.clone()

    try:
        with _holding(fit.random):
            run = _run(outline, call, inputs, next(iter(fit.random)).device, as_leaf)
            results = {name: x for name, x in run.results.items() if x.requires_grad}
            upstream = {
                name: torch.randn(x.shape, generator=generator) for name, x in results.items()
            }
            total = torch.stack([(results[name] * x).sum() for name, x in upstream.items()]).sum()
            found = torch.autograd.grad(total, leaves, materialize_grads=True)
    except Exception:  # its code may refuse to be run on its own
        return False
    nodes, values = outline.inside[call.path], {k: x.detach() for k, x in run.inputs.items()}
    rule = ChainRule(fit.weights(fit.random), lambda *_: None, outline.length_of(nodes[-1].stack))
    for name, expected in rule.through(nodes, values, upstream).items():
        for leaf, gradient in zip(leaves, found, strict=True):
            if in_graph_order(call.path, leaf).cpu().equal(values[name]):
                gap = largest(expected - in_graph_order(call.path, gradient).cpu())
                if relative_gap(gap, largest(expected), noise=1.0) > STEP_TOLERANCE:
                    return True
    return False


def _wanted(outline: Outline, nodes: list[Node], call: ModuleCall) -> dict[str, Dimensions]:
    """A feed-forward network is the textbook's at any number of hidden units, F."""
    weights = {name: axes for node in nodes for name, axes in outline.weights_of(node).items()}
    sizes = {axis: outline.sizes[axis] for axes in weights.values() for axis in axes}
    widths = [size for x in call.module.parameters() if x.ndim == 2 for size in x.shape]
    if "F" in sizes and widths and sizes["F"] not in widths:
        sizes["F"] = next((size for size in widths if size not in sizes.values()), sizes["D"])
    return {name: tuple(sizes[axis] for axis in axes) for name, axes in weights.items()}


def _run(
    outline: Outline,
    call: ModuleCall,
    inputs: Mapping[str, Tensor],
    device: torch.device,
    hand_in: Callable[[Tensor], Tensor] = Tensor.clone,
) -> _Run:
    """Call the module as the model did, and collect each value that a node can be held to.

    Each tensor that it is given goes through `hand_in` first.
    """
    path, inputs, results = call.path, dict(inputs), {}
    sublayer = path.removesuffix("_residual")

    def watched(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        def call_sublayer(x: Tensor) -> Tensor:
            results[next(iter(outline.reads(sublayer)))] = x.clone()
            change = hand_in(function(x))
            inputs[outline.inside[sublayer][-1].name] = change.to("cpu", copy=True)
            return change

        return call_sublayer

    args, kwargs = map_tensors(lambda x: hand_in(x.to(device)), call.given.value)
    if sublayer != path:
        args = [watched(x) if callable(x) else x for x in args]
    output = call.module(*args, **kwargs)
    result = first_tensor(output)
    assert result is not None
    results[outline.inside[path][-1].name] = in_graph_order(path, result)
    node = outline.nodes.get(f"{path}.weights")
    if node and (weights := outline.shaped_like(node, path, output[1:])) is not None:
        results[node.name] = weights
    return _Run(inputs, {name: value.cpu() for name, value in results.items()})


@contextmanager
def _holding(stand_ins: Mapping[Tensor, Tensor]) -> Iterator[None]:
    kept = {tensor: tensor.data for tensor in stand_ins}
    try:
        for tensor, value in stand_ins.items():
            tensor.data = value
        yield
    finally:
        for tensor, value in kept.items():
            tensor.data = value


def _gaps(
    outline: Outline, nodes: list[Node], run: _Run, weights: Mapping[str, Tensor]
) -> dict[str, Gap]:
    values = dict(run.inputs)
    try:
        for node in nodes:
            values[node.name] = compute(node, values, weights, outline.length_of(node.stack))
        return {
            name: Gap(largest_gap(values[name], found), size_of(values[name]))
            for name, found in run.results.items()
        }
    except (KeyError, IndexError, RuntimeError):  # it was not given what the formulas read
        return dict.fromkeys(run.results, Gap(math.inf, 0.0))
