"""Watch one real backward pass: each value's gradient, and the share that each reader hands it.

Nothing is put into autograd's graph. Each recorded value remembers its place there, and hooks on
the graph's own nodes see what flows from one place to the next.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

Edge = tuple[Any, int]  # a node of autograd's graph, and which of its results
Readers = frozenset[str]  # several only where their shares were added before they could be seen


@dataclass(frozen=True, eq=False)
class Place:
    """Where a tensor stood in autograd's graph when a hook saw it."""

    live: Tensor
    version: int
    own_edge: Edge | None
    base_edge: Edge | None  # of the tensor that it is a view of
    is_watched: bool  # whether autograd was on
    is_transposed: bool = False  # into the graph's order of axes

    @property
    def is_rebased(self) -> bool:
        """Once a view is changed in place, autograd goes past it to the tensor behind."""
        return self.base_edge is not None and self.live._version != self.version

    @property
    def edge(self) -> Edge | None:
        return self.base_edge if self.is_rebased else self.own_edge

    def arranged(self, gradient: Tensor) -> Tensor:
        """A gradient at the edge, laid out as the recorded value is."""
        view, base = self.live, self.live._base
        if self.is_rebased and base is not None:
            whole = gradient.new_empty_strided(base.shape, base.stride()).copy_(gradient)
            start = view.storage_offset() - base.storage_offset()
            gradient = whole.as_strided(view.shape, view.stride(), start)
        return (gradient.transpose(1, 2) if self.is_transposed else gradient).float()


def with_place(copy: Tensor, live: Tensor) -> Tensor:
    """`copy`, which from now on knows where `live` stands."""
    edges = _edge(live), None if live._base is None else _edge(live._base)
    version = 0 if live.is_inference() else live._version
    vars(copy)["place"] = Place(live, version, *edges, torch.is_grad_enabled())
    return copy


def place_of(value: Tensor) -> Place | None:
    """Of a recorded value, or of the same with its heads and positions swapped."""
    if "place" in vars(value) or value._base is None:
        return vars(value).get("place")
    place = vars(value._base).get("place")
    return place and replace(place, is_transposed=True)


def as_float(value: Tensor) -> Tensor:
    """In 32 bits, and still with its place."""
    place, converted = place_of(value), value.float()
    vars(converted)["place"] = place
    return converted


def has_moved(copy: Tensor, live: Tensor) -> bool:
    place = place_of(copy)
    return place is None or place.own_edge != _edge(live)


def _edge(tensor: Tensor) -> Edge | None:
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return None
    return get_gradient_edge(tensor)[:2]


@dataclass
class Tape:
    """What autograd gave, by the names of steps. A value outside its graph has no gradient."""

    loss: float
    gradients: dict[str, Tensor] = field(default_factory=dict)
    shares: dict[str, dict[Readers, Tensor]] = field(default_factory=dict)  # of each gradient
    sources: dict[str, set[str]] = field(default_factory=dict)  # that a step hands shares to
    weights: dict[str, list[Tensor]] = field(default_factory=dict)  # that a step's gradient reaches
    functions: dict[str, str] = field(default_factory=dict)  # a hand-made backward on its way


def run_backward(
    loss: Tensor,
    steps: Mapping[str, Place],
    inputs: Mapping[str, Collection[str]],
    others: Mapping[str, Place],
) -> Tape:
    """Leaves each weight's gradient in its `grad`. Of the `others`, only gradients are kept.

    `steps` are in the order of the forward pass, and `inputs` has the steps that each reads.
    """
    tape, watcher = Tape(loss.item()), _Watcher(steps, inputs)
    places = {name: place for name, place in {**others, **steps}.items() if place.edge}
    watcher.survey(tape)
    with ExitStack() as hooks:
        for node in {place.edge[0] for place in places.values() if place.edge}:
            hooks.enter_context(node.register_prehook(partial(watcher.keep_totals, node)))
        for node in watcher.exits:
            hooks.enter_context(node.register_hook(partial(watcher.keep_shares, node)))
        for node in watcher.feeding_shared_weights():
            hooks.enter_context(node.register_hook(_without_views))
        loss.backward()
    totals = {name: watcher.totals.get(place.edge) for name, place in places.items()}
    totals |= watcher.split_namesakes()
    for name, place in places.items():
        tape.gradients[name] = _arranged(place, totals[name])
        shares = watcher.shares[name].items()
        tape.shares[name] = {readers: _arranged(place, share) for readers, share in shares}
        tape.sources[name] = set()
    for source, by_readers in tape.shares.items():
        for reader in frozenset().union(*by_readers):
            tape.sources[reader].add(source)
    return tape


