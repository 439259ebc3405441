"""Work out again what each step hands back, from its backward formula, and hold autograd to it.

A step is given the recorded values that it read and the recorded gradient of its result, so a
wrong one fails alone.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from glassformer.edits.formulas import largest, size_of
from glassformer.edits.watching import in_graph_order
from glassformer.explanation.capture import Captured
from glassformer.explanation.checks.chain_rule import ChainRule, relative_gap
from glassformer.explanation.checks.marking import differs_backward
from glassformer.explanation.checks.verdicts import (
    STEP_TOLERANCE,
    Check,
    Difference,
    GradientCheck,
    GradientFinding,
)
from glassformer.explanation.checks.weights import Formula, WeightCheck
from glassformer.explanation.outline import Outline
from glassformer.explanation.recording import first_tensor
from glassformer.explanation.tape import Tape, place_of
from glassformer.graph.node import Node


class GradientChecker:
    """A value from inside a closed module counts as a part of that module's step."""

    def __init__(
        self, model: nn.Module, outline: Outline, captured: Mapping[str, Captured], tape: Tape
    ) -> None:
        self.outline, self.captured, self.tape = outline, captured, tape
        self.tensors = model.state_dict(keep_vars=True)
        self.names: dict[Tensor, str] = {tensor: name for name, tensor in model.named_parameters()}
        self.formulas: dict[str, Formula] = {}
        self.expected: dict[str, dict[str, Tensor]] = defaultdict(dict)  # by value, then by reader
        self.factors: dict[str, Mapping[str, Tensor]] = {}  # by step
        self.noise: dict[str, float] = {}  # for each step, the size that its rounding goes by
        self.differences: dict[str, Difference] = {}
        self.findings: dict[str, GradientFinding] = {}

    def check(self, forward: Check, labels: Tensor) -> GradientCheck:
        order = [name for name in reversed([*self.captured]) if self.captured[name].owner is None]
        for name in order:
            self._find_formula(name, forward.verdict_on(name) == "passed")
        weights = WeightCheck(self.formulas, self._tensors_without_formula())
        # In forward order, a tied matrix waits with the embedding's few rows, not all the head's.
        for name in reversed(self.formulas):
            self._go_through(name, weights, labels)
        for tensor, (users, gap, size) in weights.results.items():
            self._mark(users, gap, size, self.names[tensor])
        for name in self.captured:
            if name in self.tape.shares and name != "probabilities":  # which only the loss reads
                self._check_sum(name)
                self._check_shares(name)
        noted = self.differences.keys() | self.findings.keys()
        names = [name for name in order if name in noted] + sorted(noted - {*order})
        return GradientCheck(
            differences=self.differences, findings=self.findings, names=tuple(names)
        )

    def agrees(self, name: str) -> bool:
        return name not in self.findings and self.differences[name].relative <= STEP_TOLERANCE

    def _find_formula(self, name: str, is_textbook: bool) -> None:
        each, node = self.captured[name], self.outline.nodes.get(name)
        if is_textbook and each.fit and each.call:
            formula = Formula(self.outline.inside[each.call.path], each.fit.tensors, each.fit)
        elif is_textbook and node and node.backward_lines and not each.step.origin:
            tensors = {x: self.tensors[x] for x in self.outline.weights_of(node)}
            formula = Formula([node], tensors)
        else:
            formula = None
        if name not in self.tape.gradients:
            if formula and self._is_cut_off(each, formula):
                self.findings[name] = "stopped"
        elif name != "probabilities" and not self.tape.gradients[name].isfinite().all():
            self.findings[name] = "not_finite"
        elif formula is None:
            self.findings[name] = "no_formula"
        elif self._goes_another_way(name) or self._is_ablated_inside(name):
            self.findings[name] = "partly"
        else:
            self.formulas[name] = formula

    def _is_cut_off(self, each: Captured, formula: Formula) -> bool:
        place, reads = place_of(each.value), each.reads.values()
        is_trained = any(tensor.requires_grad for tensor in formula.tensors.values())
        needs_gradient = is_trained or any(step in self.tape.gradients for step in reads)
        return bool(place and place.is_watched) and needs_gradient

    def _goes_another_way(self, name: str) -> bool:
        """It read an equal of the value that the trace names, or one that autograd did not see."""
        parts = self._parts_of(name)
        reached = {source for part in parts for source in self.tape.sources.get(part, ())}
        reads = self.captured[name].reads.values()
        named = {step for step in reads if self.captured[step].value.is_floating_point()}
        return bool(reached - named - {*parts}) and bool(named - reached)

    def _is_ablated_inside(self, name: str) -> bool:
        """A closed module's formulas know nothing of a value that was replaced within it."""
        inner = (self.captured[part] for part in self._parts_of(name) if part != name)
        return any(each.step.topic == "replace" for each in inner)

    def _tensors_without_formula(self) -> set[Tensor]:
        """Those that get some of their gradient in a way that no formula gives."""
        found: set[Tensor] = set()
        for name, each in self.captured.items():
            named = (self.tensors[x] for x in each.step.weights.values() if x in self.tensors)
            used = {*self.tape.weights.get(name, ()), *named}
            if formula := self.formulas.get(owner := each.owner or name):
                used -= {*formula.tensors.values()}
                if used:
                    self.findings[owner] = "partly"
            found |= used
        return found

    def _go_through(self, name: str, weights: WeightCheck, labels: Tensor) -> None:
        each, formula = self.captured[name], self.formulas[name]
        inputs = {node: self.captured[step].value for node, step in each.reads.items()}
        last = formula.nodes[-1]
        gradients = {last.name: self.tape.gradients[name]}
        for part in self._parts_of(name):
            if self.captured[part].step.origin == "handed" and part in self.tape.gradients:
                sublayer = name.removesuffix("_residual")
                gradients[next(iter(self.outline.reads(sublayer)))] = self.tape.gradients[part]
        self.noise[name] = _noise(formula.nodes, inputs, each.value, gradients.values(), labels)
        length, values = self.outline.length_of(last.stack), inputs | {last.name: each.value}
        rule = ChainRule(formula.laid_out({}), weights.taker(name), length, labels)
        for node, share in rule.through(formula.nodes, values, gradients).items():
            shares = self.expected[each.reads[node]]
            shares[name] = shares.get(name, 0) + share
        self.factors[name] = {} if each.step.origin else rule.factors
        if not weights.covers(name):
            self.findings[name] = "partly"
        if each.call and each.fit and differs_backward(self.outline, each.call, inputs, each.fit):
            self.findings[name] = "random"

    def _check_sum(self, name: str) -> None:
        """A value's gradient is the sum of its readers' shares."""
        total, shares = self.tape.gradients[name], self.tape.shares[name].values()
        if (size := max(map(largest, [total, *shares]))) < math.inf:
            gap = largest(sum(shares, -total.double()))
            if relative_gap(gap, size) > STEP_TOLERANCE:
                self.findings[self.captured[name].owner or name] = "hooked"

    def _check_shares(self, name: str) -> None:
        """Each reader's share alone, or all together if autograd added some of them unseen."""
        expected, zeros = self.expected[name], torch.zeros_like(self.tape.gradients[name])
        found = [
            (frozenset(self.captured[x].owner or x for x in readers), share)
            for readers, share in self.tape.shares[name].items()
        ]
        found = [(readers, x) for readers, x in found if readers != {self.captured[name].owner}]
        everyone = frozenset(expected).union(*(readers for readers, _ in found))
        is_apart = all(len(readers) == 1 for readers, _ in found)
        for group in [frozenset({x}) for x in everyone] if is_apart else [everyone]:
            if group <= self.formulas.keys():
                wanted = sum((expected[x] for x in group if x in expected), zeros)
                given = sum((share for readers, share in found if readers <= group), zeros)
                self._mark(group, largest(wanted - given), largest(wanted), name)
            else:
                self._leave_unchecked(group & self.formulas.keys())

    def _mark(self, steps: Collection[str], gap: float, size: float, of: str) -> None:
        difference = Difference(relative_gap(gap, size, max(self.noise[x] for x in steps)), of)
        path = next(self._between(of), None) if difference.relative > STEP_TOLERANCE else None
        if path and path not in steps:
            self.findings[path] = "between"
            self._leave_unchecked(steps)
            return
        for name in steps:
            self.differences[name] = max(self.differences.get(name, difference), difference)

    def _leave_unchecked(self, steps: Collection[str]) -> None:
        for name in steps:
            self.findings.setdefault(name, "partly")

    def _between(self, name: str) -> Iterator[str]:
        """The changed modules that a step's value goes through unchanged, and its gradient too."""
        if name not in self.captured or not (own := place_of(self.captured[name].value)):
            return
        for path in dict.fromkeys(each.path for each in self.outline.changed):
            for call in self.outline.calls.get(path, ()):
                has_hooks = call.module._backward_hooks or call.module._backward_pre_hooks
                for seen in (first_tensor(call.output.value), first_tensor(call.received.value[0])):
                    if seen is None or not (place := place_of(seen)):
                        continue
                    is_equal = in_graph_order(path, seen).float().equal(self.captured[name].value)
                    if is_equal and (has_hooks or place.edge != own.edge):
                        yield path

    def _parts_of(self, name: str) -> list[str]:
        if not self.captured[name].step.origin:
            return [name]
        return [part for part, each in self.captured.items() if name in (part, each.owner)]


def _noise(
    nodes: list[Node],
    inputs: Mapping[str, Tensor],
    result: Tensor,
    gradients: Iterable[Tensor],
    labels: Tensor,
) -> float:
    """The size of the terms that a step adds up, which may cancel and leave only their rounding."""
    node, size = nodes[-1], max(map(size_of, gradients))
    if node.topic == "probabilities":
        return 1 / int((labels >= 0).sum())
    first, *others = [inputs[name] for name in node.inputs.values() if name in inputs] or [result]
    if node.operation == "shares" and others:
        first = first.gather(-1, others[0]).amax(dim=-1).min()
    if node.operation in ("norm", "unit", "shares"):  # these divide by the size of their input
        return size * max(1, size_of(result) / (size_of(first) or 1))
    return size
