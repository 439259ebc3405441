"""Config -> the nodes of its forward pass. This is the one place that says how they are wired.

Blocks that are alike share one list of nodes, so costing a thousand layers is as quick as one.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from glassformer.config.model import ModelConfig
from glassformer.config.model import StackName as StackName
from glassformer.config.workload import AttentionKernel
from glassformer.graph.experts import experts
from glassformer.graph.feed_forward import feed_forward
from glassformer.graph.layers import (
    ACTIVATIONS,
    Add,
    FirstSegment,
    Ids,
    Lookup,
    Probabilities,
    Scale,
    ScaleDown,
    SoftCap,
)
from glassformer.graph.linear_attention import linear_attention
from glassformer.graph.multi_head import attention, heads_of
from glassformer.graph.node import BIAS, INPUT, MEMORY, Node, Site, Weight
from glassformer.graph.positions import AddPositions, LearnedPositions, Waves
from glassformer.graph.scores import DistanceBias
from glassformer.graph.writer import Writer, length_of

Nodes = tuple[Node, ...]


class Layer(NamedTuple):
    """All that can make one block differ from another."""

    stack: StackName
    window: int | None
    config: ModelConfig  # as this block has it

    @property
    def has_experts(self) -> bool:
        return self.config.experts is not None

    @property
    def length(self) -> str:
        return length_of(self.config, self.stack)


@lru_cache(maxsize=16)
def layers_of(config: ModelConfig, stack: StackName) -> tuple[Layer, ...]:
    return tuple(
        Layer(stack, config.window_of(i) if stack == "decoder" else None, config.of_block(stack, i))
        for i in range(config.depth_of(stack))
    )


def forward_pass(config: ModelConfig) -> list[Node]:
    """Every node in order, from the ids to the probabilities, under its path in the model."""
    nodes: list[Node] = []
    outside: dict[str, str] = {}

    def extend(
        more: Sequence[Node], gives: str = INPUT, prefix: str = "", layer: int | None = None
    ) -> None:
        nodes.extend([node.placed(prefix, layer, outside) for node in more])
        if more:
            outside[gives] = nodes[-1].name

    for stack in config.stacks:
        extend(entry_nodes(config, stack))
        extend(bias_nodes(config, stack), BIAS)
        for index, layer in enumerate(layers_of(config, stack)):
            extend(block_nodes(layer), INPUT, f"{stack}.blocks.{index}.", index)
        extend(exit_nodes(config, stack))
        outside[MEMORY] = outside[INPUT]
    extend(head_nodes(config))
    return nodes


@lru_cache(maxsize=64)
def entry_nodes(
    config: ModelConfig, stack: StackName, training: AttentionKernel | None = None
) -> Nodes:
    """From a stack's ids to the input of its first block."""
    w, path = Writer(config, stack, training), f"{stack}.embedding"
    w.part, width = "embedding", "De" if config.d_embedding else "D"
    ids = w.add(Ids, f"{path}.ids", f"{stack}_ids" if config.has_encoder else "ids", {}, w.length)
    ids.site = Site(f"{path}.tokens", 0)
    is_shared = config.has_encoder and config.source_vocab_size is None
    shape = ("V" if is_shared or stack == config.main_stack else "Vs", width)
    table = {"W": Weight(f"{path}.tokens.weight", shape, stack == "encoder" or not is_shared)}
    axes = f"{w.length} {width}"
    x = w.add(Lookup, f"{path}.tokens", "tokens", {"ids": ids.name}, axes, table).name
    if config.scale_embeddings:
        x = w.add(Scale, f"{path}.scaled", "scaled", {"X": x}).name
    if config.d_embedding:
        x = w.linear(f"{path}.widen", "widen", "Y", {"X": x}, "De", f"{w.length} D")
    if config.segments:
        table = {"W": Weight(f"{path}.segments.weight", ("Ns", "D"))}
        segment = w.add(FirstSegment, f"{path}.segments", "segment", {}, weights=table).name
        x = w.add(Add, f"{path}.segmented", "segmented", {"X": x, "X_segment": segment}).name
    positions = f"{path}.positions"
    if config.positions == "learned":
        table = {"W": Weight(f"{positions}.weight", ("P", "D"))}
        w.add(LearnedPositions, positions, "learned_positions", {}, weights=table)
    elif config.positions.startswith("sinusoidal"):
        w.add(Waves, positions, "waves", {})
    if positions in w.nodes:
        x = w.add(AddPositions, f"{path}.sum", "placed", {"X": x, "P": positions}).name
    if config.embedding_norm:
        x = w.norm(f"{path}.norm", "embedding_norm", x)
    w.dropout(f"{path}.dropout", x, config.dropout)
    return tuple(w.nodes.values())


