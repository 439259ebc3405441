"""A name that a user gives -> where a hook finds that value in the model, and what its axes are."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from glassformer.config.workload import Workload
from glassformer.costing.formula import sizes_of
from glassformer.edits.departures import Departures, is_within
from glassformer.edits.watching import in_graph_order
from glassformer.errors import UserError
from glassformer.explanation.interventions.head_maps import stack_of
from glassformer.explanation.outline import depths_of, nodes_of, parents_of
from glassformer.graph.node import Node, Shape, Site
from glassformer.graph.writer import length_of
from glassformer.model import Transformer
from glassformer.phrases import Joined

_HEAD = re.compile(r"(?:(encoder|decoder|cross)\.)?(-?[0-9]{1,9})\.(-?[0-9]{1,9})")
_HEAD_AXES = ("H", "G", "Hs", "Hk", "Hv")


class Spot(NamedTuple):
    name: str  # of its step
    site: Site
    axes: Shape
    node: str | None = None  # whose value it is, unless it is that of an added module
    head_axis: int | None = None
    n_heads: int = 0
    n_experts: int = 0  # if its values are the numbers of experts

    @property
    def token_axes(self) -> list[int]:
        """Positions are chosen along the first: in a table of attention, the queries."""
        return [axis for axis, symbol in enumerate(self.axes) if symbol in ("S", "T")]

    def hook(self, model: nn.Module, change: Callable[[Tensor], Tensor]) -> RemovableHandle:
        """`change` gets the value with its axes in the graph's order, and returns the new one."""
        module, hook = model.get_submodule(self.site.module), Rewrite(self.site, change)
        if self.site.argument is None:
            return module.register_forward_hook(hook)
        # A step's value is what the next module is given, before any hook of the user's there.
        return module.register_forward_pre_hook(hook, prepend=True)


@dataclass(eq=False)
class Rewrite:
    """A forward hook, or for an argument a pre-hook. A copy of the model gets one of its own."""

    site: Site
    change: Callable[[Tensor], Tensor]

    def __call__(self, module: nn.Module, arguments: tuple[Any, ...], output: Any = None) -> Any:
        path, argument = self.site
        found = output if argument is None else arguments
        items, index = [*found] if isinstance(found, tuple | list) else [found], argument or 0
        if index < len(items) and isinstance(items[index], Tensor):
            items[index] = in_graph_order(path, self.change(in_graph_order(path, items[index])))
        return tuple(items) if isinstance(found, tuple | list) else items[0]


def is_head(name: str) -> bool:
    return bool(_HEAD.fullmatch(name))


def kinds_of_attention(model: Transformer) -> list[str]:
    """The main stack's comes first."""
    config = model.config
    return [config.main_stack, *(("cross", "encoder") if config.has_encoder else ())]


def core_path(kind: str, layer: int) -> str:
    """A core's result has each head's output, before the heads are merged."""
    sublayer = "cross" if kind == "cross" else "attention"
    return f"{stack_of(kind)}.blocks.{layer}.{sublayer}.core"


def core_paths(model: Transformer) -> dict[str, tuple[str, int]]:
    """Each core's kind and layer."""
    depths = depths_of(model)
    return {
        core_path(kind, layer): (kind, layer)
        for kind in kinds_of_attention(model)
        for layer in range(depths[stack_of(kind)])
    }


class Spots:
    def __init__(self, model: Transformer, changed: Departures) -> None:
        self.model, self.changed = model, changed
        self.nodes = {node.name: node for node in nodes_of(model)}
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.sizes = sizes_of(model.config, Workload(seq=1))

    def find(self, name: str) -> tuple[Spot, int | None]:
        """The head too, if the name is LAYER.HEAD."""
        if not (match := _HEAD.fullmatch(name)):
            return self.named(name), None
        kinds, layer = kinds_of_attention(self.model), int(match[2])
        if (kind := match[1] or kinds[0]) not in kinds:
            raise UserError(
                "This model has no {kind} attention. Name the head as {layer}.{head}.",
                kind=kind,
                layer=layer,
                head=match[3],
            )
        depth = depths_of(self.model)[stack_of(kind)]
        if not 0 <= layer < depth:
            raise UserError(
                "{name} names layer {layer}, but the layers run from 0 to {last}.",
                name=name,
                layer=layer,
                last=depth - 1,
            )
        return self.named(core_path(kind, layer)), int(match[3])

    def named(self, name: str) -> Spot:
        """A step, or a module, which stands for its result."""
        if name.endswith((".hook", ".output")):  # what the user's code made of a module's result
            name = name.rpartition(".")[0]
        if node := self.nodes.get(name):
            return self._of_node(node)
        inside = [x for x in self.nodes.values() if is_within(x.name, name)]
        if name and inside and not name.endswith((".router", ".blocks")):
            # The user's code may go on from the last node's value, so the outermost of it counts.
            own = {x.path for x in self.changed if x.kind in ("replaced", "patched", "hooked")}
            around = [x for x in parents_of(inside[-1].name) if x in own and is_within(x, name)]
            spot = self._of_node(inside[-1])
            return spot._replace(name=around[-1], site=Site(around[-1])) if around else spot
        if any(each.path == name and each.kind == "added" for each in self.changed):
            if split := self.nodes.get(name.removesuffix("_norm") + "_heads"):
                return self._of_node(split)._replace(name=name, site=Site(name), node=None)
            length = length_of(self.model.config, name.partition(".")[0])
            return Spot(name, Site(name), ("B", length, "C"))
        raise UserError(
            "{name!r} names no head and no step. A head is LAYER.HEAD, as in 0.1, with "
            "encoder. or cross. before it for those. The nearest steps are {nearest}.",
            name=name,
            nearest=Joined(", ", get_close_matches(name, self.nodes, cutoff=0)),
        )

    def _of_node(self, node: Node) -> Spot:
        if node.operation == "ids":
            raise UserError("To change {name}, give another text, or ids.", name=node.name)
        if node.site is None:
            raise UserError(
                "The model stops at the logits. Replace head, not {name}.", name=node.name
            )
        site, norm = node.site, node.name.removesuffix("_heads") + "_norm"
        if node.operation == "split" and norm in self.modules and norm not in self.nodes:
            site = Site(norm, 0)  # an edit has added it
        spot = Spot(node.name, site, node.axes, node.name)
        if node.operation == "choose":
            return spot._replace(n_experts=self.sizes["X"])
        for axis, symbol in enumerate(node.axes):
            if (count := symbol.partition("·")[0]) in _HEAD_AXES:
                return spot._replace(head_axis=axis, n_heads=self.sizes[count])
        return spot
