"""Hold each weight's gradient to the backward formulas of the steps that use it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from glassformer.explanation.chain_rule import KeepRows, largest
from glassformer.explanation.marking import Fit
from glassformer.graph.node import Node


class Formula(NamedTuple):
    """The nodes that a step's forward pass was found to compute."""

    nodes: list[Node]
    tensors: Mapping[str, Tensor]  # the model's, by the names of the nodes' weights
    fit: Fit | None = None  # for a module of the user's

    def laid_out(self, values: Mapping[Tensor, Tensor]) -> Mapping[str, Tensor]:
        """`values` in place of the model's tensors, as the nodes take them."""
        if self.fit:
            return self.fit.weights(values)
        return {name: values.get(x, x).detach() for name, x in self.tensors.items()}


class _Result(NamedTuple):
    users: frozenset[str] = frozenset()
    gap: float = 0.0
    size: float = 0.0


class WeightCheck:
    """A shared weight's gradient is a sum. Each use takes its share off, to leave nothing."""

    def __init__(self, formulas: Mapping[str, Formula], unknown: set[Tensor]) -> None:
        self.formulas, self.unknown = formulas, unknown
        tensors = (x for formula in formulas.values() for x in formula.tensors.values())
        n_uses = Counter(x for x in tensors if x.requires_grad and x not in unknown)
        self.shared = {tensor for tensor, n in n_uses.items() if n > 1}
        self.rests = {
            x: gradient_of(x).clone() if x in self.shared else gradient_of(x) for x in n_uses
        }
        self.found = dict.fromkeys(n_uses, _Result())

    def covers(self, step: str) -> bool:
        tensors = self.formulas[step].tensors.values()
        return not any(x.requires_grad and x in self.unknown for x in tensors)

    def taker(self, step: str) -> KeepRows:
        formula = self.formulas[step]
        rests = formula.laid_out(self.rests)

        def take(name: str, rows: slice, share: Tensor) -> None:
            if (tensor := formula.tensors[name]) not in self.rests:
                return
            (users, gap, size), rest = self.found[tensor], rests[name][rows]
            share = share.to(rest)  # it is worked out, so fewer bits now save half of the time
            if tensor in self.shared:
                rest -= share
            else:
                gap = max(gap, largest(rest - share))
            self.found[tensor] = _Result(users | {step}, gap, max(size, largest(share)))

        return take

    def results(self) -> Iterator[tuple[Tensor, _Result]]:
        for tensor, result in self.found.items():
            if result.users:
                is_shared = tensor in self.shared
                yield (
                    tensor,
                    result._replace(gap=largest(self.rests[tensor])) if is_shared else result,
                )


def gradient_of(weight: Tensor) -> Tensor:
    """Autograd has None for a gradient of zero."""
    return torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
