"""Go through the recorded calls in order, and write down each step with its real inputs.

The graph says what a module should be given, and the recording what it was. Where the two differ,
something of the user's lies between them, and that gets a step of its own.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from glassformer.config.model import ModelConfig
from glassformer.edits.departures import is_within
from glassformer.edits.watching import in_graph_order
from glassformer.explanation.checks.marking import Fit
from glassformer.explanation.outline import Outline, parents_of
from glassformer.explanation.recording import ModuleCall, Seen, StepCost, weights_in
from glassformer.explanation.records import Step, StepOrigin
from glassformer.explanation.tape import as_float
from glassformer.explanation.variants import asides_of, part_of, variant_of
from glassformer.graph.node import Node, Shape
from glassformer.graph.writer import length_of

_LAYER = re.compile(r"(?:en|de)coder\.blocks\.(\d+)")
# An encoder's own sizes are given beside the letters anyway. X, K and V also name values.
_PLAIN_LETTERS = {"Hs": "H", "Es": "E", "Fs": "F", "X": "Nx", "K": "Nk", "V": "Nv"}


@dataclass
class Captured:
    step: Step  # without its costs
    value: Tensor
    spent: StepCost  # by the pass, up to here
    call: ModuleCall | None = None  # of the module whose result it is
    owner: str | None = None  # the path of a closed module, if it is a value from inside that
    reads: Mapping[str, str] = field(default_factory=dict)  # a node -> the step in its place
    fit: Fit | None = None  # of a user's module to its formulas, once the check has found one


def capture(outline: Outline, ids: Mapping[str, Tensor]) -> dict[str, Captured]:
    """By the steps' names. `ids` are by stack."""
    walk, (root,) = _Walk(outline, ids), outline.calls[""]
    walk.visit(root, caller="")
    last = outline.nodes["probabilities"]
    logits = walk.steps[walk.current[last.inputs["Z"]]].value
    walk.add_node(last, logits.softmax(dim=-1), root.output.spent)
    return walk.steps


