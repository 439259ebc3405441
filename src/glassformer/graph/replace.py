"""The one node that no config calls for: part of a value is replaced, as an experiment asks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from glassformer.graph.node import Node

if TYPE_CHECKING:
    from torch import Tensor


class Replace(Node):
    operation = "replace"
    assignments: tuple[str, ...] = ()  # such as "Y[h = 3] ← 0"
    is_kept: Tensor  # this and the next have the shape of X
    others: Tensor

    @property
    def formula(self) -> str:
        return "Y = X;  " + "\n".join(self.assignments)

    def compute(self, X: Tensor) -> Tensor:
        return X.where(self.is_kept, self.others)
