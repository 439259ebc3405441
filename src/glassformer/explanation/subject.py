"""MODEL -> a private fp32 model to experiment on, within the memory that there is."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from glassformer.config.model import ModelConfig
from glassformer.config.workload import Workload
from glassformer.edits.apply import Edit, apply_edit, as_edit, require_runs
from glassformer.edits.copying import copy_of
from glassformer.edits.cores import use_edited_core
from glassformer.edits.departures import departures
from glassformer.errors import UserError
from glassformer.explanation.cutting import Cut, count_parameters, cut_down, total_depth
from glassformer.explanation.records import LessonNote
from glassformer.families.behaviour import behaviour
from glassformer.model import Transformer
from glassformer.model.devices import default_fp32, free_bytes, pick_device
from glassformer.phrases import Phrase
from glassformer.store.bundle import Bundle
from glassformer.store.load import load
from glassformer.store.locate import locate
from glassformer.store.snapshots import Snapshot, snapshots_in

AnyModule = TypeVar("AnyModule", bound=nn.Module)

# For each parameter: its value, and then its gradient and Adam's two moments, with some to spare.
FORWARD_BYTES, TRAINING_BYTES = 5, 14
# Random weights teach no more in their billions, so a larger shape is cut down.
MAX_RANDOM_PARAMETERS = 1_000_000_000
MAX_LAYERS = 256  # twice the depth of the deepest public models
# These take effect through another switch, as RoPE's do through `positions`.
_ONLY_WITH_OTHERS = (
    *("rope_theta", "rope_scaling", "rotary_share", "rope_interleaved", "unrotated_layers"),
    *("window_rope", "window_layers", "position_offset", "qk_norm_over", "final_norm", "d_ff"),
)


@dataclass
class LessonModel:
    name: str
    model: Transformer
    bundle: Bundle | None = None  # of the same model, if it has a tokenizer
    is_random: bool = False
    cut: Cut | None = None  # if the model is a cut-down one
    task: str = ""  # the words before a source that ask for a translation, if it needs any
    idle: tuple[str, ...] = ()  # settings that the user changed, and that nothing reads
    shares_weights: bool = False  # with a model that must stay as it is
    snapshots: Sequence[Snapshot] = ()  # of the run that trained it
    edit: Edit | None = None  # which they need too
    known_logits: dict[str, Tensor] | None = None  # kept only if the weights never change

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def twin(self, shares: bool) -> "LessonModel":
        """One that a lesson may use up. Only a stock model `shares` its weights."""
        model = (_sharing(self.model, {}) if shares else copy_of(self.model)).float()
        bundle = self.bundle and replace(self.bundle, model=model)
        return replace(self, model=model, bundle=bundle, shares_weights=shares)

    def notes(self, workload: Workload) -> Iterator[LessonNote]:
        for name in self.idle:
            yield LessonNote("idle_setting", {"name": name})
        if self.cut:
            yield from self.cut.notes(workload)
        if self.is_random:
            yield LessonNote("random_weights")


AnyModel = str | Path | ModelConfig | Transformer | Bundle | LessonModel


def _sharing(stock: AnyModule, twins: dict[Tensor, nn.Parameter]) -> AnyModule:
    """New modules and parameters on the same memory, in a tenth of the time of a deep copy."""
    twin = copy(stock)
    vars(twin).update({k: x.copy() for k, x in vars(stock).items() if isinstance(x, dict | set)})
    for name, tensor in stock.named_parameters(recurse=False, remove_duplicate=False):
        new = nn.Parameter(tensor.detach(), tensor.requires_grad)
        twin._parameters[name] = twins.setdefault(tensor, new)
    for name, child in stock._modules.items():
        twin._modules[name] = None if child is None else _sharing(child, twins)
    return twin


def open_subject(
    model: AnyModel,
    changes: Mapping[str, Any],
    device: str | torch.device | None,
    seed: int,
    edit: Edit | str | Path | None = None,
) -> LessonModel:
    edit = None if edit is None else as_edit(edit)  # a bad file is refused before any download
    if isinstance(model, Bundle):
        model = LessonModel("Transformer", model.model, model)
    elif isinstance(model, Transformer):
        model = LessonModel("Transformer", model)
    if isinstance(model, LessonModel):
        weight = next(model.model.parameters())
        device = pick_device(device or weight.device)
        has_hooks = any(tensor._backward_hooks for tensor in model.model.parameters())
        # Stock code writes to no weight.
        shares = not (edit or has_hooks or departures(model.model))
        stays = shares and (weight.dtype, weight.device.type) == (torch.float32, device.type)
        each = FORWARD_BYTES - 4 if stays else FORWARD_BYTES
        _admit_weights(Phrase("The model"), model.model.config, changes, device, each)
        own = model.twin(shares)
        own.model.to(device)
        if edit:  # a snapshot takes one edit, and the held model may have had another
            own.snapshots = ()
        return _edited(own, edit, seed)
    device = pick_device(device)
    if isinstance(model, ModelConfig):
        name, config = "Transformer", model
    else:
        location = locate(model)
        if not location.has_weights:  # so it does not matter how they are stored
            values = {k: v for k, v in location.values.items() if k != "quantization_config"}
            location = replace(location, values=values)
        name, config = location.name, location.config()
        if location.has_weights:
            _admit_weights(name, config, changes, device, FORWARD_BYTES)
            bundle = load(model, device, torch.float32, edit)
            task, kept = task_of(location.values), snapshots_in(model)
            return LessonModel(name, bundle.model, bundle, task=task, snapshots=kept, edit=edit)
    changed = config.replace(**changes)
    subject = replace(_with_random_weights(name, changed, device), idle=_idle(config, changed))
    return _edited(subject, edit, seed)


def _idle(before: ModelConfig, after: ModelConfig) -> tuple[str, ...]:
    """The changed fields that could go back to what they were, and leave the model as it is."""
    old, new = vars(before), vars(after)
    return tuple(
        name
        for name in _ONLY_WITH_OTHERS
        if old[name] != new[name] and behaviour(new | {name: old[name]}) == behaviour(new)
    )


def task_of(values: Mapping[str, Any]) -> str:
    """T5 knows several tasks, and its config gives the prefix of each."""
    match values:
        case {"task_specific_params": {"translation_en_to_de": {"prefix": str(prefix)}}}:
            return prefix
    return ""


def _edited(subject: LessonModel, edit: Edit | None, seed: int) -> LessonModel:
    if edit is None:
        return subject
    try:
        apply_edit(subject.model, edit, seed)
        require_runs(subject.model)
    except UserError as error:
        if not subject.cut:
            raise
        raise UserError(
            f"{error} {subject.name} is too large to explain whole, so the edit was given one "
            f"with {total_depth(subject.model.config)} layers."
        ) from error
    return subject


def _admit_weights(
    name: str, config: ModelConfig, changes: Mapping[str, Any], device: torch.device, each: int
) -> None:
    """`each` is the bytes that a parameter will need, beyond any that it has already."""
    if changes:
        raise UserError(
            "{name} has weights, which would not fit a changed shape. Leave out --set, or give "
            "its config.json alone to explain the shape with random weights.",
            name=name,
        )
    needed, free = each * count_parameters(config), free_bytes(device)
    if needed > free:
        raise UserError(
            "{name} needs about {needed:.1f} GB in fp32, and {device} has {free:.1f} GB free. "
            "Give its config.json alone to explain its shape with random weights.",
            name=name,
            needed=needed / 1e9,
            device=device,
            free=free / 1e9,
        )


@default_fp32()
def _with_random_weights(name: str, config: ModelConfig, device: torch.device) -> LessonModel:
    room = min(MAX_RANDOM_PARAMETERS, free_bytes(device) // (FORWARD_BYTES + TRAINING_BYTES))
    is_too_large = count_parameters(config) > room or total_depth(config) > MAX_LAYERS
    cut = cut_down(name, config, room) if is_too_large else None
    model = Transformer(cut.config if cut else config).to(device).eval()
    use_edited_core(model)
    return LessonModel(name, model, is_random=True, cut=cut)
