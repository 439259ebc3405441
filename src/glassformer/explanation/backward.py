"""The backward pass through the very forward pass that was traced."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from glassformer.explanation.capture import Captured
from glassformer.explanation.checks.backward import GradientChecker
from glassformer.explanation.checks.verdicts import Check
from glassformer.explanation.checks.weights import gradient_of
from glassformer.explanation.gradients import Backward, BackwardStep, Rule, WeightGradient
from glassformer.explanation.outline import Outline, depths_of
from glassformer.explanation.prediction import stream_paths
from glassformer.explanation.recording import first_tensor
from glassformer.explanation.records import MAX_DRAWN, Array
from glassformer.explanation.tape import Place, place_of, run_backward, with_place
from glassformer.explanation.update import mean_loss, norm_of
from glassformer.graph.experts import ChosenExperts
from glassformer.model import Transformer
from glassformer.step.batch import Batch

MAX_LABELS = 32  # of the vocabulary's tokens that are drawn


def bytes_needed(model: Transformer, captured: Mapping[str, Captured]) -> int:
    """The weights' gradients, a shared matrix's twice more, and the values' with their shares."""
    sizes = [tensor.nbytes for tensor in model.parameters() if tensor.requires_grad]
    return sum(sizes) + 2 * max(sizes) + 3 * sum(each.value.nbytes for each in captured.values())


class BackwardPass:
    """Making one runs it, which leaves each weight's gradient in its `grad`."""

    def __init__(
        self, model: Transformer, outline: Outline, captured: Mapping[str, Captured], batch: Batch
    ) -> None:
        self.model, self.outline, self.captured = model, outline, captured
        self.labels = batch.labels.cpu()
        logits = place_of(outline.calls[""][0].output.value)
        assert logits
        loss = mean_loss(logits.live, batch)
        values = {name: each.value for name, each in captured.items()}
        # The loss stands in for the probabilities, since autograd goes from it to the logits.
        values["probabilities"] = with_place(loss.detach(), loss)
        places = {name: place for name, x in values.items() if (place := place_of(x))}
        inputs = {
            name: {*x.step.inputs.values(), *x.reads.values()} for name, x in captured.items()
        }
        model.zero_grad()
        self.tape = run_backward(loss, places, inputs, dict(self._streams()))
        self.tape.gradients["probabilities"] = self._of_probabilities()

    def flow(self) -> dict[str, Array]:
        """For each stack whose stream can be seen: its gradient's norm at (depth, position)."""
        streams, gradients, flow = dict(self._streams()), self.tape.gradients, {}
        for stack in depths_of(self.model):
            keys = [f"stream {path}" for path in stream_paths(self.model, stack)]
            shapes = {streams[key].live.shape[:2] if key in streams else None for key in keys}
            if len(shapes) == 1 and (shape := shapes.pop()):
                rows = (gradients.get(key, torch.zeros(*shape, 1)) for key in keys)
                flow[stack] = np.stack([row[0].norm(dim=-1).numpy() for row in rows])
        return flow

    def checked(self, forward: Check, likeliest: Sequence[int]) -> Backward:
        """`likeliest` are the tokens that the forward pass draws."""
        checker = GradientChecker(self.model, self.outline, self.captured, self.tape)
        check = checker.check(forward, self.labels)
        scored = dict.fromkeys(self.labels[self.labels >= 0].tolist())
        columns = list(dict.fromkeys([*list(scored)[:MAX_LABELS], *likeliest]))
        writer = _StepWriter(checker, columns)
        names = [name for name in reversed([*self.captured]) if name in self.tape.gradients]
        return Backward(
            {name: writer.step(name) for name in names},
            {name: self.tape.gradients[name].numpy() for name in names},
            columns,
            writer.head_rows(),
            check,
        )

    def _streams(self) -> Iterator[tuple[str, Place]]:
        for stack in depths_of(self.model):
            for path in stream_paths(self.model, stack):
                calls = self.outline.calls.get(path, [])
                x = first_tensor(calls[0].output.value) if len(calls) == 1 else None
                if x is not None and x.ndim == 3 and (place := place_of(x)):
                    yield f"stream {path}", place

    def _of_probabilities(self) -> Tensor:
        """The real loss goes straight from the logits, so autograd is asked for this one apart."""
        p = self.captured["probabilities"].value.detach().requires_grad_()
        is_scored = self.labels >= 0
        loss = -p[is_scored].gather(-1, self.labels[is_scored][:, None]).log().mean()
        return torch.autograd.grad(loss, p)[0]


