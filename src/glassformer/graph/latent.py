"""Latent attention: how queries, keys and values are packed, unpacked and given positions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from glassformer.graph.attention import Split
from glassformer.graph.node import Constants, Lines, Node, Site
from glassformer.graph.positions import Rotate
from glassformer.graph.writer import Writer

if TYPE_CHECKING:
    from glassformer.costing.walk.glassformer import GlassformerWalk as Walk
    from glassformer.costing.walk.tape import Tensor as Sized


class JoinPosition(Node):
    """Each head's own channels, and then those that carry its position."""

    operation, formula = "join", "Y[h, t] = concat(X[t, h], P[h, t])"
    is_shared = False  # all the heads of the keys read one P

    @property
    def lines(self) -> Lines:
        lines = ["X = X.unflatten(-1, ({H}, -1)).transpose(1, 2)"]
        if not self._is_split:
            lines.append("P = P.unflatten(-1, (-1, {Er})).transpose(1, 2)")
        return [*lines, "Y = torch.cat([X, P.expand(-1, {H}, -1, -1)], dim=-1)"]

    @property
    def _is_split(self) -> bool:
        """Whether a step before RoPE has split P into heads."""
        return self.config.positions == "rotary"

    @property
    def constants(self) -> Constants:
        return {"H": self.config.n_heads, "Er": self.config.d_rotary}

    @property
    def backward_formula(self) -> str:
        dP = "dP[t] = Σₕ dY[h, t, −Er:]" if self.is_shared else "dP[h, t] = dY[h, t, −Er:]"
        return f"dX[t, h] = dY[h, t, :−Er]\n{dP}"

    @property
    def backward_lines(self) -> Lines:
        lines = ["dX = dY[..., :-{Er}].transpose(1, 2).flatten(2)", "dP = dY[..., -{Er}:]"]
        if self.is_shared:
            lines.append("dP = dP.sum(1, keepdim=True)")
        if not self._is_split:
            lines.append("dP = dP.transpose(1, 2).flatten(2)")
        return lines

    def walk(self, walk: Walk, X: Sized, P: Sized) -> Sized:
        """The gradients are views, which are copied or summed as they come to be used."""
        joined = X.spec._replace(rows=f"B·{self.axes[2]}", columns="H·E")
        return walk.split_heads(walk.run((X, P), joined, (X.spec, P.spec)), *self.axes[1:])


def latent_heads(w: Writer, path: str, x: str) -> tuple[str, str, str]:
    """The nodes that give the core its queries, keys and values."""
    config, T, bias = w.config, w.length, w.config.has_bias("qkv")
    latent = config.latent
    assert latent

    def project(
        name: str, topic: str, symbol: str, x: str, n_in: str, n_out: str, bias: bool = False
    ) -> str:
        read = {"X" if n_in == "D" else "C": x}
        return w.linear(f"{path}.{name}", topic, symbol, read, n_in, f"{T} {n_out}", bias)

    def pack(name: str, width: str) -> str:
        packed = project(name, name, "C", x, "D", width, bias)
        return w.norm(f"{path}.{name}_norm", "latent_norm", packed, width, latent.norm_eps)

    def turn(letter: str, x: str, count: str) -> str:
        if config.positions != "rotary":
            return x
        split = w.add(Split, f"{x}_heads", "position_heads", {"P": x}, f"{count} {T} Er")
        split.width, split.site = latent.d_rotary, Site(f"{path}.{letter}_rotate", 0)
        return w.add(Rotate, f"{path}.{letter}_rotate", "rotate", {"X": split.name}).name

    asking, width = (pack("q_pack", "Cq"), "Cq") if latent.query_rank else (x, "D")
    q = project("q", "latent_query", "Q", asking, width, "H·Ep")
    q_position = project("q_position", "q_position", "P", asking, width, "H·Er")
    packed = pack("kv_pack", "Ckv")
    k_position = project("k_position", "k_position", "P", x, "D", "Er", bias)
    q_position, k_position = turn("q", q_position, "H"), turn("k", k_position, "1")
    k = project("k", "latent_key", "K", packed, "Ckv", "H·Ep")
    v = project("v", "latent_value", "V", packed, "Ckv", "H·Ev")
    heads = [
        w.add(JoinPosition, f"{q}_heads", "joined", {"X": q, "P": q_position}, f"H {T} E"),
        keys := w.add(JoinPosition, f"{k}_heads", "joined", {"X": k, "P": k_position}, f"H {T} E"),
        values := w.add(Split, f"{v}_heads", "heads", {"V": v}, f"H {T} Ev"),
    ]
    keys.is_shared = True
    values.width, values.holds = latent.d_value, (packed, q_position, k_position)
    if latent.query_rank:
        values.holds += (asking,)
    for index, node in enumerate(heads):
        node.site = Site(f"{path}.core", index)
    return f"{q}_heads", f"{k}_heads", values.name
