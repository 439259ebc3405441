"""The one thread that touches the model and the tokenizer, and the queue before it."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from contextvars import copy_context
from typing import Any, Generic, TypeVar

from glassformer.abandoning import IS_ABANDONED, Abandoned
from glassformer.phrases import Phrase
from glassformer.server.refusal import Refusal

MAX_JOBS = 256  # that wait or run

Result = TypeVar("Result")


class Job(Generic[Result]):
    """Work in steps, each of which gives a result or None. It ends with the task that made it.

    Results wait here until they are read, so a slow reader holds nobody up.
    """

    def __init__(self, steps: Iterator[Result | None]) -> None:
        self.steps, self.is_over = steps, False
        self._results: asyncio.Queue[Result | Refusal | None] = asyncio.Queue()
        self._loop, self._context = asyncio.get_running_loop(), copy_context()
        self._context.run(IS_ABANDONED.set, lambda: self.is_over)
        task = asyncio.current_task()
        assert task
        task.add_done_callback(lambda _: self.end())

    async def __aiter__(self) -> AsyncIterator[Result]:
        while (result := await self._results.get()) is not None:
            if isinstance(result, Refusal):
                raise result
            yield result

    def advance(self) -> None:
        try:
            if (result := self._context.run(next, self.steps)) is not None:
                self._hand_over(result)
        except (StopIteration, Abandoned):
            self.end()
        except Exception as error:
            self.end(Refusal.of(error))

    def end(self, refusal: Refusal | None = None) -> None:
        if not self.is_over:
            self.is_over, self.steps = True, iter(())  # which frees its cache
            self._hand_over(refusal and refusal.with_traceback(None))

    def _hand_over(self, result: Result | Refusal | None) -> None:
        with suppress(RuntimeError):  # the server has stopped, and its loop with it
            self._loop.call_soon_threadsafe(self._results.put_nowait, result)


class Worker:
    """Long jobs run one after another. Short ones go in between two of their steps."""

    def __init__(self) -> None:
        self._short: deque[Job[Any]] = deque()
        self._long: deque[Job[Any]] = deque()
        self._changed, self._is_stopping = threading.Condition(), False
        self.thread = threading.Thread(target=self._work, name="glassformer worker", daemon=True)

    def queue(self, steps: Iterator[Result | None]) -> Job[Result]:
        return self._admit(Job(steps), self._long)

    async def call(self, work: Callable[[], Result]) -> Result:
        def steps() -> Iterator[Result]:
            yield work()

        [result] = [result async for result in self._admit(Job(steps()), self._short)]
        return result

    def stop(self) -> None:
        with self._changed:
            self._is_stopping = True
            for job in (*self._short, *self._long):
                job.end(_stopping())
            self._changed.notify()

    def _admit(self, job: Job[Result], lane: deque[Job[Any]]) -> Job[Result]:
        with self._changed:
            if self._is_stopping:
                raise _stopping()
            self._drop_ended()
            if len(self._short) + len(self._long) >= MAX_JOBS:
                message = Phrase("{n:,} requests are waiting already. Try again soon.", n=MAX_JOBS)
                raise Refusal(message, code="queue_full", status=429)
            lane.append(job)
            self._changed.notify()
        return job

    def _drop_ended(self) -> None:
        for lane in (self._short, self._long):
            for job in [job for job in lane if job.is_over]:
                lane.remove(job)

    def _work(self) -> None:
        while job := self._next_job():
            job.advance()

    def _next_job(self) -> Job[Any] | None:
        with self._changed:
            self._drop_ended()
            self._changed.wait_for(lambda: self._short or self._long or self._is_stopping)
            return None if self._is_stopping else (self._short or self._long)[0]


def _stopping() -> Refusal:
    return Refusal(Phrase("The server is stopping."), status=503)
