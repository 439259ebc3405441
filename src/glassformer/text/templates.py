"""Render a stranger's Jinja template, within bounds on time, memory and output."""

import atexit
import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from glassformer.errors import UserError

MAX_SECONDS = 3.0
MAX_ADDED_LENGTH = 2**20  # characters, beyond twice the length of what the template was given

_workers: dict[int, "subprocess.Popen[bytes]"] = {}  # by process id: a fork starts its own
_lock = threading.Lock()


def render_all(template: str, jobs: Sequence[Mapping[str, Any]]) -> list[str | UserError]:
    """The template's text for each set of variables, or the reason why it gives none."""
    if replies := _try_together(template, jobs):
        return replies
    too_slow = _unusable(f"it takes over {MAX_SECONDS:g} seconds")
    if len(jobs) > 1:  # the limits are for each job alone
        for job in jobs:
            if not (reply := _try_together(template, [job])):
                break
            replies += reply
    return replies + [too_slow] * (len(jobs) - len(replies))


def text_or_raise(reply: str | UserError) -> str:
    if isinstance(reply, UserError):
        raise reply
    return reply


def _try_together(template: str, jobs: Sequence[Mapping[str, Any]]) -> list[str | UserError]:
    """Nothing, if the worker dies."""
    request = {"template": template, "jobs": jobs, "seconds": MAX_SECONDS, "room": MAX_ADDED_LENGTH}
    with _lock:
        line = b""
        try:
            line = _ask(json.dumps(request).encode() + b"\n")
        finally:
            if not line:  # it has died, or an interrupt has left its answer unread
                _stop()
    replies = json.loads(line or "[]")
    return [reply if isinstance(reply, str) else _unusable(reply["error"]) for reply in replies]


def _unusable(cause: str) -> UserError:
    return UserError(f"The model's chat template cannot be used: {cause.rstrip('.')}.")


def _ask(request: bytes) -> bytes:
    worker = _workers.get(os.getpid())
    if worker is None or worker.poll() is not None:
        worker = _workers[os.getpid()] = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("template_worker.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # out of Ctrl-C's reach; it ends when its input closes
        )
    assert worker.stdin and worker.stdout
    worker.stdin.write(request)
    worker.stdin.flush()
    return worker.stdout.readline()


@atexit.register
def _stop() -> None:
    if worker := _workers.pop(os.getpid(), None):
        worker.kill()
        with suppress(OSError):
            worker.communicate()
