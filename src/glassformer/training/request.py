"""What the user asked for. It is stored first, so that a run resumes from its first moment."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from glassformer.config.fields import NonNegative, Range, normalize
from glassformer.config.model import ModelConfig
from glassformer.errors import UserError
from glassformer.phrases import Phrase
from glassformer.training.recipe import Overrides

if TYPE_CHECKING:
    from glassformer.edits.apply import Edit

DEFAULT_MINUTES = 2.0

# Arguments of `train`: those that a request keeps as they are, and those that --set takes too.
_AS_GIVEN = ("minutes", "steps", "epochs", "checkpoint_seconds", "snapshots", "tensorboard")
_SETTINGS = ("batch", "seq", "seed", "quantize", "lora_alpha", "lora_targets")

Steps = Annotated[int, Range(1, 10**9)]
File = str | Path
Files = File | Sequence[File]


def anchored(name: File | None) -> str | None:
    """A path that exists is made absolute, so that a run resumes from any working folder."""
    if name is None:
        return None
    path = os.path.expanduser(name)  # noqa: PTH111 - unlike pathlib, these take any name
    return os.path.abspath(path) if os.path.exists(path) else str(name)  # noqa: PTH100, PTH110


def _anchored_all(files: Files) -> tuple[str, ...]:
    names = [files] if isinstance(files, File) else list(files)
    if not all(isinstance(name, str | os.PathLike) for name in names):
        raise UserError(
            "Give the data as the names of files. Save records as JSON Lines first, as a "
            'Dataset\'s to_json("data.jsonl") does.'
        )
    return tuple(str(anchored(name)) for name in names)


@dataclass(frozen=True)
class Data:
    """Files of text or conversations, or one table of pairs, or two aligned files."""

    files: tuple[str, ...] = ()
    pairs: str | None = None
    source: str | None = None
    target: str | None = None
    columns: str | None = None
    field: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        normalize(self)
        if (self.source is None) != (self.target is None):
            raise UserError("--source and --target go together: give both files.")
        n_forms = sum(map(bool, (self.files, self.pairs, self.source)))
        if n_forms != 1:
            ways = Phrase("FILE..., or --pairs FILE, or --source FILE --target FILE")
            if n_forms:
                raise UserError("Give the data in only one way: {ways}.", ways=ways)
            raise UserError("Give the data in one way: {ways}.", ways=ways)
        if self.columns and self.files:
            raise UserError("--columns picks the sides of --pairs. For text, use --field.")
        if self.field and not self.files:
            raise UserError("--field picks the text of FILE. For pairs, use --columns.")

    @property
    def paths(self) -> list[Path]:
        return [Path(name) for name in (*self.files, self.pairs, self.source, self.target) if name]

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Data":
        """From the arguments of `train` or `evaluate`, by name."""
        sides = {name: anchored(arguments[name]) for name in ("pairs", "source", "target")}
        reading = {name: arguments[name] for name in ("columns", "field", "encoding")}
        return cls(_anchored_all(arguments["files"]), **sides, **reading)

    def with_files(self, others: Files) -> "Data":
        """Other files, to be read as these are. Pairs come as one table, or as two sides."""
        files = _anchored_all(others)
        if self.files:
            return replace(self, files=files)
        if len(files) == 1:
            return replace(self, pairs=files[0], source=None, target=None)
        if len(files) == 2:
            return replace(self, pairs=None, source=files[0], target=files[1])
        raise UserError("For pairs, give --validation once (a table) or twice (source, target).")


class Held(NamedTuple):
    """What a user hands over that no folder can store, so that a resumed run needs it again."""

    edit: "Edit | File | None" = None
    model: object = None  # a Transformer or a Bundle

    @classmethod
    def of(cls, edit: "Edit | File | None", model: object, base: object) -> "Held":
        return cls(edit, base if _is_object(base) else model if _is_object(model) else None)


def _is_object(model: object) -> bool:
    return model is not None and not isinstance(model, File | ModelConfig)


@dataclass(frozen=True)
class Request:
    data: Data
    validation: Data | None = None  # unset, some of the data is held out
    minutes: Annotated[float, Range(0.001, 1e7)] | None = None
    steps: Steps | None = None
    shape: str | None = None  # a MODEL to train from scratch
    base: str | None = None  # a MODEL to go on from
    recipe: str | None = None  # the file of a run to repeat
    changes: str = "{}"  # the user's own choices, as a JSON object
    device: str | None = None
    checkpoint_seconds: NonNegative | None = None  # unset, a minute, or more if saving is slow
    tensorboard: bool = False
    config: ModelConfig | None = None  # a shape that has no name
    holds: Literal["model", "base"] | None = None  # the argument that was given an object
    # These two only name the edit, for messages. A run's folder never makes code run.
    edit_file: str | None = None
    edit_function: str | None = None
    epochs: Annotated[float, Range(0.001, 1e6)] | None = None
    snapshots: Annotated[int, Range(2, 100)] | None = None
    vary: str | None = None  # the grid of a set of runs, as JSON

    def __post_init__(self) -> None:
        normalize(self)
        lengths = self.minutes, self.steps or self.recipe, self.epochs
        if sum(given is not None for given in lengths) > 1:
            raise UserError(
                "Give one of --minutes, --steps, --epochs and --recipe: each sets the length."
            )
        if self.recipe and (self.shape or self.config):
            raise UserError("A recipe holds its model's shape. Change that with --set.")

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Request":
        """From the arguments of `train`, by name. Those that a preview lacks may be missing."""
        data, changes = Data.among(arguments), _changes_among(arguments)
        Overrides(changes)  # refuses an unknown key before anything is read or written
        model, base, validation = arguments["model"], arguments["base"], arguments["validation"]
        if model is not None and base is not None:
            raise UserError("Give --model to train from scratch or --from to fine-tune, not both.")
        if isinstance(base, ModelConfig):
            raise UserError("A config has no weights to fine-tune. Pass it as model=.")
        request = cls(
            data,
            data.with_files(validation) if validation else None,
            shape=anchored(model) if isinstance(model, File) else None,
            base=anchored(base) if isinstance(base, File) else None,
            recipe=anchored(arguments["recipe"]),
            changes=json.dumps(changes, default=str),
            device=arguments["device"] and str(arguments["device"]),
            config=model if isinstance(model, ModelConfig) else None,
            holds="base" if _is_object(base) else "model" if _is_object(model) else None,
            **{name: arguments[name] for name in _AS_GIVEN if name in arguments},
        )
        return request.with_edit(arguments["edit"])

    def with_edit(self, edit: "Edit | File | None") -> "Request":
        if edit is None or isinstance(edit, File):
            return replace(self, edit_file=anchored(edit), edit_function=None)
        if not callable(edit):
            raise UserError(f"edit= takes a function or a file, not a {type(edit).__name__}.")
        name = getattr(edit, "__name__", "")
        return replace(self, edit_file=None, edit_function=name if name.isidentifier() else "...")

    @property
    def edit_in_words(self) -> str | None:
        if self.edit_file:
            return f"--edit {self.edit_file}"
        return self.edit_function and f"edit={self.edit_function}"

    @property
    def overrides(self) -> Overrides:
        return Overrides(json.loads(self.changes))

    @property
    def describes_model(self) -> bool:
        """Whether it says anything of the model, which the run otherwise chooses."""
        named = self.shape, self.base, self.recipe, self.config, self.holds, self.edit_in_words
        return any(named) or self.changes != "{}"

    @property
    def is_fine_tuning(self) -> bool:
        return self.base is not None or self.holds == "base"

    @property
    def seconds(self) -> float | None:
        """The time allowed, unless the length of the run is given in another way."""
        if self.steps or self.epochs or self.recipe:
            return None
        return 60 * (self.minutes or DEFAULT_MINUTES)


def _changes_among(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `changes`, and the settings that have an argument of their own."""
    named = {key: arguments.get(key) for key in _SETTINGS}
    named |= {"lora_rank": arguments.get("lora"), "recompute": arguments.get("recompute") or None}
    given = {key: value for key, value in named.items() if value is not None}
    return {**given, **(arguments["changes"] or {})}
