"""A private copy of a user's model, for a tool to train or to experiment on."""

import copy
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from glassformer.edits.apply import blaming, evaluating
from glassformer.edits.departures import HOOKS
from glassformer.errors import UserError
from glassformer.model.transformer import Transformer

Copies = dict[int, Any]  # by the id of the original, as `deepcopy` keeps them


def copy_of(model: Transformer, convert: Callable[[Tensor], Tensor] | None = None) -> Transformer:
    """A hook or a patched method that refers to the model's parts refers to the copy's.

    `deepcopy` alone leaves such a function at work on the original. `convert` makes the copy's
    parameters and buffers from the model's.
    """
    tensors = (*model.parameters(), *model.buffers())
    copies: Copies = {id(tensor): convert(tensor) for tensor in tensors} if convert else {}
    # `deepcopy` refuses a value from an earlier pass, such as attention weights that a core keeps.
    kept = tree_leaves([[*vars(module).values()] for module in model.modules()])
    copies |= {id(x): x.detach().clone() for x in kept if torch.is_tensor(x) and not x.is_leaf}
    with blaming("The model cannot be copied"):
        twin = copy.deepcopy(model, copies)
    parts = (*model.modules(), *tensors)
    copies = {id(part): copies[id(part)] for part in parts}
    has_functions = False
    for module in twin.modules():
        for holder in (vars(module), *(getattr(module, name) for name in HOOKS)):
            for key, value in list(holder.items()):
                if callable(value):
                    holder[key], has_functions = _rebound(value, copies), True
    for parameter in model.parameters():
        for hook in (parameter._backward_hooks or {}).values():
            copies[id(parameter)].register_hook(hook)
    if has_functions:
        _require_independent(twin, model)
    return twin


def _rebound(value: Any, copies: Copies) -> Any:
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, MethodType):
        return MethodType(_rebound(value.__func__, copies), _rebound(value.__self__, copies))
    if not isinstance(value, FunctionType):
        return value
    copies[id(value)] = value  # for now, in case it refers to itself
    cells = tuple(_rebound_cell(cell, copies) for cell in value.__closure__ or ())
    names = value.__globals__
    used = {name: names[name] for name in value.__code__.co_names if name in names}
    moved = {name: copies[id(x)] for name, x in used.items() if copies.get(id(x), x) is not x}
    defaults = tuple(_rebound(x, copies) for x in value.__defaults__ or ())
    function = FunctionType(
        value.__code__, names | moved if moved else names, None, defaults, cells
    )
    function.__kwdefaults__ = {
        k: _rebound(x, copies) for k, x in (value.__kwdefaults__ or {}).items()
    }
    copies[id(value)] = function
    return function


def _rebound_cell(cell: CellType, copies: Copies) -> CellType:
    """Any other variable stays shared, so that a hook still fills the user's own list."""
    try:
        value = cell.cell_contents
    except ValueError:  # it has no value yet
        return cell
    return cell if (moved := _rebound(value, copies)) is value else CellType(moved)


def _require_independent(twin: Transformer, model: Transformer) -> None:
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    ids = torch.zeros(1, 1, dtype=torch.int64, device=next(twin.parameters()).device)
    with evaluating(twin), blaming(), torch.enable_grad():
        total = twin(ids, source=ids if model.config.has_encoder else None).sum()
    if trained and total.requires_grad:
        gradients = torch.autograd.grad(total, list(trained.values()), allow_unused=True)
        for name, gradient in zip(trained, gradients, strict=True):
            if gradient is not None:
                raise UserError(
                    f"A hook or a patched method holds on to {name} in a way that a copy of the "
                    "model cannot follow. Make the change in a function, and pass that as edit=."
                )
