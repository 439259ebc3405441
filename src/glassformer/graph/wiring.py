"""Config -> the nodes of its forward pass. This is the one place that says how they are wired.

Blocks that are alike share one list of nodes, so costing a thousand layers is as quick as one.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Literal, NamedTuple

from glassformer.config.model import ModelConfig
from glassformer.config.workload import AttentionKernel
from glassformer.graph import costed
from glassformer.graph.attention import (
    Attending,
    FusedCore,
    Heads,
    Mask,
    Merge,
    Mix,
    Scores,
    Split,
    Weights,
)
from glassformer.graph.layers import ACTIVATIONS, Add, Ids, Lookup, Multiply, Scale, Softmax
from glassformer.graph.node import INPUT, MEMORY, Node, Site, Weight
from glassformer.graph.positions import LearnedPositions, Rotate, Waves
from glassformer.graph.writer import Writer

StackName = Literal["encoder", "decoder"]
Nodes = tuple[Node, ...]


class Layer(NamedTuple):
    """All that can make one block differ from another."""

    stack: StackName
    window: int | None
    has_experts: bool

    @property
    def length(self) -> str:
        return length_of(self.stack)


def length_of(stack: StackName) -> str:
    return "S" if stack == "encoder" else "T"


def stacks_of(config: ModelConfig) -> tuple[StackName, ...]:
    return ("encoder", "decoder") if config.has_encoder else ("decoder",)


@lru_cache(maxsize=16)
def layers_of(config: ModelConfig, stack: StackName) -> tuple[Layer, ...]:
    if stack == "encoder":
        return (Layer(stack, None, False),) * config.n_encoder_layers
    layers = range(config.n_layers)
    return tuple(Layer(stack, config.window_of(i), config.has_experts(i)) for i in layers)


def forward_pass(config: ModelConfig) -> list[Node]:
    """Every node in order, from the ids to the probabilities, under its path in the model."""
    nodes: list[Node] = []
    memory = ""

    def extend(more: Iterable[Node], prefix: str = "", layer: int | None = None) -> None:
        outside = {INPUT: nodes[-1].name if nodes else "", MEMORY: memory}
        nodes.extend([node.placed(prefix, layer, outside) for node in more])

    for stack in stacks_of(config):
        extend(entry_nodes(config, stack))
        for index, layer in enumerate(layers_of(config, stack)):
            extend(block_nodes(config, layer), f"{stack}.blocks.{index}.", index)
        extend(exit_nodes(config, stack))
        memory = nodes[-1].name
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
    shape = ("V" if is_shared or stack == "decoder" else "Vs", width)
    table = {"W": Weight(f"{path}.tokens.weight", shape, stack == "encoder" or not is_shared)}
    axes = f"{w.length} {width}"
    x = w.add(Lookup, f"{path}.tokens", "tokens", {"ids": ids.name}, axes, table).name
    if config.scale_embeddings:
        x = w.add(Scale, f"{path}.scaled", "scaled", {"X": x}).name
    positions = f"{path}.positions"
    if config.positions == "learned":
        table = {"W": Weight(f"{positions}.weight", ("P", "D"))}
        w.add(LearnedPositions, positions, "learned_positions", {}, weights=table)
    elif config.positions.startswith("sinusoidal"):
        w.add(Waves, positions, "waves", {})
    if config.d_embedding:
        x = w.linear(f"{path}.widen", "widen", "Y", {"X": x}, "De", f"{w.length} D")
    if positions in w.nodes:
        x = w.add(Add, f"{path}.sum", "placed", {"X": x, "P": positions}).name
    if config.relative_bias:
        costed.table(w, f"{stack}.relative_bias", ("Nb", "H"))
    if config.embedding_norm:
        x = w.norm(f"{path}.norm", "embedding_norm", x)
    w.dropout(f"{path}.dropout", x, config.dropout)
    return tuple(w.nodes.values())


@lru_cache(maxsize=64)
def block_nodes(
    config: ModelConfig, layer: Layer, training: AttentionKernel | None = None
) -> Nodes:
    """One block, with names that start inside it."""
    w = Writer(config, layer.stack, training)
    attend = costed.latent_attention if config.latent else partial(_attention, layer=layer)
    x = _residual(w, "attention", INPUT, attend)
    if layer.stack == "decoder" and config.has_encoder:
        x = _residual(w, "cross", x, attend)
    width = "Fs" if layer.stack == "encoder" and config.encoder_d_ff else "F"
    dense = partial(_feed_forward, width=width)
    sparse = partial(costed.experts, feed_forward=_feed_forward)
    _residual(w, "ffn", x, sparse if layer.has_experts else dense)
    return tuple(w.nodes.values())


@lru_cache(maxsize=64)
def exit_nodes(config: ModelConfig, stack: StackName) -> Nodes:
    """What follows a stack's last block, which may be nothing."""
    w = Writer(config, stack, None)
    w.part = "final_norm"
    if config.has_final_norm:
        w.norm(f"{stack}.norm", "final_norm", INPUT)
    return tuple(w.nodes.values())


