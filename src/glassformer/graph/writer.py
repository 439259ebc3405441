"""Writes down nodes one after another, as a forward pass would run them."""

from collections.abc import Mapping
from typing import TypeVar

from glassformer.config.model import ModelConfig
from glassformer.config.workload import AttentionKernel
from glassformer.graph.layers import NORMS, Dropout, Linear
from glassformer.graph.node import Node, Weight

AnyNode = TypeVar("AnyNode", bound=Node)

# A matrix is named after its module, as W_up is, unless it has a shorter name.
_SUBSCRIPTS = {"q": "Q", "k": "K", "v": "V", "out": "O", "logits": "router"}
_SUBSCRIPTS |= {"q_pack": "Cq", "kv_pack": "Ckv", "q_position": "Pq", "k_position": "Pk"}


def length_of(config: ModelConfig, stack: str) -> str:
    return "S" if stack == "encoder" and config.has_encoder else "T"


class Writer:
    """With a `training` kernel it writes a training step's pass, and otherwise the textbook's."""

    def __init__(self, config: ModelConfig, stack: str, training: AttentionKernel | None) -> None:
        self.config, self.stack, self.training = config, stack, training
        self.length = length_of(config, stack)
        self.part = ""
        self.nodes: dict[str, Node] = {}

    def add(
        self,
        kind: type[AnyNode],
        name: str,
        topic: str,
        inputs: Mapping[str, str],
        axes: str = "",
        weights: Mapping[str, Weight] | None = None,
    ) -> AnyNode:
        """`axes` come after B. Unset, they are the first input's, or else the stream's."""
        first = self.nodes.get(next(iter(inputs.values()), ""))
        named = first.axes if first and not axes else ("B", *(axes or f"{self.length} D").split())
        node = kind(self.config, name, topic, inputs, named, weights or {}, self.part)
        node.stack, self.nodes[name] = self.stack, node
        return node

    def linear(
        self,
        name: str,
        topic: str,
        symbol: str,
        inputs: Mapping[str, str],
        n_in: str,
        axes: str,
        bias: bool = False,
    ) -> str:
        n_out, module = axes.split()[-1], name.rpartition(".")[2]
        subscript = _SUBSCRIPTS.get(module, module)
        weights = {f"W_{subscript}": Weight(f"{name}.weight", (n_out, n_in))}
        if bias:
            weights[f"b_{subscript}"] = Weight(f"{name}.bias", (n_out,))
        self.add(Linear, name, topic, inputs, axes, weights).symbol = symbol
        return name

    def norm(
        self, name: str, topic: str, x: str, width: str = "D", eps: float | None = None
    ) -> str:
        weights = {"γ": Weight(f"{name}.weight", (width,))}
        if self.config.norm == "layernorm":
            weights["β"] = Weight(f"{name}.bias", (width,))
        node = self.add(NORMS[self.config.norm], name, topic, {"X": x}, weights=weights)
        node.eps, node.is_offset = eps or self.config.norm_eps, self.config.offset_gains
        return name

    def dropout(self, name: str, x: str, p: float) -> str:
        if not (self.training and p):
            return x
        self.add(Dropout, name, "dropout", {"X": x}).p = p
        return name
