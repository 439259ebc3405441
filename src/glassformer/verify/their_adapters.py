"""LoRA and QLoRA on a model of transformers', as PEFT and bitsandbytes run them."""

import re
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from glassformer.config.adapters import is_target, our_paths, require_targets
from glassformer.config.workload import Workload
from glassformer.errors import UserError
from glassformer.model.devices import narrow_dtype
from glassformer.model.nf4 import NF4Linear, bitsandbytes, blank_nf4, hold_in_nf4

# PEFT refuses a Mamba's out_proj, and breaks a router that returns more than its scores.
_SPARED = r".*\.(mixer|mamba)\.out_proj"
_ROUTER = r".*\.feed_forward\.router"


def with_their_adapters(model: Any, rank: int, workload: Workload) -> Any:
    try:
        from peft import LoraConfig, get_peft_model
    except ImportError as error:
        raise UserError("Checking LoRA under transformers needs PEFT: pip install peft") from error
    layers = _linear_layers(model)
    # They are named one by one, since PEFT's "all-linear" takes in some families' experts too.
    wanted = workload.lora_targets
    require_targets(wanted, [ours for path in layers for ours in our_paths(path)])
    targets = [path for path in layers if any(is_target(x, wanted) for x in our_paths(path))]
    has_values = not any(parameter.is_meta for parameter in model.parameters())
    kept = getattr(model, "_keep_in_fp32_modules", None) or ()  # as transformers' loader has it
    paths = [path for path in layers if workload.quantize and path.rpartition(".")[2] not in kept]
    plain: dict[str, Any] = {path: _as_linear(layers[path]) for path in paths}
    for path, layer in plain.items():
        model.set_submodule(path, _in_nf4(layer, workload) if has_values else layer)
    model.is_loaded_in_4bit = bool(plain) and has_values
    config = LoraConfig(
        r=rank, target_modules=targets, exclude_modules=_SPARED, init_lora_weights=has_values
    )
    # PEFT would import bitsandbytes unasked, which takes seconds and lets that fetch code.
    is_needed = partial(bool, model.is_loaded_in_4bit)
    with (
        patch("peft.tuners.lora.model.is_bnb_available", is_needed),
        patch("peft.tuners.lora.model.is_bnb_4bit_available", is_needed),
        warnings.catch_warnings(action="ignore"),  # of the settings that it puts right by itself
    ):
        model = get_peft_model(model, config)
    for layer in () if has_values else plain.values():
        hold_in_nf4(layer, blank_nf4(layer.weight.numel(), layer.weight.device))
        layer.__class__ = _WithoutValues
    return model


class _WithoutValues(NF4Linear):
    """Stands in for the library's layer, which needs values. That answers in its input's type."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).to(x.dtype)


def _linear_layers(model: Any) -> dict[str, Any]:
    head = model.get_output_embeddings()
    return {
        path: layer
        for path, layer in model.named_modules()
        if layer is not head
        and (isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D")
        and not re.fullmatch(_ROUTER, path)
    }


def _as_linear(layer: Any) -> nn.Linear:
    """GPT-2's layers hold their matrices transposed."""
    if isinstance(layer, nn.Linear):
        return layer
    linear = nn.Linear(layer.nx, layer.nf, device="meta")
    linear.weight, linear.bias = nn.Parameter(layer.weight.T.contiguous()), layer.bias
    return linear


def _in_nf4(layer: nn.Linear, workload: Workload) -> nn.Module:
    theirs = bitsandbytes().nn
    dtype = torch.float32 if workload.precision == "fp32" else narrow_dtype(workload.precision)
    small = theirs.Linear4bit(layer.in_features, layer.out_features, False, dtype, device="meta")
    small.weight = theirs.Params4bit(layer.weight.detach(), quant_type="nf4", module=small)
    small.bias = layer.bias
    # To serve on a CPU with AVX-512, it would repack the matrix, which fails for many shapes.
    small.support_avx512bf16_for_cpu = False
    return small.to(layer.weight.device)  # which quantizes it


def scales_of(model: nn.Module) -> Iterator[Tensor]:
    """What bitsandbytes holds beside a matrix, as neither a parameter nor a buffer."""
    for parameter in model.parameters():
        if state := getattr(parameter, "quant_state", None):
            yield from (state.absmax, state.code, state.offset)
            yield from (state.state2.absmax, state.state2.code)
