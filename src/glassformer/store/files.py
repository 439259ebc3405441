"""Read a small file that is not trusted, and write one so that it is whole or not there."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from glassformer.errors import UserError

FORMAT_VERSION = 2  # of our model folders and checkpoints
READABLE_VERSIONS = (1, 2)  # the second only adds to the first: keys, and adapters
MAX_JSON_BYTES = 32 * 2**20  # real configs have a few kB, and the largest vocabularies a few MB
MAX_DEPTH = 32
# In order of preference.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_CONFIG = "adapter_config.json"  # of a PEFT folder, which has one of these as well
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def read_bytes(path: Path, limit: int = MAX_JSON_BYTES) -> bytes:
    with path.open("rb") as file:
        content = file.read(limit + 1)
    if len(content) > limit:
        raise UserError(f"{path} is larger than the {limit // 2**20} MiB that such a file may be.")
    return content


def require_utf8_name(path: Path) -> None:
    """The libraries that read weights and tokenizers open no other path."""
    try:
        os.fsencode(path).decode("utf-8")
    except UnicodeError:
        shown = os.fsencode(path).decode("utf-8", "backslashreplace")
        raise UserError(
            "The path {shown} is not valid UTF-8, as a model's must be. Rename the folder, or use "
            "another.",
            shown=shown,
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object, in any Unicode encoding."""
    content = read_bytes(path)
    try:
        values = json.loads(content)
    except RecursionError:
        raise _too_deep(path) from None
    except ValueError as error:
        raise UserError("{path} is not valid JSON: {error}.", path=path, error=error) from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold a JSON object, {{...}}.")
    level: list[Any] = [values]
    for _ in range(MAX_DEPTH):
        groups = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for group in groups for item in group if isinstance(item, dict | list)]
    if level:
        raise _too_deep(path)
    return values


def _too_deep(path: Path) -> UserError:
    return UserError(f"{path} is nested more than {MAX_DEPTH} levels deep.")


def to_json(values: Any) -> bytes:
    return (json.dumps(values, indent=2) + "\n").encode()


@contextmanager
def replacing(path: Path, writer: str = "") -> Iterator[Path]:
    """Yields a name to write to, which becomes `path` once the block has ended well.

    Processes that may write the same path at once each name themselves as its `writer`.
    """
    partial = path.with_name(f".{path.name}{writer}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_files(folder: Path, files: Mapping[str, bytes | Callable[[Path], object]]) -> None:
    """Write each file's bytes, or call its writer. They take their places in the order given.

    None does so before all are written, so a full disk or a kill leaves the old ones together.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as renames:
        for name, content in reversed(list(files.items())):
            partial = renames.enter_context(replacing(folder / name))
            if isinstance(content, bytes):
                partial.write_bytes(content)
            else:
                content(partial)


def is_unused(folder: Path) -> bool:
    """Empty, but for what a kill in the middle of `replacing` left behind."""
    return all(file.name.endswith(".partial") for file in folder.iterdir())
