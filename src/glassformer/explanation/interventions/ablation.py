"""What a user asks to have replaced, and how that is settled for one model and one text."""

from collections.abc import Iterable, Sequence
from functools import partial
from numbers import Integral
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from glassformer.edits.apply import Edit
from glassformer.edits.cores import switch_cores
from glassformer.edits.departures import Departures, departures
from glassformer.errors import UserError
from glassformer.explanation.interventions.activations import values_at
from glassformer.explanation.interventions.outcome import Replaced
from glassformer.explanation.interventions.replacing import Reading, Replacement, Replacer, install
from glassformer.explanation.interventions.spots import Rewrite, Spot, Spots
from glassformer.model import Transformer
from glassformer.step.batch import Batch

Numbers = int | Iterable[int]


class Ablation:
    """Replace the named heads or steps. Give it to `explain` as `ablate=`, or anywhere as `edit=`.

    A name is a head, as "9.6", "encoder.0.1" or "cross.0.1"; a step of a trace; or a module, such
    as "decoder.blocks.3.ffn". Its value goes `to` "zeros", to its "mean" over the positions, or to
    an array. With `other`, a text or ids, it takes the value or the mean that it has there.
    `heads` and `positions` narrow it to those, and a negative position counts from the end.
    """

    def __init__(
        self,
        *names: str,
        to: Literal["zeros", "mean"] | ArrayLike | None = None,
        other: str | Sequence[int] | None = None,
        heads: Numbers | None = None,
        positions: Numbers | None = None,
    ) -> None:
        if not names or not all(isinstance(name, str) for name in names):
            raise UserError('Name each head or step by a string, as in Ablation("9.10").')
        self.names, self.other = names, other
        self.heads, self.positions = _numbers("heads", heads), _numbers("positions", positions)
        self.array = None if to is None or isinstance(to, str) else _as_tensor(to)
        if isinstance(to, str) and to not in ("zeros", "mean"):
            raise UserError(
                'to= takes "zeros", "mean" or an array, not {to!r}. A text goes in other=.', to=to
            )
        unsaid = "zeros" if other is None else "other"
        self.to = unsaid if to is None else to if isinstance(to, str) else "array"
        if other is not None and self.to in ("zeros", "array"):
            raise UserError("Give either to= or other=. Only a mean takes both.")

    def __repr__(self) -> str:
        given = {"to": self.to, "other": self.other}
        given |= {"heads": self.heads, "positions": self.positions}
        settings = [f"{key}={value!r}" for key, value in given.items() if value is not None]
        return f"Ablation({', '.join([*map(repr, self.names), *settings])})"

    def __call__(self, model: Transformer) -> None:
        """As an edit, it stays in the model, and holds for every text."""
        if self.to in ("mean", "other") or min(self.positions or [0]) < 0:
            raise UserError(
                "An edit has no text to take a mean, a value or a last position from. Give "
                "this ablation to explain() as ablate=, and pass that result's .as_edit()."
            )
        _apply([self], model)

    def settle(self, spot: Spot, head: int | None, x: Tensor, other: Tensor | None) -> Replacement:
        """`x` is the spot's value on the text, and `other` that on the text to take from.

        For an edit, `other` is None, and the lengths of `x` mean nothing.
        """
        heads, positions = self._heads(spot, head), self.positions
        if positions is not None and not spot.token_axes:
            raise UserError("{name} has no positions to choose from.", name=spot.name)
        if positions is not None and other is not None:
            length = x.shape[spot.token_axes[0]]
            if outside := [at for at in positions if not -length <= at < length]:
                raise UserError(
                    "There is no position {at} in {name}: they run from 0 to {last}.",
                    at=outside[0],
                    name=spot.name,
                    last=length - 1,
                )
            positions = tuple(at % length for at in positions)
        if self.array is not None:
            value = _fitted(self.array, spot, x, heads, positions, is_edit=other is None)
        elif self.to == "zeros" or other is None:
            value = x.new_zeros([1] * x.ndim, device="cpu")
        else:
            value = _mean(spot, other) if self.to == "mean" else other
        if spot.n_experts and not {*value.flatten().tolist()} <= {*range(spot.n_experts)}:
            raise UserError(
                "{name} holds the numbers of experts, from 0 to {last}.",
                name=spot.name,
                last=spot.n_experts - 1,
            )
        return Replacement(self, spot, value, heads, positions)

    def _heads(self, spot: Spot, head: int | None) -> tuple[int, ...] | None:
        if head is not None and self.heads is not None:
            raise UserError("LAYER.HEAD names its head, so leave out heads=.")
        heads = self.heads if head is None else (head,)
        if heads is not None and not spot.head_axis:
            raise UserError("{name} has no heads to choose from.", name=spot.name)
        if outside := [each for each in heads or () if not 0 <= each < spot.n_heads]:
            raise UserError(
                "There is no head {head} in {name}: they run from 0 to {last}.",
                head=outside[0],
                name=spot.name,
                last=spot.n_heads - 1,
            )
        return heads


Ablations = str | Ablation | Iterable[str | Ablation]


def as_ablations(given: Ablations) -> list[Ablation]:
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return [each if isinstance(each, Ablation) else Ablation(each) for each in items]


def as_fixed_edit(replaced: Iterable[Replaced]) -> Edit:
    fixed = [Ablation(x.step, to=x.value, heads=x.heads, positions=x.positions) for x in replaced]
    return partial(_apply, fixed)


