"""A mixture of experts: the router, the experts that it chooses, and the sum of their outputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from glassformer.config.mechanisms import Experts
from glassformer.graph.feed_forward import feed_forward
from glassformer.graph.layers import Add, Sigmoid, Softmax
from glassformer.graph.node import INPUT, Constants, Lines, Node, Site, Weight, in_brief
from glassformer.graph.writer import Writer

if TYPE_CHECKING:
    from glassformer.costing.walk.glassformer import GlassformerWalk as Walk
    from glassformer.costing.walk.tape import Tensor as Sized


class Routing(Node):
    @property
    def mixture(self) -> Experts:
        assert self.config.experts
        return self.config.experts

    @property
    def constants(self) -> Constants:
        names = "active", "groups", "active_groups"
        sizes = {name: getattr(self.mixture, name) for name in names}
        return sizes | {"share_scale": self.mixture.scale}


class RouterSigmoid(Sigmoid):
    symbol = "p"

    def walk(self, walk: Walk, U: Sized) -> Sized:
        return super().walk(walk, walk.cast(U, 4))


class Choose(Routing):
    operation, symbol = "choose", "e"

    @property
    def is_grouped(self) -> bool:
        return self.mixture.active_groups < self.mixture.groups

    @property
    def formula(self) -> str:
        merit = "p[t] + b" if self.weights else "p[t]"
        among = f"\ngroups: top{self.mixture.active_groups}(Σ top2)" if self.is_grouped else ""
        return f"e[t] = argtop{self.mixture.active}({merit}){among}"

    @property
    def asides(self) -> Mapping[str, Mapping[str, Any]]:
        asides: dict[str, Mapping[str, Any]] = {"choice_bias": {}} if self.weights else {}
        if self.is_grouped:
            asides["groups"] = {"groups": self.mixture.groups, "open": self.mixture.active_groups}
        return asides

    @property
    def lines(self) -> Lines:
        merit, lines = ("merit", ["merit = p + b"]) if self.weights else ("p", [])
        if not self.is_grouped:
            return [*lines, f"e = {merit}.topk({{active}}).indices"]
        return [
            *lines,
            f"grouped = {merit}.unflatten(-1, ({{groups}}, -1))",
            "sums = grouped.topk(2).values.sum(-1)",
            "best = sums.topk({active_groups}).indices",
            "closed = torch.full_like(sums, -math.inf).scatter(-1, best, 0)",
            "e = (grouped + closed[..., None]).flatten(-2).topk({active}).indices",
        ]

    def walk(self, walk: Walk, p: Sized) -> Sized:
        e = walk.indices("B·T", "K")
        if not walk.is_rerunning:
            walk.routed[walk.places[-1].stage] = p, e
        return e


class Shares(Routing):
    operation, symbol = "shares", "w"

    @property
    def formula(self) -> str:
        scale = "" if self.mixture.scale == 1 else f"{self.mixture.scale:g} · "
        total = " / Σⱼ p[t, e[t, j]]" if self.mixture.normalize else ""
        return f"w[t, k] = {scale}p[t, e[t, k]]{total}"

    @property
    def lines(self) -> Lines:
        lines = ["w = p.gather(-1, e)"]
        if self.mixture.normalize:
            lines.append("w = w / (w.sum(-1, keepdim=True) + 1e-20)")
        if self.mixture.scale != 1:
            lines.append("w = {share_scale} * w")
        return lines

    @property
    def backward_formula(self) -> str:
        scale = "" if self.mixture.scale == 1 else f"{self.mixture.scale:g} · "
        if not self.mixture.normalize:
            return f"dp[t, e[t, k]] = {scale}dw[t, k]"
        return f"dp[t, e[t, k]] = ({scale}dw[t, k] − Σⱼ w[t, j] dw[t, j]) / Σⱼ p[t, e[t, j]]"

    @property
    def backward_lines(self) -> Lines:
        normalized = [
            "total = p.gather(-1, e).sum(-1, keepdim=True) + 1e-20",
            "m = (w * dw).sum(-1, keepdim=True)",
            "g = (g - m) / total",
        ]
        return [
            "g = dw" if self.mixture.scale == 1 else "g = {share_scale} * dw",
            *(normalized if self.mixture.normalize else ()),
            "dp = torch.zeros_like(p).scatter(-1, e, g)",
        ]

    def walk(self, walk: Walk, p: Sized, e: Sized) -> Sized:
        w = walk.run((p,), e.spec.wide(p.spec.width), (p.spec,), (p, e))
        if self.mixture.normalize:
            w = walk.divide(w, walk.shift(walk.total(w, "B·T", "1")))
        return walk.scale(w)


class ChosenExperts(Routing):
    """All X experts hold weights, but each token is multiplied by only K of them."""

    operation, formula = "experts", "Y[t, k] = FFN[e[t, k]](X[t])"
    network: tuple[Node, ...] = ()  # one expert's own nodes, whose weights' names are the keys
    reads = ("X", "e", "FFN")  # in place of weights, a function for each expert
    lines = (
        "Y = X.new_zeros(*e.shape, X.shape[-1])",
        "for n in e.unique().tolist():",
        "    b, t, k = torch.where(e == n)",
        "    Y[b, t, k] = FFN[n](X[b, t])",
    )
    backward_formula = "dX[t] = Σₖ FFN_backward[e[t, k]](X[t], dY[t, k])"
    backward_lines = (
        "dX = torch.zeros_like(X)",
        "for n in e.unique().tolist():",
        "    b, t, k = torch.where(e == n)",
        "    dX[b, t] += FFN_backward[n](X[b, t], dY[b, t, k])",
    )

    @property
    def flops(self) -> str:
        return f"{4 + 2 * self.config.is_gated}·B·T·K·D·Fx"

    def walk(self, walk: Walk, X: Sized, e: Sized) -> Sized:
        """The visits are sorted by expert, and taken to fall evenly."""
        order, every = walk.indices("B·T·K"), X.spec._replace(rows="B·T·K")
        visits = walk.select(walk.run((X,), every, ("same",)), order)
        count, n_fuller = self.mixture.count, walk.sizes["B·T·K"] % self.mixture.count
        runs = in_brief([("Nx", count - n_fuller), ("Ny", n_fuller)])
        queues, outputs = walk.split(visits, [(load, "D") for load, _ in runs]), []
        for queue, (_, copies) in zip(queues, runs, strict=True):
            with walk.alike(copies):
                outputs.append(walk.expert(self.name, self.network, queue))
        walk.module = self.name
        return walk.select(walk.concatenate(outputs, "B·T·K", "D"), walk.indices("B·T·K"))


class MixExperts(Node):
    operation, formula = "mix_experts", "Δ[t] = Σₖ w[t, k] Y[t, k]"
    symbol, lines = "Δ", ("delta = (w[..., None] * Y).sum(-2)",)
    backward_formula = "dw[t, k] = Σᵢ dΔ[t, i] Y[t, k, i]\ndY[t, k] = w[t, k] dΔ[t]"
    backward_lines = (
        "dw = (d_delta[..., None, :] * Y).sum(-1)",
        "dY = w[..., None] * d_delta[..., None, :]",
    )

    def walk(self, walk: Walk, w: Sized, Y: Sized) -> Sized:
        w = walk.cast(w, Y.spec.width).view("B·T·K", "1")
        return walk.total(walk.multiply(Y, w), "B·T", "D")


def experts(w: Writer, path: str, x: str) -> str:
    mixture, router = w.config.experts, f"{path}.router"
    assert mixture
    u = w.linear(f"{router}.logits", "router", "U", {"X": x}, "D", "T X", w.config.has_bias("ffn"))
    scoring = Softmax if mixture.scoring == "softmax" else RouterSigmoid
    p = w.add(scoring, f"{router}.scores", f"router_{mixture.scoring}", {"U": u}).name
    bias = {"b": Weight(f"{router}.choice.bias", ("X",), False)} if mixture.choice_bias else {}
    e = w.add(Choose, f"{router}.choice", "choice", {"p": p}, "T K", bias).name
    shares = w.add(Shares, f"{router}.shares", "shares", {"p": p, "e": e}, "T K").name

    one = Writer(w.config, w.stack, w.training)
    feed_forward(one, "expert", INPUT, "Fx")
    weights = {
        each.name: each._replace(name=each.name.replace("expert", f"{path}.experts.{{}}", 1))
        for node in one.nodes.values()
        for each in node.weights.values()
    }
    visit = w.add(ChosenExperts, f"{path}.experts", "experts", {"X": x, "e": e}, "T K D", weights)
    visit.network, visit.site = tuple(one.nodes.values()), Site(f"{path}.outputs")
    mixed = w.add(
        MixExperts, f"{path}.mixed", "mixed_experts", {"w": shares, "Y": visit.name}, "T D"
    )
    if not mixture.shared:
        return mixed.name
    shared = feed_forward(w, f"{path}.shared", x, "Xs·Fx")
    total = w.add(Add, f"{path}.sum", "with_shared", {"Δ": mixed.name, "Δ_shared": shared})
    total.holds = (shares, visit.name)
    return total.name
