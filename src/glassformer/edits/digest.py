"""Know an edit again, so that one which set a model's weights does not set them a second time."""

import dis
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from hashlib import sha256
from inspect import unwrap
from itertools import pairwise
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

_FILLING = ("append", "extend", "add", "clear", "update", "setdefault")
_STORING = ("STORE_SUBSCR", "STORE_ATTR")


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
    """Those from outside that it reads. One that it sets or fills is a log, and no setting."""
    values = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            values[name] = cell.cell_contents
    read, logs = set(function.__code__.co_freevars), set()
    steps = list(_instructions(function.__code__))
    for step, following in pairwise(steps):
        if step.opname == "LOAD_GLOBAL":
            read.add(step.argval)
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF") or following.argval in _FILLING:
            logs.add(step.argval)
    # In `log[key] = x` and `log[key].append(x)`, the writing starts where the name does.
    writes = {_start(x) for x in steps if x.opname in _STORING or x.argval in _FILLING}
    written = {x.argval for x in steps if isinstance(x.argval, str) and _start(x) in writes}
    words = {x.argval for x in steps if isinstance(x.argval, str)}
    found = {}
    for name in sorted((read - logs) & values.keys()):
        if (entries := _entries(values[name])) is None:
            found[name] = values[name]
        elif name not in written:
            # A script's other options, such as a learning rate, are no part of its edit.
            found[name] = {key: x for key, x in entries.items() if key in words} or entries
    return found


def _start(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def _entries(value: object) -> dict[Any, Any] | None:
    """Of a dict, or of an object that holds settings as one does."""
    if isinstance(value, dict):
        return value
    if isinstance(value, Namespace | SimpleNamespace) or is_dataclass(type(value)):
        return getattr(value, "__dict__", None)
    return None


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
