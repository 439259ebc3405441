"""Save and restore a run's tensors and progress. A checkpoint is whole, or it is not there.

The tensors go through torch.distributed.checkpoint, as safetensors, so that any number of
processes can read what any other number wrote, and reading runs no code.
"""

import os
import shutil
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

from torch import Tensor

from glassformer.errors import UserError
from glassformer.phrases import Phrase
from glassformer.training.folder import RunFolder, read_record, write_record
from glassformer.training.processes import Processes

N_KEPT = 2  # the older one stands in if the newer is found damaged
_RECORD = "progress.json"
_FILE_BYTES = 2**29


def save_checkpoint(
    folder: RunFolder,
    step: int,
    tensors: dict[str, Tensor],
    progress: dict[str, Any],
    processes: Processes,
) -> None:
    partial, whole = folder.state / "saving.partial", folder.state / f"step-{step:010}"
    if processes.leads:
        shutil.rmtree(partial, ignore_errors=True)
    processes.wait()
    try:
        with _engine() as dcp:
            writer = dcp.HuggingFaceStorageWriter(
                str(partial), _file_numbers(tensors), save_distributed=True
            )
            dcp.save(tensors, storage_writer=writer, no_dist=processes.size == 1)
        if processes.leads:
            write_record(partial / _RECORD, {"progress": progress, "files": checksums(partial)})
            shutil.rmtree(whole, ignore_errors=True)  # only a damaged one can be here
            partial.rename(whole)
            _sync(folder.state)
            for old in [path for path in folder.checkpoints if path < whole][N_KEPT - 1 :]:
                shutil.rmtree(old.rename(partial))
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise UserError(
            f"Could not save a checkpoint in {folder.state}: {error.strerror or error}. The "
            f"earlier ones are whole. Make room, then run `{folder.resume_command}`."
        ) from error


def find_checkpoint(
    folder: RunFolder, note: Callable[[str], None]
) -> tuple[Path, dict[str, Any]] | None:
    """The newest checkpoint that is undamaged, and its progress."""
    for path in folder.checkpoints:
        try:
            if read_record(path / _RECORD, "files") == checksums(path):
                return path, read_record(path / _RECORD, "progress")
            problem: str = Phrase("its files do not match their checksums.")
        except (UserError, OSError) as error:
            problem = str(error)
        note(Phrase("The checkpoint {path} is damaged: {problem}", path=path, problem=problem))
    if folder.checkpoints:
        raise UserError(
            "Every checkpoint in {state} is damaged. Restore the folder from a copy, or start "
            "afresh with --overwrite.",
            state=folder.state,
        )
    return None


def load_checkpoint(path: Path, tensors: dict[str, Tensor], processes: Processes) -> None:
    """Fill `tensors` in place."""
    with _engine() as dcp:
        reader = dcp.HuggingFaceStorageReader(str(path))
        dcp.load(tensors, storage_reader=reader, no_dist=processes.size == 1)


def checksums(folder: Path) -> dict[str, int]:
    sums = {}
    for path in sorted(folder.glob("*")):
        if path.name != _RECORD and not path.name.startswith("."):
            with path.open("rb") as file:
                sums[path.name] = 0
                while block := file.read(2**22):
                    sums[path.name] = zlib.crc32(block, sums[path.name])
    return sums


def _file_numbers(tensors: dict[str, Tensor]) -> dict[str, int]:
    """The writer builds each file in memory, so none should be large."""
    ends = accumulate(tensor.numel() * tensor.element_size() for tensor in tensors.values())
    return {name: 1 + end // _FILE_BYTES for name, end in zip(tensors, ends, strict=True)}


def _sync(folder: Path) -> None:
    """Make a rename in this folder survive a power cut, where the system offers that."""
    if hasattr(os, "O_DIRECTORY"):
        descriptor = os.open(folder, os.O_DIRECTORY)
        os.fsync(descriptor)
        os.close(descriptor)


@contextmanager
def _engine() -> Iterator[Any]:
    """Imported late, since that takes most of a second and a short run never saves."""
    import torch.distributed.checkpoint as dcp

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*single process")
            yield dcp
    except dcp.CheckpointException as failed:
        cause, _ = next(iter(failed.failures.values()))
        raise cause from None
