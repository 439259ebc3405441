"""The nodes of the graph that hold weights or multiply matrices, as the formulas count them."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Literal, NamedTuple

from glassformer.config.adapters import is_target
from glassformer.config.model import ModelConfig
from glassformer.config.workload import Workload
from glassformer.costing.job import Job
from glassformer.costing.walk.idioms import Idiom
from glassformer.graph.experts import ChosenExperts
from glassformer.graph.layers import Linear
from glassformer.graph.node import Node, Shape
from glassformer.graph.wiring import (
    Layer,
    StackName,
    bias_nodes,
    block_nodes,
    entry_nodes,
    exit_nodes,
    head_nodes,
)

Component = Literal[
    "embedding", "attention", "scores", "ffn", "experts", "norm", "head", "adapters"
]
# By a node's operation, or else by its topic, or else by its box in the diagram.
_COMPONENTS: dict[str, Component] = {
    "norm": "norm",
    "scores": "scores",
    "mix": "scores",
    "recur": "scores",
    "embedding": "embedding",
    "attention": "attention",
    "cross": "attention",
    "ffn": "ffn",
    "head": "head",
}


class Part(NamedTuple):
    path: str
    component: Component
    shapes: tuple[Shape, ...] = ()  # of the parameters that it owns; a matrix is (out, in)
    flops: str = "0"
    rows: str | None = None  # how many vectors it reads, if it is a layer that LoRA adapts
    is_hidden: bool = False  # a linear layer that is not the head, a router or a thin gate

    @property
    def parameters(self) -> str:
        return " + ".join("·".join(shape) for shape in self.shapes) or "0"


def part_of(node: Node) -> Part:
    key = next(key for key in (node.operation, node.topic, node.part) if key in _COMPONENTS)
    shapes = tuple(weight.shape for weight in node.weights.values() if weight.is_counted)
    rows = node.rows if isinstance(node, Linear) and node.topic != "router" else None
    is_hidden = bool(rows) and node.topic not in ("logits", "write", "forget")
    return Part(node.name, _COMPONENTS[key], shapes, node.flops, rows, is_hidden)


def _parts_of(nodes: Iterable[Node]) -> list[Part]:
    parts = []
    for node in nodes:
        if isinstance(node, ChosenExperts):
            parts += [_of_experts(node, each) for each in node.network if each.weights]
        elif node.weights or node.flops != "0":
            parts.append(part_of(node))
    return parts


def _of_experts(chosen: ChosenExperts, linear: Node) -> Part:
    """The same layer of all X experts, of which each token meets K."""
    shapes = tuple(("X", *weight.shape) for weight in linear.weights.values())
    path = f"{chosen.name}.{linear.name.rpartition('.')[2]}"
    return Part(path, "experts", shapes, linear.flops.replace("·T", "·T·K"), is_hidden=True)


def entry_parts(
    config: ModelConfig, stack: StackName, unused_embedding: bool = False
) -> list[Part]:
    """What comes before a stack's blocks."""
    parts = _parts_of([*entry_nodes(config, stack), *bias_nodes(config, stack)])
    parts.sort(key=lambda part: part.path.endswith(".widen"))  # transformers' tables are neighbours
    if unused_embedding and stack == "decoder":
        parts.insert(1, parts[0]._replace(path="unused_embedding"))
    return parts


def exit_parts(config: ModelConfig, stack: StackName) -> list[Part]:
    """What follows a stack's blocks."""
    head = head_nodes(config) if stack == config.main_stack else ()
    return _parts_of([*exit_nodes(config, stack), *head])


@lru_cache(maxsize=64)
def block_parts(config: ModelConfig, layer: Layer, idiom: Idiom | None = None) -> tuple[Part, ...]:
    """One block's parts, with paths that start inside the block.

    With an `idiom`, the layers that the family's own code holds as one matrix are one part.
    """
    parts = _parts_of(block_nodes(layer))
    if idiom and idiom.fused_qkv:
        parts = _fused(parts, "attention", ("q", "k", "v"), "qkv", "Dqkv")
    if idiom and idiom.fused_gate:
        parts = _fused(parts, "ffn", ("gate", "up"), "gate_up", "2·F")
    if idiom and idiom.fused_experts:
        parts = _fused(parts, "ffn.experts", ("gate", "up"), "gate_up", "2·Fx")
    if idiom and idiom.fused_experts and config.latent:
        parts = _fused(parts, "attention", ("q", "q_position"), "q", "H·E")
        parts = _fused(parts, "attention", ("kv_pack", "k_position"), "kv_pack", "Ca")
        parts = _fused(parts, "attention", ("k", "v"), "kv", "H·Ekv")
    return tuple(parts)


def parts_of_block(job: Job, layer: Layer) -> dict[str, Part]:
    """By path, with the stack's fused layers and any adapters, in the order of its parameters."""
    parts = list(block_parts(job.config, layer, job.idiom))
    parts = [each for part in parts for each in (part, adapter_of(part, job.workload)) if each]
    if job.idiom.fused_gate:
        parts.sort(key=lambda part: not part.path.startswith("attention.out"))
    if job.stack == "transformers" and job.config.norm == "rmsnorm":
        last = "_residual." if job.config.latent else "norm"
        parts.sort(key=lambda part: last in part.path)
    return {part.path: part for part in parts}


def _fused(parts: list[Part], owner: str, names: Shape, name: str, n_out: str) -> list[Part]:
    first, *rest = (f"{owner}.{each}" for each in names)

    def whole(part: Part) -> Part:
        *experts, own_out, _ = part.shapes[0]
        shapes = tuple((*experts, n_out, *shape[len(experts) + 1 :]) for shape in part.shapes)
        flops = part.flops.removesuffix(own_out) + n_out
        return part._replace(path=f"{owner}.{name}", shapes=shapes, flops=flops)

    return [whole(part) if part.path == first else part for part in parts if part.path not in rest]


def layers_in(part: Part) -> list[str]:
    """The paths of our own linear layers that a part stands for, if LoRA can adapt it."""
    owner, _, name = part.path.rpartition(".")
    names = {"qkv": "q k v", "kv": "k v", "gate_up": "gate up"}.get(name, name).split()
    return [f"{owner}.{each}" for each in names] if part.rows else []


def adapter_of(part: Part, workload: Workload) -> Part | None:
    """LoRA's two thin matrices beside one of a block's linear layers."""
    if not (
        workload.lora_rank and any(is_target(x, workload.lora_targets) for x in layers_in(part))
    ):
        return None
    n_out, n_in = part.shapes[0]
    flops = f"2·{part.rows}·{n_in}·R + 2·{part.rows}·R·{n_out}"
    return Part(f"{part.path}.lora", "adapters", (("R", n_in), (n_out, "R")), flops, is_hidden=True)
