"""Which code the blocks are made of just now. A notebook may patch it between any two calls."""

import sys
from array import array
from collections.abc import Callable
from functools import lru_cache, wraps
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import torch
from torch import nn

from glassformer import model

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

    @lru_cache(maxsize=128)
    def remembered(code: _Code, *arguments: Any) -> Result:
        return function(*arguments)

    @wraps(function)
    def call(*arguments: Any) -> Result:
        code = _Code()
        return function(*arguments) if _has_users(code) else remembered(code, *arguments)

    return call


class _Code:
    """All that the blocks call by name: their functions, classes and methods, and PyTorch's.

    Two are equal if they hold the very same objects. They keep them, so that no id is used again.
    """

    def __init__(self) -> None:
        ours = [x for x in list(vars(model).values()) if type(x) is ModuleType]
        values = [x for module in ours for x in vars(module).values() if type(x) is not ModuleType]
        classes = [x for x in values if isinstance(x, type) and issubclass(x, nn.Module)]
        for namespace in dict.fromkeys((*_TORCH_LAYERS, *classes, nn.functional)):
            values += vars(namespace).values()
        self.functions = [x for x in values if type(x) is FunctionType]
        # A notebook's autoreload gives a function new code.
        self.members = values + [function.__code__ for function in self.functions]
        self.identities = array("Q", map(id, self.members)).tobytes()

    def __hash__(self) -> int:
        return hash(self.identities)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Code) and self.identities == other.identities


@lru_cache(maxsize=1)
def _has_users(code: _Code) -> bool:
    """A user's function may read variables that change at any time."""
    return any(map(_is_users, code.functions))


def _is_shipped(function: Any) -> bool:
    return isinstance(function, FunctionType) and function.__code__.co_filename.startswith(_SHIPPED)


def _is_users(function: FunctionType) -> bool:
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return not _is_shipped(function) and package not in sys.stdlib_module_names
