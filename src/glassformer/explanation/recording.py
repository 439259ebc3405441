"""Every module call of a real forward pass, with what it was given and what it returned."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from glassformer.edits.departures import is_within
from glassformer.explanation.tape import has_moved, with_place
from glassformer.verify.instruments import FlopCounter, SavedTensors


class StepCost(NamedTuple):
    flops: int = 0
    saved_bytes: int = 0


class Seen(NamedTuple):
    """What one hook saw."""

    value: Any  # with each tensor on the CPU, as it was then, and with its place for the tape
    spent: StepCost  # by the pass so far


@dataclass(eq=False)
class ModuleCall:
    """The arguments, as (args, kwargs), and the output are each seen on both sides of any hooks."""

    path: str
    module: nn.Module
    given: Seen  # by the caller
    received: Seen  # by `forward`
    returned: Seen | None = None  # by `forward`, if the module has hooks
    output: Seen = field(init=False)  # to the caller
    children: list["ModuleCall"] = field(default_factory=list)


Calls = dict[str, list[ModuleCall]]  # by path


def first_tensor(output: Any) -> Tensor | None:
    """A module's result. Some return more after it, as a core does its weights."""
    result = output[0] if isinstance(output, tuple | list) and output else output
    return result if isinstance(result, Tensor) else None


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """The same arguments or output, with `function` applied to each tensor in them."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) is dict:
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [map_tensors(function, item) for item in value]
        return getattr(value, "_make", type(value))(items)  # a named tuple has `_make`
    return value


def weights_in(output: Any) -> Tensor | None:
    """The attention weights, (B, H, T, S), if a core's output has them."""
    weights = output[1] if isinstance(output, tuple | list) and len(output) > 1 else None
    return weights if isinstance(weights, Tensor) and weights.ndim == 4 else None


@contextmanager
def measuring(model: nn.Module) -> Iterator[Callable[[], StepCost]]:
    """Gives a function that says what has been spent so far."""
    with FlopCounter() as flops, (saved := SavedTensors([*model.parameters(), *model.buffers()])):
        yield lambda: StepCost(flops.total, saved.total)


@contextmanager
def recording(model: nn.Module, is_stock: bool, suffix: str = "") -> Iterator[Calls]:
    """Of the modules whose paths end in `suffix`.

    Stock code has formulas for its costs and changes no tensor in place, so it is spared both the
    measuring and the copying.
    """
    with ExitStack() as hooks:
        spent = StepCost if is_stock else hooks.enter_context(measuring(model))
        recorder = _Recorder(model, spent, is_stock)
        for module, paths in recorder.paths.items():
            if not any(path.endswith(suffix) for path in paths):
                continue
            before, after = module.register_forward_pre_hook, module.register_forward_hook
            if module._forward_pre_hooks or module._forward_hooks:
                hooks.enter_context(before(recorder.receive, with_kwargs=True))
                hooks.enter_context(after(recorder.finish, prepend=True))
            hooks.enter_context(before(recorder.enter, prepend=True, with_kwargs=True))
            hooks.enter_context(after(recorder.leave))
        yield recorder.calls


class _Recorder:
    def __init__(self, model: nn.Module, spent: Callable[[], StepCost], is_stock: bool) -> None:
        self.spent, self.keep = spent, self._share if is_stock else self._copy
        self.calls: Calls = {}
        self.running: list[ModuleCall] = []
        self.copies = WeakTensorKeyDictionary()
        self.paths: dict[nn.Module, list[str]] = defaultdict(list)
        for path, module in model.named_modules(remove_duplicate=False):
            self.paths[module].append(path)

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        given = self._see((args, kwargs))
        call = ModuleCall(self._path_of(module), module, given, received=given)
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
        if len(paths) == 1:
            return paths[0]
        for caller in reversed(self.running):
            if near := [path for path in paths if is_within(path, caller.path)]:
                paths = near
                break
        return min(paths, key=lambda path: len(self.calls.get(path, ())))

    def _see(self, value: Any) -> Seen:
        return Seen(map_tensors(self.keep, value), self.spent())

    def _share(self, tensor: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return tensor.detach().cpu()
        if tensor not in self.copies:
            self.copies[tensor] = with_place(tensor.detach().cpu(), tensor)
        return self.copies[tensor]

    def _copy(self, tensor: Tensor) -> Tensor:
        """Many hooks see one tensor. It is copied again only if it has changed."""
        now = tensor.detach().cpu()
        copy = self.copies.get(tensor)
        if copy is None or not torch.equal(copy, now) or has_moved(copy, tensor):
            self.copies[tensor] = copy = with_place(now.clone(), tensor)
        return copy
