"""What a model's switches change in the telling of a node: its words, and its box in the diagram.

The graph gives each node a topic. Where that topic's usual words would be untrue of this model,
the step gets a variant of them.
"""

from collections.abc import Mapping
from typing import Any

from glassformer.config.model import ModelConfig
from glassformer.graph.node import Node


def variant_of(node: Node) -> str:
    config = node.config  # as the node's own block has it
    match node.topic:
        case "scores" if config.attention_scale:
            return "unscaled" if config.attention_scale == 1 else "own_scale"
        case "biased" if node.stack == "decoder":
            return "causal"
        case "encoder_weights" | "decoder_weights" | "cross_weights" | "mixed" if config.sinks:
            return "sinks"
        case "query" | "key" | "value" if config.linear_attention:
            return "state"
        case "attention_gated" if node.part == "attention" and config.linear_attention:
            return "state"
        case "gate_activation" | "gated" if config.gate_clamp:
            return "clamped"
        case "gate_activation" if config.nonlinearity == "relu":
            return "relu"
        case "gate" | "up" | "down" if ".shared." in node.name:
            return "shared"
        case "pre_norm" | "residual" if config.parallel and ".ffn_residual." in node.name:
            return "parallel"
        case "shares" if not config.value_of("experts.normalize"):
            return "raw"
        case "probabilities" if config.encoder_only:
            return "in_place"
    return ""


def asides_of(node: Node, config: ModelConfig) -> Mapping[str, Mapping[str, Any]]:
    """The node's own, and those that take the whole model's `config` to know."""
    asides = dict(node.asides)
    if config.relative_bias:  # that is its position signal
        asides.pop("no_positions", None)
    is_causal = node.operation == "mask" and node.stack == "decoder"
    if is_causal and config.window and "window" not in asides:
        asides["no_window"] = {}
    if node.topic == "scores" and node.config.positions != config.positions:
        asides["unrotated"] = {}
    if node.topic == "rotate" and node.config.rope_theta != config.rope_theta:
        asides["window_theta"] = {"theta": node.config.rope_theta, "usual": config.rope_theta}
    if node.topic == "shares" and (scale := config.value_of("experts.scale")) != 1:
        asides["scaled_shares"] = {"factor": scale}
    return asides


def part_of(node: Node) -> str:
    config = node.config
    if node.part == "ffn" and config.experts:
        return "router" if ".router." in node.name else "experts"
    if node.part == "attention" and config.linear_attention:
        return "linear_attention"
    if node.part == "attention" and config.latent:
        return "latent_attention"
    return "exit" if ".exit." in node.name else node.part
