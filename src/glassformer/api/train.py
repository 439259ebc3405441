"""Train a model on a user's files, or go on with a run that was stopped."""

import os
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glassformer.api.trained import Trained, conclude, recall
from glassformer.config.model import ModelConfig
from glassformer.errors import UserError
from glassformer.language import in_language
from glassformer.phrases import Phrase
from glassformer.render.training import ProgressDisplay
from glassformer.store.files import require_utf8_name
from glassformer.training.events import Event, Listener
from glassformer.training.folder import RunFolder
from glassformer.training.interrupts import Interrupted, Signals
from glassformer.training.logs import TensorBoardLog
from glassformer.training.request import Data, File, Files, Held, Request

if TYPE_CHECKING:
    from glassformer.edits.apply import Edit
    from glassformer.model.transformer import Transformer
    from glassformer.store.bundle import Bundle


@in_language
def train(
    files: Files = (),
    *,
    out: File,
    pairs: File | None = None,
    source: File | None = None,
    target: File | None = None,
    validation: Files = (),
    minutes: float | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    model: "File | ModelConfig | Transformer | Bundle | None" = None,
    base: "File | Bundle | None" = None,
    edit: "Edit | File | None" = None,
    recipe: File | None = None,
    lora: int | None = None,
    lora_alpha: float | None = None,
    lora_targets: str | Sequence[str] | None = None,
    quantize: str | None = None,
    batch: int | None = None,
    seq: int | None = None,
    recompute: bool = False,
    seed: int | None = None,
    changes: Mapping[str, Any] | None = None,
    columns: str | None = None,
    field: str | None = None,
    encoding: str | None = None,
    device: str | None = None,
    overwrite: bool = False,
    checkpoint_seconds: float | None = None,
    snapshots: int | None = None,
    tensorboard: bool = False,
    progress: bool | Listener = True,
    lang: str | None = None,
) -> Trained | None:
    """Train on text or conversations (`files`), or on pairs, and leave a model folder at `out`.

    `model` is a shape to train from scratch, and `base` a trained model to go on from. Whatever
    is not given is chosen to suit the data and the time, and `changes` overrides any such choice.
    A `Transformer` is trained from its own weights, on a copy, and `edit` changes the model first.
    `validation` has the form of the data: files, one table, or a source and a target.
    Under torchrun, only the first process gets a result.
    """
    started = time.monotonic()
    named: dict[str, Any] = {"batch": batch, "seq": seq, "seed": seed, "quantize": quantize}
    named |= {"lora_rank": lora, "lora_alpha": lora_alpha, "lora_targets": lora_targets}
    named |= {"recompute": recompute or None}
    named = {key: value for key, value in named.items() if value is not None}
    changes = {**named, **(changes or {})}
    data = Data.of(files, pairs, source, target, columns, field, encoding)
    request = Request.of(
        data, validation, minutes, steps, epochs, model, base, edit, recipe, changes, device
    )
    request = replace(
        request, checkpoint_seconds=checkpoint_seconds, snapshots=snapshots, tensorboard=tensorboard
    )
    folder, held = RunFolder(Path(out).expanduser()), Held.of(edit, model, base)
    _check_paths(request, folder.path)
    if not _leads():
        return _run(request, held, folder, started, progress=False)
    with folder.locked():
        folder.begin(request, overwrite)
        try:
            return _run(request, held, folder, started, progress)
        except (UserError, OSError, Interrupted) as error:
            if folder.is_beside_old_run:
                _say_that_the_old_run_stays(error, folder)
            elif not (folder.plan_file.exists() or isinstance(error, Interrupted)):
                # There is nothing to resume.
                folder.clear_state()
            raise


@in_language
def resume(
    out: File,
    *,
    model: "ModelConfig | Transformer | Bundle | None" = None,
    base: "Bundle | None" = None,
    edit: "Edit | File | None" = None,
    device: str | None = None,
    progress: bool | Listener = True,
    lang: str | None = None,
) -> Trained | None:
    """Go on with the run in `out`, as if it had never stopped. A finished run is left as it is.

    A folder holds no code, so give the edit and the model object again, if the run had them.
    """
    started, folder = time.monotonic(), RunFolder(Path(out).expanduser())
    if folder.is_finished:
        return recall(folder, edit) if _leads() else None
    require_utf8_name(folder.path)
    request, held = folder.read_request(), Held.of(edit, model, base)
    given = base if model is None else model
    is_model_right = held.model is not None if request.holds else given in (None, request.config)
    if not is_model_right or (edit is None) != (request.edit_in_words is None):
        raise _other_arguments(request, folder)
    request = replace(request.with_edit(edit), device=device or request.device)
    with folder.locked() if _leads() else nullcontext():
        return _run(request, held, folder, started, progress if _leads() else False)


def _other_arguments(request: Request, folder: RunFolder) -> UserError:
    edit = Phrase("an edit") if request.edit_in_words else Phrase("no edit")
    model = Phrase("a model object") if request.holds else Phrase("no model object")
    return UserError(
        "The run in {path} began with {edit} and {model}, and must go on with the same, since a "
        "folder holds no code: `{command}`.",
        path=folder.path,
        edit=edit,
        model=model,
        command=folder.stored_resume_command,
    )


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


def _check_paths(request: Request, out: Path) -> None:
    """Before anything in `out` is touched, so that a slip of the finger destroys nothing."""
    require_utf8_name(out)
    if request.base and Path(request.base).resolve() == out.resolve():
        raise UserError("--from and --out are the same folder. Fine-tune into a new one.")
    for data in filter(None, (request.data, request.validation)):
        for path in map(Path, filter(None, (*data.files, data.pairs, data.source, data.target))):
            if not os.path.exists(path):  # noqa: PTH110 - unlike pathlib, this takes any name
                raise UserError("There is no file or folder {path}.", path=path)
            if path.resolve() == out.resolve():
                raise UserError("{out} is the data. Give the model a folder of its own.", out=out)


def _run(
    request: Request, held: Held, folder: RunFolder, started: float, progress: bool | Listener
) -> Trained | None:
    folder.request = request
    signals = Signals(folder.resume_command)
    with signals.installed(), _closing_files():
        # The request is safe on disk before these import torch.
        from glassformer.training.origin import Origin
        from glassformer.training.run import run

        with _listening(request, folder, progress) as listen:
            outcome = run(Origin(request, held), folder, started, signals, listen)
        return conclude(outcome, folder, started, request.seconds) if outcome else None


@contextmanager
def _closing_files() -> Iterator[None]:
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
        if request.tensorboard and _leads():
            log = TensorBoardLog(folder.path / "tensorboard")
            listeners.append(stack.enter_context(closing(log)))

        def listen(event: Event) -> None:
            for listener in listeners:
                listener(event)

        yield listen


def _leads() -> bool:
    return os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"
