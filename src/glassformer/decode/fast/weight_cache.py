"""Quantized weights in the user's cache, so that a second start only maps them.

A file is the block of codes and scales, and then its checksum. It describes nothing: the model
says what lies where, so no content can make the kernels read astray.
"""

import hashlib
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from glassformer.decode.fast.native import cache_folder
from glassformer.errors import UserError
from glassformer.phrases import Phrase
from glassformer.store.files import replacing

Block = NDArray[np.uint8]

LIMIT_VARIABLE, DEFAULT_GB = "GLASSFORMER_CACHE_GB", 16
SMALLEST = 2**23  # bytes. Fewer are made again in a moment
_ABANDONED_SECONDS = 3600  # after which a partial file is taken for that of a killed process
_SOURCES = ("calibration", "layout", "quantize", "record", "rounding")
_WORDS = 512  # that are summed together for the checksum


def place_for(identity: object, size: int) -> Path | None:
    """Named after all that the block depends on, so that a stale one is never read."""
    if size < SMALLEST or not (folder := cache_folder()):
        return None
    digest = hashlib.sha256(repr(identity).encode())
    for name in _SOURCES:
        digest.update(Path(__file__).with_name(f"{name}.py").read_bytes())
    return folder / f"weights-{digest.hexdigest()[:32]}.bin"


def read(path: Path, size: int) -> Block | None:
    """None if it is missing or damaged."""
    try:
        content = np.asarray(np.memmap(path, np.uint8, mode="c"))
    except (OSError, ValueError):
        return None
    if len(content) <= size or content[size:].tobytes() != _checksum(content[:size]):
        return None
    with suppress(OSError):
        os.utime(path)  # the least recently used go first
    return content[:size]


def make_room(path: Path, size: int) -> bool:
    """Whether a block may be written there. It never takes half of a disk's last room."""
    if not (size <= _limit() and os.access(path.parent, os.W_OK)):
        return False
    with suppress(OSError):
        _evict(path.parent, _limit() - size)
        return 2 * size < shutil.disk_usage(path.parent).free
    return False


def write(path: Path, block: Block) -> None:
    """A cache that cannot be written costs only time."""
    with (
        suppress(OSError),
        replacing(path, writer=f".{os.getpid()}") as draft,
        draft.open("wb") as file,
    ):
        file.write(block.data)
        file.write(_checksum(block))


def _checksum(block: Block) -> bytes:
    """The hash of each page's sum, which is as quick as reading them."""
    words = block.view(np.uint64)
    whole = len(words) // _WORDS * _WORDS
    sums = words[:whole].reshape(-1, _WORDS).sum(axis=1)
    return hashlib.sha256(sums.tobytes() + words[whole:].tobytes()).digest()


def _evict(folder: Path, room: float) -> None:
    for draft, facts in _newest_first(folder, ".weights-*.partial"):
        if time.time() - facts.st_mtime > _ABANDONED_SECONDS:
            draft.unlink(missing_ok=True)
    for path, facts in _newest_first(folder, "weights-*.bin"):
        if (room := room - facts.st_size) < 0:
            path.unlink(missing_ok=True)


def _newest_first(folder: Path, pattern: str) -> list[tuple[Path, os.stat_result]]:
    found = []
    for path in folder.glob(pattern):
        with suppress(FileNotFoundError):  # another process may be clearing them too
            found.append((path, path.stat()))
    return sorted(found, key=lambda each: -each[1].st_mtime)


def _limit() -> float:
    value = os.environ.get(LIMIT_VARIABLE) or DEFAULT_GB
    try:
        return 1e9 * float(value)
    except ValueError:
        raise UserError(
            Phrase("{name} must be a number, not {value!r}.", name=LIMIT_VARIABLE, value=value)
        ) from None
