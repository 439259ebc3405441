"""The serving record of a model that the graph describes."""

import re
from collections.abc import Iterator
from contextlib import suppress

from glassformer.config.model import ModelConfig
from glassformer.config.workload import Workload
from glassformer.costing.architecture import Architecture
from glassformer.costing.formula import Sizes, sizes_of
from glassformer.costing.inference import kept_by
from glassformer.costing.job import Job
from glassformer.costing.parts import Part, block_parts, entry_parts, exit_parts, parts_of_block
from glassformer.costing.serving.record import Cache, Role, ServedModel, Weight
from glassformer.errors import UserError
from glassformer.families.describe import left_out
from glassformer.graph.wiring import Layer, layers_of

# A quantization_config names modules as transformers usually does.
_THEIR_NAMES = {
    "decoder": "model",
    "blocks": "layers",
    "attention": "self_attn",
    "ffn": "mlp",
    "router": "gate",
    "shared": "shared_experts",
    "head": "lm_head",
    "out": "o_proj",
    "q_pack": "q_a_proj",
    "kv_pack": "kv_a_proj_with_mqa",
    "kv": "kv_b_proj",
} | {name: f"{name}_proj" for name in ("q", "k", "v", "qkv", "gate", "up", "gate_up", "down")}
_IN_LINEAR_ATTENTION = dict.fromkeys("qkv", "in_proj_qkv") | {
    "gate": "in_proj_z",
    "write": "in_proj_b",
    "forget": "in_proj_a",
    "out": "out_proj",
}


def served_model(architecture: Architecture) -> ServedModel:
    config, theirs = architecture.config, architecture
    with suppress(UserError):  # a family's files hold some matrices fused, which GGUF's types heed
        theirs = architecture.for_transformers()
    job = Job(config, Workload(1, 1), "transformers", family=theirs.family)
    sizes = sizes_of(config, job.workload)
    layers = () if config.encoder_only else layers_of(config, "decoder")
    caches = {layer: list(_caches(config, layer, sizes)) for layer in set(layers)}
    values = architecture.values or {}
    return ServedModel(
        tuple(weight for path, part in _parts(job) for weight in _weights(path, part, sizes)),
        tuple(cache for layer in layers for cache in caches[layer]),
        config.d_model,
        config.n_heads,
        config.context,
        config.experts.active / config.experts.count if config.experts else 1.0,
        values,
        tuple(part for part in left_out(values) if part in ("vision", "extra_heads")),
    )


def _parts(job: Job) -> Iterator[tuple[str, Part]]:
    for stack in job.config.stacks:
        yield from ((part.path, part) for part in entry_parts(job.config, stack))
        for index, layer in enumerate(layers_of(job.config, stack)):
            for path, part in parts_of_block(job, layer).items():
                if layer.config.linear_attention and path.startswith("attention."):
                    name = path.removeprefix("attention.")
                    path = f"linear_attn.{_IN_LINEAR_ATTENTION.get(name, name)}"
                yield f"{stack}.blocks.{index}.{path}", part
        yield from ((part.path, part) for part in exit_parts(job.config, stack))


def _weights(path: str, part: Part, sizes: Sizes) -> Iterator[Weight]:
    name = ".".join(_THEIR_NAMES.get(word, word) for word in path.replace(".logits", "").split("."))
    reads_source = bool(re.match(r"encoder\.(?!embedding\.tokens)|.*\.cross\.[kv]$", path))
    for symbols in part.shapes:
        shape = tuple(sizes[symbol] for symbol in symbols)
        yield Weight(name, shape, _role(part, len(shape)), reads_source)


def _role(part: Part, n_axes: int) -> Role:
    if part.component == "experts":
        return "expert" if n_axes == 3 else "other"
    if n_axes != 2:
        return "other"
    if part.path.endswith(".tokens"):
        return "embedding"
    if part.path == "head" or ".router" in part.path:
        return "head" if part.path == "head" else "router"
    return "linear" if part.rows else "other"


def _caches(config: ModelConfig, layer: Layer, sizes: Sizes) -> Iterator[Cache]:
    """With one token on each side, attention's FLOPs are those of one query and one key."""

    def flops(path: str) -> int:
        cores = (part for part in block_parts(config, layer) if part.component == "scores")
        return sum(sizes[part.flops] for part in cores if part.path.startswith(path))

    kept = kept_by(config, layer)
    for each in kept:
        path = "cross" if each.kind == "cross" else "attention"
        n_flops = flops(path) if each is kept[0] or path == "cross" else 0
        window = layer.window if path == "attention" else None
        yield Cache(each.kind, sizes[each.values], sizes[each.heads], n_flops, window, each.width)