def _without_views(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
    """Autograd adds to a gradient in place unless it is a view, which saves a tied table's size."""
    return tuple(x if x is None else x.detach() for x in gradients)


def _arranged(place: Place, gradient: Tensor | None) -> Tensor:
    """Autograd has None for a gradient of zero."""
    if gradient is not None:
        return place.arranged(gradient)
    zeros = torch.zeros(place.live.shape)
    return zeros.transpose(1, 2) if place.is_transposed else zeros


class _Watcher:
    def __init__(self, steps: Mapping[str, Place], inputs: Mapping[str, Collection[str]]) -> None:
        self.inputs = inputs
        # A step that returns what it was given stands at the same edge as the one before.
        self.steps_at: dict[Edge, list[str]] = {}
        for name, place in steps.items():
            if place.edge:
                self.steps_at.setdefault(place.edge, []).append(name)
        self.readers: dict[Any, set[str]] = defaultdict(set)  # the steps that a node is a part of
        self.exits: dict[Any, dict[int, str]] = defaultdict(dict)  # its inputs that are steps
        self.totals: dict[Edge | None, Tensor] = {}
        self.shares: dict[str, dict[Readers, Tensor | None]] = defaultdict(dict)

    def survey(self, tape: Tape) -> None:
        for (start, _), (name, *_) in self.steps_at.items():
            tape.weights[name] = []
            for node in self._nodes_behind(start):
                self.readers[node].add(name)
                if hasattr(node, "variable"):
                    tape.weights[name].append(node.variable)
                elif isinstance(node, BackwardCFunction):
                    tape.functions.setdefault(name, type(node).__name__.removesuffix("Backward"))
        for node, readers in self.readers.items():
            for index, edge in enumerate(node.next_functions):
                if edge in self.steps_at:
                    self.exits[node][index] = source = self._read_by(readers, self.steps_at[edge])
                    self.shares[source][frozenset(readers)] = None

    def feeding_shared_weights(self) -> list[Any]:
        shared = {
            x for x, steps in self.readers.items() if hasattr(x, "variable") and len(steps) > 1
        }
        return [x for x in self.readers if any(y in shared for y, _ in x.next_functions)]

    def keep_totals(self, node: Any, gradients: tuple[Tensor | None, ...]) -> None:
        for index, gradient in enumerate(gradients):
            if gradient is not None:
                self.totals[node, index] = gradient.to("cpu", copy=True)

    def keep_shares(self, node: Any, gradients: tuple[Tensor | None, ...], _: object) -> None:
        for index, source in self.exits[node].items():
            self._add(source, frozenset(self.readers[node]), gradients[index])

    def split_namesakes(self) -> dict[str, Tensor | None]:
        """Of steps at one edge, each later one has its own readers' shares, and hands them on."""
        totals: dict[str, Tensor | None] = {}
        for names in self.steps_at.values():
            for index in reversed(range(1, len(names))):
                name = names[index]
                shares = [share for share in self.shares[name].values() if share is not None]
                totals[name] = torch.stack(shares).sum(dim=0) if shares else None
                self._add(self._read_by({name}, names[:index]), frozenset({name}), totals[name])
        return totals

    def _add(self, source: str, readers: Readers, share: Tensor | None) -> None:
        before = self.shares[source].setdefault(readers, None)
        if share is not None:
            share = share.to("cpu", copy=True)
            self.shares[source][readers] = share if before is None else before + share

    def _read_by(self, readers: Collection[str], namesakes: list[str]) -> str:
        named = (x for x in reversed(namesakes) if any(x in self.inputs[y] for y in readers))
        return next(named, namesakes[0])

    def _nodes_behind(self, start: Any) -> Iterator[Any]:
        """A step's own part of the graph, which ends where other steps' values begin."""
        waiting, seen = [start], {start}
        while waiting:
            yield (node := waiting.pop())
            for edge in node.next_functions:
                if edge[0] is not None and edge[0] not in seen and edge not in self.steps_at:
                    seen.add(edge[0])
                    waiting.append(edge[0])
