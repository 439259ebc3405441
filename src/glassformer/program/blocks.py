"""A block, and the classes of its sublayers."""

import re
from collections.abc import Sequence
from itertools import groupby

from glassformer.graph.node import Node
from glassformer.program import names
from glassformer.program.names import Constants
from glassformer.program.parts import Line, Part, PartWriter, feed_forward


def block(nodes: Sequence[Node], prefix: str, constants: Constants) -> Part:
    """One line for each sublayer, with its norms and its sum."""
    stream = nodes[0].inputs["X"]
    writer = PartWriter("Block", prefix, {stream: "X"}, constants)
    part, values = writer.part, writer.variables
    for sublayer, group in groupby(nodes, lambda x: re.split("[._]", x.name[len(prefix) :])[0]):
        when = "cross" if sublayer == "cross" else ""
        for is_inside, run in groupby(group, lambda node: node.part not in ("norm", "add")):
            steps = list(run)
            if is_inside:
                values[steps[-1].name] = _sublayer(writer, sublayer, steps, when)
            for node in () if is_inside else steps:
                read = [values[name] for name in node.inputs.values()]
                if name := names.class_of(node):
                    values[node.name] = f"{writer.module(node, name)}({read[0]})"
                else:
                    values[node.name] = " + ".join(read)
        last = steps[-1]
        part.result = "Y" if last.config.parallel else "X"  # the network has yet to read X
        text = f"{part.result} = {values[last.name]}"
        part.forward.append(Line(text, when="M", remark=f"variables.{sublayer}"))
        values[last.name] = part.result
    return part


def _sublayer(block: PartWriter, name: str, nodes: Sequence[Node], when: str) -> str:
    """Its call."""
    write = _attention if name != "ffn" else _mixture if nodes[0].config.experts else feed_forward
    part = write(nodes, f"{block.prefix}{name}.", block.constants)
    others = part.arguments[1:]
    block.part.arguments += others
    arguments = [block.variables[nodes[0].inputs["X"]], *map(names.passed, others)]
    module = block.part.module(name, part, when or names.CHOICES[part.name])
    return f"{module}({', '.join(arguments)})"


def _mixture(nodes: Sequence[Node], prefix: str, constants: Constants) -> Part:
    writer = PartWriter("MixtureOfExperts", prefix, {nodes[0].inputs["X"]: "X"}, constants)
    for is_shared, group in groupby(nodes, lambda node: node.name.startswith(f"{prefix}shared.")):
        if not is_shared:
            writer.write(group)
            continue
        network = list(group)
        module = writer.part.module("shared", feed_forward(network, f"{prefix}shared.", constants))
        writer.variables[network[-1].name] = f"{module}(X)"
    return writer.part


def _attention(nodes: Sequence[Node], prefix: str, constants: Constants) -> Part:
    config, inside = nodes[0].config, {node.name for node in nodes}
    given = {x: key for node in nodes for key, x in node.inputs.items() if x not in inside}
    name = "Attention"
    if "M" not in given.values() and (config.linear_attention or config.latent):
        name = "LinearAttention" if config.linear_attention else "LatentAttention"
    writer = PartWriter(name, prefix, given, constants)
    is_shared = name == "Attention" and config.has_encoder  # by self-attention and cross-attention
    if is_shared:
        writer.part.forward.append(Line("M = X if M is None else M", remark="variables.M"))
    for node in nodes if name == "LatentAttention" else _like_with_like(nodes):
        writer.add(node, "M" if is_shared and node.topic in ("key", "value") else "")
    return writer.part


def _like_with_like(nodes: Sequence[Node]) -> list[Node]:
    """Before the core, Q, K and V take each step side by side."""
    n = next(i for i, x in enumerate(nodes) if x.operation in ("sinks", "scores", "recur"))
    depths: dict[str, int] = {}
    for node in nodes[:n]:
        depths[node.name] = 1 + max(depths.get(name, 0) for name in node.inputs.values())
    return [*sorted(nodes[:n], key=lambda node: depths[node.name]), *nodes[n:]]
