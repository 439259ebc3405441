"""A base and its adapter, which are stored apart: in one of our folders, or as PEFT has them.

Our model.safetensors then holds the base as it was, in NF4 if it was trained so, and beside each
adapted layer its `lora_a` and `lora_b`.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from glassformer.config.fields import Positive, build, normalize
from glassformer.config.model import ModelConfig
from glassformer.errors import UserError
from glassformer.families.registry import RUNNABLE
from glassformer.faster.stand_in import shallow_copy
from glassformer.model.blank import blank_model
from glassformer.model.lora import (
    Adapter,
    adapters_of,
    attach,
    detach,
    is_our_linear,
    merge,
    merged_matrix,
    quantizable,
    quantize,
    use_nf4,
)
from glassformer.model.nf4 import blank_nf4, nf4_sizes
from glassformer.model.transformer import Transformer
from glassformer.store.assemble import assemble
from glassformer.store.layout import named_tensors
from glassformer.store.locate import Location
from glassformer.store.peft import read_peft
from glassformer.store.targets import fitting_family
from glassformer.store.tensors import open_weights

_CPU = torch.device("cpu")
_PART = re.compile(r".+\.(lora_[ab]|nf4_(codes|scales|constants))")


@dataclass(frozen=True)
class AdapterRecord:
    """The "adapter" of a config.json. The folder needs no base, but an exported adapter does."""

    scale: Positive = 1.0
    base: str | None = None  # unset, it was in memory or was edited
    revision: str | None = None
    family: str | None = None  # the base's model_type, if it is one of Hugging Face's

    def __post_init__(self) -> None:
        normalize(self)


def adapter_record(location: Location) -> AdapterRecord:
    """What an adapter has to say of its base, if it lies in this location or is added to it."""
    if location.own_adapter is not None:
        return build(AdapterRecord, location.own_adapter)
    family = location.family.model_type if location.family else None
    if hub := location.repository:
        return AdapterRecord(base=hub.name, revision=hub.revision, family=family)
    return AdapterRecord(base=str(location.folder), family=family)


def is_adapter_part(name: str) -> bool:
    return bool(_PART.fullmatch(name))


class _Made(NamedTuple):
    """Stands in for a weight file, with a tensor that is made when it is taken."""

    make: Callable[[], Tensor]

    def take(self, name: str) -> Tensor:
        return self.make()


def open_as_stored(location: Location, config: ModelConfig) -> Transformer:
    """With nothing merged or converted. Its base is a view of the files, and takes no memory."""
    family = location.family
    files: dict[str, Any] = open_weights(location)
    names = filter(is_adapter_part, list(files) if location.own_adapter is not None else ())
    parts = {name: files.pop(name).take(name).clone() for name in names}
    for name, blank in named_tensors(blank_model(config)).items() if parts else ():
        if f"{name.removesuffix('.weight')}.nf4_codes" in parts and name not in files:
            files[name] = _Made(partial(torch.zeros(()).expand, blank.shape))  # until `install`
    model = assemble(config, family, files, _CPU, None, convert=lambda view: view)
    install(model, parts, adapter_record(location).scale)
    if location.adapter:
        family = family or fitting_family(config, RUNNABLE, "PEFT")
        for path, adapter in read_peft(location.adapter, model, family).items():
            attach(model.get_submodule(path), adapter)
    return model


def install(model: Transformer, parts: Mapping[str, Tensor], scale: float) -> None:
    """Give the model's layers their NF4 tensors and their adapters, by our names for those."""
    by_layer: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in parts.items():
        path, _, leaf = name.rpartition(".")
        by_layer[path][leaf] = tensor
    layers: dict[str, Any] = {path: x for path, x in model.named_modules() if is_our_linear(x)}
    for path, own in by_layer.items():
        if path not in layers or not _fits(layers[path], own):
            raise UserError(
                f"The adapter or the NF4 tensors of {path:.120} do not fit the model. Use the "
                "config.json that was saved with the weights, and the same edit if there was one."
            )
        if packed := {leaf: own[leaf] for leaf in own if leaf.startswith("nf4_")}:
            use_nf4(layers[path], {leaf: x.to(_CPU) for leaf, x in packed.items()})
        if "lora_a" in own:
            a, b = (own[leaf].to(_CPU, torch.float32, copy=True) for leaf in ("lora_a", "lora_b"))
            attach(layers[path], Adapter(a, b, scale))


