"""LoRA adapters as PEFT stores them, read and written through a family's weight rules."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from glassformer.errors import UserError
from glassformer.families.family import Family
from glassformer.families.registry import MULTIMODAL
from glassformer.families.weights import Link, link
from glassformer.model.blank import blank_model
from glassformer.model.lora import Adapter
from glassformer.model.transformer import Transformer
from glassformer.phrases import Phrase
from glassformer.store.files import ADAPTER_FILES
from glassformer.store.layout import join, named_tensors, split, their_shape
from glassformer.store.locate import Location
from glassformer.store.notes import note_once
from glassformer.store.peft_config import PeftConfig
from glassformer.store.tensors import PickleFile, SafetensorsFile, WeightFile

_PREFIX = "base_model.model."
_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<side>[AB])(\.default)?\.weight"
)


def open_adapter_file(adapter: Location) -> WeightFile:
    path = next(filter(None, map(adapter.file, ADAPTER_FILES)), None)
    if path is None:
        raise adapter.missing(f"{adapter.name} has no weights: it lacks an {ADAPTER_FILES[0]}.")
    return SafetensorsFile(path) if path.suffix == ".safetensors" else PickleFile(path)


def read_peft(adapter: Location, model: Transformer, family: Family) -> dict[str, Adapter]:
    """By the paths of our layers. Those that the family fuses share its A, and divide its B."""
    config, file = PeftConfig(adapter.name, adapter.values), open_adapter_file(adapter)
    matrices, places = _places(model, family)
    places = {family.usual_name(name): place for name, place in places.items()}
    pairs: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name in _without_left_out(file.names, family):
        if not (key := _KEY.fullmatch(name)) or family.usual_name(key["module"]) not in places:
            raise UserError(
                f"The adapter {adapter.name} has {name:.160}, which is no LoRA matrix of a linear "
                "layer below its base's head. Check its base_model_name_or_path, or merge it with "
                "PEFT's `merge_and_unload()`."
            )
        pairs[key["module"]][key["side"]] = file.take(name)
    if not pairs:
        raise UserError(f"The adapter {adapter.name} holds no tensors. Save it again.")
    adapters = {}
    for module, pair in pairs.items():
        place, rank = places[family.usual_name(module)], config.rank(module)
        n_out, n_in = their_shape(matrices, place)
        for side, shape in (("A", (rank, n_in)), ("B", (n_out, rank))):
            if (found := tuple(pair[side].shape) if side in pair else "none") != shape:
                raise UserError(
                    f"The adapter {adapter.name} does not fit its base: {module}.lora_{side} must "
                    f"have the shape {shape}, and has {found}. Check its base_model_name_or_path."
                )
        thin = {name: matrices[name].new_empty(len(matrices[name]), rank) for name in place.ours}
        for name, b in split(pair["B"], place, thin).items():
            a, b = (x.to(torch.float32, copy=True) for x in (pair["A"], b))
            adapters[name.removesuffix(".weight")] = Adapter(a, b, config.scale(module))
    return adapters


def _without_left_out(names: Iterable[str], family: Family) -> list[str]:
    kept = list(names)
    for pattern, part in family.left_out.items():
        if unused := {x for x in kept if re.match(pattern, x.removeprefix(_PREFIX))}:
            note_once(
                Phrase(
                    "Leaving out the adapters of {part}: {n:,} tensors.", part=part, n=len(unused)
                )
            )
            kept = [name for name in kept if name not in unused]
    return kept


def to_peft(
    adapters: Mapping[str, Adapter], model: Transformer, family: Family
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The settings and the tensors of a PEFT folder."""
    matrices, places = _places(model, family)
    scale, tensors, ranks = next(iter(adapters.values())).scale, {}, {}
    left = {f"{path}.weight": adapter.at_scale(scale) for path, adapter in adapters.items()}
    for module, place in places.items():
        if parts := {name: left.pop(name) for name in place.ours if name in left}:
            a, bs = _side_by_side(parts, {name: len(matrices[name]) for name in place.ours})
            tensors[f"{_PREFIX}{module}.lora_A.weight"] = a.clone()
            tensors[f"{_PREFIX}{module}.lora_B.weight"] = join(bs, place)
            ranks[module] = len(a)
    if left:
        raise UserError(f"PEFT has no layer for the adapter of {min(left)}. Use --to hf.")
    rank = min(ranks.values())
    unusual = {module: ranks[module] for module in ranks if ranks[module] != rank}
    task = "SEQ_2_SEQ_LM" if model.config.has_encoder else "CAUSAL_LM"
    # A short name would also be that of a layer in the vision tower.
    is_alone = family.model_type not in MULTIMODAL
    settings = {
        "peft_type": "LORA",
        "task_type": None if model.config.encoder_only else task,
        "r": rank,
        "lora_alpha": _alpha(scale, rank),
        "rank_pattern": unusual,
        "alpha_pattern": {module: _alpha(scale, unusual[module]) for module in unusual},
        "target_modules": _shortest_names(list(ranks), list(places)) if is_alone else list(ranks),
        "fan_in_fan_out": any(
            x.layout == "transposed" and ".experts." not in x.ours for x in family.weights
        ),
        "bias": "none",
        "inference_mode": True,
    }
    return settings, tensors


def _places(model: Transformer, family: Family) -> tuple[dict[str, Tensor], dict[str, Link]]:
    """Our blank matrices, and the links of the linear layers but the head, by their names."""
    blank = blank_model(model.config)
    layers = (path for path, layer in blank.named_modules() if isinstance(layer, nn.Linear))
    names = [f"{path}.weight" for path in layers if path != "head"]
    return named_tensors(blank), {
        # PEFT's A and B lie the same way, however the family holds the matrix itself.
        place.theirs.removesuffix(".weight"): (
            place._replace(layout="same") if place.layout == "transposed" else place
        )
        for place in link(family.weights, names, model.config)
        if place.theirs.endswith(".weight")
    }


def _side_by_side(
    parts: Mapping[str, Adapter], n_outputs: Mapping[str, int]
) -> tuple[Tensor, dict[str, Tensor]]:
    """One A for layers that the family fuses, and a B for each that reads its own rows of it."""
    distinct: list[Tensor] = []
    for part in parts.values():
        if not any(torch.equal(part.a, a) for a in distinct):
            distinct.append(part.a)
    bs = {}
    for name, n_out in n_outputs.items():
        own = parts.get(name)
        columns = (
            own.b if own and torch.equal(own.a, a) else a.new_zeros(n_out, len(a)) for a in distinct
        )
        bs[name] = torch.cat(list(columns), dim=1)
    return torch.cat(distinct), bs


def _alpha(scale: float, rank: int) -> float:
    alpha = round(scale * rank, 10)
    return int(alpha) if alpha == int(alpha) else alpha


def _shortest_names(adapted: list[str], modules: list[str]) -> list[str]:
    """Such as "q_proj", unless that would name a layer that has no adapter."""
    leaves = {module.rpartition(".")[2] for module in adapted}
    named = [module for module in modules if module.rpartition(".")[2] in leaves]
    return sorted(leaves) if named == adapted else adapted
