"""The one model that a server holds, opened before the first request."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from glassformer.api.explain import hold
from glassformer.costing.commands import ModelArguments
from glassformer.decode.engines import JobSize, load_to_decode, open_engine
from glassformer.edits.apply import Edit, as_edit
from glassformer.errors import UserError
from glassformer.explanation.subject import AnyModel, LessonModel, task_of
from glassformer.phrases import Phrase
from glassformer.server.refusal import Refusal
from glassformer.store.bundle import Bundle
from glassformer.store.load import load
from glassformer.store.locate import locate
from glassformer.text.files import Notify

_ENDLESS = JobSize(n_steps=10**9)  # worth waiting for the fast kernels


@dataclass(frozen=True)
class ServedModel:
    """If it cannot serve the page, or cannot write, that field holds the reason."""

    name: str
    may_change: bool  # since the caller holds it too
    for_page: LessonModel | str
    for_writing: Bundle | str
    quantize: str | None
    edit: Edit | None  # which has been applied
    arguments: ModelArguments
    note: Notify

    @cached_property
    def subject(self) -> LessonModel:
        """Weights that a CPU holds in 16 bits get an fp32 copy, once something needs it."""
        if isinstance(self.for_page, str):
            raise Refusal(self.for_page)
        if self.may_change:
            return self.for_page
        is_narrow = any(x.is_cpu and x.itemsize == 2 for x in self.for_page.model.parameters())
        subject = hold(self.for_page, None, None) if is_narrow else self.for_page
        return replace(subject, known_logits={})

    @property
    def bundle(self) -> Bundle:
        if isinstance(self.for_writing, str):
            raise Refusal(self.for_writing, "model", "model_cannot_generate")
        return self.for_writing


def open_served(
    model: AnyModel,
    device: str | None,
    quantize: str | None,
    edit: Edit | str | Path | None,
    note: Notify,
) -> ServedModel:
    """The page and the protocol share one set of weights, unless it is narrower than fp32."""
    location = locate(model) if isinstance(model, str | Path) else None
    name = str(model) if location else "Transformer"
    has_weights = location.has_weights if location else isinstance(model, Bundle)
    edit_file = "FILE" if callable(edit) else str(edit or "") or None
    arguments = ModelArguments(name if location else "MODEL", {}, edit_file, has_weights)
    edit = None if edit is None else as_edit(edit)

    subject: LessonModel | str
    writer: Bundle | str
    if not (has_weights and isinstance(model, str | Path | Bundle)):
        subject = hold(model, device, edit)
        writer = Phrase(
            "{name} has no trained weights or no tokenizer, so only the page works. To have it "
            "write, serve a model folder, a Hub name, or what glassformer.load returns.",
            name=name,
        )
    elif quantize and location:
        writer = load_to_decode(model, device, quantize, edit)
        try:
            subject = replace(hold(model, "cpu", edit), snapshots=())  # no request opens a file
        except UserError as error:  # it may fit only when quantized
            note(subject := str(error))
    else:
        config = model.model.config if isinstance(model, Bundle) else locate(model).config()
        writer = (load if config.encoder_only else load_to_decode)(model, device, edit=edit)
        task = task_of(location.values) if location else ""
        subject = LessonModel(name, writer.model, writer, task=task)
        if config.encoder_only:
            writer = Phrase(
                "{name} is an encoder alone. It fills in masked words and writes no text, so only "
                "the page works.",
                name=name,
            )

    if isinstance(writer, Bundle):
        open_engine(writer, quantize, note, _ENDLESS)  # so that every request meets the same engine
    elif quantize:
        raise UserError("{reason} Leave out --quantize.", reason=writer)
    else:
        note(writer)
    return ServedModel(name, not location, subject, writer, quantize, edit, arguments, note)
