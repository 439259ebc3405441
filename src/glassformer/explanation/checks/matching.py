"""Which of a module's tensors may be which of the formulas' weights: by name, or else by shape."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor, nn

Dimensions = tuple[int, ...]
Assignment = Mapping[str, str]  # a weight of the formulas -> the name of the module's tensor


class Matching:
    """`wanted` has the formulas' weights, under the paths that a stock module gives them."""

    def __init__(self, module: nn.Module, path: str, wanted: Mapping[str, Dimensions]) -> None:
        parameters = dict(module.named_parameters(path, remove_duplicate=False))
        self.tensors = parameters | dict(module.named_buffers(path, remove_duplicate=False))
        self.wanted = wanted
        self.by_name = {
            name: name
            for name, shape in wanted.items()
            if name in self.tensors and _kind(self.tensors[name].shape) == _kind(shape)
        }
        taken = {self.tensors[name] for name in self.by_name}
        self.pool = {name: x for name, x in module.named_parameters(path) if x not in taken}
        self.unnamed = [name for name in wanted if name not in self.by_name]
        needed = Counter(_kind(wanted[name]) for name in self.unnamed)
        held = Counter(_kind(tensor.shape) for tensor in self.pool.values())
        self.lacks_weights = bool(needed - held)
        self.has_spare_matrices = any(len(kind) > 1 for kind in held - needed)
        layers = (x for x in module.modules() if isinstance(x, nn.Linear | nn.Embedding))
        self.upright = {layer.weight for layer in layers}  # known to be (out, in)

    def candidates(self) -> Iterator[tuple[Assignment, bool] | None]:
        """The order of registration comes first. None is a try that came to nothing.

        The flag says to transpose square matrices, for a module that multiplies as `x @ W`.
        """
        for assignment in self._assignments(self.by_name, self.unnamed):
            yield None if assignment is None else (assignment, False)
            if assignment and any(self._may_flip(self.tensors[x]) for x in assignment.values()):
                yield assignment, True

    def weights(
        self, assignment: Assignment, flip: bool, values: Mapping[Tensor, Tensor]
    ) -> dict[str, Tensor]:
        """Each as the formulas take it. `values` stand in for some of the module's tensors."""
        weights = {}
        for name, own in assignment.items():
            tensor, shape = self.tensors[own], self.wanted[name]
            value = values.get(tensor, tensor).detach().squeeze()
            is_upright = value.shape == tuple(size for size in shape if size != 1)
            is_flipped = not is_upright or (flip and self._may_flip(tensor))
            weights[name] = (value.T if is_flipped else value).reshape(shape)
        return weights

    def _may_flip(self, tensor: Tensor) -> bool:
        kind = _kind(tensor.shape)
        return len(kind) == 2 and kind[0] == kind[1] and tensor not in self.upright

    def _assignments(self, chosen: Assignment, rest: list[str]) -> Iterator[Assignment | None]:
        if not rest:
            yield chosen
            return
        options = self._options(rest[0], chosen)
        if not options:
            yield None
        for option in options:
            yield from self._assignments({**chosen, rest[0]: option}, rest[1:])

    def _options(self, name: str, chosen: Assignment) -> list[str]:
        """A layer's bias goes with its own weight, which saves trying the others."""
        kind, taken = _kind(self.wanted[name]), set(chosen.values())
        free = [own for own, x in self.pool.items() if own not in taken and _kind(x.shape) == kind]
        partner = chosen.get(_weight_beside(name))
        paired = [own for own in free if _weight_beside(own) == partner]
        return paired or [own for own in free if _weight_beside(own) not in self.pool]


def _weight_beside(bias: str) -> str:
    return f"{bias.removesuffix('.bias')}.weight" if bias.endswith(".bias") else ""


def _kind(shape: Iterable[int]) -> Dimensions:
    """Alike for a matrix and its transpose, and for a gain of shape (D,) or (1, 1, D)."""
    return tuple(sorted(size for size in shape if size != 1))
