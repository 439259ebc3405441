"""A model after its user's edit, from which a trace takes copies with data or without."""

from contextlib import nullcontext
from pathlib import Path

import torch

from glassformer.config.model import ModelConfig
from glassformer.edits.added import added_parameters, noting_added
from glassformer.edits.apply import Edit, apply_edit, as_edit, blaming, require_runs
from glassformer.edits.code import while_code_is_unchanged
from glassformer.edits.copying import copy_of
from glassformer.edits.cores import use_edited_core
from glassformer.edits.departures import departures
from glassformer.edits.probe import tiny
from glassformer.errors import UserError
from glassformer.host import free_memory
from glassformer.model.blank import blank_model
from glassformer.model.devices import default_fp32
from glassformer.model.transformer import Transformer
from glassformer.store.bundle import Bundle
from glassformer.store.edited import require_same_edit
from glassformer.store.load import load_edited
from glassformer.store.locate import Location
from glassformer.verify.dataless import WithoutData, needs_values
from glassformer.verify.trace import copy_without_data, undisturbed

_tiny_blank = while_code_is_unchanged(blank_model)


def model_in(given: object) -> Transformer:
    model = given.model if isinstance(given, Bundle) else given
    if not isinstance(model, Transformer):
        raise UserError(
            f"A {type(given).__name__} cannot be costed. Give a preset, a config, a model folder, "
            "a Hub name, a Transformer, or what glassformer.load returns."
        )
    return model


def blocks_are_changed(config: ModelConfig, at_every_depth: bool) -> bool:
    """A tiny twin is made of the same classes and the same source, and is quick to look at."""
    use_edited_core(twin := _tiny_blank(tiny(config) if at_every_depth else tiny(config, depth=2)))
    return bool(departures(twin))


def find_changes(
    start: ModelConfig | Transformer,
    edit: Edit | str | Path | None,
    location: Location | None,
    has_shapes: bool,
) -> "ChangedModel":
    """`has_shapes` says that the location's weights fit the config."""
    changed = ChangedModel(start, as_edit(edit) if edit else None, location if has_shapes else None)
    if location and location.departures and (has_shapes or not edit):
        require_same_edit(location, changed.departures, has_edit=bool(edit))
    return changed


class ChangedModel:
    """A config or a model, and then an edit. `location` has the config's weights, if any has."""

    def __init__(
        self, start: ModelConfig | Transformer, edit: Edit | None, location: Location | None = None
    ) -> None:
        self.new: set[str] = set()  # the parameters that the user has added
        self._start, self._location = start, location
        self._edit = edit and noting_added(edit, self.new)
        self._unused: tuple[Transformer, WithoutData] | None = None  # the first trace takes it
        is_built = isinstance(start, Transformer) and not edit
        with nullcontext() if is_built else undisturbed():  # its imports take seconds
            self.example = self._example()  # to look at, before anything is traced
            self.departures = departures(self.example)
        self.config = self.example.config
        self.frozen = [name for name, p in self.example.named_parameters() if not p.requires_grad]
        if self and edit is None:
            self.new = added_parameters(self.example)

    def __bool__(self) -> bool:
        """Whether it costs anything other than the stock model does."""
        return bool(self.departures or self.frozen)

    def __str__(self) -> str:
        return str(self.departures) if self.departures else f"{self.frozen[0]} is frozen"

    @property
    def growth(self) -> float:
        """Its parameters, as a multiple of the stock model's."""
        return _n_parameters(self.example) / _n_parameters(blank_model(self.config))

    def resized(self, config: ModelConfig) -> "ChangedModel":
        if config == self.config:
            return self
        if isinstance(self._start, Transformer):
            raise UserError("A model that is already built has no other size. Pass its config.")
        return ChangedModel(config, self._edit)

    def without_data(self) -> tuple[Transformer, WithoutData]:
        if unused := self._unused:
            self._unused = None
            return unused
        mode = WithoutData()
        if isinstance(self._start, Transformer):
            model = copy_without_data(self._start, mode)
        else:
            use_edited_core(model := blank_model(self._start))
        with mode.building(model):
            if self._edit:
                apply_edit(model, self._edit)
        return model, mode

    def with_data(self) -> Transformer:
        """In fp32 on the CPU. Weights are read from a folder here, but never fetched for this."""
        is_here = self._location is not None and self._location.folder is not None
        return self._build(self._location if is_here else None)

    @default_fp32()
    def _build(self, location: Location | None) -> Transformer:
        cpu = torch.device("cpu")
        if isinstance(self._start, Transformer):
            model = copy_of(self._start, _on_cpu)
        elif location and location.has_weights:
            return load_edited(location, cpu, torch.float32, self._start, self._edit)[0]
        else:
            use_edited_core(model := Transformer(self._start))
        if self._edit:
            apply_edit(model, self._edit)
        require_runs(model)
        return model

    def _example(self) -> Transformer:
        """Without data. An edit that reads values is applied to a real model, once and for all."""
        start = self._start
        if isinstance(start, Transformer) and not self._edit:
            return start
        try:
            with blaming("The edit failed"):
                self._unused = self.without_data()
            return self._unused[0]
        except UserError as error:
            stock = start if isinstance(start, Transformer) else blank_model(start)
            needed, free = 4 * _n_parameters(stock), free_memory()
            if 2 * needed > free and needs_values(error):  # an edit may need as much again
                raise UserError(
                    f"{error}. It reads the weights' values, so the model must really be built, "
                    f"which takes {needed / 1e9:,.1f} GB and room to edit it. {free / 1e9:,.1f} GB "
                    "is free. Cost an edit that makes the same shapes without reading values."
                ) from error
            if 2 * needed > free:
                raise
        self._start, self._edit = self._build(self._location), None
        return self._start


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """A model on the meta device gets random weights."""
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    values = 0.02 * torch.randn(tensor.shape) if tensor.is_meta else tensor.detach()
    moved = values.to("cpu", dtype, copy=True)
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return torch.nn.Parameter(moved, tensor.requires_grad) if is_parameter else moved


def _n_parameters(model: Transformer) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
