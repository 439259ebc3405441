"""The one node that no config calls for: part of a value is replaced, as an experiment asks."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING, Any

from glassformer.graph.node import Node

if TYPE_CHECKING:
    from torch import Tensor


class Replace(Node):
    operation = "replace"
    assignments: tuple[str, ...] = ()  # such as "Y[h = 3] ← 0"
    is_kept: Tensor  # this and the next have the shape of X
    others: Tensor
    reads, lines = ("X", "keep", "others"), ("Y = torch.where(keep, X, others)",)
    backward_formula, backward_lines = "dX = dY ⊙ keep", ("dX = dY * keep",)

    @property
    def formula(self) -> str:
        return "Y = X;  " + "\n".join(self.assignments)

    def compute(self, torch: ModuleType, *operands: Any) -> Any:
        return super().compute(torch, *operands, self.is_kept, self.others)
