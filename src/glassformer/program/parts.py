"""Nodes -> the lines of the functions and classes that they are in."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from glassformer.graph.code import variable
from glassformer.graph.experts import ChosenExperts
from glassformer.graph.layers import Norm
from glassformer.graph.node import Node
from glassformer.program import names
from glassformer.program.names import Constants

_NAME = re.compile(r"(?<![\w.{])[A-Za-z]\w*")  # a variable, and no attribute or slot
_POSITIONS = "t = torch.arange(ids.shape[1], device=ids.device)[None]"


@dataclass
class Line:
    text: str  # with "{name}" for each slot, and "{arguments}" for the settings of what it calls
    slots: Mapping[str, str] = field(default_factory=dict)
    calls: Sequence["Part"] = ()  # one, or one for each layer
    when: str = "option"  # what to call its condition, should only some uses have the line
    shape: str = ""
    remark: str = ""  # a key of the wording
    group: str = ""  # neighbours in one group share a line, if it has room


@dataclass(eq=False)
class Part:
    """One use of a class, or of a function, whose name is in lower case."""

    name: str
    arguments: list[str]
    init: list[Line] = field(default_factory=list)
    forward: list[Line] = field(default_factory=list)
    result: str = ""
    tensors: dict[str, str] = field(default_factory=dict)  # its paths -> the model's

    def hold(self, attribute: str, line: Line) -> None:
        """`line` makes the parts that it calls. `attribute` has "{}" for an index, in a list."""
        self.init.append(line)
        for index, part in enumerate(line.calls):
            path = attribute.format(index)
            self.tensors |= {f"{path}.{own}": name for own, name in part.tensors.items()}

    def module(self, attribute: str, part: "Part", when: str = "option") -> str:
        text, group = f"self.{attribute} = {part.name}({{arguments}})", attribute.split("_")[0]
        self.hold(attribute, Line(text, calls=[part], when=when, group=group))
        return f"self.{attribute}"


class PartWriter:
    """Adds nodes to one part. `given` says which variable holds each value from outside."""

    def __init__(
        self, name: str, prefix: str, given: Mapping[str, str], constants: Constants
    ) -> None:
        self.part = Part(name, list(dict.fromkeys(given.values())))
        self.prefix, self.variables, self.constants = prefix, dict(given), constants

    def write(self, nodes: Iterable[Node]) -> Part:
        for node in nodes:
            self.add(node)
        return self.part

    def add(self, node: Node, reads: str = "") -> None:
        """`reads` is the variable that it is given, where the graph's inputs do not say."""
        inputs = {variable(key): reads or self.variables[x] for key, x in node.inputs.items()}
        self.variables[node.name] = self.part.result = result = names.result_of(node, inputs)
        listed = ", ".join(inputs.values()) or reads
        if name := names.class_of(node):
            call = Line(f"{result} = {self.module(node, name)}({listed})", group=name)
        elif name := names.function_of(node):
            text = f"{result} = {name}({listed}, {{arguments}})"
            call = Line(text, calls=[self._alone(name, node)], group=name)
        else:
            self._inline(node, inputs, result)
            return
        call.when = names.condition_of(node)
        self.part.forward.append(call)
        self._annotate(node)

    def module(self, node: Node, name: str) -> str:
        part = self._alone(name, node)
        return self.part.module(self.attribute(node.name), part, names.condition_of(node))

    def attribute(self, path: str) -> str:
        return path.removeprefix(self.prefix).replace("_residual", "").replace(".", "_")

    def _annotate(self, node: Node) -> None:
        line = self.part.forward[-1]
        if node.operation != "mask":  # each of its lines has a remark, and none changes the shape
            name = type(node).__name__ if node.operation == "activation" else node.topic
            line.shape, line.remark = self.constants.shape(node), f"steps.{name}"

    def _alone(self, name: str, node: Node) -> Part:
        """A node as a function or class of its own."""
        symbols = ["X"] if len(node.inputs) == 1 else [*map(names.plain, node.inputs)]
        writer = PartWriter(name, node.name, {x: x for x in symbols or ["ids"]}, self.constants)
        writer.part.result = result = (
            "X" if node.symbol in node.inputs else names.plain(node.symbol)
        )
        writer._inline(node, dict(zip(map(variable, node.inputs), symbols, strict=True)), result)
        writer.part.forward[-1].shape = writer.part.forward[-1].remark = ""
        return writer.part

    def _inline(self, node: Node, inputs: Mapping[str, str], result: str) -> None:
        forward, slots = self.part.forward, self.constants.slots(node)
        renamed = {**names.WORDS, variable(node.symbol): result, **inputs, **self._weights(node)}
        if node.reads_positions and all(line.text != _POSITIONS for line in forward):
            forward.append(Line(_POSITIONS, remark="variables.t"))
        for line in node.lines:
            text = _NAME.sub(lambda found: renamed.get(found[0], found[0]), line)
            text = text.replace("{E}", "{head_width}")
            used = {name: value for name, value in slots.items() if f"{{{name}}}" in text}
            remark = f"variables.{node.operation}_{line.split()[0].rstrip(',')}"
            when = names.condition_of(node, line)
            if "masked_fill" in line or when == "P":
                remark = f"variables.{when}"
            forward.append(Line(text, used, when=when, remark=remark))
        self._annotate(node)

    def _weights(self, node: Node) -> dict[str, str]:
        """Make a node's weights, and give their attributes by their variables."""
        if isinstance(node, ChosenExperts):
            return {"FFN": self._experts(node)}
        own, made, slots, remark = {}, [], dict[str, str](), ""
        for symbol, weight in node.weights.items():
            name, is_alone = variable(symbol), node.name == self.prefix
            if "_" not in symbol and not is_alone:
                name += "_" + node.name.rpartition(".")[2]
            own[variable(symbol)] = f"self.{name}"
            if symbol == "W_head" and not weight.is_counted:
                made.append(names.embedding_table(node.config))
                remark = "variables.tied"
                continue
            shape, more = self.constants.dimensions(weight.shape, is_alone)
            is_fixed = not weight.is_counted and node.operation != "lookup"  # which is shared
            if symbol == "γ" and isinstance(node, Norm) and not node.is_offset:
                made.append(f"nn.Parameter(torch.ones({shape}))")
            else:
                made.append(f"{'fixed' if is_fixed else 'weight'}({shape})")
            self.part.tensors[name], slots = weight.name, slots | more
        if own:
            text = f"{', '.join(own.values())} = {', '.join(made)}"
            self.part.init.append(Line(text, slots, remark=remark))
        return own

    def _experts(self, node: ChosenExperts) -> str:
        one = feed_forward(node.network, "expert.", self.constants)
        text = "self.FFN = nn.ModuleList(FeedForward({arguments}) for _ in range({count}))"
        self.part.init.append(Line(text, {"count": self.constants.size("X")}, [one]))
        for index in range(node.mixture.count):
            for own, key in one.tensors.items():
                self.part.tensors[f"FFN.{index}.{own}"] = node.weights[key].name.format(index)
        return "self.FFN"


def feed_forward(nodes: Sequence[Node], prefix: str, constants: Constants) -> Part:
    return PartWriter("FeedForward", prefix, {nodes[0].inputs["X"]: "X"}, constants).write(nodes)
