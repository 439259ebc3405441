"""MODEL -> its files: a path that exists, then a preset, then the Hub."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glassformer.config.fields import convert
from glassformer.config.model import ModelConfig
from glassformer.config.presets import PRESETS
from glassformer.errors import UserError, unknown_name
from glassformer.families.family import Family, Reading
from glassformer.families.registry import read_family
from glassformer.phrases import Joined, Phrase
from glassformer.store.files import (
    ADAPTER_CONFIG,
    FORMAT_VERSION,
    READABLE_VERSIONS,
    WEIGHT_FILES,
    is_unused,
    read_json,
)
from glassformer.store.notes import note_once
from glassformer.store.peft_config import PeftConfig
from glassformer.store.ties import with_true_ties

if TYPE_CHECKING:
    from glassformer.store.hub import Repository


# A PEFT folder with a tokenizer of its own does not mix these with its base's.
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}(?<!\.json)(?<!\.gguf)", re.ASCII)


@dataclass(frozen=True)
class Location:
    """A MODEL whose config has been read. With neither folder nor repository, it has no files."""

    name: str
    values: Mapping[str, Any]  # its config.json, or a preset's fields
    folder: Path | None = None
    repository: "Repository | None" = None
    adapter: "Location | None" = None  # a PEFT folder, of which this is the base

    @property
    def is_hugging_face(self) -> bool:
        return "model_type" in self.values or "architectures" in self.values

    @property
    def has_weights(self) -> bool:
        """A model on the Hub is taken to have them, since asking would need the network."""
        return self.repository is not None or any(map(self.file, WEIGHT_FILES))

    @property
    def edit_values(self) -> Mapping[str, Any]:
        return self._entry("edit") or {}

    @property
    def own_adapter(self) -> Mapping[str, Any] | None:
        """What one of our folders says of the adapter that it holds."""
        return self._entry("adapter")

    @property
    def is_adapted(self) -> bool:
        return self.adapter is not None or self.own_adapter is not None

    def _entry(self, key: str) -> Mapping[str, Any] | None:
        values = self.values.get(key) if "format_version" in self.values else None
        if not isinstance(values, dict | None):
            raise UserError(f'The config of {self.name} is damaged: "{key}" must be an object.')
        return values

    @property
    def departures(self) -> tuple[str, ...]:
        """How the model that was saved here departs from its config, in words."""
        return convert("departures", self.edit_values.get("departures", ()), tuple[str, ...])

    @property
    def changes_in_words(self) -> str:
        first, *more = self.departures
        if not more:
            return f"{first:.200}"
        return Phrase("{first:.200} (and {n:,} more)", first=first, n=len(more))

    def needs_edit(self) -> UserError:
        return UserError(
            "{name} was saved from a changed model, in which {changes}. A folder holds no code, "
            "so make the same change again: --edit FILE, or edit=.",
            name=self.name,
            changes=self.changes_in_words,
        )

    def file(self, name: str) -> Path | None:
        """One of the model's files, downloaded if need be, or None if it has no such file."""
        is_of_weights = name.startswith(("model", "pytorch_model"))
        if self.adapter and self.is_hugging_face and not is_of_weights:
            own = self.adapter.file(name)
            if own or (name in _TOKENIZER_SETTINGS and self.adapter.file(_TOKENIZER_SETTINGS[0])):
                return own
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
            note_once(
                Phrase(
                    "{name}: ignoring the unknown {names:.200}.",
                    name=self.name,
                    names=Joined(", ", reading.ignored),
                )
            )
        return reading

    @property
    def family(self) -> Family | None:
        """None for a model of our own."""
        return self.reading().family if self.is_hugging_face else None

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
            "This cannot take a model of the type {kind}. Give a model folder, a Hub name, or "
            "what glassformer.load returns.",
            kind=type(model).__name__,
        )
    name, path = str(model), Path(os.path.expanduser(model))  # noqa: PTH111
    if name and os.path.exists(path):  # noqa: PTH110 (which, unlike pathlib, takes any name)
        return _on_disk(name, path)
    if name.lower() in PRESETS:
        return Location(name, PRESETS[name.lower()].to_dict())
    if isinstance(model, Path) or not _HUB_NAME.fullmatch(name):
        raise UserError(
            "There is no file or folder {name!r:.200}, and no preset of that name.", name=name
        )
    try:
        location = _on_hub(name)
        return _on_its_base(location) if _is_adapter(location) else location
    except UserError as error:
        if "/" in name:
            raise
        here = sorted(config.parent.name for config in Path().glob("*/config.json"))[:20]
        unknown = unknown_name(Phrase("model"), name, [*here, *PRESETS])
        raise UserError(Joined(" ", [str(unknown), str(error)])) from error


