"""Train a model on a user's files, or go on with a run that was stopped."""

import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glassformer.api.running import beginning, check_paths, leads, run_in
from glassformer.api.trained import Trained, recall
from glassformer.config.model import ModelConfig
from glassformer.errors import UserError
from glassformer.language import in_language
from glassformer.phrases import Phrase
from glassformer.store.files import require_utf8_name
from glassformer.training.events import Listener
from glassformer.training.folder import RunFolder
from glassformer.training.grid import Values
from glassformer.training.request import File, Files, Held, Request

if TYPE_CHECKING:
    from glassformer.api.vary import Varied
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
    started, request = time.monotonic(), Request.among(locals())
    folder, held = RunFolder(Path(out).expanduser()), Held.of(edit, model, base)
    check_paths(request, folder.path)
    if not leads():
        return run_in(request, held, folder, started, progress=False)
    with beginning(request, folder, overwrite):
        return run_in(request, held, folder, started, progress)


@in_language
def resume(
    out: File,
    *,
    model: "ModelConfig | Transformer | Bundle | None" = None,
    base: "Bundle | None" = None,
    edit: "Edit | File | None" = None,
    vary: Values | None = None,
    device: str | None = None,
    progress: bool | Listener = True,
    lang: str | None = None,
) -> "Trained | Varied | None":
    """Go on with the run or the set in `out`, as if it had never stopped. A finished one stays.

    A folder holds no code, so give the edit and the model object again, if the run had them, and
    the edits that a set varies as `vary={"edit": [...]}`.
    """
    from glassformer.api.vary import go_on, report, stored_grid  # which a new run need not wait for

    started, folder = time.monotonic(), RunFolder(Path(out).expanduser())
    if folder.is_finished:
        return recall(folder, edit) if leads() else None
    if folder.is_finished_set:
        return replace(report(folder, started), was_finished=True)
    require_utf8_name(folder.path)
    request, held = folder.read_request(), Held.of(edit, model, base)
    given = base if model is None else model
    is_model_right = held.model is not None if request.holds else given in (None, request.config)
    if not is_model_right or (edit is None) != (request.edit_in_words is None):
        raise _other_arguments(request, folder)
    request = replace(request.with_edit(edit), device=device or request.device)
    grid = stored_grid(request, vary, folder)
    with folder.locked() if leads() else nullcontext():
        if request.vary:
            return go_on(request, held, grid, folder, started, progress)
        return run_in(request, held, folder, started, progress if leads() else False)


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