def _apply(ablations: list[Ablation], model: Transformer) -> None:
    found = locate(model, departures(model), ablations)
    if masked := next((x.name for _, x, _ in found if x.name.endswith(".masked")), None):
        raise UserError(
            "Cached decoding skips {name}. Replace the scores or the weights.", name=masked
        )
    ids = torch.zeros(1, min(3, model.config.context), dtype=torch.int64)
    batch = Batch(ids, ids, ids[:, :2] if model.config.has_encoder else None)
    _, values = required_values(model, [spot for _, spot, _ in found], batch)
    settled = [each.settle(spot, head, values[spot], None) for each, spot, head in found]
    if any(x.spot.node in ("head", "head.capped") and x.reads_positions for x in settled):
        raise UserError(
            "Tools give the head only the rows they need, so an edit cannot pick its rows."
        )
    install(model, settled, Reading())


def lift_ablations(model: Transformer) -> list[Ablation]:
    """Take out those that were applied as edits, to be shown as what they are."""
    found: list[Ablation] = []
    for module in model.modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in list(hooks.items()):
                if isinstance(hook, Rewrite) and isinstance(hook.change, Replacer):
                    found += [each.ablation for each in hook.change.replacements]
                if isinstance(hook, Rewrite | Reading):
                    del hooks[key]
    return list(dict.fromkeys(found))


def locate(
    model: Transformer, changed: Departures, ablations: Iterable[Ablation]
) -> list[tuple[Ablation, Spot, int | None]]:
    """Each name's spot and head. A model gets the explicit core if a spot lies inside it."""
    spots = Spots(model, changed)
    found = [(each, *spots.find(name)) for each in ablations for name in each.names]
    open_cores(model, changed, [spot for _, spot, _ in found])
    return found


def open_cores(model: Transformer, changed: Departures, spots: Iterable[Spot]) -> None:
    if any(".core." in spot.site.module for spot in spots):
        switch_cores(model, "explicit", changed)


def required_values(
    model: Transformer, spots: Sequence[Spot], batch: Batch
) -> tuple[Tensor, dict[Spot, Tensor]]:
    logits, values = values_at(model, spots, batch)
    if spot := next((spot for spot in spots if spot not in values), None):
        raise UserError(
            "{name} cannot be replaced in this changed model, which does not call {module} "
            "once with a value of the axes {axes}. Name the module around it.",
            name=spot.name,
            module=spot.site.module,
            axes=" × ".join(spot.axes),
        )
    return logits, values


def _mean(spot: Spot, x: Tensor) -> Tensor:
    if len(spot.token_axes) > 1:
        raise UserError(
            "Each row of {name} is over other keys, so it has no mean. To spread attention "
            "evenly, set the scores to zeros.",
            name=spot.name,
        )
    if not spot.token_axes or not x.is_floating_point():
        raise UserError("{name} has no mean over the positions.", name=spot.name)
    return x.mean(dim=spot.token_axes[0], keepdim=True)


def _fitted(
    array: Tensor,
    spot: Spot,
    x: Tensor,
    heads: tuple[int, ...] | None,
    positions: tuple[int, ...] | None,
    is_edit: bool,
) -> Tensor:
    """Along each axis an array has the step's size, or 1, or a row for each thing chosen."""
    value = array.reshape([1] * (x.ndim - array.ndim) + [*array.shape])
    chosen = {spot.token_axes[0]: [*positions]} if positions else {}
    if heads and spot.head_axis:
        channels = torch.arange(x.shape[spot.head_axis]).view(spot.n_heads, -1)
        chosen[spot.head_axis] = channels[[*heads]].flatten().tolist()
    sizes = [*x.shape]
    for axis in spot.token_axes if is_edit else ():
        sizes[axis] = max(value.shape[axis], 1 + max(chosen.get(axis, [0])))
    for axis, indices in chosen.items():
        if 1 < value.shape[axis] == len(indices) < sizes[axis]:
            whole = value.new_zeros(*value.shape[:axis], sizes[axis], *value.shape[axis + 1 :])
            value = whole.index_copy(axis, torch.tensor(indices), value)
    fits = all(size in (1, wanted) for size, wanted in zip(value.shape, sizes, strict=False))
    if not fits or value.ndim > x.ndim:
        raise UserError(
            "An array of shape {given} does not fit {name}, whose shape is {shape}.",
            given=tuple(array.shape),
            name=spot.name,
            shape=" × ".join(f"{a}={n}" for a, n in zip(spot.axes, sizes, strict=True)),
        )
    return value


def _as_tensor(array: Any) -> Tensor:
    try:
        is_tensor = isinstance(array, Tensor)
        tensor = (array.detach() if is_tensor else torch.from_numpy(np.array(array))).cpu().clone()
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError("to= is no array of numbers: {error}", error=error) from None
    if tensor.is_complex() or not (tensor < torch.inf).all():
        raise UserError("The array in to= must hold real numbers, with no NaN or +∞.")
    return tensor.float() if tensor.is_floating_point() else tensor


def _numbers(option: str, given: Any) -> tuple[int, ...] | None:
    if given is None:
        return None
    items = [*given] if isinstance(given, Iterable) else [given]
    if not items or not all(isinstance(each, Integral) for each in items):
        raise UserError("{option}= takes one whole number, or several.", option=option)
    return tuple(dict.fromkeys(map(int, items)))
