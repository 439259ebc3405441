"""A model's weights in one format: their bytes, and each GPU's share of them."""

from collections import Counter
from functools import cache, partial

from glassformer.config.fields import field_name
from glassformer.costing.serving import gguf
from glassformer.costing.serving.record import ServedModel, Weight
from glassformer.costing.serving.schemes import (
    SCHEMES,
    Blocks,
    Rule,
    Scheme,
    in_blocks,
    read_quantization,
)
from glassformer.errors import UserError, unknown_name

_WIDTHS = {"fp32": 4, "bf16": 2, "fp16": 2}
_TYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
FORMATS = (*_WIDTHS, *SCHEMES, *gguf.MIXES)
_OUR_SCHEMES: dict[str, Scheme] = {
    "int8": SCHEMES["int8"],
    "int4": lambda rows, columns: Blocks(4, 1, 32, 8)(rows, columns) + 4 * rows,
}


class Weights:
    """With no `quantize`, they are as the config says, and in bf16 if it says nothing.

    On a CPU they are as our engine holds them: as stored, or with every matrix in int8 or int4.
    """

    def __init__(self, model: ServedModel, quantize: str | None, on_cpu: bool = False) -> None:
        self.model = model
        self.quantize = quantize and field_name(str(quantize))
        is_ours = on_cpu and self.quantize in _OUR_SCHEMES
        if self.quantize in ("int4", "4bit", "4_bit", "q4") and not is_ours:
            raise UserError("Formats of 4 bits differ in size. Name one: awq, gptq, nf4 or q4_k_m.")
        if self.quantize and self.quantize not in FORMATS and not is_ours:
            raise unknown_name("format", str(quantize), FORMATS)
        own_type = _TYPES.get(str(_setting(model, "dtype") or _setting(model, "torch_dtype")))
        own_type = own_type or ("fp32" if on_cpu else None)
        self.name = self.quantize or own_type or "bf16"
        self.plain_width = _WIDTHS.get(self.name, 4 if is_ours else 2)  # of what is not quantized
        # Of activations. Our engine computes in fp32 whatever holds the weights.
        self.width = 4 if on_cpu and not self.quantize else self.plain_width
        self.header_bytes = gguf.header_bytes(model) if self.name in gguf.MIXES else 0
        rule: Rule | None = None
        if is_ours:
            rule = partial(_for_every_matrix, _OUR_SCHEMES[self.name])
        elif self.name in SCHEMES:
            rule = in_blocks(SCHEMES[self.name])
        elif not quantize and (settings := _setting(model, "quantization_config")):
            self.name, rule = read_quantization(settings)
        self.is_assumed = not (quantize or own_type or rule)
        if self.header_bytes:
            self.sizes = gguf.tensor_bytes(model, self.name)
        else:
            self.sizes = [self._size(weight, rule) for weight in model.weights]
        self.on_each = cache(self._on_each)

    def _size(self, weight: Weight, rule: Rule | None) -> int:
        if not (rule and (scheme := rule(weight))):
            return weight.size * self.plain_width
        rows, columns = weight.shape[-2:]
        return weight.size // (rows * columns) * scheme(rows, columns)

    def _on_each(self, gpus: int) -> Counter[str]:
        """One GPU's bytes, by when they are read: "always", "routed", "source" or "never"."""
        head, shares = self.model.head, Counter[str](never=self.header_bytes)
        plain = (cache for cache in self.model.caches if cache.kind not in ("state", "latent"))
        kv_heads = min((cache.heads for cache in plain), default=gpus)
        for weight, size in zip(self.model.weights, self.sizes, strict=True):
            if weight.role in ("other", "router") or weight.kind == "pack":
                share = size
            elif weight.kind in ("k", "v"):
                share = -(-size * -(-kv_heads // gpus) // kv_heads)
            else:
                share = -(-size // gpus)
            shares[use_of(weight, head)] += share
        return shares


def use_of(weight: Weight, head: Weight | None) -> str:
    """A token reads one row of a table, which counts as nothing."""
    if weight.role == "embedding" and weight is not head:
        return "never"
    return "source" if weight.reads_source else "routed" if weight.role == "expert" else "always"


def _for_every_matrix(scheme: Scheme, weight: Weight) -> Scheme | None:
    return None if weight.role in ("other", "router") else scheme


def _setting(model: ServedModel, key: str) -> object:
    text = model.values.get("text_config")
    return model.values.get(key) or (text.get(key) if isinstance(text, dict) else None)
