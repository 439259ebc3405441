"""Write a GGUF file that llama.cpp runs."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from glassformer.config.model import ModelConfig
from glassformer.errors import UserError
from glassformer.families.weights import Rule, link, within
from glassformer.model.positions import RotaryAngles
from glassformer.model.transformer import Transformer
from glassformer.store.files import replacing
from glassformer.store.gguf_shapes import add_shape, gguf_architecture, scaling_of
from glassformer.store.gguf_vocabulary import add_vocabulary, model_name
from glassformer.store.layout import join, named_tensors
from glassformer.text.tokenizer import Tokenizer

GgufType = Literal["f32", "f16", "q8_0"]
_Kind = gguf.GGMLQuantizationType

_FILE_TYPES = {
    "f32": gguf.LlamaFileType.ALL_F32,
    "f16": gguf.LlamaFileType.MOSTLY_F16,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
}
_BLOCKS_AT_ONCE = 2**14  # so that they stay in the processor's cache
_NEARLY_HALF = 0.5 - 2**-25  # a whole half would round the float just below 0.5 up to 1
_MATRICES = ("gate", "up", "down")
_BLOCK = (
    Rule("attn_norm", "attention_residual.norm"),
    *(Rule(f"attn_{name}", f"attention.{name}") for name in ("q", "k", "v", "q_norm", "k_norm")),
    Rule("attn_output", "attention.out"),
    Rule("post_attention_norm", "attention_residual.output_norm"),
    Rule("ffn_norm", "ffn_residual.norm"),
    *(Rule(f"ffn_{name}", f"ffn.{name}") for name in _MATRICES),
    Rule("ffn_gate_inp", "ffn.router.logits"),
    *(Rule(f"ffn_{name}_exps", "ffn.experts.{}." + name) for name in _MATRICES),
    Rule("post_ffw_norm", "ffn_residual.output_norm"),
)
_QKV = Rule("attn_qkv", "attention.q attention.k attention.v")
_FUSED = {"gpt2": [_QKV], "phi3": [_QKV, Rule("ffn_up", "ffn.gate ffn.up")]}


def write_gguf(
    model: Transformer,
    tokenizer: Tokenizer,
    sampling: Mapping[str, Any],
    path: Path,
    precision: GgufType,
    own_family: str | None = None,
) -> str:
    """Returns the architecture. `sampling` has the names of a generation_config.json."""
    architecture = gguf_architecture(model.config, own_family)
    writer = gguf.GGUFWriter(None, architecture)
    writer.add_name(model_name(path.stem.encode(errors="replace").decode(), tokenizer))
    writer.add_file_type(_FILE_TYPES[precision])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_shape(writer, model.config)
    _add_sampling(writer, sampling, model.config)
    add_vocabulary(writer, tokenizer, model.config.vocab_size)
    # The index comes before the data, so the tensors are gone through twice and never all held.
    for name, tensor in _tensors(model, architecture):
        kind = _kind(name, tensor, precision)
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size = tensor.numel() // block * block_bytes
        writer.add_tensor_info(name, tuple(tensor.shape), np.dtype(np.float32), size, kind)
    with replacing(path) as partial:
        try:
            writer.write_header_to_file(partial)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, tensor in _tensors(model, architecture):
                writer.write_tensor_data(_encode(name, tensor, _kind(name, tensor, precision)))
        except OSError as error:
            raise OSError(f"{path} cannot be written ({error}). Is the disk full?") from error
        finally:
            writer.close()
    return architecture


def _add_sampling(
    writer: gguf.GGUFWriter, sampling: Mapping[str, Any], config: ModelConfig
) -> None:
    """A filter that is off is written too, since llama.cpp would switch on one of its own."""
    writer.add_sampling_temp(sampling["temperature"])
    writer.add_sampling_top_k(min(sampling.get("top_k", 0), config.vocab_size))
    writer.add_sampling_top_p(sampling.get("top_p", 1.0))
    writer.add_sampling_min_p(sampling.get("min_p", 0.0))
    # The order of transformers and of our own sampler. llama.cpp's has the temperature last.
    writer.add_sampling_sequence("penalties;temperature;top_k;top_p;min_p")
    if (penalty := sampling.get("repetition_penalty", 1)) != 1:
        writer.add_sampling_penalty_repeat(penalty)
        writer.add_sampling_penalty_last_n(config.context)


def _tensors(model: Transformer, architecture: str) -> Iterator[tuple[str, Tensor]]:
    config, ours = model.config, named_tensors(model)
    rules = (
        Rule("token_embd", "decoder.embedding.tokens"),
        Rule("position_embd", "decoder.embedding.positions"),
        *within("blk.{}", "decoder.blocks.{}", *_BLOCK, *_FUSED.get(architecture, ())),
        Rule("output_norm", "decoder.norm"),
        Rule("output", "head"),
    )
    for place in link(rules, ours, config):
        tensor, module = join(ours, place), place.theirs.split(".")[-2]
        if architecture in ("llama", "smollm3") and module in ("attn_q", "attn_k"):
            # Their RoPE turns neighbouring channels together, where ours turns i with i + E/2.
            tensor = tensor.unflatten(0, (-1, 2, config.d_head // 2)).transpose(1, 2).flatten(0, 2)
        if config.offset_gains and module.endswith("norm"):
            tensor = tensor.float() + 1
        if architecture == "gemma3" and module == "attn_q_norm":
            tensor = tensor * _sharpening(config)
        yield place.theirs, tensor
    scaling = scaling_of(config)
    if scaling and scaling.kind == "llama3":
        yield "rope_freqs.weight", _slowdowns(config)
    if scaling and scaling.kind == "longrope":
        yield "rope_factors_long.weight", torch.tensor(scaling.long_factors)
        yield "rope_factors_short.weight", torch.tensor(scaling.short_factors)


def _sharpening(config: ModelConfig) -> float:
    """llama.cpp has no key for the scale of the scores, so the queries' gains make up for it."""
    is_27b = config.n_layers == 62  # which is how it knows the one Gemma 3 with another scale
    assumed = config.d_model // config.n_heads if is_27b else config.d_head
    return (config.attention_scale or config.d_head**-0.5) * assumed**0.5


