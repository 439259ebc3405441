"""The parts of a model that hold weights or multiply matrices, as formulas, in forward order."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

from glassformer.families.blueprint import Blueprint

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


def stacks_of(blueprint: Blueprint) -> tuple[StackName, ...]:
    return ("encoder", "decoder") if blueprint.config.has_encoder else ("decoder",)


@lru_cache(maxsize=16)
def layers_of(blueprint: Blueprint, stack: StackName) -> tuple[Layer, ...]:
    config = blueprint.config
    if stack == "encoder":
        return (Layer(stack, None, False),) * config.n_encoder_layers
    return tuple(
        Layer(stack, config.window_of(index), blueprint.has_experts(index))
        for index in range(config.n_layers)
    )


def entry_parts(blueprint: Blueprint, stack: StackName) -> Iterator[Part]:
    """What comes before a stack's blocks. A shared embedding belongs to its first user."""
    config, width = blueprint.config, "De" if blueprint.d_embedding else "D"
    shared = config.has_encoder and config.source_vocab_size is None
    table = ("V" if shared or stack == "decoder" else "Vs", width)
    owned = () if shared and stack == "decoder" else (table,)
    yield Part(f"{stack}.embedding.tokens", "embedding", owned)
    if blueprint.unused_embedding and stack == "decoder":
        yield Part("unused_embedding", "embedding", (table,))
    if config.positions == "learned":
        yield Part(f"{stack}.embedding.positions", "embedding", (("P", "D"),))
    if blueprint.d_embedding:
        yield _linear(f"{stack}.embedding.widen", "embedding", "B·T", "De", "D")
    if blueprint.relative_buckets:
        yield Part(f"{stack}.relative_bias", "embedding", (("Nb", "H"),))
    if config.embedding_norm:
        yield _norm(blueprint, f"{stack}.embedding.norm")


def exit_parts(blueprint: Blueprint, stack: StackName) -> Iterator[Part]:
    """What follows a stack's blocks."""
    config, width = blueprint.config, "De" if blueprint.d_embedding else "D"
    if config.norm_placement == "pre" and blueprint.final_norm:
        yield _norm(blueprint, f"{stack}.norm")
    if stack == "decoder":
        if blueprint.d_embedding:
            yield _linear("decoder.narrow", "head", "B·T", "D", "De")
        head = _linear("head", "head", "B·T", width, "V", config.head_bias == "learned")
        yield head._replace(shapes=head.shapes[config.tie_embeddings :])


@lru_cache(maxsize=64)
def block_parts(blueprint: Blueprint, layer: Layer, fused: bool = False) -> tuple[Part, ...]:
    """One block's parts, with paths that start inside the block.

    If `fused`, the layers that the family's own code holds as one matrix are one part.
    """
    rows = f"B·{layer.length}"
    width = "Fs" if layer.stack == "encoder" and blueprint.encoder_d_ff else "F"
    attend = _latent_attention if blueprint.latent else _attention
    sublayers = {"attention": attend(blueprint, "attention", layer.length, layer.length)}
    if layer.stack == "decoder" and blueprint.config.has_encoder:
        sublayers["cross"] = attend(blueprint, "cross", "T", "S")
    dense = _ffn(blueprint, "ffn", rows, width)
    sublayers["ffn"] = _experts(blueprint) if layer.has_experts else dense

    parts: list[Part] = []
    for name, inner in sublayers.items():
        norm = [_norm(blueprint, f"{name}_residual.norm")] * blueprint.input_norms
        after = [_norm(blueprint, f"{name}_residual.output_norm")] * blueprint.output_norms
        pre_norm = blueprint.config.norm_placement == "pre"
        parts += [*norm, *inner, *after] if pre_norm else [*inner, *after, *norm]
    if fused and blueprint.idiom.fused_qkv:
        bias = blueprint.config.has_bias("qkv")
        parts = _fuse(parts, "qkv", _linear("attention.qkv", "attention", rows, "D", "Dqkv", bias))
    if fused and blueprint.idiom.fused_gate:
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


