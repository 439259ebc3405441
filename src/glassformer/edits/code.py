"""Which code the blocks are made of just now. A notebook may patch it between any two calls."""

import sys
from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache, wraps
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import nn

Result = TypeVar("Result")

_SHIPPED = (str(Path(__file__).parents[1]), str(Path(torch.__file__).parent))
_TORCH_LAYERS = (nn.Linear, nn.Embedding, nn.Identity, nn.ReLU, nn.GELU, nn.SiLU)


def patched_method(kind: type) -> str | None:
    """A method of a module's class that neither glassformer nor PyTorch wrote, if it has one."""
    for base in kind.__mro__[:-2]:  # all but nn.Module and object
        for name, value in vars(base).items():
            is_method = name == "forward" or isinstance(value, FunctionType)
            if is_method and not _is_shipped(value):
                return f"{base.__name__}.{name}"
    return None


def while_code_is_unchanged(function: Callable[..., Result]) -> Callable[..., Result]:
    """Remembers results, but only for as long as every function of the blocks is the same one."""

    @lru_cache(maxsize=32)
    def remembered(identities: Hashable, *arguments: Any) -> tuple[Result, list[Any]]:
        return function(*arguments), list(_members())  # kept, so that no id is used again

    @wraps(function)
    def call(*arguments: Any) -> Result:
        members = list(_members())
        if any(type(member) is FunctionType and _is_users(member) for member in members):
            return function(*arguments)  # it may read variables that change at any time
        identities = tuple(id(getattr(member, "__code__", member)) for member in members)
        return remembered(identities, *arguments)[0]

    return call


def _members() -> Iterator[Any]:
    """All that the blocks call by name: their functions, classes and methods, and PyTorch's."""
    ours = [module for name, module in list(sys.modules.items()) if name.startswith(_MODEL)]
    classes = dict.fromkeys(_TORCH_LAYERS)
    for module in ours:
        for value in vars(module).values():
            if isinstance(value, type) and issubclass(value, nn.Module):
                classes[value] = None
            if not isinstance(value, type(sys)):
                yield value
    for namespace in (*classes, nn.functional):
        yield from vars(namespace).values()


_MODEL = "glassformer.model."


def _is_shipped(function: Any) -> bool:
    return isinstance(function, FunctionType) and function.__code__.co_filename.startswith(_SHIPPED)


def _is_users(function: FunctionType) -> bool:
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return not _is_shipped(function) and package not in sys.stdlib_module_names