class _Walk:
    def __init__(self, outline: Outline, ids: Mapping[str, Tensor]) -> None:
        self.outline, self.ids = outline, ids
        self.steps: dict[str, Captured] = {}
        self.current: dict[str, str] = {}  # a node -> the step that its readers get just now
        # The nodes that are found at a module not their own.
        self.read_at: dict[str, list[Node]] = defaultdict(list)
        for node in outline.inside[""]:
            if node.site and node.site.module != node.name and not outline.is_covered(node.name):
                self.read_at[node.site.module].append(node)

    def visit(self, call: ModuleCall, caller: str) -> None:
        outline, path = self.outline, call.path
        for node in self.read_at.pop(path, ()):
            if (value := outline.value_of(node)) is not None:
                self.add_node(node, value, call.given.spent)
        if path not in outline.inside:
            self._visit_added(call, caller)
            return
        result, outside = outline.inside[path][-1], self._bind_arguments(call, caller)
        if path in outline.closed:
            self._visit_closed(call, result)
        else:
            for child in call.children:
                self.visit(child, path)
            if result.name != path:
                self._follow_output(call, result)
            elif (value := outline.value_of(result)) is not None:
                self.add_node(result, value, call.output.spent, call)
        self.current |= outside

    def add_node(
        self, node: Node, value: Tensor, spent: StepCost, call: ModuleCall | None = None
    ) -> None:
        reads = self._sources(node.inputs.values())
        step = Step(
            node.name,
            node.operation,
            node.topic,
            node.formula,
            plainest(node.axes, self.outline.config),
            {symbol: reads[name] for symbol, name in node.inputs.items() if name in reads},
            {symbol: weight.name for symbol, weight in node.weights.items()},
            asides_of(node, self.outline.config),
            node.stack,
            node.layer,
            part_of(node),
            variant_of(node),
        )
        self.current[node.name] = self._add(Captured(step, value, spent, call, reads=reads))

    def _bind_arguments(self, call: ModuleCall, caller: str) -> dict[str, str]:
        """Inside a module, its nodes read its real arguments. Returns what they read outside."""
        outline, path, outside = self.outline, call.path, {}
        if outline.is_tap(path) or not path:
            return {}
        given, received = _tensors(path, call.given), _tensors(path, call.received)
        for name in outline.reads(path):
            if outline.nodes[name].operation == "distance_bias":  # it travels inside the mask
                continue
            axes = outline.nodes[name].axes
            before, after = (_take(found, outline.shape(axes)) for found in (given, received))
            if (step := self._source(name)) is None:
                continue
            outside[name] = step
            if before is not None and not self._holds(step, before):
                step = self._find(before) or self._add_input(call, caller, before, axes, step)
            if after is not None and not self._holds(step, after):
                hook = self._own_step(f"{path}.pre_hook", path, "pre_hook", axes, {"X": step})
                step = self._add(Captured(hook, after, call.received.spent))
            if step == outside[name]:
                del outside[name]
            else:
                self.current[name] = step
        return outside

    def _add_input(
        self, call: ModuleCall, caller: str, value: Tensor, axes: Shape, source: str
    ) -> str:
        owner = caller if caller in self.outline.closed else None
        origin: StepOrigin = "code" if owner is None else "handed"
        step = self._own_step(f"{call.path}.input", call.path, origin, axes, {"X": source}, caller)
        return self._add(Captured(step, value, call.given.spent, owner=owner))

    def _follow_output(self, call: ModuleCall, result: Node) -> None:
        """An open module's code, and then its hooks, may go on from where its last node ends."""
        path, step = call.path, self._source(result.name)
        stages: dict[StepOrigin, Seen] = {"code": call.returned or call.output, "hook": call.output}
        for origin, seen in stages.items():
            value = self.outline.shaped_like(result, path, seen.value)
            if value is None or (step and self._holds(step, value)):
                continue
            if origin == "code" and (earlier := self._find(value)):
                step = earlier
                continue
            name = f"{path}.{'output' if origin == 'code' else 'hook'}".lstrip(".")
            name = "head" if not path and "head" not in self.steps else name
            own = self._own_step(name, path, origin, result.axes, {"X": step} if step else {})
            step = self._add(Captured(own, value, seen.spent))
        if step:
            self.current[result.name] = step

    def _visit_closed(self, call: ModuleCall, result: Node) -> None:
        outline, path = self.outline, call.path
        self._visit_sublayers(call, path)
        symbols = outline.reads(path)
        reads, inputs = self._sources(symbols), dict[str, str]()
        for name, source in reads.items():
            symbol = symbols[name]
            inputs[f"{symbol}′" if symbol in inputs else symbol] = source
        node, weights = outline.nodes.get(f"{path}.weights"), weights_in(call.output.value)
        if node and weights is not None and weights.shape == outline.shape(node.axes):
            step = self._own_step(node.name, path, "weights", node.axes, inputs)
            step = replace(step, operation=node.operation, topic=node.topic)
            self._add(Captured(step, weights, call.output.spent, owner=path))
        is_replaced = any(x.path == path and x.kind == "replaced" for x in outline.changed)
        origin: StepOrigin = "replaced" if is_replaced else "whole"
        step = self._own_step(path or "head", path, origin, result.axes, inputs)
        if len(nodes := outline.inside[path]) <= 4:
            formulas = ";  ".join(node.formula.replace("\n", ";  ") for node in nodes)
            step = replace(step, asides={"textbook": {"textbook": formulas}})
        value = outline.shaped_like(result, path, call.output.value)
        assert value is not None
        captured = Captured(step, value, call.output.spent, call, reads=reads)
        self.current[result.name] = self._add(captured)

    def _visit_sublayers(self, call: ModuleCall, closed: str) -> None:
        """A residual connection calls a sublayer that is no part of it, and keeps its own steps."""
        for child in call.children:
            if is_within(child.path, closed):
                self._visit_sublayers(child, closed)
            else:
                self.visit(child, closed)

    def _visit_added(self, call: ModuleCall, caller: str) -> None:
        """A module that no node describes is a step, unless it does nothing, as dropout does."""
        path, given = call.path, _tensors(call.path, call.given)
        if not isinstance(value := call.output.value, Tensor) or self.outline.is_covered(path):
            return
        value = in_graph_order(path, value)
        is_idle = any(_are_equal(x, value) for x in given) and not list(call.module.parameters())
        sources = [source for x in given if (source := self._find(x))]
        alike = [source for source in sources if self.steps[source].value.shape == value.shape]
        axes = self.steps[alike[0]].step.axes if alike else self._axes_of(path, value)
        if is_idle or axes is None:
            return
        step = self._own_step(path, path, "added", axes, dict(zip("XUVW", sources, strict=False)))
        name = self._add(Captured(step, value, call.output.spent, call))
        if alike and not self.outline.runs_own_code(caller):  # stock code goes on with its result
            self.current |= {node: name for node, old in self.current.items() if old == alike[0]}

    def _axes_of(self, path: str, value: Tensor) -> Shape | None:
        """One vector for each token, of the model's width or any other, or it cannot be drawn."""
        rows = ("B", length_of(self.outline.config, path.partition(".")[0]))
        if value.shape[:-1] != self.outline.shape(rows):
            return None
        return (*rows, "D" if value.shape[-1] == self.outline.config.d_model else "C")

    def _own_step(
        self,
        name: str,
        path: str,
        origin: StepOrigin,
        axes: Shape,
        inputs: Mapping[str, str],
        author: str | None = None,
    ) -> Step:
        """A step of the user's, at the module `path`. Its code is that of the module `author`."""
        outline, stack, layer = self.outline, path.partition(".")[0], _LAYER.match(path)
        module = type(outline.calls[path if author is None else author][0].module).__name__
        function = "hook" if origin in ("hook", "pre_hook") else module
        around = next(each for each in (path, *parents_of(path)) if each in outline.inside)
        nodes = outline.inside[around]
        if len({node.part for node in nodes}) == 1:
            part = part_of(nodes[-1])
        elif origin in ("replaced", "whole") and layer:
            part = "block" if layer[0] == path else "residual"
        else:
            part = "own"
        return Step(
            name,
            "own",
            origin,
            f"{'A' if origin == 'weights' else 'Y'} = {function}({', '.join(inputs)})",
            plainest(axes, outline.config),
            inputs,
            {},
            {},
            stack if stack in self.ids else "output",
            int(layer[1]) if layer else None,
            part,
            origin=origin,
            module=module,
        )

    def _add(self, captured: Captured) -> str:
        name = captured.step.name
        while name in self.steps:
            name += "′"
        if captured.value.is_floating_point():
            captured.value = as_float(captured.value)
        captured.step = replace(captured.step, name=name, shape=tuple(captured.value.shape))
        self.steps[name] = captured
        return name

    def _sources(self, nodes: Iterable[str]) -> dict[str, str]:
        return {name: step for name in nodes if (step := self._source(name))}

    def _source(self, name: str) -> str | None:
        """The step that stands for a node. One that is no step passes its first input on."""
        while name not in self.current:
            node = self.outline.nodes[name]
            if node.operation == "ids":
                self.add_node(node, self.ids[node.stack], StepCost())
            elif node.inputs:
                name = next(iter(node.inputs.values()))
            else:
                return None
        return self.current[name]

    def _holds(self, step: str, value: Tensor) -> bool:
        return _are_equal(self.steps[step].value, value)

    def _find(self, value: Tensor) -> str | None:
        return next((name for name in reversed(self.steps) if self._holds(name, value)), None)


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return a is b or (a.shape == b.shape and torch.equal(a, b.to(a.dtype)))


def _tensors(path: str, arguments: Seen) -> list[Tensor]:
    args, kwargs = arguments.value
    return [in_graph_order(path, x) for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]


def _take(tensors: list[Tensor], shape: tuple[int, ...]) -> Tensor | None:
    """Remove the first of this shape."""
    index = next((i for i, tensor in enumerate(tensors) if tensor.shape == shape), None)
    return None if index is None else tensors.pop(index)


def plainest(axes: Shape, config: ModelConfig) -> Shape:
    """A learner meets G only where heads are shared, and H·E only where it is not D."""
    axes = tuple("·".join(_PLAIN_LETTERS.get(x, x) for x in axis.split("·")) for axis in axes)
    if config.kv_heads == config.n_heads:
        axes = tuple(axis.replace("G", "H") for axis in axes)
    fills_width = config.n_heads * config.d_head == config.d_model
    return tuple("D" if axis == "H·E" and fills_width else axis for axis in axes)
