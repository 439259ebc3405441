"""What FSDP2 holds beside a process's shards, as it gathers weights and sums gradients.

It works on units: each block, and the root, which is everything outside the blocks.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, pairwise

from glassformer.costing.states import Events, States
from glassformer.costing.walk.allocations import Allocation, Spec, Stage
from glassformer.costing.walk.base import Place
from glassformer.costing.walk.ops import FP32
from glassformer.graph.wiring import Layer


class Unit:
    def __init__(self, states: States, layer: Layer | None) -> None:
        weights, n_processes = states.all_in(layer), states.job.gpus
        used = [w._replace(spec=states.as_used(w.spec, layer)) for w in weights]
        trained = [w for w in used if w.trained]

        def shard(spec: Spec) -> Allocation:
            return states.allocation("copies", spec, sharded_from=3)

        # A shard that is gathered in another type is cast first.
        self.cast = [(shard(w.spec), w.copies) for w in used] if used != weights else []
        # It is made twice: as one buffer, and then as the weights that are cut from that.
        self.gathered = [(shard(w.spec), w.copies * n_processes) for w in used]
        self.gradients = [(states.allocation("gradients", w.spec), w.copies) for w in trained]
        self.sent = [(shard(w.spec.wide(FP32)), w.copies * n_processes) for w in trained]
        self.summed = [(states.gradient(w.spec), w.copies) for w in weights if w.trained]

    @property
    def fetch(self) -> Events:
        return self.cast + self.gathered + _freed(self.cast)


class Exchange:
    """The stages that FSDP adds to one pass. If `adding`, the shards have gradients already."""

    def __init__(self, states: States, places: Sequence[Place], adding: bool) -> None:
        units = {layer: Unit(states, layer) for layer in states.parts}
        self._root = units[None]
        self._blocks = {place.name: units[place.layer] for place in places if place.layer}
        self._earlier = {later: self._blocks[name] for name, later in pairwise(self._blocks)}
        self._last = list(self._blocks.values())[-1]
        # Blocks that are alike share their stages.
        self._gather, self._release = cache(_gather), cache(_release)
        self._unpack, self._reduce = cache(_unpack), cache(partial(_reduce, adding=adding))

    def forward(self, stages: Iterable[tuple[str, Stage]]) -> Iterator[tuple[str, Stage]]:
        root = self._root
        yield "", _stage(root.fetch, root.gathered)
        for name, stage in stages:
            if unit := self._blocks.get(name):
                yield name, self._gather(unit, self._earlier.get(name, root))
            yield name, stage
            if unit:
                yield name, self._release(unit)
        yield "", _stage(_freed(root.gathered), _freed(self._last.gathered))

    def backward(self, stages: Iterable[tuple[str, Stage]]) -> Iterator[tuple[str, Stage]]:
        root, sent = self._root, None
        yield "", _stage(root.fetch, root.gathered, _freed(root.gathered), self._last.fetch)
        for name, stage in stages:
            if unit := self._blocks.get(name):
                yield name, self._unpack(unit, self._earlier.get(name))
            yield name, stage
            if unit:
                yield name, self._reduce(unit, sent)
                sent = unit
        yield "", _stage(self._reduce(root, sent).events, _freed(root.sent))


def _gather(unit: Unit, before: Unit) -> Stage:
    """In the forward pass, a unit's buffer stays until the next one's is unpacked."""
    return _stage(unit.fetch, unit.gathered, _freed(before.gathered))


def _release(unit: Unit) -> Stage:
    return _stage(_freed(unit.gathered))


def _unpack(unit: Unit, ahead: Unit | None) -> Stage:
    """In the backward pass, the next unit is fetched ahead."""
    return _stage(unit.gathered, _freed(unit.gathered), ahead.fetch if ahead else [])


def _reduce(unit: Unit, before: Unit | None, adding: bool) -> Stage:
    """The gradients that were sent last stay until these are."""
    events = _freed(unit.gathered) + _freed(before.sent if before else [])
    events += unit.sent + _freed(unit.gradients) + unit.summed
    return _stage(events, _freed(unit.summed) if adding else [])


def _freed(events: Events) -> Events:
    return [(allocation, -count) for allocation, count in events]


def _stage(*parts: Events) -> Stage:
    stage = Stage()
    for allocation, count in chain(*parts):
        stage.note(allocation, count, "fsdp")
    return stage
