"""Ablations at work on one example: their hooks, their steps in the trace, and what they did."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from glassformer.edits.departures import Departures, is_within
from glassformer.edits.watching import in_graph_order
from glassformer.explanation.capture import Captured, plainest
from glassformer.explanation.example import ExampleMaker, as_batch
from glassformer.explanation.interventions.ablation import (
    Ablation,
    locate,
    open_cores,
    required_values,
)
from glassformer.explanation.interventions.outcome import Intervention, Replaced, Shift
from glassformer.explanation.interventions.replacing import (
    Log,
    Reading,
    Replacement,
    by_spot,
    install,
)
from glassformer.explanation.interventions.spots import Spot, is_head
from glassformer.explanation.outline import Outline
from glassformer.explanation.prediction import N_GUESSES
from glassformer.explanation.records import Example, LessonNote, Step
from glassformer.graph.node import Node
from glassformer.graph.replace import Replace
from glassformer.model import Transformer
from glassformer.step.batch import IGNORE

_SYMBOLS = {"zeros": "0", "mean": "mean(X)", "other": "X′", "array": "R"}


class Experiment:
    """Means, and values on other texts, are those of the model with nothing replaced.

    `known` keeps that model's logits on the latest example, which spares the next one a pass.
    """

    def __init__(
        self,
        model: Transformer,
        changed: Departures,
        ablations: Sequence[Ablation],
        example: Example,
        maker: ExampleMaker,
        known: dict[str, Tensor] | None = None,
    ) -> None:
        self.model, self.changed, self.example = model, changed, example
        self._known = known if known is not None and maker.is_stock else {}
        self._key = str((example.inputs.ids, example.source and example.source.ids))
        self.replacements: list[Replacement] = []
        self.replaced: list[Replaced] = []
        self.log: Log = {}
        self.reading = Reading()  # kept between passes: the lens runs no stack that would fill it
        if not ablations:
            return
        found = locate(model, changed, ablations)
        spots = [spot for _, spot, _ in found]
        only_switches_off = all(
            head is not None and each.to == "zeros" and not each.positions
            for each, _, head in found
        )
        if only_switches_off and self._key in self._known:  # zeros need only the number of axes
            self.logits_before = self._known[self._key]
            own = {spot: torch.zeros([1] * len(spot.axes)) for spot in spots}
        else:
            self.logits_before, own = required_values(model, spots, as_batch(example))
        others = {
            each: maker.beside(example, each.other, same_length=each.to != "mean")
            for each in ablations
            if each.other is not None
        }
        theirs = {each: required_values(model, spots, as_batch(x))[1] for each, x in others.items()}
        names = (name for each in ablations for name in each.names)
        for name, (ablation, spot, head) in zip(names, found, strict=True):
            source = theirs.get(ablation, own)[spot].cpu()
            self.replacements.append(ablation.settle(spot, head, own[spot], source))
            *_, value, heads, positions = self.replacements[-1]
            text = others[ablation].text if ablation in others else None
            self.replaced.append(
                Replaced(name, spot.name, ablation.to, heads, positions, text, value.numpy())
            )

    @contextmanager
    def running(self, is_traced: bool = False) -> Iterator[None]:
        """The model is changed only in here. `add_steps` needs a pass that `is_traced`."""
        open_cores(self.model, self.changed, by_spot(self.replacements))
        log = self.log if is_traced else None
        with ExitStack() as hooks:
            for handle in install(self.model, self.replacements, self.reading, log):
                hooks.enter_context(handle)
            yield

    def notes(self) -> Iterator[LessonNote]:
        """One for all the names that are treated alike."""
        alike: dict[tuple[str, str | None, tuple[int, ...] | None], list[str]] = {}
        for each in self.replaced:
            heads = f" [h = {_listed(each.heads)}]" if each.heads and not is_head(each.name) else ""
            alike.setdefault((each.to, each.other, each.positions), []).append(each.name + heads)
        for (to, other, positions), names in alike.items():
            key = "replaced_mean_of_other" if to == "mean" and other else f"replaced_{to}"
            at = f" [t = {_listed(positions)}]" if positions else ""
            facts = {"names": ", ".join(name + at for name in names), "other": other}
            yield LessonNote(key, facts)

    def outcome(self, logits: Tensor) -> Intervention | None:
        self._known.clear()
        self._known[self._key] = self.logits_before if self.replaced else logits
        if not self.replaced:
            return None
        both, labels = torch.cat([self.logits_before.cpu(), logits]), self.example.labels.ids
        probabilities, shifts = both.softmax(dim=-1), []
        best = probabilities.topk(min(N_GUESSES, both.shape[-1])).indices
        for place, label in enumerate(labels):
            ids = best[:, place].flatten().tolist()
            if label != IGNORE:
                ids.append(label)
            shifts.append(
                [Shift(i, *probabilities[:, place, i].tolist()) for i in dict.fromkeys(ids)]
            )
        before, after = (float(F.cross_entropy(x, torch.tensor(labels))) for x in both)
        is_scored = max(labels) != IGNORE and before + after < torch.inf
        losses = (before, after) if is_scored else None
        return Intervention(self.replaced, shifts, self._place(probabilities), losses)

    def _place(self, probabilities: Tensor) -> int:
        """That of the model's answer, or of the target's token that the ablations moved most."""
        labels = self.example.labels.ids
        moves = {
            place: abs(float(probabilities[:, place, label].diff()))
            for place, label in enumerate(labels)
            if label != IGNORE and self.example.target is not None
        }
        return max(moves, key=moves.__getitem__, default=self.example.place % len(labels))

    def add_steps(self, outline: Outline, captured: dict[str, Captured]) -> dict[str, Captured]:
        """Each replaced step gets back the value that it computed, and a step NAME.replaced."""
        for spot, group in by_spot(self.replacements).items():
            node = self._node(outline, spot, group)
            if (index := spot.site.argument) is not None:  # a user's module is marked on these
                (call,), after = outline.calls[spot.site.module], self.log[spot][1]
                (*arguments,), named = call.given.value
                arguments[index] = in_graph_order(call.path, after)
                call.given = call.given._replace(value=(arguments, named))
            if spot.node:
                outline.nodes = _with_node(outline, spot.node, node)
            captured = _with_step(captured, spot, node, *self.log[spot])
        return captured

    def _node(self, outline: Outline, spot: Spot, group: list[Replacement]) -> Replace:
        """It picks its part by plain indexing, so that the check does not rest on the hooks."""
        name, inputs = f"{spot.name}.replaced", {"X": spot.node or spot.name}
        node = Replace(outline.config, name, "replace", inputs, spot.axes, {}, "")
        node.site, node.stack = None, outline.nodes[spot.node].stack if spot.node else ""
        shape, dtype = (x := self.log[spot][0]).shape, x.dtype
        node.is_kept, node.others = torch.ones(shape, dtype=torch.bool), x.new_zeros(shape)
        told = [each for each in self.replaced if each.step == spot.name]
        for (*_, value, heads, positions), replaced in zip(group, told, strict=True):
            indices, chosen = [torch.arange(size) for size in shape], []
            if heads and (axis := spot.head_axis):
                indices[axis] = indices[axis].view(spot.n_heads, -1)[[*heads]].flatten()
                chosen.append(f"h = {_listed(heads)}")
            if positions:
                indices[spot.token_axes[0]] = torch.tensor(positions)
                chosen.append(f"t = {_listed(positions)}")
            part = torch.meshgrid(indices, indexing="ij")
            node.is_kept[part], node.others[part] = False, value.expand(shape)[part].to(dtype)
            where = f"[{'; '.join(chosen)}]" if chosen else ""
            node.assignments += (f"Y{where} ← {_SYMBOLS[replaced.to]}",)
        return node


def _with_node(outline: Outline, source: str, new: Replace) -> dict[str, Node]:
    """The readers are copies, since a user's module is still marked against the textbook alone."""
    nodes = {}
    for name, node in outline.nodes.items():
        nodes[name] = node
        if source in node.inputs.values():
            nodes[name] = copy(node)
            nodes[name].inputs = _renamed(node.inputs, source, new.name)
        if name == source:
            nodes[new.name] = new
    return nodes


