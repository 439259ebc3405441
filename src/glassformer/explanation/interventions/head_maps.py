"""One number for each layer and head, with words that say what it measures."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

import numpy as np

from glassformer.errors import unknown_name
from glassformer.phrases import Phrase

if TYPE_CHECKING:
    from glassformer.explanation.records import Array

MapName = Literal["ablation", "patching", "attention", "previous_token", "induction"]
MAP_NAMES: tuple[MapName, ...] = get_args(MapName)

# By the kind of attention, and then by layer. The main stack's kind comes first.
ByLayer = Mapping[str, Mapping[int, "Array"]]

TITLES: Mapping[MapName, str] = {
    "ablation": Phrase("Each head switched off"),
    "patching": Phrase("Each head patched"),
    "attention": Phrase("Attention to a token"),
    "previous_token": Phrase("Previous-token score"),
    "induction": Phrase("Induction score"),
}


class Ranked(NamedTuple):
    head: str  # as `ablate` takes it
    value: float


@dataclass(frozen=True)
class HeadMap:
    name: MapName
    description: str
    # (layer, head) for "decoder", "cross" or "encoder". A head that has no such number has NaN.
    values: Mapping[str, "Array"]
    main: str  # the kind whose heads go by LAYER.HEAD alone
    baseline: float | None = None  # the metric, if the values are changes in one

    def ranking(self) -> list[Ranked]:
        """The largest first, whatever its sign."""
        heads = [
            Ranked(f"{'' if kind == self.main else f'{kind}.'}{layer}.{head}", float(value))
            for kind, table in self.values.items()
            for (layer, head), value in np.ndenumerate(table)
            if not np.isnan(value)
        ]
        return sorted(heads, key=lambda each: -abs(each.value))


@dataclass(frozen=True, repr=False, eq=False)
class HeadMaps:
    """`maps["patching"]` is an array (layer, head). A translator also has `maps[name, "cross"]`."""

    model: str
    text: str
    maps: Mapping[str, HeadMap]
    notes: Sequence[str]  # on the model and the text
    gaps: Sequence[str]  # on the heads that a map lacks

    @property
    def all_notes(self) -> list[str]:
        return [*self.notes, *self.gaps]

    def __getitem__(self, key: str | tuple[str, str]) -> "Array":
        name, kind = (key, "") if isinstance(key, str) else key
        values = self._map(name).values
        if kind and kind not in values:
            raise unknown_name("attention", kind, values)
        return values[kind or next(iter(values))]

    def __iter__(self) -> Iterator[str]:
        return iter(self.maps)

    def ranking(self, name: str) -> list[Ranked]:
        return self._map(name).ranking()

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        maps = {
            name: {
                "description": each.description,
                "baseline": each.baseline,
                "values": {kind: as_lists(table) for kind, table in each.values.items()},
                "ranking": [ranked._asdict() for ranked in each.ranking()],
            }
            for name, each in self.maps.items()
        }
        return {"model": self.model, "text": self.text, "notes": self.all_notes, "maps": maps}

    def _map(self, name: str) -> HeadMap:
        if (name := map_name(name)) not in self.maps:
            raise unknown_name("map", name, self.maps)
        return self.maps[name]


def map_name(typed: object) -> str:
    return str(typed).lower().replace("-", "_")


def stack_of(kind: str) -> str:
    """The stack whose blocks have this kind of attention."""
    return "decoder" if kind == "cross" else kind


def as_lists(table: "Array", digits: int = 7) -> list[list[float | None]]:
    return [[float(f"{x:.{digits}g}") if np.isfinite(x) else None for x in row] for row in table]


def as_tables(rows: ByLayer, depths: Mapping[str, int]) -> dict[str, "Array"]:
    """Layers may have unlike numbers of heads, or none that can be measured."""
    tables = {}
    for kind, layers in rows.items():
        if layers:
            depth = depths[stack_of(kind)]
            tables[kind] = np.full((depth, max(map(len, layers.values()))), np.nan, np.float32)
            for layer, row in layers.items():
                tables[kind][layer, : len(row)] = row
    return tables


def mean_at_distance(weights: ByLayer, distance: int, start: int) -> ByLayer:
    """The weight `distance` places back, for queries from `start` on. Weights are (B, H, T, T)."""
    return {
        kind: {
            layer: x.diagonal(-distance, -2, -1)[..., start - distance :].mean(axis=(0, 2))
            for layer, x in layers.items()
            if x.shape[-1] > start
        }
        for kind, layers in weights.items()
        if kind != "cross"
    }


def previous_token_map(weights: ByLayer, depths: Mapping[str, int], main: str) -> HeadMap:
    description = Phrase(
        "The share of a head's attention that goes to the token just before, as a mean over this "
        "text."
    )
    values = as_tables(mean_at_distance(weights, 1, 1), depths)
    return HeadMap("previous_token", description, values, main)
