"""The model that `cost` is asked about, and whether the formulas or a trace will describe it."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glassformer.config.model import ModelConfig
from glassformer.costing.architecture import Architecture
from glassformer.costing.commands import ModelArguments
from glassformer.costing.job import SoftwareStack
from glassformer.errors import UserError
from glassformer.families.describe import is_known
from glassformer.store.locate import Location, locate

if TYPE_CHECKING:
    from glassformer.api.changed_model import ChangedModel
    from glassformer.api.tracing.family import TracedFamily
    from glassformer.edits.apply import Edit
    from glassformer.model.transformer import Transformer

    Described = Architecture | TracedFamily


@dataclass(frozen=True)
class CostedModel:
    name: str
    source: ModelConfig | Mapping[str, Any]  # our config, or a Hugging Face config.json
    changes: Mapping[str, Any]
    edit: "Edit | str | Path | None"
    held: "Transformer | None" = None  # the model itself, if it is built
    location: Location | None = None  # or else its files, if it has any

    @classmethod
    def of(
        cls, model: object, changes: Mapping[str, Any], edit: "Edit | str | Path | None"
    ) -> "CostedModel":
        if isinstance(model, ModelConfig):
            return cls("ModelConfig", model, changes, edit)
        if isinstance(model, str | PathLike):
            location = locate(model)  # type: ignore[arg-type]
            source = location.values if location.is_hugging_face else location.config()
            return cls(str(model), source, changes, edit, location=location)
        from glassformer.api.changed_model import model_in

        held = model_in(model)
        if changes:
            raise UserError("changes= cannot alter a model that is built. Pass its config instead.")
        return cls(type(held).__name__, held.config, changes, edit, held)

    @property
    def is_edited(self) -> bool:
        """An edit is given, or its folder was saved with one."""
        return bool(self.edit or (self.location and self.location.departures))

    @property
    def arguments(self) -> ModelArguments:
        return ModelArguments(
            self.name if self.location else "MODEL",
            self.changes,
            "FILE" if callable(self.edit) else str(self.edit or "") or None,
            bool(self.location and self.location.has_weights),
        )

    def described(self, stack: SoftwareStack | None) -> "Described":
        """By the formulas if they can read it, and otherwise by transformers."""
        try:
            architecture = Architecture.of(self.source)
        except UserError as refusal:
            if isinstance(self.source, ModelConfig) or "model_type" not in self.source:
                raise
            if self.edit or stack == "glassformer":
                remedy = "Without --stack glassformer and --edit, transformers' model is traced."
                raise UserError(f"{refusal} {remedy}") from refusal
            return _traced_family(self.source, self.changes, refusal=refusal)
        return architecture.with_changes(self.changes)

    def usual_stack(self, given: "Described", adam_kernel: str | None) -> SoftwareStack:
        """Ours, unless it cannot open the model, or an option of the other was given."""
        if not (isinstance(given, Architecture) and given.runnable):
            return "transformers"
        is_theirs = given.values and given.is_walked and (adam_kernel or not given.is_trainable)
        return "transformers" if is_theirs and not self.is_edited else "glassformer"

    def under(self, stack: SoftwareStack, given: "Described") -> "Described":
        """As that stack would build it."""
        if not isinstance(given, Architecture):
            return given
        if stack == "glassformer":
            return given.for_glassformer()
        if self.is_edited:
            reason = "Leave out --stack" if given.runnable else "They cannot run this family"
            raise UserError(f"An edit changes glassformer's blocks, not transformers'. {reason}.")
        theirs = given.for_transformers()
        if theirs.is_walked:
            return theirs
        return _traced_family(theirs.values or {}, {}, is_trainable=theirs.is_trainable)

    def changed(self, config: ModelConfig) -> "ChangedModel":
        """The model that is held, or else one of this config, after the edit. It imports torch."""
        from glassformer.api.changed_model import find_changes

        start = self.held or config
        return find_changes(start, self.edit, self.location, has_shapes=not self.changes)


def _traced_family(
    values: Mapping[str, Any],
    changes: Mapping[str, Any],
    is_trainable: bool = False,
    refusal: UserError | None = None,
) -> "TracedFamily":
    """`refusal` is why the formulas would not read it."""
    family = f"{values['model_type']!r:.80}"
    refusal = refusal if is_known(values["model_type"]) else None
    if find_spec("transformers") is None:
        raise UserError(
            f"{refusal or f'There are no formulas for the step of a {family} model.'} "
            "With transformers, its own model is traced: pip install transformers"
        )
    from glassformer.api.tracing.family import TracedFamily

    try:
        return TracedFamily(values, changes, is_trainable, refusal)
    except UserError as error:
        raise (error if changes else refusal or error) from None