def _with_step(
    captured: dict[str, Captured], spot: Spot, node: Replace, before: Tensor, after: Tensor
) -> dict[str, Captured]:
    # The recording cannot tell our hook from a user's, and may have made a step of it.
    hook = f"{spot.site.module}.{'hook' if spot.site.argument is None else 'pre_hook'}"
    source = hook if hook in captured and spot.site.argument is None else spot.name
    is_hidden = source not in captured  # inside a module of the user's, which is one step
    if is_hidden:
        source = next(name for name in captured if is_within(spot.name, name) or name == "head")
    old, steps = captured[source], {}
    step = Step(
        node.name,
        node.operation,
        node.topic,
        node.formula,
        plainest(spot.axes, node.config) if is_hidden else old.step.axes,
        {} if is_hidden else {"X": source},
        {},
        {},
        old.step.stack,
        old.step.layer,
        old.step.part,
        shape=tuple(after.shape),
    )
    owner = old.owner or (source if is_hidden or not spot.node else None)
    new = Captured(step, after, old.spent, owner=owner, reads={node.inputs["X"]: source})
    for name, each in captured.items():
        if name == source and is_hidden:
            steps[node.name] = new
        steps[name] = each
        if not is_hidden:
            _rewire(each, source, node.name)
        if spot.node and spot.node in each.reads:
            each.reads = {**each.reads, node.name: each.reads[spot.node]}
        if name == source and not is_hidden:
            each.value, steps[node.name] = before, new
    given = steps[hook].step.inputs.get("X") if hook in steps else None
    if given and steps[given].value.equal(steps[hook].value):
        del steps[hook]
        for each in steps.values():
            _rewire(each, hook, given)
    return steps


def _rewire(reader: Captured, old: str, new: str) -> None:
    if old in reader.step.inputs.values():
        reader.step = replace(reader.step, inputs=_renamed(reader.step.inputs, old, new))
    reader.reads = _renamed(reader.reads, old, new)


def _renamed(names: Mapping[str, str], old: str, new: str) -> dict[str, str]:
    return {key: new if name == old else name for key, name in names.items()}


def _listed(numbers: Sequence[int]) -> str:
    return ", ".join(map(str, numbers))
