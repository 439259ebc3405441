"""Long work can be stopped from another thread, at the places where it looks."""

from collections.abc import Callable
from contextvars import ContextVar

IS_ABANDONED: ContextVar[Callable[[], bool]] = ContextVar("is_abandoned", default=lambda: False)


class Abandoned(BaseException):
    """Nobody waits for the result. Like Ctrl-C, it is not an error for anyone to handle."""


def stop_if_abandoned() -> None:
    if IS_ABANDONED.get()():
        raise Abandoned