def _slowdowns(config: ModelConfig) -> Tensor:
    """How many times slower than in plain RoPE each pair of channels turns."""
    angles = []
    for scaling in (None, config.rope_scaling):
        cos, sin = RotaryAngles(replace(config, rope_scaling=scaling))(torch.ones(1))
        angles.append(torch.atan2(sin, cos).flatten())
    return angles[0] / angles[1]


def _kind(name: str, tensor: Tensor, precision: GgufType) -> gguf.GGMLQuantizationType:
    if tensor.ndim == 1 or "position_embd" in name or "ffn_gate_inp" in name:
        return _Kind.F32  # llama.cpp adds and multiplies by these in fp32 alone
    kind = gguf.GGMLQuantizationType[precision.upper()]
    return _Kind.F16 if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] else kind


def _encode(name: str, tensor: Tensor, kind: gguf.GGMLQuantizationType) -> NDArray[Any]:
    tensor = tensor.cpu().contiguous()
    if kind == _Kind.Q8_0:
        return _in_q8_0(tensor).numpy()
    if kind == _Kind.F32:
        return tensor.float().numpy()
    if overflows(narrow := tensor.half()):
        raise UserError(f"{name} has values too large for f16. Export with --type f32.")
    return narrow.numpy()


def overflows(narrowed: Tensor) -> bool:
    """By its extremes, which are found far sooner than `isinf` goes through it."""
    return bool(torch.stack(narrowed.aminmax()).isinf().any())


def _in_q8_0(tensor: Tensor) -> Tensor:
    """The bytes of `gguf.quantize`, ten times as fast: an f16 scale, then 32 levels, and so on."""
    blocks = tensor.view(-1, 32)
    encoded = torch.empty(len(blocks), 2 + 32, dtype=torch.int8)
    for part, place in zip(*(x.split(_BLOCKS_AT_ONCE) for x in (blocks, encoded)), strict=True):
        values = part.float()
        scales = values.abs().amax(dim=1, keepdim=True) / 127
        levels = values * torch.where(scales == 0, 0, 1 / scales)
        place[:, :2] = scales.half().view(torch.int8)
        place[:, 2:] = levels.add_(levels.sign(), alpha=_NEARLY_HALF)  # then cut toward zero
    return encoded
