"""The memory and the processors that this process may use, which a container may limit.

The operating system reports the whole machine's. Linux keeps a container's limits in its control
groups, in one of two layouts, and a group is also bound by every group above it.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

_OWN_GROUPS, _ALL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The limit's file, the usage's file, and how memory.stat begins its counts: in v2, then in v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])


def free_memory() -> int:
    """The bytes that can still be filled."""
    import psutil

    free = psutil.virtual_memory().available
    for group in _groups("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            with suppress(ValueError):  # the limit is "max", or the files are the other layout's
                limit, usage = map(int, _words(group / limit_file, group / usage_file))
                stat = _words(group / "memory.stat")
                counts = dict(zip(stat[::2], stat[1::2], strict=True))
                # The usage includes cached files, which the kernel drops when it needs the room.
                cached = (counts.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
                free = min(free, limit - usage + sum(map(int, cached)))
    return max(0, free)


def allowed_threads(wanted: int) -> int:
    """No more threads than there are processors for, unless OMP_NUM_THREADS has decided."""
    limit = None if os.environ.get("OMP_NUM_THREADS") else _processor_limit()
    return min(wanted, limit or wanted)


@cache
def _processor_limit() -> int | None:
    """None if the whole machine may be used."""
    limits = [len(os.sched_getaffinity(0))] if hasattr(os, "sched_getaffinity") else []
    for group in _groups("cpu"):
        for names in _QUOTA_FILES:
            with suppress(ValueError):  # as above
                quota, period = map(int, _words(*(group / name for name in names)))
                if quota > 0:
                    limits.append(math.ceil(quota / period))
    return min((limit for limit in limits if limit < (os.cpu_count() or 1)), default=None)


def _groups(controller: str) -> Iterator[Path]:
    """This process's group and those above it. Inside a container, only the topmost may exist."""
    for line in _text(_OWN_GROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top, own = _ALL_GROUPS / (controller if controllers else ""), Path(path.lstrip("/"))
            yield from (top / group for group in (own, *own.parents))


def _words(*files: Path) -> list[str]:
    return [word for file in files for word in _text(file).split()]


def _text(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
