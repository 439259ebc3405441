"""A run's folder. Until the run has finished, all of its state is under checkpoint/.

A run that replaces a stopped one gets ready beside it, and moves in once it has made a step.
"""

import json
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from glassformer.config.fields import Settings, build, convert
from glassformer.errors import UserError
from glassformer.phrases import Phrase
from glassformer.store.files import (
    FORMAT_VERSION,
    READABLE_VERSIONS,
    is_unused,
    read_json,
    replacing,
    to_json,
)
from glassformer.training.request import Request
from glassformer.training.resuming import command_to_resume

_REQUEST, _MEMBERS = "request.json", "runs.json"
_MEMBER_NAME = re.compile(r"\w[\w.+=,-]*")

# What a finished run leaves at the top of its folder.
_RESULTS = (
    "config.json",
    "model.safetensors",
    "tokenizer.json",
    "recipe.json",
    "metrics.jsonl",
    "loss.svg",
    _MEMBERS,
)


class RunFolder:
    def __init__(self, path: Path, parent: "RunFolder | None" = None) -> None:
        self.parent = parent  # of the set of runs that this process trains it in
        self.path, self._home, self._beside = path, path / "checkpoint", path / ".checkpoint.new"
        self._discarded = path / ".checkpoint.discarded"
        self.state = self._home
        self.request: Request | None = None  # of the run that this process is training
        self.recipe_file, self.metrics_file = path / "recipe.json", path / "metrics.jsonl"
        self.curve_file = path / "loss.svg"
        self.members_file, self.page_file = path / _MEMBERS, path / "compare.html"  # of a set

    @property
    def request_file(self) -> Path:
        return self.state / _REQUEST

    @property
    def plan_file(self) -> Path:
        return self.state / "plan.json"

    @property
    def data(self) -> Path:
        return self.state / "data"

    @property
    def is_beside_old_run(self) -> bool:
        return self.state == self._beside

    @property
    def resume_command(self) -> str:
        """Of the run that this process is training."""
        if self.parent:
            return self.parent.resume_command
        return command_to_resume(self.path, self.request)

    @property
    def stored_resume_command(self) -> str:
        """Of the run that the folder would resume, which may be an older one."""
        try:
            return command_to_resume(self.path, self.read_request())
        except UserError:
            return command_to_resume(self.path, None)

    @property
    def is_finished(self) -> bool:
        return self._stored_request is None and self.recipe_file.exists()

    @property
    def is_finished_set(self) -> bool:
        return self._stored_request is None and self.members_file.exists()

    @property
    def _stored_request(self) -> Path | None:
        """Of the run that would be resumed. A kill in `replace_old_run` may leave it beside."""
        files = (state / _REQUEST for state in (self._home, self._beside))
        return next((file for file in files if file.exists()), None)

    @property
    def checkpoints(self) -> list[Path]:
        """Whole checkpoints, newest first."""
        return sorted(self.state.glob("step-*"), reverse=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its process dies, so a kill leaves none behind."""
        if self.path.is_file():
            raise UserError("{path} is a file. Give --out a folder, or a new name.", path=self.path)
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(
                "Another process is training in {path}. Wait for it, or use another --out.",
                path=self.path,
            ) from None
        try:
            self._keep_one_run()
            yield
        finally:
            with suppress(OSError):  # whoever next has the lock tries again
                self._keep_one_run()
            with suppress(OSError):  # Windows refuses, but there `release` removes the file
                Path(lock.lock_file).unlink()
            lock.release()
            if is_new and not any(self.path.iterdir()):
                self.path.rmdir()

    def _keep_one_run(self) -> None:
        """Drop a run that never took the old one's place, or finish a move that was cut short."""
        if self._stored_request == self._beside / _REQUEST:
            self._beside.rename(self._home)
        elif self._beside.exists():
            (self._beside / _REQUEST).unlink(missing_ok=True)  # so that what is left is no run
            shutil.rmtree(self._beside)

    def begin(self, request: Request, overwrite: bool) -> None:
        """Start a new run. A model or a run that is overwritten stays until this one is ready."""
        is_stopped_set = self.members_file.exists() and self.request_file.exists()
        if (self.checkpoints or is_stopped_set) and not overwrite:
            raise UserError(
                "{path} holds a run that has not finished. Go on with `{command}`, or start "
                "afresh with --overwrite.",
                path=self.path,
                command=self.stored_resume_command,
            )
        if self.state.exists() and not self.request_file.exists() and not is_unused(self.state):
            raise UserError(
                "{state} is in the way, and is not ours. Use another --out.", state=self.state
            )
        taken = [name for name in _RESULTS if (self.path / name).exists()]
        if taken and not overwrite:
            what = Phrase("a model") if "config.json" in taken else taken[0]
            raise UserError(
                "{path} already holds {what}. Use another --out, or replace it with --overwrite.",
                path=self.path,
                what=what,
            )
        if self.request_file.exists():
            self.state = self._beside
        else:
            self.clear_state()
        self.state.mkdir()
        self.write_request(request)

    def write_request(self, request: Request) -> None:
        write_record(self.request_file, {"request": asdict(request)})

    def replace_old_run(self, leads: bool) -> None:
        """The leading process moves the files, and the others only learn where they are."""
        if leads:
            self._discard(self._home)
        self.state = self._home
        if leads:
            self._beside.rename(self._home)
            shutil.rmtree(self._discarded, ignore_errors=True)

    def read_request(self) -> Request:
        if self._stored_request is None:
            raise UserError("{path} holds no run to resume. Start one with --out.", path=self.path)
        return read_settings(Request, self._stored_request, "request")

    def member(self, name: str) -> "RunFolder":
        return RunFolder(self.path / name, self)

    def read_members(self) -> dict[str, int | None]:
        """The runs of the set that is here, each with the step at which it diverged, if it did."""
        found = read_record(self.members_file, "runs") if self.members_file.exists() else {}
        if not all(map(_MEMBER_NAME.fullmatch, found)):  # they may come to be removed
            raise UserError(
                "{path} is damaged, or was edited. Restore it from a copy.", path=self.members_file
            )
        return {name: convert("step", step, int | None) for name, step in found.items()}

    def write_members(self, members: dict[str, int | None]) -> None:
        write_record(self.members_file, {"runs": members})

    def clear(self) -> None:
        """Remove the run's own files, and leave any others."""
        self.clear_state()
        for name in reversed(_RESULTS):
            (self.path / name).unlink(missing_ok=True)

    def clear_state(self) -> None:
        self._discard(self.state)
        shutil.rmtree(self._discarded, ignore_errors=True)

    def _discard(self, state: Path) -> None:
        """One rename ends a run. A kill during the slow removal then leaves no half of a state."""
        shutil.rmtree(self._discarded, ignore_errors=True)
        if state.exists():
            state.rename(self._discarded)


def link_or_copy(source: Path, target: Path) -> None:
    """For a file that never changes. A second name takes no room, where the system has those."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)


def write_record(path: Path, values: dict[str, Any], editable: bool = False) -> None:
    record = {"format_version": FORMAT_VERSION} | values
    if not editable:
        record["checksum"] = _checksum(record)
    with replacing(path) as partial:
        partial.write_bytes(to_json(record))


def read_record(path: Path, key: str) -> dict[str, Any]:
    """One object from a file that `write_record` wrote."""
    values = read_json(path)
    if values.get("format_version") not in READABLE_VERSIONS:
        raise UserError(
            f"{path} has format version {values.get('format_version')!r:.20}, and this release "
            f"reads up to version {FORMAT_VERSION}. Upgrade glassformer if a newer one wrote it."
        )
    checksum = values.pop("checksum", None)
    if not isinstance(values.get(key), dict) or checksum not in (None, _checksum(values)):
        raise UserError("{path} is damaged, or was edited. Restore it from a copy.", path=path)
    return values[key]


def read_settings(kind: type[Settings], path: Path, key: str) -> Settings:
    values = read_record(path, key)
    try:
        return build(kind, values)
    except UserError as error:
        raise UserError("In {path}: {error}", path=path, error=error) from None


def _checksum(values: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(values).encode())
