"""A node's code is text, so the lines that are shown, checked and written out are the same lines.

They are our own words around a config's numbers. Nothing else may enter them, because they are run.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from types import CodeType, ModuleType
from typing import Any

Constant = float | tuple[float, ...]

_SPELLED = {"Δ": "delta", "Δ_shared": "shared", "β": "beta", "γ": "gamma", "ln α": "log_alpha"}


def variable(symbol: str) -> str:
    """The name in the code of a symbol in the formula."""
    return _SPELLED.get(symbol, symbol)


def gradient_variable(symbol: str) -> str:
    """The name of ∂loss/∂symbol: dX, dW_Q or d_gamma."""
    return f"d_{_SPELLED[symbol]}" if symbol in _SPELLED else f"d{symbol}"


def literal(constant: Constant) -> str:
    if type(constant) is tuple:
        return f"[{', '.join(map(literal, constant))}]"
    if type(constant) not in (int, float):  # a subclass could print as anything
        raise TypeError(f"Only numbers may enter a node's code, not a {type(constant).__name__}.")
    return repr(constant).removesuffix(".0")


def run(code: str, torch: ModuleType, variables: Mapping[str, Any]) -> dict[str, Any]:
    """Every variable, once the lines have run. The caller brings torch, which costs need not."""
    scope = {"math": math, "torch": torch, **variables}
    exec(_compiled(code), scope)
    return scope


@lru_cache(maxsize=1024)
def _compiled(code: str) -> CodeType:
    return compile(code, "<formula>", "exec")