def _attention(blueprint: Blueprint, name: str, queries: str, keys: str) -> Iterator[Part]:
    config = blueprint.config
    for letter, length, heads in ("q", queries, "H"), ("k", keys, "G"), ("v", keys, "G"):
        path, width = f"{name}.{letter}", f"{heads}·E"
        yield _linear(path, "attention", f"B·{length}", "D", width, config.has_bias("qkv"))
        if config.qk_norm and letter != "v":
            yield _norm(
                blueprint, f"{path}_norm", width if blueprint.qk_norm_over == "all" else "E"
            )
    if blueprint.sinks:
        yield Part(f"{name}.sinks", "attention", (("H",),))
    yield Part(f"{name}.core.scores", "scores", flops=f"2·B·H·{queries}·{keys}·E")
    yield Part(f"{name}.core", "scores", flops=f"2·B·H·{queries}·{keys}·E")
    yield _linear(f"{name}.out", "attention", f"B·{queries}", "H·E", "D", config.has_bias("out"))


def _latent_attention(blueprint: Blueprint, name: str, queries: str, keys: str) -> Iterator[Part]:
    rows, bias = f"B·{queries}", blueprint.config.has_bias("qkv")
    if blueprint.latent and blueprint.latent.query_rank:
        yield _linear(f"{name}.q_pack", "attention", rows, "D", "Cq", bias)
        yield _norm(blueprint, f"{name}.q_norm", "Cq")
        yield _linear(f"{name}.q", "attention", rows, "Cq", "H·E")
    else:
        yield _linear(f"{name}.q", "attention", rows, "D", "H·E")
    yield _linear(f"{name}.kv_pack", "attention", rows, "D", "Ca", bias)
    yield _norm(blueprint, f"{name}.kv_norm", "Ckv")
    yield _linear(f"{name}.kv", "attention", rows, "Ckv", "H·Ekv")
    yield Part(f"{name}.core.scores", "scores", flops=f"2·B·H·{queries}·{keys}·E")
    yield Part(f"{name}.core", "scores", flops=f"2·B·H·{queries}·{keys}·Ev")
    yield _linear(f"{name}.out", "attention", rows, "H·Ev", "D", bias)


def _ffn(blueprint: Blueprint, name: str, rows: str, width: str = "F") -> Iterator[Part]:
    bias = blueprint.config.has_bias("ffn")
    if blueprint.config.activation == "swiglu":
        yield _linear(f"{name}.gate", "ffn", rows, "D", width, bias)
    yield _linear(f"{name}.up", "ffn", rows, "D", width, bias)
    yield _linear(f"{name}.down", "ffn", rows, width, "D", bias)


def _experts(blueprint: Blueprint) -> Iterator[Part]:
    """All X experts hold weights, but each token is multiplied by only K of them."""
    bias = blueprint.config.has_bias("ffn")
    yield _linear("ffn.router", "ffn", "B·T", "D", "X", bias)._replace(rows=None)
    for name, n_in, n_out in ("gate_up", "D", "2·Fx"), ("down", "Fx", "D"):
        one = _linear(f"ffn.experts.{name}", "experts", "B·T·K", n_in, n_out, bias)
        yield one._replace(shapes=tuple(("X", *shape) for shape in one.shapes))
    if blueprint.experts and blueprint.experts.shared:
        yield from _ffn(blueprint, "ffn.shared", "B·T", "Xs·Fx")


def _linear(
    path: str, component: Component, rows: str, n_in: str, n_out: str, bias: bool = False
) -> Part:
    shapes = ((n_out, n_in), (n_out,)) if bias else ((n_out, n_in),)
    return Part(path, component, shapes, f"2·{rows}·{n_in}·{n_out}", rows)


def _norm(blueprint: Blueprint, path: str, width: str = "D") -> Part:
    return Part(path, "norm", ((width,),) * (2 if blueprint.config.norm == "layernorm" else 1))
