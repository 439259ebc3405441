"""The one description of an architecture. Its fields name mechanisms, never families."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, is_dataclass, replace
from functools import reduce
from typing import Annotated, Any, Literal, NamedTuple, cast, get_args

from glassformer.config.fields import DropoutRate, Positive, Range, Share, Size, build, normalize
from glassformer.config.mechanisms import (
    Epsilon,
    Experts,
    GateClamp,
    Latent,
    RelativeBias,
    Theta,
    WindowRope,
)
from glassformer.config.mechanisms import RopeScaling as RopeScaling
from glassformer.errors import UserError

Nonlinearity = Literal["relu", "gelu", "gelu_tanh", "silu"]
Activation = Literal[Nonlinearity, "swiglu", "geglu", "geglu_tanh", "reglu"]
# A gated network multiplies the nonlinearity of one projection by a second projection.
GATES: dict[Activation, Nonlinearity] = {
    "swiglu": "silu",
    "geglu": "gelu",
    "geglu_tanh": "gelu_tanh",
    "reglu": "relu",
}
Effect = Literal["cost", "output", "training"]

MAX_LAYERS = 4_096
Depth = Annotated[int, Range(1, MAX_LAYERS)]


class Unbuilt(NamedTuple):
    """A setting that a config can hold, and that the blocks do not run."""

    name: str  # a field, or a field of one, as in "rope_scaling.kind"
    changes: Effect  # the most that it changes: a step's cost, the output, or training alone
    value: Any = None  # unset, every value but the default


# To build one, give it to the blocks and take its row out.
UNBUILT = (
    Unbuilt("activation", "cost", "geglu"),
    Unbuilt("activation", "cost", "geglu_tanh"),
    Unbuilt("activation", "cost", "reglu"),
    Unbuilt("norm_placement", "cost", "both"),
    Unbuilt("norm_placement", "cost", "output"),
    Unbuilt("experts", "cost"),
    Unbuilt("latent", "cost"),
    Unbuilt("final_norm", "cost"),
    Unbuilt("qk_norm_over", "cost"),
    Unbuilt("parallel", "cost"),
    Unbuilt("sinks", "cost"),
    Unbuilt("relative_bias", "cost"),
    Unbuilt("d_embedding", "cost"),
    Unbuilt("encoder_d_ff", "cost"),
    Unbuilt("encoder_heads", "cost"),
    Unbuilt("score_cap", "cost"),
    Unbuilt("logit_cap", "cost"),
    Unbuilt("attention_scale", "output"),
    Unbuilt("scale_output", "cost"),
    Unbuilt("gate_clamp", "cost"),
    Unbuilt("scale_by_layer", "output"),
    Unbuilt("offset_gains", "cost"),
    Unbuilt("rope_interleaved", "cost"),
    Unbuilt("window_rope", "cost"),
    Unbuilt("rope_scaling.kind", "output", "linear"),
    Unbuilt("rope_scaling.kind", "output", "dynamic"),
    Unbuilt("rope_scaling.kind", "output", "yarn"),
    Unbuilt("rope_scaling.kind", "output", "longrope"),
    Unbuilt("embedding_dropout", "training"),
    Unbuilt("activation_dropout", "training"),
    Unbuilt("final_dropout", "training"),
    Unbuilt("layer_dropout", "training"),
    Unbuilt("encoder_layer_dropout", "training"),
)


@dataclass(frozen=True)
class ModelConfig:
    """A transformer's shape and switches. The defaults describe a Llama-style decoder."""

    vocab_size: Size
    d_model: Size
    n_layers: Depth  # of the decoder
    n_heads: Size
    d_ff: Size
    context: Size  # the longest input, in tokens

    n_encoder_layers: Annotated[int, Range(0, MAX_LAYERS)] = 0  # none: the model is decoder-only
    source_vocab_size: Size | None = None  # unset, the encoder shares the decoder's embedding

    n_kv_heads: Size | None = None  # unset, one for each query head
    head_dim: Size | None = None  # unset, d_model / n_heads
    qk_norm: bool = False
    window: Size | None = None  # a decoder position sees this many tokens, itself included
    window_layers: tuple[int, ...] | None = None  # unset, every layer has the window

    activation: Activation = "swiglu"
    norm: Literal["layernorm", "rmsnorm"] = "rmsnorm"
    norm_eps: Epsilon = 1e-5
    # On a sublayer's input, on the sum with its output, on its input and output, or on its output.
    norm_placement: Literal["pre", "post", "both", "output"] = "pre"
    bias: Literal["none", "all", "qkv", "attention", "ffn"] = "none"  # on the blocks' linears
    head_bias: Literal["none", "learned", "fixed"] = "none"  # a fixed one is no parameter
    tie_embeddings: bool = False  # the output projection is the decoder's embedding matrix

    # "sinusoidal" interleaves sines and cosines; "sinusoidal_halves" puts the sines first.
    positions: Literal["rotary", "learned", "sinusoidal", "sinusoidal_halves", "none"] = "rotary"
    position_offset: Annotated[int, Range(0, MAX_LAYERS)] = 0  # unused rows atop a learned table
    rope_theta: Theta = 10_000.0
    rope_scaling: RopeScaling | None = None
    scale_embeddings: bool = False  # by √d_model
    embedding_norm: bool = False

    dropout: DropoutRate = 0.0  # on the embeddings and on each sublayer's output
    attention_dropout: DropoutRate = 0.0  # on the attention weights

    experts: Experts | None = None  # in place of the decoder's feed-forward networks
    latent: Latent | None = None
    final_norm: bool = True  # after the last block, unless the blocks are post-norm
    qk_norm_over: Literal["head", "all"] = "head"  # each head's channels, or all heads' at once
    parallel: bool = False  # attention and the feed-forward network read the same input
    sinks: bool = False  # one more learned score a head, which takes weight and gives no value
    relative_bias: RelativeBias | None = None  # one table for all the layers of a stack
    d_embedding: Size | None = None  # narrower embeddings, projected to the width and back
    encoder_d_ff: Size | None = None  # unset, the decoder's
    encoder_heads: Size | None = None  # unset, the decoder's
    score_cap: Positive | None = None  # c bounds the attention scores, as c · tanh(score / c)
    logit_cap: Positive | None = None  # and the logits likewise
    attention_scale: Positive | None = None  # multiplies the scores; unset, 1/√d_head
    rotary_share: Share = 1.0  # of a head's channels, from the first
    scale_output: bool = False  # by 1/√d_model, before the head
    gate_clamp: GateClamp | None = None
    scale_by_layer: bool = False  # the n-th layer divides its attention scores by n as well
    offset_gains: bool = False  # a norm multiplies by 1 + γ, so its γ starts at zero
    rope_interleaved: bool = False  # RoPE pairs neighbouring channels, not a head's two halves
    window_rope: WindowRope | None = None

    embedding_dropout: Share | None = None  # unset, `dropout`
    activation_dropout: Share = 0.0  # inside the feed-forward network
    final_dropout: Share = 0.0  # on a stack's output
    layer_dropout: Share = 0.0  # LayerDrop: the chance that a step skips a decoder block
    encoder_layer_dropout: Share = 0.0

    def __post_init__(self) -> None:
        normalize(self)
        self._check_heads()
        for name in "source_vocab_size", "encoder_d_ff", "encoder_heads", "encoder_layer_dropout":
            if getattr(self, name) and not self.has_encoder:
                raise UserError(f"{name} needs an encoder: set n_encoder_layers as well.")
        for layer in self.window_layers or ():
            if not 0 <= layer < self.n_layers:
                raise UserError(f"window_layers has {layer}, but n_layers is {self.n_layers}.")

    def _check_heads(self) -> None:
        if self.head_dim is None and self.d_model % self.n_heads:
            raise UserError(
                f"n_heads ({self.n_heads}) must divide d_model ({self.d_model}), "
                "unless head_dim is set."
            )
        if self.n_heads % self.kv_heads:
            raise UserError(f"n_kv_heads ({self.kv_heads}) must divide n_heads ({self.n_heads}).")
        if self.positions == "rotary" and (self.d_rotary % 2 or not self.d_rotary):
            if self.d_rotary == self.d_head:
                raise UserError(
                    "Rotary positions turn channels in pairs, so the head width must be even, "
                    f"not {self.d_head}. Change head_dim, d_model or n_heads."
                )
            raise UserError(
                f"Rotary positions turn channels in pairs, and cannot turn {self.d_rotary} of a "
                f"head's {self.d_head}. Change {'latent' if self.latent else 'rotary_share'}."
            )

    @property
    def has_encoder(self) -> bool:
        return self.n_encoder_layers > 0

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @property
    def d_head(self) -> int:
        return self.head_dim or self.d_model // self.n_heads

    @property
    def d_rotary(self) -> int:
        """How many of a head's channels RoPE turns."""
        return self.latent.d_rotary if self.latent else int(self.d_head * self.rotary_share)

    @property
    def is_gated(self) -> bool:
        return self.activation in GATES

    @property
    def nonlinearity(self) -> Nonlinearity:
        return nonlinearity_of(self.activation)

    @property
    def has_final_norm(self) -> bool:
        return self.final_norm and self.norm_placement != "post"

    @property
    def dropout_on_embeddings(self) -> float:
        return self.dropout if self.embedding_dropout is None else self.embedding_dropout

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer not in self.experts.dense_layers

    def has_bias(self, linear: Literal["qkv", "out", "ffn"]) -> bool:
        return self.bias in ("all", linear) or (self.bias == "attention" and linear != "ffn")

    def window_of(self, layer: int) -> int | None:
        """The sliding window of one decoder layer, if it has one."""
        return self.window if self.window_layers is None or layer in self.window_layers else None

    @property
    def smallest_vocab_size(self) -> int:
        """Ids below this fit both the source's embedding and the target's."""
        return min(self.vocab_size, self.source_vocab_size or self.vocab_size)

    def rope_of(self, layer: int) -> tuple[float, RopeScaling | None]:
        """The θ and the scaling of one decoder layer."""
        if self.window_rope and self.window_of(layer):
            return self.window_rope.theta, self.window_rope.scaling
        return self.rope_theta, self.rope_scaling

    def unbuilt(self, *effects: Effect) -> tuple[str, ...]:
        """The settings that are on and that the blocks do not run: all, or those of `effects`."""
        names = []
        for row in UNBUILT:
            value = self.value_of(row.name)
            is_on = value != DEFAULTS[row.name] if row.value is None else value == row.value
            if is_on and row.changes in (effects or get_args(Effect)):
                names.append(row.name)
        return tuple(names)

    def without_unbuilt(self, *effects: Effect) -> "ModelConfig":
        """A copy with those settings switched off."""
        names = (name.partition(".")[0] for name in self.unbuilt(*effects))
        return replace(self, **{name: DEFAULTS[name] for name in names})

    def obstacles(self, sources: Mapping[str, str]) -> list[str]:
        """The unbuilt settings in words. `sources` has the keys that a field was read from."""
        found = []
        for name in self.unbuilt():
            value, source = self.value_of(name), sources.get(name.partition(".")[0])
            setting = name if is_dataclass(value) else f"{name} = {value!r:.80}"
            found.append(f"{setting} (from {source})" if source else setting)
        return found

    def require_built(self) -> None:
        if obstacles := self.obstacles({}):
            raise UserError(
                f"This model cannot be run, because {' and '.join(obstacles)} is not supported. "
                "Such a model can only be costed, from its Hugging Face config."
            )

    def value_of(self, name: str) -> Any:
        """A field, or a field of one, as in "experts.count". In an unset record, it is None."""
        return reduce(lambda record, part: record and getattr(record, part), name.split("."), self)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "ModelConfig":
        return build(cls, values)

    def replace(self, /, **changes: Any) -> "ModelConfig":
        """A copy with some fields changed. Values may be text, as `--set` gives them."""
        return build(ModelConfig, self.to_dict() | changes)


DEFAULTS: dict[str, Any] = {field.name: field.default for field in fields(ModelConfig)}


def nonlinearity_of(activation: Activation) -> Nonlinearity:
    return GATES.get(activation) or cast(Nonlinearity, activation)
