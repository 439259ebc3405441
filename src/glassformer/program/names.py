"""What the program calls its variables, functions, conditions and constants."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from glassformer.config.model import ModelConfig
from glassformer.config.workload import Workload
from glassformer.costing.formula import sizes_of
from glassformer.graph.code import Constant, literal, variable
from glassformer.graph.experts import ChosenExperts
from glassformer.graph.layers import Norm
from glassformer.graph.node import Node, Shape

# Over a whole function, a word reads better than these letters.
WORDS = {"R": "scores", "O": "heads", "Z": "logits", "e": "chosen", "w": "shares"}
# By topic, the results whose symbols would hide a value that is still needed.
_RESULTS = {
    "gate": "gate",
    "gated": "hidden",
    "merged": "heads",
    "attention_gate": "gate",
    "experts": "outputs",
    "q_pack": "C_Q",
    "q_position": "P_Q",
    "k_position": "P_K",
    "write": "beta",
}
_FUNCTIONS = {
    "Split": "split_heads",
    "Rotate": "rotate",
    "JoinPosition": "join_position",
    "UnitLength": "unit_length",
    "DeltaRule": "delta_rule",
}
# What a block is told, where the layers differ in a sublayer's class.
CHOICES = {
    "Attention": "softmax",
    "LatentAttention": "latent",
    "LinearAttention": "linear",
    "FeedForward": "dense",
    "MixtureOfExperts": "experts",
}

# The cost formulas' X, K, V and P are values here.
_SIZES = {"X": "Nx", "K": "Nk", "V": "Nv", "Vs": "Nv_source", "P": "Np"}
_SIZE_OF_CONSTANT = {"active": "K", "taps": "Wc"}
# The sizes that may differ between two uses of a class, and the name of that setting.
_SLOTS = {"H": "n_heads", "Hs": "n_heads", "E": "head_width", "Es": "head_width"}
_SLOTS |= {"V": "n_tokens", "Vs": "n_tokens"} | dict.fromkeys(("F", "Fs", "Fx", "Xs·Fx"), "width")


def plain(symbol: str) -> str:
    return WORDS.get(symbol, variable(symbol))


def passed(argument: str) -> str:
    """The bias P goes by name, since there may be no M before it."""
    return "P=P" if argument == "P" else argument


def result_of(node: Node, inputs: Mapping[str, str]) -> str:
    """A result with no symbol of its own takes the place of its first input."""
    if node.topic in _RESULTS:
        return _RESULTS[node.topic]
    is_in_place = node.symbol == "Y" or node.symbol in node.inputs
    return next(iter(inputs.values())) if is_in_place else plain(node.symbol)


def embedding_table(config: ModelConfig) -> str:
    return "self.decoder_embedding.W_tokens" if config.has_encoder else "self.W_tokens"


def function_of(node: Node) -> str | None:
    """For the steps that are long, or are taken more than once. The others stand in line."""
    return _FUNCTIONS.get(type(node).__name__)


def class_of(node: Node) -> str | None:
    if isinstance(node, Norm):
        return type(node).__name__ if node.is_offset == node.config.offset_gains else "HeadNorm"
    return type(node).__name__ if node.operation in ("convolve", "distance_bias") else None


def condition_of(node: Node, line: str = "") -> str:
    """A name for whatever sets apart the uses that have this node, or this line of it."""
    if node.operation == "mask":
        return "window" if "{window}" in line else "P" if " P" in line else "causal"
    if node.operation == "rotate" and line:
        return "slowed" if node.config.rope_scaling else "usual"
    if node.operation == "scores":
        return "scaled" if "{scale}" in line else "unscaled"
    if node.operation == "distance_bias":
        return f"in_{node.stack}"
    is_rope = node.topic in ("rotate", "position_heads", "joined")
    return "cross" if ".cross_" in node.name else "rotary" if is_rope else "option"


class Constants:
    """Spells sizes by their symbols, and other numbers by name where the model has only one."""

    def __init__(self, config: ModelConfig, nodes: Sequence[Node]) -> None:
        self.config, self.sizes = config, sizes_of(config, Workload(seq=1))
        fixed = self.sizes.keys() - {"B", "T", "S", *_SIZES.values()}
        self.values = {_SIZES.get(symbol, symbol): literal(self.sizes[symbol]) for symbol in fixed}
        self.found: dict[str, set[Constant]] = defaultdict(set)
        for node in nodes:
            for each in node.network if isinstance(node, ChosenExperts) else (node,):
                for name, value in _used_constants(each).items():
                    self.found[name].add(value)

    def named(self, name: str, value: Constant) -> str:
        self.values[name] = literal(value)
        return name

    def size(self, axis: str) -> str:
        """Such as "H * E"."""
        return " * ".join(_SIZES.get(x, x) for x in self._factors(axis))

    def shape(self, node: Node) -> str:
        return f"({', '.join(map(self.size, node.axes))})".replace(" * ", "·")

    def dimensions(self, shape: Shape, is_alone: bool) -> tuple[str, dict[str, str]]:
        """A weight's shape with a slot for each size that may vary, and those slots.

        A node that is a class alone, as a norm is, may come in any width.
        """
        if is_alone and shape[0] != "Nb":
            rest = "".join(f", {self.size(axis)}" for axis in shape[1:])
            return "{width}" + rest, {"width": self.size(shape[0])}
        slots: dict[str, str] = {}

        def spelled(axis: str) -> str:
            if axis in _SLOTS:
                slots[_SLOTS[axis]] = self.size(axis)
                return f"{{{_SLOTS[axis]}}}"
            factors = self._factors(axis)
            return self.size(axis) if factors == [axis] else " * ".join(map(spelled, factors))

        return ", ".join(map(spelled, shape)), slots

    def slots(self, node: Node) -> dict[str, str]:
        slots = {}
        for name, value in _used_constants(node).items():
            symbol = _width_of(node) if name == "E" else _SIZE_OF_CONSTANT.get(name, name)
            if name == "group":
                slots[name] = f"{self.size('H')} // {self.size('G')}"
            elif symbol in self.sizes:
                slots["head_width" if name == "E" else name] = self.size(symbol)
            else:
                is_alone = len(self.found[name]) == 1
                slots[name] = self.named(name.upper(), value) if is_alone else literal(value)
        return slots

    def _factors(self, axis: str) -> list[str]:
        is_grouped = self.config.kv_heads < self.config.n_heads
        return ["H" if x == "G" and not is_grouped else x for x in axis.split("·")]


def _used_constants(node: Node) -> dict[str, Constant]:
    text = "".join(node.lines)
    return {name: value for name, value in node.constants.items() if f"{{{name}}}" in text}


def _width_of(node: Node) -> str:
    """The symbol for the width of a head, which in an encoder or a latent head is not E."""
    return node.heads.width if hasattr(node, "heads") else node.axes[-1]
