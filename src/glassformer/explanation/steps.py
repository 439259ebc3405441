"""The graph's nodes as the steps of a lesson, each with its shape and its costs."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from glassformer.config.model import ModelConfig
from glassformer.config.workload import Workload
from glassformer.costing.inventory import inventory
from glassformer.costing.job import Job
from glassformer.costing.timeline import timeline_of
from glassformer.explanation.records import Step
from glassformer.graph.node import Node


def steps_of(
    config: ModelConfig, workload: Workload, nodes: Sequence[Node], values: Mapping[str, Tensor]
) -> list[Step]:
    entries = inventory(config, workload)
    saved = timeline_of(Job(config, workload)).saved_by_module()
    return [
        Step(
            node.name,
            node.operation,
            node.topic,
            node.formula,
            tuple(_plainest(axis, config) for axis in node.axes),
            node.inputs,
            {symbol: weight.name for symbol, weight in node.weights.items()},
            node.asides,
            node.stack,
            node.layer,
            node.part,
            shape=tuple(values[node.name].shape),
            parameters=entries[node.name].parameters if node.name in entries else 0,
            flops=entries[node.name].flops if node.name in entries else 0,
            saved_bytes=saved.get(node.name, 0),
        )
        for node in nodes
    ]


def _plainest(axis: str, config: ModelConfig) -> str:
    """A learner meets G only where heads are shared, and H·E only where it is not D."""
    if config.kv_heads == config.n_heads:
        axis = axis.replace("G", "H")
    return "D" if axis == "H·E" and config.n_heads * config.d_head == config.d_model else axis
