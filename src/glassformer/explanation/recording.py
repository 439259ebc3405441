"""Every module call of a real forward pass, with what it was given and what it returned."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from glassformer.edits.departures import is_within
from glassformer.verify.instruments import FlopCounter, SavedTensors


class Cost(NamedTuple):
    flops: int = 0
    saved_bytes: int = 0


class Seen(NamedTuple):
    """What one hook saw."""

    value: Any  # with each tensor copied to the CPU, since later code may change it in place
    spent: Cost  # by the pass so far


@dataclass(eq=False)
class Call:
    """The arguments, as (args, kwargs), and the output are each seen on both sides of any hooks."""

    path: str
    module: nn.Module
    given: Seen  # by the caller
    received: Seen = field(init=False)  # by `forward`
    returned: Seen = field(init=False)  # by `forward`
    output: Seen = field(init=False)  # to the caller
    children: list["Call"] = field(default_factory=list)


Calls = dict[str, list[Call]]  # by path


def first_tensor(output: Any) -> Tensor | None:
    """A module's result. Some return more after it, as a core does its weights."""
    result = output[0] if isinstance(output, tuple | list) and output else output
    return result if isinstance(result, Tensor) else None


def weights_of(core: Call) -> Tensor | None:
    """The attention weights, (B, H, T, S), if a core returned them."""
    output = core.output.value
    weights = output[1] if isinstance(output, tuple | list) and len(output) > 1 else None
    return weights if isinstance(weights, Tensor) and weights.ndim == 4 else None


@contextmanager
def measuring(model: nn.Module) -> Iterator[Callable[[], Cost]]:
    """Gives a function that says what has been spent so far."""
    with FlopCounter() as flops, (saved := SavedTensors([*model.parameters(), *model.buffers()])):
        yield lambda: Cost(flops.total, saved.total)


@contextmanager
def recording(model: nn.Module, spent: Callable[[], Cost] = Cost) -> Iterator[Calls]:
    recorder = _Recorder(model, spent)
    with ExitStack() as hooks:
        for module in model.modules():
            before, after = module.register_forward_pre_hook, module.register_forward_hook
            hooks.enter_context(before(recorder.enter, prepend=True, with_kwargs=True))
            hooks.enter_context(before(recorder.receive, with_kwargs=True))
            hooks.enter_context(after(recorder.finish, prepend=True))
            hooks.enter_context(after(recorder.leave))
        yield recorder.calls


class _Recorder:
    def __init__(self, model: nn.Module, spent: Callable[[], Cost]) -> None:
        self.spent = spent
        self.calls: Calls = {}
        self.running: list[Call] = []
        self.copies = WeakTensorKeyDictionary()
        self.paths: dict[nn.Module, list[str]] = defaultdict(list)
        for path, module in model.named_modules(remove_duplicate=False):
            self.paths[module].append(path)

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        call = Call(self._path_of(module), module, self._see((args, kwargs)))
        self.calls.setdefault(call.path, []).append(call)
        if self.running:
            self.running[-1].children.append(call)
        self.running.append(call)

    def receive(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.running[-1].received = self._see((args, kwargs))

    def finish(self, module: nn.Module, args: Any, output: Any) -> None:
        self.running[-1].returned = self._see(output)

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self.running.pop().output = self._see(output)

    def _path_of(self, module: nn.Module) -> str:
        """A shared module has several. They take turns, inside the nearest caller that has any."""
        paths = self.paths[module]
        for caller in reversed(self.running):
            if near := [path for path in paths if is_within(path, caller.path)]:
                paths = near
                break
        return min(paths, key=lambda path: len(self.calls.get(path, ())))

    def _see(self, value: Any) -> Seen:
        return Seen(tree_map_only(Tensor, self._copy, value), self.spent())

    def _copy(self, tensor: Tensor) -> Tensor:
        """Many hooks see one tensor. It is copied again only if it has changed."""
        now = tensor.detach().cpu()
        if tensor not in self.copies or not torch.equal(self.copies[tensor], now):
            self.copies[tensor] = now.clone()
        return self.copies[tensor]
