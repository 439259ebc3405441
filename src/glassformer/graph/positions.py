"""The operations that tell a model where each token stands."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from glassformer.config.mechanisms import RopeScaling
from glassformer.config.model import ModelConfig
from glassformer.graph.code import Constant
from glassformer.graph.layers import Add
from glassformer.graph.node import Constants, Lines, Node

if TYPE_CHECKING:
    from glassformer.costing.walk.glassformer import GlassformerWalk as Walk
    from glassformer.costing.walk.tape import Tensor as Sized

_BLEND = "omega = kept * omega + (1 - kept) * omega / {factor}"
_SLOWING = {
    "linear": ["omega = omega / {factor}"],
    "llama3": [
        "turns = {original} * omega / (2 * math.pi)",
        "kept = ((turns - {low}) / ({high} - {low})).clamp(0, 1)",
        _BLEND,
    ],
    "yarn": ["kept = (({slow} - i) / ({slow} - {fast})).clamp(0, 1)", _BLEND],
    "dynamic": [
        "growth = 1 + {factor} * max(0, len(t) / {original} - 1)",
        "omega = omega / growth ** (i / max(1, len(i) - 1))",
    ],
    "longrope": [
        "s = {long_factors} if len(t) > {original} else {short_factors}",
        "omega = omega / X.new_tensor(s)",
    ],
}


class AddPositions(Add):
    def walk(self, walk: Walk, X: Sized, P: Sized) -> Sized:
        return walk.add(X, walk.cast(P, X.spec.width))


class LearnedPositions(Node):
    operation, symbol, reads_positions = "learned_positions", "P", True

    @property
    def formula(self) -> str:
        offset = self.config.position_offset
        return f"P[t] = W[t + {offset}]" if offset else "P[t] = W[t]"

    @property
    def lines(self) -> Lines:
        return ["P = W[t + {offset}]" if self.config.position_offset else "P = W[t]"]

    @property
    def constants(self) -> Constants:
        return {"offset": self.config.position_offset}

    @property
    def backward_formula(self) -> str:
        offset = self.config.position_offset
        return f"dW[t + {offset}] = dP[t]" if offset else "dW[t] = dP[t]"

    @property
    def backward_lines(self) -> Lines:
        rows = "t + {offset}" if self.config.position_offset else "t"
        return ["dW = torch.zeros_like(W)", f"dW[{rows}] = dP"]

    def walk(self, walk: Walk, W: Sized) -> Sized:
        return walk.embed(walk.positions(self.stack), W)


class Waves(Node):
    operation, symbol, reads_positions = "waves", "P", True

    @property
    def formula(self) -> str:
        interleaved = self.config.positions == "sinusoidal"
        pair = "P[t, 2i], P[t, 2i+1]" if interleaved else "P[t, i], P[t, i+D/2]"
        return f"{pair} = sin ωᵢt, cos ωᵢt;  ωᵢ = 10000^(−2i/D)"

    @property
    def lines(self) -> Lines:
        is_interleaved = self.config.positions == "sinusoidal"
        interleaved = "P = torch.stack([angle.sin(), angle.cos()], dim=-1).flatten(-2)"
        return [
            "omega = 10000 ** (-torch.arange(0, {D}, 2).to(t) / {D})",
            "angle = t[..., None] * omega",
            interleaved if is_interleaved else "P = torch.cat([angle.sin(), angle.cos()], dim=-1)",
            *(["P = P[..., :{D}]"] if self.config.d_model % 2 else []),
        ]

    @property
    def constants(self) -> Constants:
        return {"D": self.config.d_model}

    def walk(self, walk: Walk) -> Sized:
        return walk.by_position(self.stack, "D", walk.stored)


class Rotate(Node):
    """It turns the first Er channels of each head, which are usually all E of them."""

    operation = "rotate"

    @property
    def is_partial(self) -> bool:
        return self.config.d_rotary < self.config.d_head and not self.config.latent

    @property
    def formula(self) -> str:
        a, b = self._pair
        lines = [
            f"Y[{a}] = X[{a}] cos ωᵢt − X[{b}] sin ωᵢt",
            f"Y[{b}] = X[{b}] cos ωᵢt + X[{a}] sin ωᵢt",
            f"ωᵢ = {self.config.rope_theta:.10g}^(−2i/{self.width})"
            + (" / sᵢ" if self.config.rope_scaling else ""),
        ]
        if self.gain != 1:
            lines.append(f"cos, sin ← {self.gain:.6g} cos, {self.gain:.6g} sin")
        if self.is_partial:
            lines.append(f"Y[j] = X[j]  (j ≥ Er = {self.config.d_rotary})")
        return "\n".join(lines)

    @property
    def gain(self) -> float:
        return self.config.value_of("rope_scaling.attention_factor") or 1.0

    @property
    def asides(self) -> Mapping[str, Mapping[str, Any]]:
        asides: dict[str, Mapping[str, Any]] = {}
        if self.is_partial:
            asides["partial_rope"] = {"R": self.config.d_rotary}
        if scaling := self.config.rope_scaling:
            key = "rope_scaling" if scaling.kind == "llama3" else f"rope_{scaling.kind}"
            asides[key] = {"factor": scaling.factor, "original": scaling.original_context}
        return asides

    @property
    def constants(self) -> Constants:
        config, Er = self.config, self.config.d_rotary
        constants = {"theta": config.rope_theta, "gain": self.gain, "E": config.d_head, "Er": Er}
        return constants | (_of_scaling(config, config.rope_scaling) if config.rope_scaling else {})

    @property
    def width(self) -> str:
        """The symbol for the number of channels that turn."""
        return "E" if self.config.d_rotary == self.config.d_head else "Er"

    @property
    def angle_lines(self) -> Lines:
        scaling, gain = self.config.rope_scaling, "" if self.gain == 1 else "{gain} * "
        return [
            "t = torch.arange(X.shape[-2]).to(X)",
            f"i = torch.arange({{{self.width}}} // 2).to(X)",
            f"omega = {{theta}} ** (-2 * i / {{{self.width}}})",
            *(_SLOWING[scaling.kind] if scaling else ()),
            "angle = t[:, None] * omega",
            f"cos, sin = {gain}angle.cos(), {gain}angle.sin()",
        ]

    @property
    def lines(self) -> Lines:
        return self._turning("X", "Y", "a * cos - b * sin, b * cos + a * sin")

    @property
    def backward_formula(self) -> str:
        (a, b), (_, _, *angles) = self._pair, self.formula.splitlines()
        lines = [
            f"dX[{a}] = dY[{a}] cos ωᵢt + dY[{b}] sin ωᵢt",
            f"dX[{b}] = dY[{b}] cos ωᵢt − dY[{a}] sin ωᵢt",
            *(line.replace("Y[j] = X[j]", "dX[j] = dY[j]") for line in angles),
        ]
        return "\n".join(lines)

    @property
    def backward_lines(self) -> Lines:
        return self._turning("dY", "dX", "a * cos + b * sin, b * cos - a * sin")

    @property
    def _pair(self) -> tuple[str, str]:
        return ("2i", "2i+1") if self.config.rope_interleaved else ("i", f"i+{self.width}/2")

    def _turning(self, X: str, Y: str, turned: str) -> Lines:
        turning = f"{X}[..., :{{Er}}]" if self.is_partial else X
        if self.config.rope_interleaved:
            pairs = f"a, b = {turning}.unflatten(-1, (-1, 2)).unbind(-1)"
            turn = f"{Y} = torch.stack([{turned}], dim=-1).flatten(-2)"
        else:
            pairs = f"a, b = {turning}.chunk(2, dim=-1)"
            turn = f"{Y} = torch.cat([{turned}], dim=-1)"
        rest = [f"{Y} = torch.cat([{Y}, {X}[..., {{Er}}:]], dim=-1)"] if self.is_partial else []
        return [*self.angle_lines, pairs, turn, *rest]

    def walk(self, walk: Walk, X: Sized) -> Sized:
        is_faster = has_faster_equal(self.config)
        Y = self._walk_faster_equal(walk, X) if is_faster else self._walk_textbook(walk, X)
        Y.interleaved = X.interleaved
        return Y

    def _walk_textbook(self, walk: Walk, X: Sized) -> Sized:
        cos, sin = (walk.cast(table, X.spec.width) for table in walk.context.rotation)
        rows, rest = X.spec.rows, "Ep" if self.is_partial else "0"
        if self.config.rope_interleaved:
            pairs, unturned = walk.split(X, [(rows, "Er"), (rows, rest)])
            a, b = walk.split(pairs, [(rows, "Eh")] * 2)
        else:
            a, b, unturned = walk.split(X, [(rows, width) for width in ("Eh", "Eh", rest)])
        turned = [
            walk.subtract(walk.multiply(a, cos), walk.multiply(b, sin)),
            walk.add(walk.multiply(b, cos), walk.multiply(a, sin)),
        ]
        if self.config.rope_interleaved:
            turned = [walk.concatenate(turned, rows, "Er")]
        return walk.concatenate([*turned, unturned], rows, X.spec.columns)

    def _walk_faster_equal(self, walk: Walk, X: Sized) -> Sized:
        cos, sin = walk.context.rotation
        partners, turned = walk.map(X), walk.multiply(X, cos)
        if walk.cuda and walk.autocast:
            sin = walk.cast(sin, X.spec.width)
        both = walk.run((turned, partners), X.spec, ("same", X.spec), (sin,), scratch=(sin.spec,))
        return walk.cast(both, cos.spec.width)


def _of_scaling(config: ModelConfig, scaling: RopeScaling) -> dict[str, Constant]:
    original = scaling.original_context
    low, high = scaling.low_freq_factor, scaling.high_freq_factor
    constants: dict[str, Constant] = {"factor": scaling.factor, "original": original}
    if scaling.kind == "longrope":
        by_pair = {"short_factors": scaling.short_factors, "long_factors": scaling.long_factors}
        return constants | by_pair
    if scaling.kind != "yarn":
        return constants | {"low": low, "high": high}
    # The pairs that make so many turns in the original context.
    Er, theta = config.d_rotary, config.rope_theta
    fast, slow = (Er / 2 * math.log(original / math.tau / turns, theta) for turns in (high, low))
    if scaling.whole_pairs:
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, Er - 1)
    return constants | {"fast": fast, "slow": slow if slow != fast else fast + 0.001}


def has_faster_equal(config: ModelConfig) -> bool:
    """The trainer has one where all the channels that are handed in turn, in two halves."""
    is_whole = bool(config.latent) or config.d_rotary == config.d_head
    return is_whole and not config.rope_interleaved


def rope_tables(walk: Walk, stack: str, stream_width: int) -> tuple[Sized, ...]:
    """The cosines and sines, which a stack makes once for all of its layers."""
    config = walk.config
    if config.positions != "rotary":
        return ()
    whole = "Er" if config.latent else "E"
    columns, width = (whole, walk.computed) if has_faster_equal(config) else ("Eh", stream_width)
    return tuple(walk.by_position(stack, columns, width) for _ in range(2))
