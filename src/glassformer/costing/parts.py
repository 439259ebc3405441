"""The parts of a model that hold weights or multiply matrices, as formulas, in forward order."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

from glassformer.config.model import ModelConfig
from glassformer.costing.walk.idioms import Idiom

Component = Literal[
    "embedding", "attention", "scores", "ffn", "experts", "norm", "head", "adapters"
]
StackName = Literal["encoder", "decoder"]
Shape = tuple[str, ...]


class Part(NamedTuple):
    path: str
    component: Component
    shapes: tuple[Shape, ...] = ()  # of the parameters that it owns; a matrix is (out, in)
    flops: str = "0"
    rows: str | None = None  # how many vectors a linear layer reads

    @property
    def parameters(self) -> str:
        return " + ".join("·".join(shape) for shape in self.shapes) or "0"


class Layer(NamedTuple):
    """All that can make one block cost more than another."""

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
    return tuple(
        Layer(stack, config.window_of(index), config.has_experts(index))
        for index in range(config.n_layers)
    )


def entry_parts(
    config: ModelConfig, stack: StackName, unused_embedding: bool = False
) -> Iterator[Part]:
    """What comes before a stack's blocks. A shared embedding belongs to its first user."""
    width = "De" if config.d_embedding else "D"
    shared = config.has_encoder and config.source_vocab_size is None
    table = ("V" if shared or stack == "decoder" else "Vs", width)
    owned = () if shared and stack == "decoder" else (table,)
    yield Part(f"{stack}.embedding.tokens", "embedding", owned)
    if unused_embedding and stack == "decoder":
        yield Part("unused_embedding", "embedding", (table,))
    if config.positions == "learned":
        yield Part(f"{stack}.embedding.positions", "embedding", (("P", "D"),))
    if config.d_embedding:
        yield _linear(f"{stack}.embedding.widen", "embedding", "B·T", "De", "D")
    if config.relative_bias:
        yield Part(f"{stack}.relative_bias", "embedding", (("Nb", "H"),))
    if config.embedding_norm:
        yield _norm(config, f"{stack}.embedding.norm")


def exit_parts(config: ModelConfig, stack: StackName) -> Iterator[Part]:
    """What follows a stack's blocks."""
    width = "De" if config.d_embedding else "D"
    if config.has_final_norm:
        yield _norm(config, f"{stack}.norm")
    if stack == "decoder":
        if config.d_embedding:
            yield _linear("decoder.narrow", "head", "B·T", "D", "De")
        head = _linear("head", "head", "B·T", width, "V", config.head_bias == "learned")
        yield head._replace(shapes=head.shapes[config.tie_embeddings :])


@lru_cache(maxsize=64)
def block_parts(config: ModelConfig, layer: Layer, idiom: Idiom | None = None) -> tuple[Part, ...]:
    """One block's parts, with paths that start inside the block.

    With an `idiom`, the layers that the family's own code holds as one matrix are one part.
    """
    rows = f"B·{layer.length}"
    width = "Fs" if layer.stack == "encoder" and config.encoder_d_ff else "F"
    attend = _latent_attention if config.latent else _attention
    sublayers = {"attention": attend(config, "attention", layer.length, layer.length)}
    if layer.stack == "decoder" and config.has_encoder:
        sublayers["cross"] = attend(config, "cross", "T", "S")
    dense = _ffn(config, "ffn", rows, width)
    sublayers["ffn"] = _experts(config) if layer.has_experts else dense

    parts: list[Part] = []
    for name, inner in sublayers.items():
        norm = _norm(config, f"{name}_residual.norm")
        if config.norm_placement in ("pre", "both"):
            parts.append(norm)
        parts += inner
        if config.norm_placement in ("both", "output"):
            parts.append(_norm(config, f"{name}_residual.output_norm"))
        if config.norm_placement == "post":
            parts.append(norm)
    if idiom and idiom.fused_qkv:
        bias = config.has_bias("qkv")
        parts = _fuse(parts, "qkv", _linear("attention.qkv", "attention", rows, "D", "Dqkv", bias))
    if idiom and idiom.fused_gate:
        parts = _fuse(parts, ("gate", "up"), _linear("ffn.gate_up", "ffn", rows, "D", "2·F"))
    return tuple(parts)