@lru_cache(maxsize=64)
def bias_nodes(config: ModelConfig, stack: StackName) -> Nodes:
    """The scores by distance that all of a stack's blocks read, if it has any."""
    w, path = Writer(config, stack, None), f"{stack}.relative_bias"
    if config.relative_bias:
        w.part, count = "embedding", heads_of(w).q_count
        table = {"W": Weight(f"{path}.weight", ("Nb", count))}
        w.add(DistanceBias, path, "distance_bias", {}, f"{count} {w.length} {w.length}", table)
    return tuple(w.nodes.values())


@lru_cache(maxsize=64)
def block_nodes(layer: Layer, training: AttentionKernel | None = None) -> Nodes:
    """One block, with names that start inside it."""
    config = layer.config
    w, attend = Writer(config, layer.stack, training), partial(attention, window=layer.window)
    x = _residual(w, "attention", INPUT, linear_attention if config.linear_attention else attend)
    if layer.stack == "decoder" and config.has_encoder:
        x = _residual(w, "cross", x, attend)
    dense = partial(feed_forward, width="Fs" if w.length == "S" and config.encoder_d_ff else "F")
    _residual(w, "ffn", x, experts if config.experts else dense, INPUT if config.parallel else x)
    return tuple(w.nodes.values())


@lru_cache(maxsize=64)
def exit_nodes(config: ModelConfig, stack: StackName) -> Nodes:
    """What follows a stack's last block, which may be nothing."""
    w, x, path = Writer(config, stack, None), INPUT, f"{stack}.exit"
    w.part = "final_norm"
    if config.has_final_norm:
        x = w.norm(f"{stack}.norm", "final_norm", x)
    w.part, is_main = "head", stack == config.main_stack
    if is_main and config.head_transform:
        x = w.linear(
            f"{path}.dense", "transform", "U", {"X": x}, "D", "T D", config.has_bias("ffn")
        )
        x = w.add(
            ACTIVATIONS[config.nonlinearity], f"{path}.activation", "activation", {"X": x}
        ).name
        x = w.norm(f"{path}.norm", "transform_norm", x)
    if is_main and config.scale_output:
        x = w.add(ScaleDown, f"{path}.scaled", "scaled_output", {"X": x}).name
    if is_main and config.d_embedding:
        w.linear(f"{path}.narrow", "narrow", "Y", {"X": x}, "D", "T De")
    return tuple(w.nodes.values())


@lru_cache(maxsize=64)
def head_nodes(config: ModelConfig) -> Nodes:
    """From the main stack's output to the probabilities of the next token."""
    w, width = Writer(config, "output", None), "De" if config.d_embedding else "D"
    w.part = "head"
    z = w.linear("head", "logits", "Z", {"X": INPUT}, width, "T V", config.head_bias != "none")
    head = w.nodes[z]
    is_counted = {"W_head": not config.tie_embeddings, "b_head": config.head_bias == "learned"}
    head.weights = {key: x._replace(is_counted=is_counted[key]) for key, x in head.weights.items()}
    if config.logit_cap:
        capped = w.add(SoftCap, "head.capped", "capped_logits", {"Z": z})
        head.site, capped.cap, z = Site(capped.name, 0), config.logit_cap, capped.name
    w.part = "probabilities"
    # The model stops at the logits, so no hook finds these.
    w.add(Probabilities, "probabilities", "probabilities", {"Z": z}).site = None
    return tuple(w.nodes.values())


def _residual(
    w: Writer, name: str, x: str, sublayer: Callable[[Writer, str, str], str], read: str = ""
) -> str:
    """The sublayer reads `x`, unless it is given something else."""
    path, placement, read = f"{name}_residual", w.config.norm_placement, read or x
    w.part = "norm"
    if placement in ("pre", "both"):
        read = w.norm(f"{path}.norm", "pre_norm", read)
    w.part = name
    change = sublayer(w, name, read)
    w.nodes[change].holds += (read,)
    w.part = "norm"
    if placement in ("both", "output"):
        change = w.norm(f"{path}.output_norm", "output_norm", change)
    change = w.dropout(f"{path}.dropout", change, w.config.dropout)
    w.part = "add"
    total = w.add(Add, f"{path}.sum", "residual", {"X": x, "Δ": change}).name
    if placement != "post":
        return total
    w.part = "norm"
    normed = w.norm(f"{path}.norm", "post_norm", total)
    w.nodes[normed].holds = (x,)
    return normed