class _StepWriter:
    def __init__(self, checker: GradientChecker, columns: list[int]) -> None:
        self.checker, self.columns = checker, columns
        self.captured, self.tape = checker.captured, checker.tape
        self.order = {name: index for index, name in enumerate(self.captured)}
        self.n_uses = Counter(x for used in self.tape.weights.values() for x in used)

    def step(self, name: str) -> BackwardStep:
        readers, sources = frozenset().union(*self.tape.shares[name]), self.tape.sources[name]
        if name in self.checker.formulas:  # autograd may hand one of its inputs nothing at all
            sources = (
                sources | self.tape.gradients.keys() & self.captured[name].step.inputs.values()
            )
        factors = self.checker.factors.get(name, {})
        return BackwardStep(
            name,
            self._symbol(name),
            tuple(self._rules(name)),
            {source: self._share(name, source) for source in self._in_order(sources)},
            tuple(self._in_order(readers)),
            {key: self._weight(name, tensor) for key, tensor in self._tensors(name).items()},
            {key: factor.float().numpy() for key, factor in factors.items()},
            self.tape.functions.get(name, ""),
        )

    def head_rows(self) -> Array | None:
        if "head" not in self.captured or not (weights := self.captured["head"].step.weights):
            return None
        matrix = self.checker.tensors[next(iter(weights.values()))]
        return matrix.detach()[self.columns, :MAX_DRAWN].cpu().numpy()

    def _in_order(self, names: Iterable[str]) -> list[str]:
        return sorted(names, key=self.order.__getitem__)

    def _symbol(self, name: str) -> str:
        if formula := self.checker.formulas.get(name):
            return formula.nodes[-1].symbol
        if (step := self.captured[name].step).origin:
            return step.formula.partition(" ")[0]
        return self.checker.outline.nodes[name].symbol

    def _rules(self, name: str) -> Iterator[Rule]:
        formula = self.checker.formulas.get(name)
        for node in reversed(formula.nodes if formula else ()):
            inner = reversed(node.network) if isinstance(node, ChosenExperts) else ()
            for each in (node, *inner):
                if each.backward_lines:
                    yield Rule(each.formula, each.backward_formula, each.backward_code)

    def _share(self, reader: str, source: str) -> Array | None:
        """Autograd's own, or else the formula's, where the sum of those agreed with autograd's."""
        shares, checker = self.tape.shares[source], self.checker
        if not any(reader in readers and len(readers) > 1 for readers in shares):
            nothing = torch.zeros_like(self.tape.gradients[source])
            return shares.get(frozenset({reader}), nothing).numpy()
        expected = checker.expected[source].get(reader)
        if expected is None or not checker.agrees(reader):
            return None
        return expected.float().numpy()

    def _tensors(self, name: str) -> dict[str, Tensor]:
        """Those that are trained: by their symbols, or else by their names within the step."""
        step, names, held = self.captured[name].step, self.checker.names, self.checker.tensors
        if step.operation == "experts":  # only those of the busiest
            n = int(self.captured[step.inputs["e"]].value.flatten().bincount().argmax())
            by_symbol, others = {}, {held[x.format(n)] for x in step.weights.values()}
        else:
            by_symbol = {symbol: held[x] for symbol, x in step.weights.items()}
            others = {*self.tape.weights.get(name, ())} - {*by_symbol.values()}
        by_name = {names[x].removeprefix(f"{name}."): x for x in others if x in names}
        tensors = by_symbol | dict(sorted(by_name.items()))
        return {key: x for key, x in tensors.items() if x.requires_grad and x in names}

    def _weight(self, name: str, tensor: Tensor) -> WeightGradient:
        gradient, tokens = gradient_of(tensor), self._tokens_of(name, tensor)
        part = gradient[tokens] if tokens else gradient
        corner = _as_table(part)[:MAX_DRAWN, :MAX_DRAWN].cpu().numpy().copy()
        shape, own = tuple(_as_table(gradient).shape), self.checker.names[tensor]
        return WeightGradient(own, shape, norm_of(gradient), corner, tokens, self.n_uses[tensor])

    def _tokens_of(self, name: str, tensor: Tensor) -> list[int] | None:
        """For a weight that has a row for each token, those that matter here."""
        step = self.captured[name].step
        if not any(self.checker.tensors.get(x) is tensor for x in step.weights.values()):
            return None
        if step.operation == "lookup":
            ids = self.captured[step.inputs["ids"]].value.flatten().tolist()
            return [x for x in dict.fromkeys(ids) if x < len(tensor)]
        return self.columns if step.topic == "logits" else None


def _as_table(x: Tensor) -> Tensor:
    return x.flatten(1) if x.ndim == 2 or x.squeeze().ndim > 1 else x.reshape(1, -1)
