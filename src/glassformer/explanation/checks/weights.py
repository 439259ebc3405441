"""Hold each weight's gradient to the backward formulas of the steps that use it."""

from collections import defaultdict
from collections.abc import Mapping
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from glassformer.edits.formulas import largest
from glassformer.explanation.checks.chain_rule import KeepRows
from glassformer.explanation.checks.marking import Fit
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
    """A shared weight's gradient is a sum, so its rows wait until every use has given its share."""

    def __init__(self, formulas: Mapping[str, Formula], unknown: set[Tensor]) -> None:
        self.formulas = formulas
        layouts: dict[Tensor, list[tuple[int, ...]]] = defaultdict(list)
        for formula in formulas.values():
            for name, laid_out in formula.laid_out({}).items():
                layouts[formula.tensors[name]].append((*laid_out.shape, *laid_out.stride()))
        self.n_uses = {
            tensor: len(uses)
            for tensor, uses in layouts.items()
            if tensor.requires_grad and tensor not in unknown and len(set(uses)) == 1
        }
        self.waiting: dict[tuple[Tensor, int], list[Tensor]] = defaultdict(list)
        self.results: dict[Tensor, _Result] = defaultdict(_Result)

    def covers(self, step: str) -> bool:
        tensors = self.formulas[step].tensors.values()
        return all(tensor in self.n_uses for tensor in tensors if tensor.requires_grad)

    def taker(self, step: str) -> KeepRows:
        formula = self.formulas[step]
        checked = (x for x in formula.tensors.values() if x in self.n_uses)
        gradients = formula.laid_out({tensor: gradient_of(tensor) for tensor in checked})

        def take(name: str, rows: slice, share: Tensor) -> None:
            if (tensor := formula.tensors[name]) not in self.n_uses:
                return
            users, gap, size = self.results[tensor]
            shares = self.waiting[tensor, rows.start]
            shares.append(share.float())  # comparing needs only 32 bits, at half the time
            size = max(size, largest(shares[-1]))
            if len(shares) == self.n_uses[tensor]:
                gap = max(gap, largest(reduce(torch.sub, shares, gradients[name][rows].cpu())))
                shares.clear()
            self.results[tensor] = _Result(users | {step}, gap, size)

        return take


def gradient_of(weight: Tensor) -> Tensor:
    """Autograd has None for a gradient of zero."""
    return torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
