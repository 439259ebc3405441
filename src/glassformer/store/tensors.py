"""A model's weight files, read one tensor at a time."""

import re
import warnings
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from glassformer import __version__
from glassformer.errors import UserError
from glassformer.phrases import Phrase
from glassformer.store.files import WEIGHT_FILES, read_json, require_utf8_name
from glassformer.store.locate import Location

_REMEDY = Phrase("Download or copy it again.")
_REMAP_BYTES = 2**24
# A wrapper holds its model under one of these names, which then gets into the saved keys: those of
# torch.compile, DDP and DeepSpeed, FSDP, activation checkpointing, Lightning Fabric and XLA.
_WRAPPERS = frozenset(
    {
        "_orig_mod",
        "module",
        "_fsdp_wrapped_module",
        "_checkpoint_wrapped_module",
        "_forward_module",
        "_original_module",
        "_orig_module",
    }
)


class SafetensorsFile:
    """Its tensors are views of the mapped file, which take no memory until they are read."""

    def __init__(self, path: Path) -> None:
        self.path, self._bytes_given = path, 0
        self._file = self._open()
        self.names = _plain_names(self._file.keys(), path)

    def _open(self) -> safe_open:
        try:
            return safe_open(self.path, framework="pt")
        except (SafetensorError, RuntimeError) as error:
            raise UserError(
                "{path} is cut short or damaged ({error}). {remedy}",
                path=self.path,
                error=error,
                remedy=_REMEDY,
            ) from None

    def take(self, name: str) -> Tensor:
        if self._bytes_given > _REMAP_BYTES:
            # A new mapping lets go of the pages behind the tensors that have been converted.
            self._file, self._bytes_given = self._open(), 0
        try:
            tensor = self._file.get_tensor(self.names[name])
        except (SafetensorError, RuntimeError) as error:
            raise UserError(f"{name} in {self.path} cannot be read ({error}).") from None
        self._bytes_given += tensor.nbytes
        return tensor


class PickleFile:
    """An older checkpoint. PyTorch's restricted unpickler builds tensors and runs nothing."""

    def __init__(self, path: Path) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):
                found = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except Exception:  # a damaged pickle may raise anything
            found = None
        if not isinstance(found, dict) or not all(map(_is_named_tensor, found.items())):
            raise UserError(
                f"{path} is damaged, or is a pickle that holds more than tensors. None of it was "
                "run. Use a copy of the model that has a model.safetensors."
            )
        self._tensors: dict[str, Tensor] = found
        self.names = _plain_names(found, path)

    def take(self, name: str) -> Tensor:
        return self._tensors.pop(self.names[name]).detach()


def _plain_names(stored: Iterable[str], path: Path) -> dict[str, str]:
    """Each tensor's name without its wrappers -> the name that it is stored under."""
    names: dict[str, str] = {}
    for name in stored:
        plain = ".".join(part for part in name.split(".") if part not in _WRAPPERS)
        if names.setdefault(plain, name) != name:
            raise UserError(
                f"{path} holds one tensor twice, as {names[plain]:.120} and as {name:.120}. "
                "Save the model again, once."
            )
    return names


def _is_named_tensor(item: tuple[object, object]) -> bool:
    name, value = item
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta
    return isinstance(name, str) and is_dense


WeightFile = SafetensorsFile | PickleFile


def open_weights(location: Location) -> dict[str, WeightFile]:
    """Each tensor's name, and the file to take it from."""
    paths = _weight_paths(location)
    kind = SafetensorsFile if ".safetensors" in paths[0].name else PickleFile
    holders: dict[str, WeightFile] = {}
    for shard in paths[1:] if paths[0].suffix == ".json" else paths:
        file = kind(shard)
        if repeated := holders.keys() & file.names.keys():
            raise UserError(f"{location.name} has {min(repeated)} in two of its files.")
        holders |= dict.fromkeys(file.names, file)
    return holders


def identity_of(location: Location) -> object:
    """It changes whenever the weights do. None for an adapter, whose base may lie elsewhere."""
    if location.is_adapted:
        return None
    facts = [path.stat() for path in _weight_paths(location)]
    files = [(x.st_dev, x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in facts]
    return __version__, files, location.values


def _weight_paths(location: Location) -> list[Path]:
    """The one file, or an index and then its shards."""
    path = next(filter(None, map(location.file, WEIGHT_FILES)), None)
    if path is None:
        raise location.missing(
            Phrase("{name} has no weights: it lacks a model.safetensors.", name=location.name)
        )
    require_utf8_name(path)
    return [path, *_shards(location, path)] if path.suffix == ".json" else [path]


def _shards(location: Location, index: Path) -> list[Path]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict):
        raise UserError(f"{index} is damaged: it has no weight_map. {_REMEDY}")
    paths = []
    for name in sorted(set(map(str, places.values()))):
        path = location.file(name) if re.fullmatch(r"[\w.-]{1,200}", name, re.ASCII) else None
        if path is None:
            raise location.missing(f"{index} names {name!r:.80}, which is not a file beside it.")
        paths.append(path)
    return paths


def write_weights(tensors: Mapping[str, Tensor], path: Path) -> None:
    plain = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    path.touch()
    mode = path.stat().st_mode  # the user's usual permissions, which the library would narrow
    try:
        save_file(plain, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"The weights cannot be written to {path.parent}: {error}") from error
    path.chmod(mode)
