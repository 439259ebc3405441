"""Show what training would learn from a user's files, and what it would leave out."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from glassformer.config.model import ModelConfig
from glassformer.language import in_language, speaking
from glassformer.phrases import LANGUAGE, Language, plain
from glassformer.render.preview import preview_html, preview_text
from glassformer.render.training import ProgressDisplay
from glassformer.training.clock import Clock
from glassformer.training.preview import survey
from glassformer.training.request import File, Files, Held, Request
from glassformer.training.shown import Example, Survey

if TYPE_CHECKING:
    from glassformer.edits.apply import Edit
    from glassformer.model.transformer import Transformer
    from glassformer.store.bundle import Bundle


@dataclass(frozen=True, repr=False)
class Preview(Survey):
    lang: Language = field(default_factory=LANGUAGE.get, compare=False)

    def to_dict(self) -> dict[str, Any]:
        found = {name: value for name, value in vars(self).items() if name != "lang"}
        return plain(found | {"examples": list(map(_to_dict, self.examples))})

    def __repr__(self) -> str:
        with speaking(self.lang):
            return preview_text(self)

    def _repr_html_(self) -> str:
        with speaking(self.lang):
            return preview_html(self)


@in_language
def preview(
    files: Files = (),
    *,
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
    seq: int | None = None,
    changes: Mapping[str, Any] | None = None,
    columns: str | None = None,
    field: str | None = None,
    encoding: str | None = None,
    device: str | None = None,
    progress: bool = True,
    lang: str | None = None,
) -> Preview:
    """Read the data as `train` would with these arguments. It writes nothing, and loads no weights.

    Without a `base`, the length of the run decides the vocabulary, and so what is too long.
    """
    started, request = time.monotonic(), Request.among(locals())
    held, clock = Held.of(edit, model, base), Clock(started, request.seconds)
    with ProgressDisplay() as display:
        listen = display if progress else lambda event: None
        return Preview(**vars(survey(request, held, clock, listen)))


def _to_dict(example: Example) -> dict[str, Any]:
    record: dict[str, Any] = {"text": example.text, "scored": example.scored}
    if example.rejected:
        record["rejected"] = list(example.rejected)
    if not example.is_whole:
        record["is_whole"] = False
    return record