def _fits(layer: nn.Linear, tensors: Mapping[str, Tensor]) -> bool:
    """The kernels of NF4 trust the sizes that they are told."""
    n_out, n_in, meta = layer.out_features, layer.in_features, torch.device("meta")
    wanted: dict[str, Tensor] = {}
    if any(leaf.startswith("nf4_") for leaf in tensors):
        wanted |= blank_nf4(n_out * n_in, meta)
    if "lora_a" in tensors:
        rank = tensors["lora_a"].numel() // n_in
        wanted["lora_a"] = torch.empty(rank, n_in, device=meta)
        wanted["lora_b"] = torch.empty(n_out, rank, device=meta)

    def kinds(group: Mapping[str, Tensor]) -> dict[str, object]:
        return {leaf: (x.shape, x.is_floating_point() or x.dtype) for leaf, x in group.items()}

    return kinds(tensors) == kinds(wanted)


def merged_files(model: Transformer) -> dict[str, Any]:
    """The tensors of a plain model that computes the same, each merged only when it is taken."""
    files = {name: _Made(x.detach) for name, x in named_tensors(model).items()}
    for name in [*nf4_sizes(model), *(f"{path}.weight" for path in adapters_of(model))]:
        files[name] = _Made(partial(merged_matrix, model.get_submodule(name.rpartition(".")[0])))
    return {name: file for name, file in files.items() if not is_adapter_part(name)}


def open_in_nf4(location: Location, config: ModelConfig, device: torch.device) -> Transformer:
    """To be adapted. Each matrix goes from its file to NF4 on the device, and the rest to fp32."""
    model = open_as_stored(location, config)
    layers: list[Any] = list(quantizable(model).values())
    widen(model, but=layers)  # first, or the small tensors would keep the files' pages in memory
    quantize(layers, device)
    for layer in layers:
        if earlier := detach(layer):
            layer.earlier_a, layer.earlier_b, _ = earlier.at_scale(1.0)
    for path in adapters_of(model):
        merge(model.get_submodule(path))
    return model


def widen(model: nn.Module, but: Sequence[nn.Module] = ()) -> None:
    """Copy its numbers out of their files, into fp32, except the matrices of these layers."""
    kept = {layer._parameters.get("weight") for layer in but}
    for tensor in named_tensors(model).values():
        if tensor.is_floating_point() and tensor not in kept:
            tensor.data = tensor.to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def without_adapters(model: Transformer) -> Transformer:
    """A model that computes the same with plain linear layers. It shares all other tensors."""
    if not (adapters_of(model) or nf4_sizes(model)):
        return model
    merge(plain := shallow_copy(model))
    return plain


def to_store(model: Transformer, record: AdapterRecord) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """What config.json says of the model's adapters, and the tensors of its model.safetensors."""
    tensors, adapters = named_tensors(model), adapters_of(model)
    if not (adapters or nf4_sizes(model)):
        return {}, tensors
    scale = next((adapter.scale for adapter in adapters.values()), 1.0)
    tensors = {name: x if is_adapter_part(name) else _narrowest(x) for name, x in tensors.items()}
    tensors |= {f"{path}.lora_b": adapter.at_scale(scale).b for path, adapter in adapters.items()}
    return {"adapter": asdict(replace(record, scale=scale))}, tensors


def _narrowest(tensor: Tensor) -> Tensor:
    """A frozen tensor that came in 16 bits goes back to them, which loses nothing."""
    for dtype in (torch.bfloat16, torch.float16) if tensor.dtype == torch.float32 else ():
        if torch.equal((narrow := tensor.detach().to(dtype)).float(), tensor):
            return narrow
    return tensor
