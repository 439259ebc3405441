"""Watch the real forward pass from outside, through hooks."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from glassformer.graph.node import Site


class Call(NamedTuple):
    arguments: tuple[Any, ...]
    output: Tensor


@contextmanager
def watching(model: nn.Module, paths: Iterable[str]) -> Iterator[dict[str, Call]]:
    """While open, holds the latest call of each module named."""
    calls: dict[str, Call] = {}

    def remember(path: str, module: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        calls[path] = Call(arguments, output[0] if isinstance(output, tuple) else output)

    with ExitStack() as hooks:
        for path in set(paths):
            module = model.get_submodule(path)
            hooks.enter_context(module.register_forward_hook(partial(remember, path)))
        yield calls


def value_at(site: Site, calls: Mapping[str, Call]) -> Tensor:
    call = calls[site.module]
    value = call.output if site.argument is None else call.arguments[site.argument]
    return in_graph_order(site.module, value)


def in_graph_order(path: str, value: Tensor) -> Tensor:
    """The model norms and rotates heads as (B, T, H, E). The graph always has (B, H, T, E)."""
    is_by_token = value.ndim == 4 and path.endswith(("_norm", "_rotate"))
    return value.transpose(1, 2) if is_by_token else value
