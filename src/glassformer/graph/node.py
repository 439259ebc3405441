"""One operation of a forward pass, and all that any tool needs to know of its kind."""

from collections.abc import Mapping, Sequence
from copy import copy
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from glassformer.config.model import ModelConfig
from glassformer.graph.code import Constant, literal, run, variable

if TYPE_CHECKING:
    from collections.abc import Callable

    from glassformer.costing.walk.tape import Tensor as Sized

# What a run of nodes reads from outside itself: the residual stream, the encoder's output, and the
# stack's scores by distance.
INPUT, MEMORY, BIAS = "input", "memory", "bias"

Shape = tuple[str, ...]  # of symbols, such as ("H·E", "D")
Lines = Sequence[str]  # of code, with "{name}" in the place of each constant
Constants = Mapping[str, Constant]


class Weight(NamedTuple):
    name: str  # of the model's tensor. With "{}" for an expert's number, there are X of them
    shape: Shape  # a matrix is (out, in)
    is_counted: bool = True  # a shared matrix counts at its first use, and a fixed table never


class Site(NamedTuple):
    """Where a hook finds a value in the real model: a module's output, or one of its arguments."""

    module: str
    argument: int | None = None


class Node:
    """Each subclass is a kind of operation. An instance is one use of it in a model.

    `lines` are the formula as textbook code, which `compute` runs on real tensors. `walk` tells the
    memory walk what the model allocates and saves. Both take the inputs and then the weights.
    """

    operation: ClassVar[str]
    reads_positions: ClassVar[bool] = False  # its code then also reads t = [[0, 1, 2, …]]
    symbol = "Y"  # of its result
    walk: "Callable[..., Sized]"

    def __init__(
        self,
        config: ModelConfig,
        name: str,
        topic: str,
        inputs: Mapping[str, str],
        axes: Shape,
        weights: Mapping[str, Weight],
        part: str,
    ) -> None:
        self.config = config
        self.name = name  # the path of its module, if it has one
        self.topic = topic  # the job that it does here, which picks the wording
        self.inputs = inputs  # a symbol of the formula -> the node that made it
        self.axes = axes  # of its result
        self.weights = weights  # by their symbols in the formula
        self.part = part  # its box in the model's diagram
        self.site: Site | None = Site(name)
        self.holds: tuple[str, ...] = ()  # values that the model's variables keep until it has run
        self.stack = ""  # "encoder", "decoder" or "output"
        self.layer: int | None = None

    @property
    def formula(self) -> str:
        raise NotImplementedError

    @property
    def lines(self) -> Lines:
        """Only the branch that this model takes. What only a training step has needs none."""
        return ()

    @property
    def backward_formula(self) -> str:
        """The gradient of each input and weight, from that of the result. dX is ∂loss/∂X."""
        return ""

    @property
    def backward_lines(self) -> Lines:
        """They read what `lines` read, the result and its gradient.

        A symbol that the step writes over is its input, and that symbol's gradient is written over.
        """
        return ()

    @property
    def constants(self) -> Constants:
        return {}

    @property
    def code(self) -> str:
        return self.filled(self.lines)

    @property
    def backward_code(self) -> str:
        return self.filled(self.backward_lines)

    def filled(self, lines: Lines) -> str:
        return "\n".join(lines).format_map({k: literal(v) for k, v in self.constants.items()})

    @property
    def reads(self) -> tuple[str, ...]:
        """The symbols that its code is given, in order."""
        symbols = (*self.inputs, *self.weights)
        return (*symbols, "t") if self.reads_positions else symbols

    def compute(self, torch: ModuleType, *operands: Any) -> Any:
        given = dict(zip(map(variable, self.reads), operands, strict=True))
        return run(self.code, torch, given)[variable(self.symbol)]

    @property
    def flops(self) -> str:
        """Of its matrix products, as a formula."""
        return "0"

    @property
    def asides(self) -> Mapping[str, Mapping[str, Any]]:
        """The keys of the sentences that its settings add to its wording, and their facts."""
        return {}

    def placed(self, prefix: str, layer: int | None, outside: Mapping[str, str]) -> Self:
        """A copy under `prefix`, which reads INPUT, MEMORY and BIAS from the nodes named."""
        node = copy(self)
        node.name, node.layer = prefix + self.name, layer
        node.inputs = {key: outside.get(name, prefix + name) for key, name in self.inputs.items()}
        node.weights = {key: w._replace(name=prefix + w.name) for key, w in self.weights.items()}
        node.site = self.site and self.site._replace(module=prefix + self.site.module)
        return node

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


def in_brief(runs: Sequence[tuple[str, int]]) -> list[tuple[str, int]]:
    """Runs of like things, by kind and count, with the first and the last of each set apart."""
    return [
        (kind, n) for kind, count in runs for n in ([1, count - 2, 1] if count > 2 else [1] * count)
    ]
