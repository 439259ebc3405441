"""The model's own class: the embeddings, a loop over each stack's blocks, and the head."""

from collections.abc import Sequence
from itertools import groupby

from glassformer.config.model import ModelConfig
from glassformer.graph.node import Node
from glassformer.program.blocks import block
from glassformer.program.names import Constants, embedding_table, passed
from glassformer.program.parts import Line, Part, PartWriter


def transformer(config: ModelConfig, nodes: Sequence[Node], constants: Constants) -> Part:
    """`nodes` go from the ids to the logits."""
    prefix = "" if config.has_encoder else f"{config.main_stack}."
    writer = PartWriter("Transformer", prefix, {}, constants)
    writer.part.arguments = ["ids", "source"] if config.has_encoder else ["ids"]
    for (stack, stage), group in groupby(nodes, lambda node: (node.stack, _stage_of(node))):
        run, is_source = list(group), stack == "encoder" and config.has_encoder
        ids, stream = ("source", "M") if is_source else ("ids", "X")
        if stage == "embedding":
            _embedding(writer, run, ids, stream)
        elif stage == "blocks":
            _blocks(writer, run, stream)
        else:
            for node in run:
                writer.add(node, ids if node.reads_positions else "")
    if config.has_encoder and not config.source_vocab_size:
        del writer.part.tensors["encoder_embedding.W_tokens"]
        text = f"self.encoder_embedding.W_tokens = {embedding_table(config)}"
        writer.part.init.append(Line(text, remark="variables.shared"))
    return writer.part


def _stage_of(node: Node) -> str:
    return "embedding" if ".embedding." in node.name else "" if node.layer is None else "blocks"


def _embedding(model: PartWriter, nodes: Sequence[Node], ids: str, stream: str) -> None:
    """Two stacks share a class. One needs none."""
    if not model.constants.config.has_encoder:
        model.variables[nodes[0].name] = ids
        model.write(nodes[1:])
        return
    path = f"{nodes[0].stack}.embedding"
    part = PartWriter("Embedding", f"{path}.", {nodes[0].name: "ids"}, model.constants).write(
        nodes[1:]
    )
    module = model.part.module(model.attribute(path), part)
    shape = model.constants.shape(nodes[-1])
    model.part.forward.append(Line(f"{stream} = {module}({ids})", shape=shape))
    model.variables[nodes[-1].name] = stream


def _blocks(model: PartWriter, nodes: Sequence[Node], stream: str) -> None:
    config, stack, constants = model.constants.config, nodes[0].stack, model.constants
    blocks = [
        block(list(own), f"{stack}.blocks.{layer}.", constants)
        for layer, own in groupby(nodes, lambda node: node.layer)
    ]
    name = stack if config.has_encoder else "blocks"
    depth = constants.named(f"{stack.upper()}_LAYERS" if name == stack else "LAYERS", len(blocks))
    text = f"self.{name} = nn.ModuleList(Block({{arguments}}) for _ in range({depth}))"
    model.part.hold(f"{name}.{{}}", Line(text, calls=blocks))
    arguments = ", ".join([stream, *map(passed, sorted(blocks[0].arguments[1:]))])
    model.part.forward += [
        Line(f"for block in self.{name}:"),
        Line(f"    {stream} = block({arguments})"),
    ]
    model.variables[nodes[-1].name] = stream
