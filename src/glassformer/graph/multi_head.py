"""The nodes of one multi-head attention, from its projections to its output."""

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
from glassformer.graph.latent import latent_heads
from glassformer.graph.layers import SigmoidGate, SoftCap
from glassformer.graph.node import BIAS, MEMORY, Site, Weight
from glassformer.graph.positions import Rotate
from glassformer.graph.scores import Biased, Sinks, WeightsWithSinks
from glassformer.graph.writer import Writer


def heads_of(w: Writer, is_cross: bool = False) -> Heads:
    heads = Heads(w.length, "S" if is_cross else w.length)
    if w.length == "S" and w.config.encoder_heads:
        return heads._replace(q_count="Hs", kv_count="Hs", width="Es")
    return heads


def attention(w: Writer, path: str, x: str, window: int | None) -> str:
    config, is_cross = w.config, path == "cross"
    heads, is_latent = heads_of(w, is_cross), bool(config.latent) and not is_cross
    q, k, v = latent_heads(w, path, x) if is_latent else _projected_heads(w, path, x, heads)
    H, T, E = heads.q_count, heads.queries, "Ev" if is_latent else heads.width
    is_causal = w.stack == "decoder" and not is_cross
    bias = {"P": BIAS} if config.relative_bias and not is_cross else {}
    sinks = {"s": f"{path}.sinks"} if config.sinks else {}
    if sinks:
        table = {"W": Weight(f"{path}.sinks.weight", (H,))}
        w.add(Sinks, f"{path}.sinks", "sinks", {}, f"{H} 1 1", table)

    def attend(
        kind: type[Attending], name: str, topic: str, inputs: dict[str, str], axes: str = ""
    ) -> str:
        node = w.add(kind, f"{path}.{name}", topic, inputs, axes)
        node.heads, node.is_causal, node.window = heads, is_causal, window if is_causal else None
        return node.name

    held: tuple[str, ...] = ()
    if w.training == "fused" and not config.needs_explicit_attention:
        mixed = attend(FusedCore, "core", "mixed", {"Q": q, "K": k, "V": v} | bias, f"{H} {T} {E}")
    else:
        r = attend(Scores, "core.scores", "scores", {"Q": q, "K": k}, f"{H} {T} {heads.keys}")
        if config.score_cap:
            capped = w.add(SoftCap, f"{path}.core.capped", "capped_scores", {"R": r})
            capped.cap, r = config.score_cap, capped.name
        if bias:
            r = attend(Biased, "core.masked", "biased", {"R": r} | bias)
        elif is_causal or (w.training and heads.keys == "S"):
            r = attend(Mask, "core.masked", "masked", {"R": r})
        topic = f"{'cross' if is_cross else w.stack}_weights"
        a = attend(WeightsWithSinks if sinks else Weights, "core.weights", topic, {"R": r} | sinks)
        dropped = w.dropout(f"{path}.core.dropout", a, config.attention_dropout)
        mixed = attend(Mix, "core", "mixed", {"A": dropped, "V": v}, f"{H} {T} {E}")
        w.nodes[mixed].holds = (r,)
        held = (a,)
    merged = attend(Merge, "merged", "merged", {"O": mixed}, f"{T} {H}·{E}")
    w.nodes[merged].holds = held
    if config.attention_gate:
        axes, has_bias = f"{T} {H}·{E}", config.has_bias("qkv")
        gate = w.linear(f"{path}.gate", "attention_gate", "U", {"X": x}, "D", axes, has_bias)
        merged = w.add(
            SigmoidGate, f"{path}.gated", "attention_gated", {"X": merged, "U": gate}
        ).name
    w.nodes[merged].site = Site(f"{path}.out", 0)
    out = w.linear(
        f"{path}.out", "out", "Δ", {"X": merged}, f"{H}·{E}", f"{T} D", config.has_bias("out")
    )
    w.nodes[out].holds = (q, k, v)
    return out


def _projected_heads(w: Writer, path: str, x: str, heads: Heads) -> tuple[str, str, str]:
    config, is_cross = w.config, path == "cross"
    source, whose = ({"M": MEMORY}, "cross_") if is_cross else ({"X": x}, "")
    bias, rotates = config.has_bias("qkv"), config.positions == "rotary" and not is_cross
    T, S, H, G, E = heads
    w.linear(f"{path}.q", f"{whose}query", "Q", {"X": x}, "D", f"{T} {H}·{E}", bias)
    w.linear(f"{path}.k", f"{whose}key", "K", source, "D", f"{S} {G}·{E}", bias)
    w.linear(f"{path}.v", f"{whose}value", "V", source, "D", f"{S} {G}·{E}", bias)
    return (
        _heads(w, path, "q", f"{H} {T} {E}", config.qk_norm, rotates),
        _heads(w, path, "k", f"{G} {S} {E}", config.qk_norm, rotates),
        _heads(w, path, "v", f"{G} {S} {E}", False, False),
    )


def _heads(w: Writer, path: str, letter: str, axes: str, norms: bool, rotates: bool) -> str:
    """Split q, k or v into heads, which a hook finds as the next module's argument."""
    config, name = w.config, f"{path}.{letter}"
    x, norms_each = name, norms and config.qk_norm_over == "head"
    if norms and not norms_each:
        x = w.norm(f"{name}_norm", "all_heads_norm", x, w.nodes[x].axes[-1])
    is_grouped = letter != "q" and config.kv_heads < config.n_heads
    topic = "grouped_heads" if is_grouped else "heads"
    split = w.add(Split, f"{name}_heads", topic, {letter.upper(): x}, axes)
    if norms_each or rotates:
        split.site = Site(f"{name}_norm" if norms_each else f"{name}_rotate", 0)
    else:
        split.site = Site(f"{path}.core", "qkv".index(letter))
    x = split.name
    if norms_each:
        x = w.norm(f"{name}_norm", "head_norm", x, split.axes[-1])
    return w.add(Rotate, f"{name}_rotate", "rotate", {"X": x}).name if rotates else x
