"""What a set of runs varies, and the combinations that this makes."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, is_dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from glassformer.errors import UserError
from glassformer.training.recipe import Overrides, spell, spell_settings

MAX_RUNS = 500
_NO_EDIT = ("none", "null")

# From a setting to its values. Settings that change together are a tuple, and so is each value.
Values = Mapping[Any, Iterable[Any]]


class Axis(NamedTuple):
    keys: Sequence[str]
    values: Sequence[Sequence[Any]]  # each has one entry for each key

    def settings(self, place: int) -> dict[str, Any]:
        return dict(zip(self.keys, self.values[place], strict=True))


class Combination(NamedTuple):
    name: str  # of its folder
    places: tuple[int, ...]  # along each axis
    settings: dict[str, Any]

    @property
    def changes(self) -> dict[str, Any]:
        """Those of its settings that --set would take."""
        return {key: x for key, x in self.settings.items() if key not in ("edit", "steps")}


@dataclass(frozen=True)
class Grid:
    axes: Sequence[Axis]

    @classmethod
    def of(cls, values: Values) -> "Grid":
        if not (isinstance(values, Mapping) and values):
            raise UserError("The first argument says what to vary, as dict(seed=[0, 1]) does.")
        grid = cls([_axis(keys, each) for keys, each in values.items()])
        if flags := [key for key in grid.keys if key in ("model", "from", "minutes", "epochs")]:
            raise UserError(
                "--{flag} cannot be varied. Vary settings, steps or an edit, or train each run "
                "alone and `compare` their folders.",
                flag=flags[0],
            )
        Overrides({key: None for key in grid.keys if key not in ("edit", "steps")})
        if twice := [key for key in grid.keys if grid.keys.count(key) > 1]:
            raise varied_twice(twice[0])
        if (n_runs := math.prod(len(axis.values) for axis in grid.axes)) > MAX_RUNS:
            raise UserError(
                "That makes {n:,} runs, and a set holds at most {most}. Vary less at once.",
                n=n_runs,
                most=MAX_RUNS,
            )
        return grid

    @classmethod
    def from_json(cls, text: str | None) -> "Grid":
        """Its edits are only names."""
        return cls([Axis(*axis) for axis in json.loads(text or "[]")])

    def to_json(self) -> str:
        return json.dumps(self.axes, default=_storable)

    @property
    def keys(self) -> list[str]:
        return [key for axis in self.axes for key in axis.keys]

    def values_of(self, key: str) -> list[Any]:
        axes = (axis for axis in self.axes if key in axis.keys)
        return [value[axis.keys.index(key)] for axis in axes for value in axis.values]

    def with_edits(self, edits: Iterable[Any]) -> "Grid":
        def filled(axis: Axis) -> Axis:
            rows = (axis.settings(place) | {"edit": edit} for place, edit in enumerate(edits))
            return Axis(axis.keys, [list(row.values()) for row in rows])

        return Grid([filled(axis) if "edit" in axis.keys else axis for axis in self.axes])

    def combinations(self) -> list[Combination]:
        found: dict[str, Combination] = {}
        for places in product(*(range(len(axis.values)) for axis in self.axes)):
            settings: dict[str, Any] = {}
            for axis, place in zip(self.axes, places, strict=True):
                settings |= axis.settings(place)
            name = _folder_name(settings)
            while name.lower() in found:  # some systems ignore letter case
                name += f"-{len(found) + 1}"
            found[name.lower()] = Combination(name, places, settings)
        return list(found.values())

    @property
    def has_functions(self) -> bool:
        return any(map(is_function, self.values_of("edit")))


def varied_twice(key: str) -> UserError:
    return UserError(
        "{key} is given twice. Give all of its values in one --vary, and set it nowhere else.",
        key=key,
    )


def describe(settings: Mapping[str, Any]) -> str:
    return spell_settings({key: _short(key, value) for key, value in settings.items()})


def _axis(keys: Any, values: Any) -> Axis:
    names = [str(key) for key in (keys if isinstance(keys, tuple) else [keys])]
    names = [name.strip().lower().replace("-", "_") for name in names]
    is_listed = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
    rows = [x if len(names) > 1 else [x] for x in (values if is_listed else [values])]
    if len(rows) < 2:
        raise UserError(
            "Varying {key} takes two values or more, as in --vary seed=0,1,2, or in Python a list. "
            "For one, use --set.",
            key=":".join(names),
        )
    for row in rows:
        if not isinstance(row, list | tuple) or len(row) != len(names):
            raise UserError(
                "Each value of {key} needs {n} parts, as in --vary d_model:d_ff=64:128,128:256.",
                key=":".join(names),
                n=len(names),
            )
    return Axis(names, [list(map(_value, names, row)) for row in rows])


def _value(key: str, value: Any) -> Any:
    if key != "edit":
        return json.loads(json.dumps(value, default=_storable))
    if value is None or str(value).lower() in _NO_EDIT:
        return None
    return str(Path(value).expanduser().absolute()) if isinstance(value, str | Path) else value


def _storable(value: Any) -> Any:
    if is_dataclass(value) and not callable(value):
        return asdict(value)
    name = getattr(value, "__name__", "")
    return f"<{name if name.isidentifier() else '...'}>" if callable(value) else str(value)


def is_function(stored: str | None) -> bool:
    return bool(stored and stored.startswith("<"))


def _short(key: str, value: Any) -> Any:
    if key != "edit" or value is None:
        return value
    return Path(value if isinstance(value, str) else _storable(value)).name.strip("<>")


def _folder_name(settings: Mapping[str, Any]) -> str:
    """Any system and any shell takes it as it is. A letter may need four of its 255 bytes."""
    words = {key: spell(_short(key, value)).removesuffix(".py") for key, value in settings.items()}
    name = ",".join(f"{_safe(key)}={_safe(word)[:24] or 'x'}" for key, word in words.items())
    return name.encode()[:120].decode(errors="ignore").rstrip(".")


def _safe(text: str) -> str:
    return re.sub(r"[^\w.+-]+|\.\.+", "-", text).strip("-")
