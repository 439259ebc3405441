"""Check a frozen dataclass against its own annotations, and build one from users' values."""

import math
from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import cache, partial
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from glassformer.errors import UserError, unknown_name
from glassformer.phrases import Joined, Phrase

Settings = TypeVar("Settings")

MAX_SIZE = 2**24  # of any one axis: vocabulary, width or context


class Range(NamedTuple):
    """The bounds of a number, both included, as in `rate: Annotated[float, Range(0, 1)]`."""

    low: float
    high: float = math.inf


Size = Annotated[int, Range(1, MAX_SIZE)]
Count = Annotated[int, Range(0, MAX_SIZE)]
Positive = Annotated[float, Range(1e-30)]
NonNegative = Annotated[float, Range(0)]
Share = Annotated[float, Range(0, 1)]
DropoutRate = Annotated[float, Range(0, 0.99)]

_annotations: Callable[[type], dict[str, Any]] = cache(partial(get_type_hints, include_extras=True))
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_KINDS = {
    bool: Phrase("true or false"),
    int: Phrase("a whole number"),
    float: Phrase("a finite number"),
    str: Phrase("text"),
}


def field_name(key: str) -> str:
    """Users also write "d_model" as "D-Model"."""
    return key.lower().replace("-", "_")


def build(kind: type[Settings], values: Mapping[str, Any]) -> Settings:
    """`kind(**values)`, where an unknown or missing key is a `UserError`."""
    declared = {field.name: field for field in fields(kind)}  # type: ignore[arg-type]
    values = {field_name(key): value for key, value in values.items()}
    for key in values:
        if key not in declared:
            raise unknown_name(Phrase("setting"), key, declared)
    if missing := [name for name in _required(kind) if name not in values]:
        raise UserError("These settings are missing: {names}.", names=Joined(", ", missing))
    return kind(**values)


def _required(kind: type) -> list[str]:
    return [x.name for x in fields(kind) if x.default is MISSING and x.default_factory is MISSING]


def with_value(values: Mapping[str, Any], path: str, value: Any) -> dict[str, Any]:
    """`path` may go on into a record, as "experts.count" does, and begins one that is unset."""
    name, dot, rest = path.partition(".")
    if dot:
        record = values.get(name)
        record = vars(record) if is_dataclass(record) else record
        value = with_value(record if isinstance(record, Mapping) else {}, rest, value)
    return {**values, name: value}


def normalize(settings: Any) -> None:
    """Convert each field to its annotated type, as "LayerNorm" or "64", and check its range."""
    hints = _annotations(type(settings))
    for field in fields(settings):
        if (value := getattr(settings, field.name)) is not field.default:
            object.__setattr__(settings, field.name, convert(field.name, value, hints[field.name]))


def kind_of(record: type, path: str) -> Any:
    """What a field holds when it is set. `path` may go on into that, as "experts.count" does."""
    kind: Any = record
    for name in path.split("."):
        kind = _annotations(kind)[name]
        kind = get_args(kind)[0] if get_origin(kind) in (Union, UnionType) else kind
    return kind


def convert(name: str, value: Any, annotation: Any) -> Any:
    """`value` as an `annotation`, or a `UserError` that speaks of `name`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    word = str(value).strip().lower()
    if origin in (Union, UnionType):
        if word in ("none", "null"):
            return None
        return convert(name, value, next(kind for kind in arguments if kind is not NoneType))
    if origin is Annotated:
        number, (low, high) = convert(name, value, arguments[0]), arguments[1]
        if not low <= number <= high:
            bound = (
                Phrase("at least {low:,}", low=low)
                if number < low
                else Phrase("at most {high:,}", high=high)
            )
            raise UserError(
                "{name} must be {bound}, not {number}.", name=name, bound=bound, number=number
            )
        return number
    if origin is Literal:
        for choice in arguments:
            if field_name(word) == field_name(str(choice)):
                return choice
        raise unknown_name(name, value, map(str, arguments))
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(convert(name, item, arguments[0]) for item in value)
    if isinstance(annotation, type) and is_dataclass(annotation):
        if isinstance(value, annotation):
            return value
        if isinstance(value, Mapping):
            return build(annotation, value)
        each = " ".join(f"--set {name}.{key}=…" for key in _required(annotation))
        raise UserError(
            "{name} takes a JSON object, not {value!r:.80}. Or give {each}",
            name=name,
            value=value,
            each=each,
        )
    try:
        if annotation is bool:
            return _TRUTH[word]
        if annotation is int:
            return int(word.removesuffix(".0"))
        if annotation is float and math.isfinite(float(word)):
            return float(word)
        if annotation is str and isinstance(value, str):
            return value
    except (KeyError, ValueError):
        pass
    expected = (
        Phrase("a list, as in [0,2]")
        if origin is tuple
        else _KINDS.get(annotation, Phrase("a JSON object"))
    )
    raise UserError(
        "{name} must be {expected}, not {value!r:.80}.", name=name, expected=expected, value=value
    )