def _fuse(parts: list[Part], names: Iterable[str], whole: Part) -> list[Part]:
    first, *rest = (f"{whole.component}.{name}" for name in names)
    return [whole if part.path == first else part for part in parts if part.path not in rest]


def adapter_of(part: Part) -> Part | None:
    """LoRA's two thin matrices beside one of a block's linear layers."""
    if part.rows is None or part.component == "experts":
        return None
    n_out, n_in = part.shapes[0]
    flops = f"2·{part.rows}·{n_in}·R + 2·{part.rows}·R·{n_out}"
    return Part(f"{part.path}.lora", "adapters", (("R", n_in), (n_out, "R")), flops)


def _attention(config: ModelConfig, name: str, queries: str, keys: str) -> Iterator[Part]:
    for letter, length, heads in ("q", queries, "H"), ("k", keys, "G"), ("v", keys, "G"):
        path, width = f"{name}.{letter}", f"{heads}·E"
        yield _linear(path, "attention", f"B·{length}", "D", width, config.has_bias("qkv"))
        if config.qk_norm and letter != "v":
            yield _norm(config, f"{path}_norm", width if config.qk_norm_over == "all" else "E")
    if config.sinks:
        yield Part(f"{name}.sinks", "attention", (("H",),))
    yield Part(f"{name}.core.scores", "scores", flops=f"2·B·H·{queries}·{keys}·E")
    yield Part(f"{name}.core", "scores", flops=f"2·B·H·{queries}·{keys}·E")
    yield _linear(f"{name}.out", "attention", f"B·{queries}", "H·E", "D", config.has_bias("out"))


def _latent_attention(config: ModelConfig, name: str, queries: str, keys: str) -> Iterator[Part]:
    rows, bias = f"B·{queries}", config.has_bias("qkv")
    if config.latent and config.latent.query_rank:
        yield _linear(f"{name}.q_pack", "attention", rows, "D", "Cq", bias)
        yield _norm(config, f"{name}.q_norm", "Cq")
        yield _linear(f"{name}.q", "attention", rows, "Cq", "H·E")
    else:
        yield _linear(f"{name}.q", "attention", rows, "D", "H·E")
    yield _linear(f"{name}.kv_pack", "attention", rows, "D", "Ca", bias)
    yield _norm(config, f"{name}.kv_norm", "Ckv")
    yield _linear(f"{name}.kv", "attention", rows, "Ckv", "H·Ekv")
    yield Part(f"{name}.core.scores", "scores", flops=f"2·B·H·{queries}·{keys}·E")
    yield Part(f"{name}.core", "scores", flops=f"2·B·H·{queries}·{keys}·Ev")
    yield _linear(f"{name}.out", "attention", rows, "H·Ev", "D", bias)


def _ffn(config: ModelConfig, name: str, rows: str, width: str = "F") -> Iterator[Part]:
    bias = config.has_bias("ffn")
    if config.is_gated:
        yield _linear(f"{name}.gate", "ffn", rows, "D", width, bias)
    yield _linear(f"{name}.up", "ffn", rows, "D", width, bias)
    yield _linear(f"{name}.down", "ffn", rows, width, "D", bias)


def _experts(config: ModelConfig) -> Iterator[Part]:
    """All X experts hold weights, but each token is multiplied by only K of them."""
    bias = config.has_bias("ffn")
    yield _linear("ffn.router", "ffn", "B·T", "D", "X", bias)._replace(rows=None)
    for name, n_in, n_out in ("gate_up", "D", "2·Fx"), ("down", "Fx", "D"):
        one = _linear(f"ffn.experts.{name}", "experts", "B·T·K", n_in, n_out, bias)
        yield one._replace(shapes=tuple(("X", *shape) for shape in one.shapes))
    if config.experts and config.experts.shared:
        yield from _ffn(config, "ffn.shared", "B·T", "Xs·Fx")


def _linear(
    path: str, component: Component, rows: str, n_in: str, n_out: str, bias: bool = False
) -> Part:
    shapes = ((n_out, n_in), (n_out,)) if bias else ((n_out, n_in),)
    return Part(path, component, shapes, f"2·{rows}·{n_in}·{n_out}", rows)


def _norm(config: ModelConfig, path: str, width: str = "D") -> Part:
    return Part(path, "norm", ((width,),) * (2 if config.norm == "layernorm" else 1))
