"""Hooks that replace parts of values, however the model is run: padded, in a batch, or cached."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from glassformer.explanation.interventions.spots import Spot
from glassformer.explanation.tape import as_float, with_place
from glassformer.model import KVCache, Transformer
from glassformer.model.transformer import Stack

if TYPE_CHECKING:
    from glassformer.explanation.interventions.ablation import Ablation

Log = dict[Spot, tuple[Tensor, Tensor]]  # the latest value, before and after
Positions = Mapping[str, Tensor]  # for the axes S and T: that of each column read so far, (B, n)


class Replacement(NamedTuple):
    ablation: "Ablation"  # that asked for it
    spot: Spot
    value: Tensor  # each axis has the step's size, or 1
    heads: tuple[int, ...] | None
    positions: tuple[int, ...] | None

    @property
    def reads_positions(self) -> bool:
        varies = any(self.value.shape[axis] > 1 for axis in self.spot.token_axes)
        return varies or self.positions is not None

    def apply(self, x: Tensor, positions: Positions) -> Tensor:
        """Where a text goes on beyond the positions that `value` has, `x` stays as it is."""
        spot, value = self.spot, self.value.to(x)
        chosen = x.new_ones((), dtype=torch.bool)
        if self.heads is not None and spot.head_axis:
            heads = torch.arange(spot.n_heads, device=x.device)[None]
            heads = heads.repeat_interleave(x.shape[spot.head_axis] // spot.n_heads, dim=1)
            chosen = _is_among(_along(heads, spot.head_axis, x), self.heads)
        for axis in spot.token_axes if self.reads_positions else ():
            # Whatever a cache or a window has left out, a value is that of the latest columns.
            at = _along(positions[spot.axes[axis]][:, -x.shape[axis] :], axis, x)
            if self.positions is not None and axis == spot.token_axes[0]:
                chosen = chosen & _is_among(at, self.positions)
            if (length := value.shape[axis]) > 1:
                chosen = chosen & (at < length)
                value = value.take_along_dim(at.clamp(max=length - 1), axis)
        return torch.where(chosen, value, x)


class Reading:
    """A pre-hook for the stacks, which notes the positions of what they are about to read."""

    def __init__(self) -> None:
        self.positions: dict[str, Tensor] = {}

    def __call__(self, stack: Stack, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        self._note(stack, *arguments, **named)

    def _note(
        self,
        stack: Stack,
        ids: Tensor,
        real: Tensor | None = None,
        memory: Tensor | None = None,
        memory_real: Tensor | None = None,
        cache: KVCache | None = None,
    ) -> None:
        def count(real: Tensor | None, length: int) -> Tensor:
            if real is None:
                return torch.arange(length, device=ids.device)[None]
            return (real.cumsum(dim=1) - 1).clamp(min=0)  # padding takes no position

        length = ids.shape[1] + (cache.length if cache else 0)
        self.positions["T" if stack.is_main else "S"] = count(real, length)
        if memory is not None:
            self.positions["S"] = count(memory_real, memory.shape[1])


@dataclass(eq=False)
class Replacer:
    """All the replacements at one spot, in order."""

    replacements: list[Replacement]
    reading: Reading
    log: Log | None

    def __call__(self, x: Tensor) -> Tensor:
        y = x
        for replacement in self.replacements:
            y = replacement.apply(y, self.reading.positions)
        if self.log is not None:
            self.log[self.replacements[0].spot] = _kept(x), _kept(y)
        return y


def by_spot(replacements: Iterable[Replacement]) -> dict[Spot, list[Replacement]]:
    groups: dict[Spot, list[Replacement]] = {}
    for each in replacements:
        groups.setdefault(each.spot, []).append(each)
    return groups


def install(
    model: Transformer, replacements: list[Replacement], reading: Reading, log: Log | None = None
) -> list[RemovableHandle]:
    handles = []
    if any(each.reads_positions for each in replacements):
        for name in model.config.stacks:
            stack = model.get_submodule(name)
            handles.append(stack.register_forward_pre_hook(reading, with_kwargs=True))
    for spot, group in by_spot(replacements).items():
        handles.append(spot.hook(model, Replacer(group, reading, log)))
    return handles


def _kept(x: Tensor) -> Tensor:
    copy = with_place(x.detach().to("cpu", copy=True), x)
    return as_float(copy) if x.is_floating_point() else copy


def _along(rows: Tensor, axis: int, x: Tensor) -> Tensor:
    """(B, n) -> a shape that broadcasts against `x`, with n at `axis`."""
    return rows.view(len(rows), *[1] * (axis - 1), -1, *[1] * (x.ndim - axis - 1))


def _is_among(numbers: Tensor, chosen: tuple[int, ...]) -> Tensor:
    return (numbers[..., None] == numbers.new_tensor(chosen)).any(dim=-1)
