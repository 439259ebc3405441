"""MODEL -> its files: a path that exists, then a preset, then the Hub."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glassformer.config.fields import convert
from glassformer.config.model import ModelConfig
from glassformer.config.presets import PRESETS
from glassformer.errors import UserError, unknown_name
from glassformer.families.family import Reading
from glassformer.families.registry import read_family
from glassformer.store.files import (
    FORMAT_VERSION,
    READABLE_VERSIONS,
    WEIGHT_FILES,
    is_unused,
    read_json,
)
from glassformer.store.notes import note_once

if TYPE_CHECKING:
    from glassformer.store.hub import Repository


_ADAPTER = "adapter_config.json"
_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}(?<!\.json)(?<!\.gguf)", re.ASCII)


@dataclass(frozen=True)
class Location:
    """A MODEL whose config has been read. With neither folder nor repository, that is all of it."""

    name: str
    values: Mapping[str, Any]  # its config.json, or a preset's fields
    folder: Path | None = None
    repository: "Repository | None" = None

    @property
    def is_hugging_face(self) -> bool:
        return "model_type" in self.values or "architectures" in self.values

    @property
    def has_weights(self) -> bool:
        """A model on the Hub is taken to have them, since asking would need the network."""
        return self.repository is not None or any(map(self.file, WEIGHT_FILES))

    @property
    def edit_values(self) -> Mapping[str, Any]:
        values = self.values.get("edit", {}) if "format_version" in self.values else {}
        if not isinstance(values, dict):
            raise UserError(f'The config of {self.name} is damaged: "edit" must be an object.')
        return values

    @property
    def departures(self) -> tuple[str, ...]:
        """How the model that was saved here departs from its config, in words."""
        return convert("departures", self.edit_values.get("departures", ()), tuple[str, ...])

    @property
    def changes_in_words(self) -> str:
        first, *more = self.departures
        return f"{first:.200} (and {len(more):,} more)" if more else f"{first:.200}"

    def needs_edit(self) -> UserError:
        return UserError(
            f"{self.name} was saved from a changed model, in which {self.changes_in_words}. "
            "A folder holds no code, so make the same change again: --edit FILE, or edit=."
        )

    def file(self, name: str) -> Path | None:
        """One of the model's files, downloaded if need be, or None if it has no such file."""
        if self.repository:
            return self.repository.file(name)
        return self.folder / name if self.folder and (self.folder / name).is_file() else None

    def missing(self, message: str) -> UserError:
        """The error for a file that is needed: `message`, unless the network is to blame."""
        return (self.repository and self.repository.failure) or UserError(message)

    def reading(self) -> Reading:
        """A Hugging Face config as its family reads it, whether or not the blocks can run it."""
        reading = read_family(self.values)
        if reading.ignored:
            note_once(f"{self.name}: ignoring the unknown {', '.join(reading.ignored):.200}.")
        return reading

    def config(self) -> ModelConfig:
        """The config. One from Hugging Face is refused unless the blocks can run it."""
        if self.is_hugging_face:
            return self.reading().runnable()
        if "format_version" not in self.values:
            return ModelConfig.from_dict(self.values)
        version, fields = self.values["format_version"], self.values.get("model")
        if version not in READABLE_VERSIONS:
            raise UserError(
                f"{self.name} is in format {version!r:.20}, and this glassformer reads up to "
                f"{FORMAT_VERSION}. Upgrade glassformer."
            )
        if not isinstance(fields, dict):
            raise UserError(f'The config of {self.name} is damaged: it has no "model" object.')
        return ModelConfig.from_dict(fields)


def locate(model: str | Path) -> Location:
    """Find a MODEL and read its config. No weights are read or downloaded."""
    if not isinstance(model, str | os.PathLike):
        raise UserError(
            f"This cannot take a model of the type {type(model).__name__}. Give a model folder, a "
            "Hub name, or what glassformer.load returns."
        )
    name, path = str(model), Path(os.path.expanduser(model))  # noqa: PTH111
    if name and os.path.exists(path):  # noqa: PTH110 (which, unlike pathlib, takes any name)
        return _on_disk(name, path)
    if name.lower() in PRESETS:
        return Location(name, PRESETS[name.lower()].to_dict())
    if isinstance(model, Path) or not _HUB_NAME.fullmatch(name):
        raise UserError(f"There is no file or folder {name!r:.200}, and no preset of that name.")
    try:
        return _on_hub(name)
    except UserError as error:
        if "/" in name:
            raise
        here = sorted(config.parent.name for config in Path().glob("*/config.json"))[:20]
        raise UserError(f"{unknown_name('model', name, [*here, *PRESETS])} {error}") from error


def read_config(model: str | Path, changes: Mapping[str, Any] | None = None) -> ModelConfig:
    """The config of any MODEL that the blocks can run, with `changes` applied."""
    config = locate(model).config().replace(**(changes or {}))
    config.require_built()
    return config


def _on_hub(name: str) -> Location:
    from glassformer.store.hub import Repository

    repository = Repository(name)
    return Location(name, read_json(repository.config), repository=repository)


def _on_disk(name: str, path: Path) -> Location:
    if not path.is_dir():
        return Location(name, _read_config_file(name, path))
    if (path / "config.json").is_file():
        return Location(name, read_json(path / "config.json"), folder=path)
    raise UserError(_why_not_a_model(name, path))


def _why_not_a_model(name: str, folder: Path) -> str:
    """What a folder with no config.json holds instead, and what to do with that."""
    state = folder / "checkpoint"
    if state.is_dir() and ((state / "request.json").is_file() or is_unused(state)):
        return (
            f"{name} holds a run that has not finished, and no model yet. "
            f"Finish it with `glassformer train --resume {name}`."
        )
    if (folder / _ADAPTER).is_file():
        return (
            f"{name} holds a PEFT adapter, and not a whole model. Merge it into its base model "
            "with peft's `merge_and_unload()`, and give the folder that you save that to."
        )
    # transformers' Trainer saves into checkpoint-500, checkpoint-1000 and so on.
    inner = [file.parent for x in ("config.json", _ADAPTER) for file in folder.glob(f"*/{x}")]
    if not inner:
        return f"{name} is not a model folder: it has no config.json."
    last = max(inner, key=lambda path: (list(map(int, re.findall(r"\d+", path.name))), path))
    if not (last / "config.json").is_file():
        return _why_not_a_model(str(Path(name, last.name)), last)
    return (
        f"{name} is not a model folder, but has {len(inner):,} inside it. "
        f"Give one of those, such as {Path(name, last.name)}."
    )


def _read_config_file(name: str, path: Path) -> dict[str, Any]:
    if path.suffix == ".gguf":
        raise UserError(f"{name} is for llama.cpp. Give the folder that it was exported from.")
    if path.suffix in (".safetensors", ".bin", ".pt"):
        raise UserError(f"{name} holds weights alone. Give the folder with their config.json.")
    try:
        return read_json(path)
    except UserError as error:
        if path.suffix.lower() == ".json":
            raise
        raise UserError(
            f"{name} is not a model folder or a JSON config. Give MODEL before any other file."
        ) from error
