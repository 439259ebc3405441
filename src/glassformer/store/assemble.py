"""Fill a model from its weight files, one tensor at a time, so that only one copy ever exists."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from glassformer.config.model import ModelConfig
from glassformer.errors import UserError
from glassformer.families.family import Family
from glassformer.model.blank import blank_model
from glassformer.model.transformer import Transformer
from glassformer.store.layout import named_tensors, names_of_each, split, their_shape
from glassformer.store.matching import match_tensors, mismatch
from glassformer.store.tensors import WeightFile

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# A larger model computes straight from its mapped file where it can. A smaller one is copied in
# an instant, and then does not care what becomes of the file.
_MAP_FROM_PARAMETERS = 2**26


def assemble(
    config: ModelConfig,
    family: Family | None,
    files: Mapping[str, WeightFile],
    device: torch.device,
    dtype: torch.dtype | None,
    convert: Callable[[Tensor], Tensor] | None = None,
) -> Transformer:
    """With no family the names are our own, and with no dtype each tensor keeps its own.

    `convert` is given each stored tensor, and says what the model holds in its place.
    """
    if (n_layers := config.n_layers + config.n_encoder_layers) > len(files):
        raise mismatch(f"it has {n_layers} layers, and they are only {len(files)} tensors")
    model = blank_model(config)
    blanks, aliases = named_tensors(model), names_of_each(model)
    always_copy = sum(map(torch.numel, blanks.values())) < _MAP_FROM_PARAMETERS
    plan = match_tensors(config, aliases, family, files)
    # A tensor exists twice while it is converted, so the largest go first, while there is room.
    for place in sorted(plan, key=lambda place: -blanks[place.ours[0]].numel()):
        stored = _read(plan[place], files, their_shape(blanks, place))
        for name, view in split(stored, place, blanks).items():
            copy = always_copy or not view.is_contiguous() or view.data_ptr() % view.itemsize != 0
            if convert:
                tensor = convert(view)
            else:
                tensor = view.to(device, dtype, copy=copy, memory_format=torch.contiguous_format)
            _install(model, aliases[name], tensor, isinstance(blanks[name], nn.Parameter))
    return model.eval()


def _read(names: list[str], files: Mapping[str, WeightFile], shape: tuple[int, ...]) -> Tensor:
    """The one tensor that these names stand for. With no name, zeros."""
    tensors = [files[name].take(name) for name in names]
    for name, tensor in zip(names, tensors, strict=True):
        if tensor.shape != shape:
            raise mismatch(f"it needs {name} of shape {shape}, not {tuple(tensor.shape)}")
        if tensor.dtype not in _FLOATS:
            raise UserError(
                f"{name} is {tensor.dtype}. Use a copy of the model that is not quantized."
            )
        if tensor is not tensors[0] and not torch.equal(tensor, tensors[0]):
            raise mismatch(f"tie_word_embeddings ties {name} to {names[0]}, but they differ")
    return tensors[0] if tensors else torch.zeros(shape)


def _install(model: nn.Module, names: list[str], tensor: Tensor, is_parameter: bool) -> None:
    is_ready = isinstance(tensor, nn.Parameter) or not is_parameter
    value = tensor if is_ready else nn.Parameter(tensor)
    for name in names:
        module, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(module), leaf, value)
