"""What the backward pass found, step by step, and which sentences tell it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from glassformer.errors import UserError
from glassformer.explanation.checks.verdicts import GradientCheck, finite
from glassformer.explanation.records import Array, Step, Trace
from glassformer.explanation.story.passage import Passage


class Rule(NamedTuple):
    """How the gradient goes through one node."""

    forward: str  # the formula that it goes back through
    formula: str
    code: str


class WeightGradient(NamedTuple):
    """Of a tensor as a table, and from all the steps that use it."""

    name: str
    shape: tuple[int, ...]
    norm: float
    corner: Array  # its first rows and columns, or along the vocabulary, those of `tokens`
    tokens: list[int] | None
    n_uses: int


@dataclass(frozen=True)
class BackwardStep:
    """The way back through the forward step of the same name."""

    name: str
    symbol: str  # of its result
    rules: tuple[Rule, ...]  # none for a step of the user's, and several for a whole module
    # What it hands to each step that it read. None if that was added to others' shares unseen.
    shares: Mapping[str, Array | None]
    readers: tuple[str, ...]  # the steps whose shares add up to its own gradient
    weights: Mapping[str, WeightGradient]  # those that are trained, by symbol or by name
    factors: Mapping[str, Array]  # the variables of its code that a whole row shares
    function: str  # the hand-made autograd function on its way, if there is one


@dataclass(frozen=True, repr=False, eq=False)
class Backward:
    """The gradient of the example's mean cross-entropy, as autograd gave it."""

    steps: Mapping[str, BackwardStep]  # those that have a gradient, from the loss back
    gradients: Mapping[str, Array]
    columns: list[int]  # the part of the vocabulary that is worth drawing, with the labels first
    head_rows: Array | None  # the output projection's matrix, for those tokens
    check: GradientCheck

    def gradient(self, step: Step) -> Array:
        if step.name not in self.gradients:
            raise UserError(
                f"{step.name} has no gradient. It holds whole numbers, or autograd leads from it "
                "to no weight that is trained."
            )
        return self.gradients[step.name]

    def to_dict(self) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "formula": "\n".join(rule.formula for rule in step.rules) or None,
                "code": "\n".join(rule.code for rule in step.rules) or None,
                "gradient_norm": finite(norm(self.gradients[name])),
                "readers": step.readers,
                "weight_norms": {x.name: finite(x.norm) for x in step.weights.values()},
                "verdict": self.check.verdict_on(name),
            }
            for name, step in self.steps.items()
        ]

    def passages(self, trace: Trace) -> Iterator[Passage]:
        yield "backward", ["backward", *self._caveats(trace)], {"N": len(trace.label_losses())}
        yield self._check_passage(trace)
        for name in self.steps:
            yield f"backward {name}", *self._telling(trace, trace.step(name))
        for name in (*self.check.failures, *self.check.not_checked):
            yield f"backward verdict {name}", *self._verdict(name)

    def _caveats(self, trace: Trace) -> Iterator[str]:
        if trace.routing() and trace.config.value_of("experts.balancing_weight"):
            yield "backward_without_balancing"

    def _check_passage(self, trace: Trace) -> Passage:
        check = self.check
        n_passed = sum(check.verdict_on(name) == "passed" for name in check.names)
        keys = ["backward_failed" if check.failures else "backward_passed"]
        if check.not_checked:
            keys.append("backward_not_checked")
        if check.failures and trace.departures:
            keys.append("backward_may_be_meant")
        facts = {
            "n": n_passed,
            "largest": check.largest_difference,
            "n_failures": len(check.failures),
            "first": [*check.failures, ""][0],
            "n_unchecked": len(check.not_checked),
            "unchecked": [*check.not_checked, ""][0],
        }
        return "backward_check", [*keys, "backward_how_checked"], facts

    def _telling(self, trace: Trace, step: Step) -> tuple[list[str], dict[str, Any]]:
        back, config = self.steps[step.name], trace.config_at(step)
        keys = [f"back_{kind_of(trace, step)}"]
        facts: dict[str, Any] = {"n_readers": len(back.readers), "module": step.module}
        if back.rules and step.operation in ("scores", "mix") and config.kv_heads < config.n_heads:
            keys.append("back_grouped")
            facts["group"] = config.n_heads // config.kv_heads
        if keys == ["back_loss"] and min(trace.example.labels.ids) < 0:
            keys.append("back_unscored")
        if keys == ["back_relu"]:
            facts["blocked"] = float(np.mean(trace[step.name] <= 0))
        if back.rules and step.weights and not back.weights:
            keys.append("back_frozen")
        if any(weight.n_uses > 1 for weight in back.weights.values()):
            keys.append("back_shared")
        if len(back.readers) > 1:
            keys.append("back_readers")
        if not self.gradients[step.name].any():
            keys.append("back_zero")
        is_seen_whole = self.check.findings.get(step.name) != "partly"
        if is_seen_whole and any(self._is_dead_end(trace, x) for x in step.inputs.values()):
            keys.append("back_dead_end")
        return keys, facts

    def _is_dead_end(self, trace: Trace, name: str) -> bool:
        return name not in self.steps and trace[name].dtype.kind == "f"

    def _verdict(self, name: str) -> tuple[list[str], dict[str, Any]]:
        function = self.steps[name].function if name in self.steps else ""
        if not self.check.differs_at(name):
            return [f"back_verdict_{self.check.findings[name]}"], {}
        keys = ["back_verdict_differs"]
        if function:
            keys.append("back_verdict_function")
        return keys, self.check.differences[name]._asdict() | {"function": function}


def norm(gradient: Array) -> float:
    return float(np.linalg.norm(gradient.astype(float)))


def kind_of(trace: Trace, step: Step) -> str:
    """Steps of one kind are gone back through in the same words."""
    assert trace.backward
    rules, config = trace.backward.steps[step.name].rules, trace.config_at(step)
    if step.origin or not rules:
        return "module" if rules else "own"
    match step.operation:
        case "softmax" if step.topic == "probabilities":
            return "loss"
        case "softmax" if step.topic.endswith("_weights"):
            return "weights_with_sinks" if config.sinks else "weights"
        case "add" if step.topic == "residual":
            return "residual"
        case "norm":
            return "layernorm" if len(step.weights) == 2 else "rmsnorm"
        case "activation" if config.nonlinearity == "relu":
            return "relu"
        case "mask" if step.topic == "biased":
            return "biased"
    return step.operation
