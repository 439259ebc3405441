"""Know an edit again, so that one which set a model's weights does not set them a second time."""

import dis
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from hashlib import sha256
from inspect import unwrap
from itertools import pairwise
from types import CodeType, FunctionType, MethodType
from typing import Any

_FILLING = ("append", "extend", "add", "clear")


def digest_of(edit: Callable[..., object]) -> str:
    """Of the names and constants that it uses, which outlast comments and versions of Python.

    Its settings count too: `ablate(head=0)` and `ablate(head=1)` have one code, and are two edits.
    """
    return sha256(repr(_description(edit)).encode()).hexdigest()[:16]


def _description(edit: Callable[..., object]) -> object:
    function = unwrap(edit)  # a decorator has the same code, whatever it wraps
    if isinstance(function, partial):
        return _description(function.func), _plain(function.args), _plain(function.keywords)
    if isinstance(function, MethodType):
        return _description(function.__func__), _plain(getattr(function.__self__, "__dict__", {}))
    if not isinstance(function, FunctionType):
        return type(function).__name__, _plain(getattr(function, "__dict__", {}))
    defaults = function.__defaults__, function.__kwdefaults__
    return _plain(function.__code__), _plain(defaults), _plain(_variables(function))


def _variables(function: FunctionType) -> dict[str, Any]:
    """Those from outside that it reads. One that it sets or fills is a log, as a dict often is."""
    values = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            values[name] = cell.cell_contents
    read, logs = set(function.__code__.co_freevars), set()
    for step, following in pairwise(_instructions(function.__code__)):
        if step.opname == "LOAD_GLOBAL":
            read.add(step.argval)
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF") or following.argval in _FILLING:
            logs.add(step.argval)
    names = sorted((read - logs) & values.keys())
    return {name: values[name] for name in names if not isinstance(values[name], dict)}


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _plain(value: object) -> object:
    """What reads the same in every process. Any other object is left out."""
    if isinstance(value, CodeType):
        return value.co_names, _plain(value.co_consts)
    if isinstance(value, tuple | list):
        return [_plain(each) for each in value]
    if isinstance(value, frozenset | set):
        return sorted(repr(_plain(each)) for each in value)
    if isinstance(value, dict):
        return [_plain(item) for item in value.items()]
    return value if isinstance(value, int | float | str | bytes | range) else None
