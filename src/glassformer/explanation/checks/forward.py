"""Work every step out again from its formula, in 64 bits and with none of the model's code."""

import math
from collections.abc import Mapping

from torch import Tensor, nn

from glassformer.edits.departures import is_within
from glassformer.edits.formulas import chain, compute, largest_gap, size_of
from glassformer.edits.mistakes import never_called
from glassformer.explanation.capture import Captured
from glassformer.explanation.checks.marking import Gap, mark
from glassformer.explanation.checks.ties import settling_ties
from glassformer.explanation.checks.verdicts import Check, Finding
from glassformer.explanation.outline import Outline, parents_of
from glassformer.model import Transformer


def check(
    model: Transformer,
    outline: Outline,
    captured: Mapping[str, Captured],
    logits: Tensor,
    choices: Mapping[str, Tensor],
) -> Check:
    """Each step alone, from its real inputs, and then the formulas in a chain against `logits`.

    `choices` are those of the routers, in the pass that gave the logits.
    """
    checker = _Checker(model, outline, captured)
    for name, each in captured.items():
        if each.step.operation != "ids" and each.owner is None:
            checker.check_step(name, each)
    findings = checker.findings
    findings |= {name: "missing" for name in outline.missing if name not in captured}
    called = {call.module for calls in outline.calls.values() for call in calls}
    findings |= dict.fromkeys(never_called(model, outline.changed, called), "unused")
    for departure in outline.changed:
        if departure.kind == "source":
            steps = (x for x in (departure.path, *parents_of(departure.path)) if x in captured)
            findings[next(steps, departure.path or "head")] = "source"
    gaps = {name: checker.gaps[name] for name in captured if name in checker.gaps}
    order = {name: index for index, name in enumerate(captured)}
    return Check(
        differences={name: gap.largest for name, gap in gaps.items()},
        sizes={name: gap.size for name, gap in gaps.items()},
        chain_difference=checker.chain_difference(logits, choices),
        logit_size=size_of(logits),
        findings=findings,
        names=tuple(sorted(gaps | findings, key=lambda name: order.get(name, len(order)))),
    )


class _Checker:
    def __init__(
        self, model: nn.Module, outline: Outline, captured: Mapping[str, Captured]
    ) -> None:
        self.outline, self.captured = outline, captured
        self.device = next(model.parameters()).device
        self.weights = dict(model.state_dict())  # under the formulas' names
        self.has_all_weights = not outline.missing or "head" in outline.missing
        self.gaps: dict[str, Gap] = {}
        self.findings: dict[str, Finding] = {}

    def check_step(self, name: str, each: Captured) -> None:
        origin = each.step.origin
        if origin in ("replaced", "whole") or self._may_ignore_weights(each):
            self._mark(name, each)
        elif origin:
            self._check_inserted(name, each)
        else:
            self._check_node(name, each)

    def chain_difference(self, logits: Tensor, choices: Mapping[str, Tensor]) -> float | None:
        if not self.has_all_weights:
            return None
        outline = self.outline
        nodes = list(outline.nodes.values())[:-1]  # the model stops at the logits
        nodes = [settling_ties(x, choices[x.name]) if x.name in choices else x for x in nodes]
        ids = {name: x.value for name, x in self.captured.items() if x.step.operation == "ids"}
        lengths = {node.stack: outline.length_of(node.stack) for node in nodes}
        try:
            return largest_gap(chain(nodes, ids, self.weights, lengths), logits)
        except (KeyError, IndexError, RuntimeError):  # the modules' weights do not fit together
            return math.inf

    def _check_node(self, name: str, each: Captured) -> None:
        node = self.outline.nodes[name]
        length = self.outline.length_of(node.stack)
        if node.operation == "choose":
            node = settling_ties(node, each.value)
        try:
            expected = compute(node, self._inputs(each), self.weights, length)
            size = size_of(expected) if expected.is_floating_point() else 0.0  # a choice is exact
            self.gaps[name] = Gap(largest_gap(expected, each.value), size)
        except (KeyError, IndexError, RuntimeError):  # it was not given what the formula reads
            self.gaps[name] = Gap(math.inf, 0.0)

    def _check_inserted(self, name: str, each: Captured) -> None:
        """The textbook has no such step, so there the value goes on as it is."""
        sources = [self.captured[source].value for source in each.step.inputs.values()]
        if sources and sources[0].shape == each.value.shape:
            gap = Gap(largest_gap(sources[0], each.value), size_of(sources[0]))
            if each.step.origin != "added" or not gap.is_rounding:
                self.gaps[name] = gap
                return
        self.findings[name] = "unmatched"

    def _may_ignore_weights(self, each: Captured) -> bool:
        """A patched norm is still its formula's step, but it is marked like a replaced one."""
        touched = (x for x in self.outline.changed if x.kind in ("patched", "hooked"))
        name = each.step.name
        return bool(each.step.weights and each.call) and any(
            is_within(x.path, name) for x in touched
        )

    def _mark(self, name: str, each: Captured) -> None:
        assert each.call
        gaps, each.fit, finding = mark(self.outline, each.call, self._inputs(each), self.device)
        gaps = dict(gaps)
        if (shown := f"{each.call.path}.weights") in self.captured:
            if shown in gaps:
                self.gaps[shown] = gaps.pop(shown)
            else:
                self.findings[shown] = "unmatched"
        if gaps:
            self.gaps[name] = max(gaps.values(), key=lambda x: (not x.is_rounding, x.largest))
        if finding:
            self.findings[name] = finding
        if each.fit is None:
            self.has_all_weights = False
        else:
            self.weights |= each.fit.weights({})

    def _inputs(self, each: Captured) -> dict[str, Tensor]:
        return {node: self.captured[step].value for node, step in each.reads.items()}
