"""When a run takes its snapshots. They wait under checkpoint/ until the model is saved."""

import shutil
from contextlib import suppress

from torch import Tensor

from glassformer.errors import UserError
from glassformer.phrases import Phrase
from glassformer.store.files import replacing
from glassformer.store.snapshots import Snapshot, snapshots_in
from glassformer.store.tensors import write_weights
from glassformer.training.folder import RunFolder, link_or_copy

_SPAN = 50  # the pace of the snapshots slows this many times over a run


def snapshot_step(index: int, count: int, steps: int) -> int:
    """A model changes most at first, so each gap is the same multiple of the one before."""
    share = (_SPAN ** (index / (count - 1)) - 1) / (_SPAN - 1)
    return max(index, round(share * steps))


class Snapshots:
    def __init__(self, folder: RunFolder, count: int, lora_scale: float) -> None:
        self._folder, self._count, self._lora_scale = folder, count, lora_scale
        self._n_taken = 0

    def describe(self, tensors: dict[str, Tensor]) -> str:
        """Their size. A run that would fill the disk is refused before its first step."""
        each = sum(tensor.nbytes for tensor in tensors.values())
        needed = each * (self._count - len(snapshots_in(self._folder.state)))
        if needed > (free := shutil.disk_usage(self._folder.path).free):
            raise UserError(
                "The snapshots need {needed:,.1f} GB, and {free:,.1f} GB is free. "
                "Ask for fewer --snapshots.",
                needed=needed / 1e9,
                free=free / 1e9,
            )
        return Phrase(
            "Keeping up to {n} snapshots of {each:,.3f} MB each, {total:,.2f} MB in all.",
            n=self._count,
            each=each / 1e6,
            total=self._count * each / 1e6,
        )

    def go_back_to(self, step: int) -> None:
        """A run that was killed may have taken some after its last checkpoint."""
        for snapshot in snapshots_in(self._folder.state):
            if snapshot.step > step or not step:
                snapshot.path.unlink()
        self._n_taken = len(snapshots_in(self._folder.state))

    def is_due(self, step: int, steps: int) -> bool:
        """The last step may move, so each one's place is worked out when its turn has come."""
        return step >= min(steps, snapshot_step(self._n_taken, self._count, steps))

    def take(self, step: int, tensors: dict[str, Tensor]) -> None:
        path = Snapshot.at(step, self._folder.state).path
        path.parent.mkdir(exist_ok=True)
        scaled = {k: x * self._lora_scale for k, x in tensors.items() if k.endswith(".lora_b")}
        with replacing(path) as draft:
            write_weights(tensors | scaled, draft)
        self._n_taken += 1


def remove_snapshots(folder: RunFolder) -> None:
    """Those of a model that is being replaced."""
    for snapshot in snapshots_in(folder.path):
        snapshot.path.unlink()
        with suppress(OSError):  # it goes with the last one, unless the user keeps more there
            snapshot.path.parent.rmdir()


def publish_snapshots(folder: RunFolder) -> None:
    """They also stay where they are, for a run that is killed before it has ended."""
    for snapshot in snapshots_in(folder.state):
        link_or_copy(snapshot.path, Snapshot.at(snapshot.step, folder.path).path)
