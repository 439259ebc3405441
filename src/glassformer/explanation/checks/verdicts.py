"""What the two checks found, forward and backward, and the verdicts that follow."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

# As a share of a tensor's largest value. Rounding to 32 bits stays well below both.
STEP_TOLERANCE, CHAIN_TOLERANCE = 2e-4, 1e-3

Verdict = Literal["passed", "failed", "not_checked"]

# What the check found of a step, apart from its difference on the example.
Finding = Literal[
    "random",  # it differs under random gains and biases
    "lacks",  # it has no tensor for one of the formulas' weights
    "source",  # a small model with the same source differs there
    "missing",  # it never ran
    "unmatched",  # it cannot be held to any formula
    "unused",  # it was added, and nothing calls it
]

# The same for the backward pass.
GradientFinding = Literal[
    "random",  # its backward pass differs under random gains and biases
    "stopped",  # its result is cut off from autograd
    "hooked",  # its gradient is not the sum of its readers' shares
    "between",  # it is no step, as it leaves the value as it is, but it changes the gradient
    "not_finite",  # the gradient that it is given is not
    "no_formula",  # it is not the textbook's step
    "partly",  # some of what it hands on cannot be told apart from what the user's code does
]


_UNCHECKED = ("unmatched", "unused", "not_finite", "no_formula", "partly")  # the others fail


def is_rounding(gap: float, size: float, tolerance: float) -> bool:
    # A value near zero can be what is left of larger terms, with all of their rounding.
    return gap <= tolerance * max(0.1, size)


def finite(value: float | None) -> float | None:
    """JSON has neither infinity nor NaN."""
    return value if value is not None and math.isfinite(value) else None


class Difference(NamedTuple):
    """The worst of the gradients that a step hands on."""

    relative: float  # as a share of the gradient's largest number
    of: str  # the step or the weight whose gradient it is


@dataclass(frozen=True, kw_only=True)
class _Verdicts(ABC):
    differences: Mapping[str, Any] = field(default_factory=dict)
    findings: Mapping[str, Finding | GradientFinding] = field(default_factory=dict)
    names: tuple[str, ...] = ()  # of all that has either, in the order of the pass

    @abstractmethod
    def differs_at(self, name: str) -> bool:
        """Whether a step's difference is more than rounding."""

    def verdict_on(self, name: str) -> Verdict | None:
        """None for the ids, and for a value that is checked with the module that made it."""
        if self.differs_at(name):
            return "failed"
        if finding := self.findings.get(name):
            return "not_checked" if finding in _UNCHECKED else "failed"
        return "passed" if name in self.differences else None

    @property
    def failures(self) -> list[str]:
        return [name for name in self.names if self.verdict_on(name) == "failed"]

    @property
    def not_checked(self) -> list[str]:
        return [name for name in self.names if self.verdict_on(name) == "not_checked"]

    @property
    def differs(self) -> bool:
        return bool(self.failures)

    @property
    def verdict(self) -> Verdict:
        if self.differs:
            return "failed"
        return "not_checked" if self.not_checked or not self.names else "passed"

    @property
    def passed(self) -> bool:
        return self.verdict == "passed"

    def to_dict(self) -> dict[str, Any]:
        return {"passed": self.passed, "failures": self.failures, "not_checked": self.not_checked}


@dataclass(frozen=True, kw_only=True)
class Check(_Verdicts):
    """The formulas against the model. It is empty if it was not run."""

    # Each step, recomputed from its recorded inputs, and the largest magnitude in its value.
    differences: Mapping[str, float] = field(default_factory=dict)
    sizes: Mapping[str, float] = field(default_factory=dict)
    # The formulas alone, from the ids on, against the model's own forward pass. None if the model
    # has no tensors for some of their weights.
    chain_difference: float | None = None
    logit_size: float = 0.0

    def differs_at(self, name: str) -> bool:
        gap = self.differences.get(name)
        return gap is not None and not is_rounding(gap, self.sizes[name], STEP_TOLERANCE)

    @property
    def differs(self) -> bool:
        gap = self.chain_difference or 0.0
        return super().differs or not is_rounding(gap, self.logit_size, CHAIN_TOLERANCE)

    @property
    def largest_difference(self) -> float:
        return max(self.differences.values(), default=0.0)

    @property
    def n_recomputed(self) -> int:
        return len(self.differences.keys() - set(self.not_checked))

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {
            "largest_difference": finite(self.largest_difference),
            "chain_difference": finite(self.chain_difference),
        }


@dataclass(frozen=True, kw_only=True)
class GradientCheck(_Verdicts):
    """The backward formulas against autograd."""

    differences: Mapping[str, Difference] = field(default_factory=dict)

    def differs_at(self, name: str) -> bool:
        return name in self.differences and self.differences[name].relative > STEP_TOLERANCE

    @property
    def largest_difference(self) -> float:
        return max((x.relative for x in self.differences.values()), default=0.0)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"largest_relative_difference": finite(self.largest_difference)}
