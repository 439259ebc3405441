"""The one description of an architecture. Its fields name mechanisms, never families."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import lru_cache, reduce
from typing import Annotated, Any, Literal, cast

from glassformer.config.conflicts import LAYER_LISTS, check_conflicts
from glassformer.config.fields import (
    Count,
    DropoutRate,
    Positive,
    Range,
    Share,
    Size,
    build,
    convert,
    field_name,
    normalize,
    with_value,
)
from glassformer.config.mechanisms import (
    Epsilon,
    Experts,
    GateClamp,
    Latent,
    LinearAttention,
    RelativeBias,
    RopeScaling,
    Theta,
    WindowRope,
)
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
StackName = Literal["encoder", "decoder"]

LEAN_FROM_WIDTH = 512  # from here, element-wise work is a small share of a step
MAX_LAYERS = 4_096
# The fields that only rotary positions read.
OF_ROPE = "rope_theta rope_scaling rotary_share rope_interleaved window_rope unrotated_layers"
Depth = Annotated[int, Range(1, MAX_LAYERS)]

# Kinds of dropout that transformers has and our blocks do not. They count in its cost alone.
UNBUILT = (
    "embedding_dropout",
    "activation_dropout",
    "final_dropout",
    "layer_dropout",
    "encoder_layer_dropout",
)


@dataclass(frozen=True)
class ModelConfig:
    """A transformer's shape and switches. The defaults describe a Llama-style decoder."""

    vocab_size: Size
    d_model: Size
    n_layers: Depth  # of the decoder, or of an encoder alone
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
    unrotated_layers: tuple[Count, ...] = ()  # these go without RoPE
    attention_gate: bool = False  # a learned sigmoid gate on what the heads have gathered
    linear_attention: LinearAttention | None = None  # in the decoder
    encoder_only: bool = False  # one stack, whose positions all see one another
    segments: Count = 0  # rows of a table that marks each text of a pair; the first is added
    head_transform: bool = False  # a linear layer, the nonlinearity and a norm before the head

    embedding_dropout: Share | None = None  # unset, `dropout`
    activation_dropout: Share = 0.0  # inside the feed-forward network
    final_dropout: Share = 0.0  # on a stack's output
    layer_dropout: Share = 0.0  # LayerDrop: the chance that a step skips a decoder block
    encoder_layer_dropout: Share = 0.0

    def __post_init__(self) -> None:
        normalize(self)
        check_conflicts(self)

    def __hash__(self) -> int:
        """A few fields will do, and the formulas look blocks up by their configs very often."""
        return hash((self.vocab_size, self.d_model, self.n_layers, self.d_ff, self.attention_scale))

    @property
    def has_encoder(self) -> bool:
        """An encoder feeds the decoder, and so the model takes a source."""
        return self.n_encoder_layers > 0

    @property
    def main_stack(self) -> StackName:
        """The stack that reads `ids`, and that the head follows."""
        return "encoder" if self.encoder_only else "decoder"

    @property
    def stacks(self) -> tuple[StackName, ...]:
        return ("encoder", "decoder") if self.has_encoder else (self.main_stack,)

    def depth_of(self, stack: StackName) -> int:
        return self.n_layers if stack == self.main_stack else self.n_encoder_layers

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

    def has_linear_attention(self, layer: int) -> bool:
        linear = self.linear_attention
        return linear is not None and layer not in linear.softmax_layers

    @property
    def needs_explicit_attention(self) -> bool:
        """PyTorch's fused kernel has no cap and no sinks."""
        return bool(self.score_cap or self.sinks)

    @property
    def is_lean(self) -> bool:
        """Training makes norms' and gates' results again, and so need not keep them."""
        return self.d_model >= LEAN_FROM_WIDTH

    @property
    def scalings_by_length(self) -> list[RopeScaling]:
        """Those whose speeds change as a text grows, so that cached keys go out of date."""
        scalings = self.rope_scaling, self.window_rope and self.window_rope.scaling
        found = [each for each in scalings if each and each.follows_length]
        return [
            x for x in found if self.positions == "rotary" and x.original_context < self.context
        ]

    def has_bias(self, linear: Literal["qkv", "out", "ffn"]) -> bool:
        return self.bias in ("all", linear) or (self.bias == "attention" and linear != "ffn")

    def window_of(self, layer: int) -> int | None:
        """The sliding window of one decoder layer, if it has one."""
        return self.window if self.window_layers is None or layer in self.window_layers else None

    @property
    def smallest_vocab_size(self) -> int:
        """Ids below this fit both the source's embedding and the target's."""
        return min(self.vocab_size, self.source_vocab_size or self.vocab_size)

    def of_block(self, stack: StackName, layer: int) -> "ModelConfig":
        """The switches as one block has them, where they differ from layer to layer."""
        changes: dict[str, Any] = {}
        if stack != self.main_stack:
            changes |= {"experts": None, "linear_attention": None}
            changes |= {"d_ff": self.encoder_d_ff or self.d_ff}
            changes |= {"n_heads": self.encoder_heads or self.n_heads}
        else:
            if not self.has_experts(layer):
                changes["experts"] = None
            if not self.has_linear_attention(layer):
                changes["linear_attention"] = None
            if self.window_rope and self.window_of(layer):
                changes["rope_theta"] = self.window_rope.theta
                changes["rope_scaling"] = self.window_rope.scaling
            if self.positions == "rotary" and layer in self.unrotated_layers:
                changes["positions"] = "none"
        if self.scale_by_layer:
            changes["attention_scale"] = (self.attention_scale or self.d_head**-0.5) / (layer + 1)
        differing = tuple(item for item in changes.items() if getattr(self, item[0]) != item[1])
        return _changed(self, differing) if differing else self

    def with_depth(self, n_layers: int, n_encoder_layers: int | None = None) -> "ModelConfig":
        """A copy of another depth. Layers that are cut off leave the lists that name them."""
        values: dict[str, Any] = self.to_dict() | {"n_layers": n_layers}
        if n_encoder_layers is not None and self.has_encoder:
            values["n_encoder_layers"] = n_encoder_layers
        for path in LAYER_LISTS:
            if layers := self.value_of(path):
                values = with_value(values, path, [i for i in layers if i < n_layers])
        return build(ModelConfig, values)

    def unbuilt(self) -> tuple[str, ...]:
        """The settings that are on and that the blocks do not run."""
        return tuple(name for name in UNBUILT if getattr(self, name) != DEFAULTS[name])

    def without_unbuilt(self) -> "ModelConfig":
        return replace(self, **{name: DEFAULTS[name] for name in self.unbuilt()})

    def require_built(self) -> None:
        if names := self.unbuilt():
            raise UserError(
                f"The blocks have no {' and no '.join(names)}. Set dropout and attention_dropout."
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
        """A copy with some fields changed. Values may be text, as `--set` gives them.

        A key such as "experts.active" changes one field of a record, and keeps its others.
        """
        changes = {field_name(key): value for key, value in changes.items()}
        depth = convert("n_layers", changes.get("n_layers", self.n_layers), Depth)
        values = (self.with_depth(depth) if depth < self.n_layers else self).to_dict()
        for key in sorted(changes):  # a record comes before its fields
            values = with_value(values, key, changes[key])
        return build(ModelConfig, values)


DEFAULTS: dict[str, Any] = {field.name: field.default for field in fields(ModelConfig)}


@lru_cache(maxsize=256)
def _changed(config: ModelConfig, changes: tuple[tuple[str, Any], ...]) -> ModelConfig:
    return replace(config, **dict(changes))


def nonlinearity_of(activation: Activation) -> Nonlinearity:
    return GATES.get(activation) or cast(Nonlinearity, activation)
