"""Fill a model from its weight files, one tensor at a time, so that only one copy ever exists."""

import re
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor, nn

from glassformer.config.model import ModelConfig
from glassformer.errors import UserError
from glassformer.families.family import Family
from glassformer.families.weights import Link, link
from glassformer.model.blank import blank_model
from glassformer.model.transformer import Transformer
from glassformer.store.layout import named_tensors, names_of_each, split, their_shape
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
        raise _mismatch(f"it has {n_layers} layers, and they are only {len(files)} tensors")
    model = blank_model(config)
    blanks, aliases = named_tensors(model), names_of_each(model)
    always_copy = sum(map(torch.numel, blanks.values())) < _MAP_FROM_PARAMETERS
    plan = _plan(aliases, family, files)
    # The largest go first, so that each one's moment in both forms comes before memory is full.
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


def _plan(
    aliases: Mapping[str, list[str]], family: Family | None, stored: Collection[str]
) -> dict[Link, list[str]]:
    """For each tensor that is needed, the stored ones that hold it. Nothing may be left over."""
    if family is None:
        plan = {Link(name, (name,), "same"): [name] if name in stored else [] for name in aliases}
        _check_complete(
            [place.theirs for place in plan if not plan[place]], set(stored) - set(aliases)
        )
        return plan

    def spellings(*names: str | None) -> list[str]:
        bare = [name.removeprefix(family.base_prefix) for name in names if name]
        return [name for name in dict.fromkeys([*names, *bare]) if name and name in stored]

    plan, shared = {}, spellings(family.shared)
    for place in link(family.weights, aliases):
        names = aliases[place.ours[0]]
        plan[place] = spellings(*(alias.theirs for alias in link(family.weights, names)))
        if ".embedding.tokens." in names[0] and (not plan[place] or _spans_both_stacks(names)):
            plan[place] += shared
    missing = [place.theirs for place in plan if not plan[place]]
    unused = set(stored).difference(shared, *plan.values())
    _check_complete(
        [name for name in missing if not re.fullmatch(family.optional, name)],
        [name for name in unused if not re.fullmatch(family.derived, name)],
    )
    return plan


def _spans_both_stacks(names: list[str]) -> bool:
    return sum(".embedding." in name for name in names) > 1


def _check_complete(missing: Collection[str], leftover: Collection[str]) -> None:
    _check_for_wrapper(missing, leftover)
    faults = []
    for verb, names in (("they lack", missing), ("it has no place for", leftover)):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            faults.append(f"{verb} {min(names):.120}{more}")
    if faults:
        raise _mismatch("; ".join(faults))


def _check_for_wrapper(missing: Collection[str], leftover: Collection[str]) -> None:
    """Where a needed tensor is there under a longer name, the config is not to blame."""
    if not missing:
        return
    needed = min(missing)
    parts = needed.split(".")
    for name in sorted(leftover):
        found = name.split(".")
        rest = iter(found)
        extra = [part for part in dict.fromkeys(found) if found.count(part) > parts.count(part)]
        if all(part in rest for part in parts):  # in this order, with others between them
            raise UserError(
                f"The weights were saved from inside a wrapper: they have {name:.160} for "
                f"{needed}, with an extra {'.'.join(extra)!r:.80}. Save the model that is "
                "inside it (for peft, the result of `merge_and_unload()`)."
            )


def _read(names: list[str], files: Mapping[str, WeightFile], shape: tuple[int, ...]) -> Tensor:
    """The one tensor that these names stand for. With no name, zeros."""
    tensors = [files[name].take(name) for name in names]
    for name, tensor in zip(names, tensors, strict=True):
        if tensor.shape != shape:
            raise _mismatch(f"it needs {name} of shape {shape}, not {tuple(tensor.shape)}")
        if tensor.dtype not in _FLOATS:
            raise UserError(
                f"{name} is {tensor.dtype}. Use a copy of the model that is not quantized."
            )
        if tensor is not tensors[0] and not torch.equal(tensor, tensors[0]):
            raise _mismatch(f"tie_word_embeddings ties {name} to {names[0]}, but they differ")
    return tensors[0] if tensors else torch.zeros(shape)


def _install(model: nn.Module, names: list[str], tensor: Tensor, is_parameter: bool) -> None:
    is_ready = isinstance(tensor, nn.Parameter) or not is_parameter
    value = tensor if is_ready else nn.Parameter(tensor)
    for name in names:
        module, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(module), leaf, value)


def _mismatch(fault: str) -> UserError:
    return UserError(
        f"The model's config disagrees with its weights: {fault}. "
        "Use the config.json that was saved with them."
    )
