"""Run the graph's backward code in 64 bits, with no autograd and none of the model's code."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from glassformer.edits.formulas import compute, rows_at_once, widen
from glassformer.graph.code import gradient_variable, run, variable
from glassformer.graph.experts import ChosenExperts
from glassformer.graph.layers import Linear, Lookup
from glassformer.graph.node import INPUT, Node
from glassformer.graph.replace import Replace

# It is handed a weight's name, some of its rows and their gradient, since a whole one is large.
KeepRows = Callable[[str, slice, Tensor], None]

_ALL = slice(None)
# The variables of the code that a whole row shares. With them, one number can be worked by hand.
_FACTORS = ("mean", "sigma", "g_mean", "along", "m", "length", "total", "cos", "sin")


@dataclass
class ChainRule:
    weights: Mapping[str, Tensor]
    keep: KeepRows
    length: int  # of the stack's ids
    labels: Tensor | None = None
    factors: dict[str, Tensor] = field(default_factory=dict)  # of the latest node

    def through(
        self, nodes: Sequence[Node], given: Mapping[str, Tensor], gradients: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """From the `gradients` of some of the nodes to those of all the values that they read."""
        values, totals = dict(given), {name: widen(x) for name, x in gradients.items()}
        for node in nodes:
            if node.name not in values:
                values[node.name] = compute(node, values, self.weights, self.length)
        for node in reversed(nodes):
            if node.name in totals:
                for name, share in self._shares(node, values, totals.pop(node.name)):
                    totals[name] = totals[name] + share if name in totals else share
        return totals

    def _shares(
        self, node: Node, values: Mapping[str, Tensor], dY: Tensor
    ) -> Iterator[tuple[str, Tensor]]:
        inputs = {symbol: widen(values[name]) for symbol, name in node.inputs.items()}
        if isinstance(node, ChosenExperts):
            found = self._of_experts(node, inputs, dY)
        elif isinstance(node, Linear):
            found = self._of_linear(node, inputs, dY)
        elif isinstance(node, Lookup):
            found = self._of_lookup(node, inputs["ids"], dY)
        else:
            others = {"t": torch.arange(self.length)[None], "labels": self.labels}
            if isinstance(node, Replace):
                others["keep"] = node.is_kept
            found = self._run(node, {node.symbol: widen(values[node.name])} | inputs | others, dY)
        self.factors = {name: found[name] for name in _FACTORS if name in found}
        for symbol, name in node.inputs.items():
            if inputs[symbol].is_floating_point():
                yield name, found[gradient_variable(symbol)]

    def _run(
        self, node: Node, operands: Mapping[str, object], dY: Tensor, rows: slice = _ALL
    ) -> dict[str, Tensor]:
        own = {key: widen(self.weights[x.name][rows]) for key, x in node.weights.items()}
        given = {variable(symbol): x for symbol, x in {**operands, **own}.items()}
        found = run(node.backward_code, torch, given | {gradient_variable(node.symbol): dY})
        for symbol, weight in node.weights.items():
            gradient = found[gradient_variable(symbol)]
            if rows != _ALL:
                self.keep(weight.name, rows, gradient)
                continue
            for part in self._slices(weight.name):
                self.keep(weight.name, part, gradient[part])
        return found

    def _of_linear(
        self, node: Linear, inputs: Mapping[str, Tensor], dY: Tensor
    ) -> dict[str, Tensor]:
        ((symbol, X),) = inputs.items()
        name, dX = gradient_variable(symbol), torch.zeros_like(X)
        for rows in self._slices(node.matrix.name):
            dX += self._run(node, inputs, dY[..., rows], rows)[name]
        return {name: dX}

    def _of_lookup(self, node: Lookup, ids: Tensor, dY: Tensor) -> dict[str, Tensor]:
        for rows in self._slices(node.weights["W"].name):
            if (reads := (rows.start <= ids) & (ids < rows.stop)).any():
                self._run(node, {"ids": ids[reads][None] - rows.start}, dY[reads][None], rows)
            else:
                self.keep(node.weights["W"].name, rows, dY.new_zeros(()))
        return {}

    def _slices(self, name: str) -> list[slice]:
        """Every use of a weight hands over the same rows at a time."""
        matrix = self.weights[name]
        size = rows_at_once(matrix)
        return [slice(start, start + size) for start in range(0, len(matrix), size)]

    def _of_experts(
        self, node: ChosenExperts, inputs: Mapping[str, Tensor], dY: Tensor
    ) -> dict[str, Tensor]:
        experts = range(node.mixture.count)
        for idle in set(experts) - set(inputs["e"].flatten().tolist()):
            self._of_expert(node, idle, inputs["X"][0, :0], dY[0, :0, 0])  # on no tokens
        functions = [partial(self._of_expert, node, n) for n in experts]
        return run(node.backward_code, torch, {**inputs, "dY": dY, "FFN_backward": functions})

    def _of_expert(self, node: ChosenExperts, n: int, X: Tensor, dY: Tensor) -> Tensor:
        names = {key: weight.name.format(n) for key, weight in node.weights.items()}
        expert = replace(
            self,
            weights={key: self.weights[name] for key, name in names.items()},
            keep=lambda key, rows, gradient: self.keep(names[key], rows, gradient),
        )
        return expert.through(node.network, {INPUT: X}, {node.network[-1].name: dY})[INPUT]


def relative_gap(gap: float, size: float, noise: float = 0.0) -> float:
    """A gradient near 0 may be what is left of terms as large as `noise`, and of their rounding."""
    return gap / max(size, 0.1 * noise, 1e-30)