def _on_hub(name: str, revision: str | None = None) -> Location:
    from glassformer.store.hub import Repository

    repository = Repository(name, revision)
    return Location(name, with_true_ties(read_json(repository.config)), repository=repository)


def _is_adapter(location: Location) -> bool:
    return location.repository is not None and location.repository.config.name == ADAPTER_CONFIG


def _on_its_base(adapter: Location) -> Location:
    """As PEFT finds it: a folder, seen from the working one, or else a model on the Hub."""
    config = PeftConfig(adapter.name, adapter.values)
    name, folder = config.base, Path(config.base).absolute()
    try:
        if os.path.isfile(folder / "config.json"):  # noqa: PTH113
            base = _in_folder(name, folder)
        elif os.path.exists(name) or not _HUB_NAME.fullmatch(name):  # noqa: PTH110
            raise UserError("There is no folder of that name with a config.json.")
        elif _is_adapter(base := _on_hub(name, config.revision)):
            raise UserError("It is an adapter itself.")
    except UserError as error:
        raise UserError(
            f"{adapter.name} is an adapter for {name!r:.200}, which cannot be opened. {error} If "
            "the base has moved, set base_model_name_or_path in the adapter_config.json."
        ) from error
    if base.departures:
        raise UserError(f"The base of {adapter.name} is a changed model, which PEFT cannot adapt.")
    return replace(base, name=f"{name} + {adapter.name}", adapter=adapter)


def _on_disk(name: str, path: Path) -> Location:
    if not path.is_dir():
        return Location(name, _read_config_file(name, path))
    if (path / ADAPTER_CONFIG).is_file():
        if not any((path / file).is_file() for file in WEIGHT_FILES):
            return _on_its_base(Location(name, read_json(path / ADAPTER_CONFIG), folder=path))
        note_once(
            Phrase(
                "{name}: using its whole model, and not the adapter that lies beside that.",
                name=name,
            )
        )
    if (path / "config.json").is_file():
        return _in_folder(name, path)
    raise UserError(_why_not_a_model(name, path))


def _in_folder(name: str, folder: Path) -> Location:
    return Location(name, with_true_ties(read_json(folder / "config.json"), folder), folder=folder)


def _why_not_a_model(name: str, folder: Path) -> str:
    """What a folder with no config.json holds instead, and what to do with that."""
    state = folder / "checkpoint"
    if state.is_dir() and ((state / "request.json").is_file() or is_unused(state)):
        return Phrase(
            "{name} holds a run that has not finished, and no model yet. Finish it with "
            "`glassformer train --resume {name}`.",
            name=name,
        )
    # transformers' Trainer saves into checkpoint-500, checkpoint-1000 and so on.
    inner = {file.parent for x in ("config.json", ADAPTER_CONFIG) for file in folder.glob(f"*/{x}")}
    if not inner:
        return Phrase("{name} is not a model folder: it has no config.json.", name=name)
    last = max(inner, key=lambda path: (list(map(int, re.findall(r"\d+", path.name))), path))
    return Phrase(
        "{name} is not a model folder, but has {n:,} inside it. Give one of those, such as "
        "{example}.",
        name=name,
        n=len(inner),
        example=Path(name, last.name),
    )


def _read_config_file(name: str, path: Path) -> dict[str, Any]:
    if path.suffix == ".gguf":
        raise UserError(
            "{name} is for llama.cpp. Give the folder that it was exported from.", name=name
        )
    if path.suffix in (".safetensors", ".bin", ".pt"):
        raise UserError(
            "{name} holds weights alone. Give the folder with their config.json.", name=name
        )
    try:
        return read_json(path)
    except UserError as error:
        if path.suffix.lower() == ".json":
            raise
        raise UserError(
            "{name} is not a model folder or a JSON config. Give MODEL before any other file.",
            name=name,
        ) from error
