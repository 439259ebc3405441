"""What stops a run. Ctrl-C and SIGTERM end it with the command that resumes it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from glassformer.errors import UserError
from glassformer.phrases import Joined, Phrase


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int, resume_command: str, saved_step: int | None = None) -> None:
        stopped = Phrase("Stopped.")
        if saved_step:
            stopped = Phrase("Stopped, and saved at step {step:,}.", step=saved_step)
        remedy = Phrase("To go on: {command}", command=resume_command)
        super().__init__(Joined(" ", [stopped, remedy]))
        self.exit_status = 128 + number


class Diverged(UserError):
    """The numbers have become NaN or infinite, so the run cannot be resumed either."""

    def __init__(self, message: str, step: int) -> None:
        super().__init__(message)
        self.step = step


class Signals:
    """A signal stops the run at once, but while steps are running, after a checkpoint."""

    def __init__(self, resume_command: str) -> None:
        self.caught, self._is_deferring, self._resume_command = 0, False, resume_command

    def _catch(self, number: int, _frame: object) -> None:
        insists = self.caught == number == signal.SIGINT  # a second Ctrl-C does not wait
        self.caught = number
        if insists or not self._is_deferring:
            raise Interrupted(number, self._resume_command)

    @contextmanager
    def installed(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()  # only it gets signals
        numbers = [signal.SIGINT, signal.SIGTERM] if is_main else []
        # A closed terminal saves too, unless nohup has asked for it to be ignored.
        if (
            is_main
            and hasattr(signal, "SIGHUP")
            and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL
        ):
            numbers.append(signal.SIGHUP)
        before = {number: signal.signal(number, self._catch) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def defer(self) -> None:
        """From now on a signal is only noted, since there is work to save first."""
        self._is_deferring = True
