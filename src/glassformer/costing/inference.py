"""Running a model: its weights at each width, its KV cache, and the FLOPs of one more token."""

from collections import Counter
from typing import NamedTuple

from glassformer.costing.formula import sizes_of
from glassformer.costing.job import Job
from glassformer.costing.parts import block_parts, entry_parts, exit_parts
from glassformer.graph.wiring import Layer, layers_of

WEIGHT_BITS = (32, 16, 8, 4)


class CacheLayer(NamedTuple):
    window: int | None
    formula: str
    bytes: int


def kv_cache(job: Job) -> list[CacheLayer]:
    """What each decoder layer keeps, once it has read the batch."""
    sizes, layers = sizes_of(job.config, job.workload), layers_of(job.config, "decoder")
    width = 4 if job.workload.precision == "fp32" else 2
    token = "Ca" if job.config.latent else "2·G·E"
    cross = f" + {width}·B·S·{token}" if job.config.has_encoder else ""

    def one(layer: Layer) -> CacheLayer:
        # transformers drops a key as soon as no later query can see it, one token before we do.
        kept = layer.window and layer.window - (job.stack == "transformers")
        formula = f"{width}·B·{'T' if kept is None or kept >= sizes['T'] else kept}·{token}{cross}"
        return CacheLayer(layer.window, formula, sizes[formula])

    by_kind = {layer: one(layer) for layer in set(layers)}
    return [by_kind[layer] for layer in layers]


def decode_formula(job: Job) -> str:
    """The FLOPs for the last token of each sequence, with all the earlier ones in the cache."""
    config, terms = job.config, Counter[str]()
    for part in *entry_parts(config, "decoder"), *exit_parts(config, "decoder"):
        terms[part.flops.replace("·T", "", 1)] += 1
    for layer, count in Counter(layers_of(config, "decoder")).items():
        n_keys = f"·{layer.window}" if layer.window and layer.window < job.workload.seq else "·T"
        for part in block_parts(config, layer):
            if part.path == "attention.kv":  # a latent cache is unpacked again, all of it
                terms[part.flops] += count
            elif part.path not in ("cross.k", "cross.v"):  # the source's are in the cache
                terms[part.flops.replace("·T", "", 1).replace("·T", n_keys)] += count
    return " + ".join(f"{count}·{term}" for term, count in terms.items() if term != "0")
