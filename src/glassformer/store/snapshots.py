"""The weights that a run had on its way, which its folder keeps under snapshots/.

A file holds the tensors that were trained: under LoRA, the adapters, with their scale in `lora_b`.
The rest of the model is the folder's own.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from glassformer.edits.apply import Edit, as_edit
from glassformer.edits.digest import digest_of
from glassformer.errors import UserError
from glassformer.store.adapted import adapter_record
from glassformer.store.bundle import Bundle
from glassformer.store.edited import read_edit_record
from glassformer.store.layout import named_tensors
from glassformer.store.load import load, locate_trained
from glassformer.store.locate import Location
from glassformer.store.tensors import SafetensorsFile, open_weights

_NAME = "step-{}.safetensors"


@dataclass(frozen=True)
class Snapshot:
    step: int  # how many steps had been taken
    path: Path

    @classmethod
    def at(cls, step: int, folder: Path) -> "Snapshot":
        return cls(step, folder / "snapshots" / _NAME.format(f"{step:010}"))

    def load(self, edit: Edit | str | Path | None = None) -> Bundle:
        """The model as it was then, in fp32 on the CPU. `edit` is as for `glassformer.load`."""
        folder = self.path.parents[1]
        location, edit = locate_trained(folder), None if edit is None else as_edit(edit)
        # The run's own edit came before these weights. Any other comes after them.
        own_digest = read_edit_record(location).digest
        is_own = edit and (location.departures or digest_of(edit) == own_digest)
        bundle = load(folder, "cpu", edit=edit if is_own else None)
        self._fill(named_tensors(bundle.model), location)
        return bundle if is_own else load(bundle, edit=edit)

    @torch.no_grad()
    def _fill(self, tensors: dict[str, Tensor], location: Location) -> None:
        file = SafetensorsFile(self.path)
        for key, name in file.names.items():
            path, _, leaf = name.rpartition(".")
            try:
                if leaf == "lora_a":
                    a, b = file.take(key), file.take(key.removesuffix("a") + "b")
                    tensors[f"{path}.weight"].add_(b @ a - _learned(location, key, len(a)))
                elif leaf != "lora_b":
                    tensors[name].copy_(file.take(key).view(tensors[name].shape))
            except (KeyError, RuntimeError):
                raise UserError(
                    "{path} is a snapshot of another model than its folder's. Remove it.",
                    path=self.path,
                ) from None


@runtime_checkable
class Run(Protocol):
    """What `train` returns."""

    @property
    def folder(self) -> Path: ...


def snapshots(folder: str | Path | Run) -> list[Snapshot]:
    """Those that `train` kept in a model's folder, from the untrained model to the last step."""
    if isinstance(folder, Run):
        folder = folder.folder
    if not (path := Path(folder).expanduser()).is_dir():
        raise UserError("There is no folder {path}.", path=path)
    locate_trained(path)  # which refuses a set of runs, and names one of them
    return snapshots_in(path)


def snapshots_in(folder: str | Path) -> list[Snapshot]:
    files = (Path(folder).expanduser() / "snapshots").glob(_NAME.format("[0-9]" * 10))
    return [Snapshot(int(path.stem.removeprefix("step-")), path) for path in sorted(files)]


def _learned(location: Location, name_of_a: str, rank: int) -> Tensor:
    """What the run's adapter adds to a matrix. One that its base had comes first in the file."""
    files = open_weights(location)
    a, b = (files[name].take(name) for name in (name_of_a, name_of_a.removesuffix("a") + "b"))
    return adapter_record(location).scale * b[:, -rank:] @ a[-rank:]