@lru_cache(maxsize=64)
def head_nodes(config: ModelConfig) -> Nodes:
    """From the decoder's output to the probabilities of the next token."""
    w, x, width = Writer(config, "output", None), INPUT, "De" if config.d_embedding else "D"
    w.part = "head"
    if config.d_embedding:
        x = w.linear("decoder.narrow", "narrow", "Y", {"X": x}, "D", "T De")
    w.linear("head", "logits", "Z", {"X": x}, width, "T V", config.head_bias != "none")
    head = w.nodes["head"]
    is_counted = {"W": not config.tie_embeddings, "b": config.head_bias == "learned"}
    head.weights = {key: x._replace(is_counted=is_counted[key]) for key, x in head.weights.items()}
    w.part = "probabilities"
    # The model stops at the logits, so no hook finds these.
    w.add(Softmax, "probabilities", "probabilities", {"Z": "head"}).site = None
    return tuple(w.nodes.values())


def _residual(w: Writer, name: str, x: str, sublayer: Callable[[Writer, str, str], str]) -> str:
    path, placement = f"{name}_residual", w.config.norm_placement
    w.part = "norm"
    read = w.norm(f"{path}.norm", "pre_norm", x) if placement in ("pre", "both") else x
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


def _attention(w: Writer, path: str, x: str, layer: Layer) -> str:
    config, is_cross = w.config, path == "cross"
    heads = Heads(w.length, "S" if is_cross else w.length)
    source, whose = ({"M": MEMORY}, "cross_") if is_cross else ({"X": x}, "")
    bias, rotates = config.has_bias("qkv"), config.positions == "rotary" and not is_cross
    w.linear(f"{path}.q", f"{whose}query", "Q", {"X": x}, "D", f"{heads.queries} H·E", bias)
    w.linear(f"{path}.k", f"{whose}key", "K", source, "D", f"{heads.keys} G·E", bias)
    w.linear(f"{path}.v", f"{whose}value", "V", source, "D", f"{heads.keys} G·E", bias)
    q = _heads(w, path, "q", f"H {heads.queries} E", config.qk_norm, rotates)
    k = _heads(w, path, "k", f"G {heads.keys} E", config.qk_norm, rotates)
    v = _heads(w, path, "v", f"G {heads.keys} E", False, False)
    if config.sinks:
        costed.table(w, f"{path}.sinks", ("H",))

    def attend(kind: type[Attending], name: str, topic: str, axes: str = "", **inputs: str) -> str:
        node = w.add(kind, f"{path}.{name}", topic, inputs, axes)
        node.heads, node.is_causal = heads, w.stack == "decoder" and not is_cross
        node.window = layer.window if node.is_causal else None
        return node.name

    held = [q, k, v]
    if w.training == "fused":
        mixed = attend(FusedCore, "core", "mixed", Q=q, K=k, V=v)
    else:
        z = attend(Scores, "core.scores", "scores", f"H {heads.queries} {heads.keys}", Q=q, K=k)
        if heads.keys == "T" or w.training:
            z = attend(Mask, "core.masked", "masked", Z=z)
        a = attend(Weights, "core.weights", f"{'cross' if is_cross else w.stack}_weights", Z=z)
        dropped = w.dropout(f"{path}.core.dropout", a, config.attention_dropout)
        mixed = attend(Mix, "core", "mixed", f"H {heads.queries} E", A=dropped, V=v)
        w.nodes[mixed].holds = (z,)
        held.append(a)
    x = attend(Merge, "merged", "merged", f"{heads.queries} H·E", O=mixed)
    w.nodes[x].site = Site(f"{path}.out", 0)
    axes, bias = f"{heads.queries} D", config.has_bias("out")
    out = w.linear(f"{path}.out", "out", "Δ", {"X": x}, "H·E", axes, bias)
    w.nodes[out].holds = (*held, mixed)
    return out


def _heads(w: Writer, path: str, letter: str, axes: str, norms: bool, rotates: bool) -> str:
    """Split q, k or v into heads, which a hook finds as the next module's argument."""
    config, name = w.config, f"{path}.{letter}"
    is_grouped = letter != "q" and config.kv_heads < config.n_heads
    topic = "grouped_heads" if is_grouped else "heads"
    split = w.add(Split, f"{name}_heads", topic, {letter.upper(): name}, axes)
    if norms or rotates:
        split.site = Site(f"{name}_norm" if norms else f"{name}_rotate", 0)
    else:
        split.site = Site(f"{path}.core", "qkv".index(letter))
    x = split.name
    if norms:
        width = f"{axes[0]}·E" if config.qk_norm_over == "all" else "E"
        x = w.norm(f"{name}_norm", "head_norm", x, width)
    return w.add(Rotate, f"{name}_rotate", "rotate", {"X": x}).name if rotates else x


def _feed_forward(w: Writer, path: str, x: str, width: str) -> str:
    config, bias = w.config, w.config.has_bias("ffn")
    activation = ACTIVATIONS[config.nonlinearity]

    def widen(name: str, symbol: str) -> str:
        return w.linear(f"{path}.{name}", name, symbol, {"X": x}, "D", f"{w.length} {width}", bias)

    if config.is_gated:
        gate = w.add(activation, f"{path}.activation", "gate_activation", {"X": widen("gate", "Y")})
        factors = {"X": gate.name, "U": widen("up", "U")}
        hidden: Node = w.add(Multiply, f"{path}.gated", "gated", factors)
        hidden.site = Site(f"{path}.down", 0)
    else:
        hidden = w.add(activation, f"{path}.activation", "activation", {"X": widen("up", "U")})
    return w.linear(f"{path}.down", "down", "Δ", {"X": hidden.name}, width, f"{w.length} D", bias)
