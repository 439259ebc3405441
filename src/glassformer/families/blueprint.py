"""A config, with the mechanisms that are costed but that the blocks do not run."""

from dataclasses import dataclass
from typing import Literal

from glassformer.config.fields import normalize, require_range
from glassformer.config.model import MAX_SIZE, ModelConfig
from glassformer.errors import UserError


@dataclass(frozen=True)
class Experts:
    """Many feed-forward networks, of which a router picks a few for each token."""

    count: int
    active: int
    d_ff: int
    shared: int = 0  # experts that every token visits
    dense_layers: tuple[int, ...] = ()  # these keep one ordinary network

    def __post_init__(self) -> None:
        normalize(self)
        require_range(self, "count active d_ff", 1, MAX_SIZE)
        require_range(self, "shared", 0, MAX_SIZE)
        if self.active > self.count:
            raise UserError(f"A token cannot visit {self.active} of {self.count} experts.")


@dataclass(frozen=True)
class Latent:
    """Keys and values are unpacked from one short vector a token, which is all that is cached."""

    query_rank: int | None
    rank: int
    d_rotary: int  # the channels of a key that carry its position, shared by all heads
    d_value: int

    def __post_init__(self) -> None:
        normalize(self)
        require_range(self, "query_rank rank d_rotary d_value", 1, MAX_SIZE)


@dataclass(frozen=True)
class Idiom:
    """How transformers writes a family. It changes the memory, but no parameter and no FLOP."""

    activation_name: str = "silu"
    fused_qkv: bool = False
    fused_gate: bool = False
    # RMSNorm works in fp32, and narrows its result before the gain, after it, or never.
    norm_narrows: Literal["before", "after", "to_gain"] = "before"
    rotary_share: float = 1.0  # of a head's channels
    rotary_code: Literal["whole", "sliced", "halves", "fp32"] = "whole"
    explicit_only: bool = False  # it has no fused attention
    fp32_softmax: bool = True
    scaled_query: bool = False
    score_cap: bool = False  # a tanh that bounds the scores
    logit_cap: bool = False
    scaled_output: bool = False
    clamped_gate: bool = False
    fp32_router: bool = False
    embedding_dropout: float = 0.0
    activation_dropout: float = 0.0
    final_dropout: float = 0.0


@dataclass(frozen=True)
class Blueprint:
    config: ModelConfig
    family: str | None = None  # Hugging Face's model_type, if the config came from there

    idiom: Idiom = Idiom()

    experts: Experts | None = None
    latent: Latent | None = None
    input_norms: bool = True  # where `norm_placement` says
    output_norms: bool = False  # on each sublayer's output, before it joins the stream
    final_norm: bool = True  # after pre-norm blocks
    qk_norm_over: Literal["head", "all"] = "head"
    parallel: bool = False  # attention and the feed-forward network read the same input
    sinks: bool = False  # one more learned score a head, which takes weight and gives no value
    relative_buckets: int = 0  # learned scores by distance, in the first layer of each stack
    d_embedding: int | None = None  # narrower embeddings, projected to the width and back
    unused_embedding: bool = False  # a table that nothing reads, once nothing is tied to it
    encoder_d_ff: int | None = None  # unset, the decoder's
    encoder_heads: int | None = None

    runnable: bool = True  # our own trainer has the same shapes
    obstacles: tuple[str, ...] = ()  # settings that it lacks, though the shapes are the same
    ignored: tuple[str, ...] = ()  # keys that transformers does not read for this family
    has_own_code: bool = False  # which may read them
    left_out: tuple[str, ...] = ()  # parts of the published model that are not counted

    def __post_init__(self) -> None:
        require_range(self, "d_embedding encoder_d_ff encoder_heads", 1, MAX_SIZE)
        require_range(self, "relative_buckets", 0, MAX_SIZE)

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer not in self.experts.dense_layers
