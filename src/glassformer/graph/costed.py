"""Mechanisms that are costed but not run. Only their weights and their products are written."""

from collections.abc import Callable

from glassformer.graph.attention import Heads, Mix, Scores
from glassformer.graph.node import Node, Shape, Weight
from glassformer.graph.writer import Writer


class Table(Node):
    """Learned values that no matrix product reads."""

    operation = "table"


def table(w: Writer, name: str, shape: Shape) -> None:
    w.add(Table, name, "table", {}, weights={"W": Weight(name, shape)})


def latent_attention(w: Writer, path: str, x: str) -> str:
    """Queries, and keys with their values, are each packed into a short vector and unpacked."""
    bias = w.config.has_bias("qkv")

    def project(name: str, x: str, n_in: str, n_out: str, bias: bool = False) -> str:
        return w.linear(f"{path}.{name}", name, "Y", {"X": x}, n_in, f"T {n_out}", bias)

    if w.config.latent and w.config.latent.query_rank:
        packed = w.norm(f"{path}.q_norm", "norm", project("q_pack", x, "D", "Cq", bias), "Cq")
        q = project("q", packed, "Cq", "H·E")
    else:
        q = project("q", x, "D", "H·E")
    packed = w.norm(f"{path}.kv_norm", "norm", project("kv_pack", x, "D", "Ca", bias), "Ckv")
    kv = project("kv", packed, "Ckv", "H·Ekv")
    scores = w.add(Scores, f"{path}.core.scores", "scores", {"Q": q, "K": kv}, "H T T")
    mix = w.add(Mix, f"{path}.core", "mixed", {"A": scores.name, "V": kv}, "H T Ev")
    scores.heads = mix.heads = Heads(kv_count="H")
    return project("out", mix.name, "H·Ev", "D", bias)


def experts(w: Writer, path: str, x: str, feed_forward: Callable[..., str]) -> str:
    """All X experts hold weights, but each token is multiplied by only K of them."""
    bias, y = w.config.has_bias("ffn"), x
    w.linear(f"{path}.router", "router", "Z", {"X": x}, "D", "T X", bias)
    for name, n_in, n_out in ("gate_up", "D", "2·Fx"), ("down", "Fx", "D"):
        y = w.linear(f"{path}.experts.{name}", "experts", "Y", {"X": y}, n_in, f"T K {n_out}", bias)
        each = w.nodes[y].weights.items()
        w.nodes[y].weights = {key: one._replace(shape=("X", *one.shape)) for key, one in each}
    if w.config.experts and w.config.experts.shared:
        return feed_forward(w, f"{path}.shared", x, "Xs·Fx")
    return y
