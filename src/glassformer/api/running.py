"""What a single run and a set of runs both do around their work: checks, locks and listeners."""

import os
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from glassformer.api.trained import Trained, conclude
from glassformer.errors import UserError
from glassformer.phrases import Phrase
from glassformer.render.training import ProgressDisplay
from glassformer.store.files import require_utf8_name
from glassformer.training.events import Event, Listener
from glassformer.training.folder import RunFolder
from glassformer.training.interrupts import Interrupted, Signals
from glassformer.training.logs import TensorBoardLog
from glassformer.training.request import Held, Request


@contextmanager
def beginning(request: Request, folder: RunFolder, overwrite: bool) -> Iterator[None]:
    with folder.locked():
        folder.begin(request, overwrite)
        try:
            yield
        except (UserError, OSError, Interrupted) as error:
            if folder.is_beside_old_run:
                _say_that_the_old_run_stays(error, folder)
            elif not (folder.plan_file.exists() or isinstance(error, Interrupted)):
                folder.clear_state()  # there is nothing to resume
            raise


def _say_that_the_old_run_stays(error: BaseException, folder: RunFolder) -> None:
    cause = Phrase("Stopped.") if isinstance(error, Interrupted) else str(error)
    error.args = (
        Phrase(
            "{cause} The new run had not begun, so the old one is untouched: `{command}` goes on "
            "with that.",
            cause=cause,
            command=folder.stored_resume_command,
        ),
    )


def check_paths(request: Request, out: Path) -> None:
    """Before anything in `out` is touched, so that a slip of the finger destroys nothing."""
    require_utf8_name(out)
    if request.base and Path(request.base).resolve() == out.resolve():
        raise UserError("--from and --out are the same folder. Fine-tune into a new one.")
    for data in filter(None, (request.data, request.validation)):
        for path in data.paths:
            if not os.path.exists(path):  # noqa: PTH110 - unlike pathlib, this takes any name
                raise UserError("There is no file or folder {path}.", path=path)
            if path.resolve() == out.resolve():
                raise UserError("{out} is the data. Give the model a folder of its own.", out=out)


def run_in(
    request: Request,
    held: Held,
    folder: RunFolder,
    started: float,
    progress: bool | Listener,
    signals: Signals | None = None,
    is_prepared: bool = False,
) -> Trained | None:
    folder.request = request
    signals = signals or Signals(folder.resume_command)
    with signals.installed(), closing_files():
        # The request is safe on disk before these import torch.
        from glassformer.training.origin import Origin
        from glassformer.training.run import run

        with _listening(request, folder, progress) as listen:
            outcome = run(Origin(request, held), folder, started, signals, listen, is_prepared)
        return conclude(outcome, folder, started, request.seconds) if outcome else None


@contextmanager
def closing_files() -> Iterator[None]:
    """A traceback's variables would keep the run's files open, and Windows cannot remove those."""
    try:
        yield
    except (UserError, OSError, KeyboardInterrupt) as error:
        link: BaseException | None = error
        while link:
            traceback.clear_frames(link.__traceback__)
            link = link.__context__
        raise


@contextmanager
def _listening(
    request: Request, folder: RunFolder, progress: bool | Listener
) -> Iterator[Listener]:
    with ExitStack() as stack:
        listeners: list[Listener] = [progress] if callable(progress) else []
        if progress is True:
            listeners.append(stack.enter_context(ProgressDisplay()))
        if request.tensorboard and leads():
            log = TensorBoardLog(folder.path / "tensorboard")
            listeners.append(stack.enter_context(closing(log)))

        def listen(event: Event) -> None:
            for listener in listeners:
                listener(event)

        yield listen


def leads() -> bool:
    return os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"
