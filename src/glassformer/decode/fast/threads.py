"""Threads that help with jobs. They stay in compiled code between tokens, and sleep when idle."""

import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch

from glassformer.decode.fast import native
from glassformer.decode.fast.layout import BOARD, Job
from glassformer.host import allowed_threads

Task = TypeVar("Task")
Result = TypeVar("Result")


class ThreadPool:
    def __init__(self) -> None:
        self.work = native.load()
        self.board = (ctypes.c_int64 * (len(BOARD) + 16))()
        self.address = (ctypes.addressof(self.board) + 64) // 64 * 64  # a cache line to itself
        self.alarms: list[threading.Lock] = []  # releasing one wakes its helper
        self.one_job_at_a_time = threading.Lock()

    def run(self, job: Job, n_threads: int) -> None:
        with self.one_job_at_a_time:
            while len(self.alarms) < n_threads - 1:
                self.alarms.append(threading.Lock())
                threading.Thread(target=self._help, args=[self.alarms[-1]], daemon=True).start()
            for alarm in self.alarms[: n_threads - 1]:
                if alarm.locked():
                    alarm.release()
            self.work(self.address, ctypes.addressof(job))

    def _help(self, alarm: threading.Lock) -> None:
        while alarm.acquire():
            self.work(self.address, 0)


_shared_pool = cache(ThreadPool)
_lane = threading.local()  # in a thread of `side_by_side`, a pool of that thread alone


def current_pool() -> ThreadPool:
    """The pool for this thread's next job."""
    if not hasattr(_lane, "pool"):
        return _shared_pool()
    if _lane.abandoned.is_set():
        raise CancelledError
    return _lane.pool


def pool_size() -> int:
    return 1 if hasattr(_lane, "pool") else allowed_threads(torch.get_num_threads())


def side_by_side(work: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
    """Give each thread whole tasks, if there are enough to go round.

    No thread then waits for another, and one's Python runs while the others are in the kernels.
    """
    if not 1 < pool_size() <= len(tasks) // 2:
        return list(map(work, tasks))
    native.load()
    abandoned = threading.Event()

    def open_lane() -> None:
        _lane.pool, _lane.abandoned = ThreadPool(), abandoned

    executor = ThreadPoolExecutor(pool_size(), initializer=open_lane)
    try:
        return list(executor.map(work, tasks))
    finally:
        # After Ctrl-C or an error, a task that is under way ends with its current job, unwaited.
        abandoned.set()
        executor.shutdown(wait=False, cancel_futures=True)


if hasattr(os, "register_at_fork"):  # a forked child has none of its parent's threads
    os.register_at_fork(after_in_child=_shared_pool.cache_clear)
