"""Take a model to transformers or to llama.cpp."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from glassformer.config.fields import convert
from glassformer.decode.sample import Sampling
from glassformer.edits.apply import Edit
from glassformer.edits.departures import departures
from glassformer.errors import UserError
from glassformer.families.registry import RUNNABLE
from glassformer.model.transformer import Transformer
from glassformer.store.bundle import Bundle
from glassformer.store.export_gguf import GgufType, gguf_architecture, write_gguf
from glassformer.store.export_hf import write_hugging_face
from glassformer.store.files import is_unused
from glassformer.store.layout import without_adapters
from glassformer.store.load import load, load_companions, load_edited, locate_trained
from glassformer.store.targets import fitting_family
from glassformer.store.vocabulary import has_vocabulary
from glassformer.text.tokenizer import Tokenizer

Target = Literal["hf", "gguf"]


@dataclass(frozen=True)
class Exported:
    path: Path
    to: Target
    family: str  # the architecture that the other program sees
    precision: str
    bytes: int

    def __repr__(self) -> str:
        reader = {"hf": "transformers", "gguf": "llama.cpp"}[self.to]
        size = f"{self.bytes / 1e6:,.1f} MB"
        return f"Wrote {self.path} for {reader}: {self.family}, {self.precision}, {size}."


def export(
    model: str | Path | Bundle,
    to: Target,
    out: str | Path,
    precision: GgufType | None = None,
    edit: Edit | str | Path | None = None,
) -> Exported:
    """Write a Hugging Face folder or a GGUF file at `out`, which must be new.

    `precision` is for GGUF. Unset, it is f16 for weights stored in 16 bits, and else f32. The other
    program builds the model from its config, so an `edit` may change the weights and nothing else.
    """
    to, out = convert("format", to, Target), Path(out).expanduser()
    precision = convert("type", precision, GgufType | None)
    if precision and to == "hf":
        raise UserError("--type is for GGUF. A Hugging Face folder keeps the model's own type.")
    if out.exists() and not (to == "hf" and out.is_dir() and is_unused(out)):
        raise UserError(f"{out} already exists. Give --out a new name, or remove it first.")
    network, tokenizer, generation, model_types = _open(model, to, edit)
    if changed := departures(network):
        raise _is_changed(str(changed))
    network = without_adapters(network)
    if to == "hf":
        family = fitting_family(network.config, model_types, "transformers")
        write_hugging_face(network, tokenizer, generation, family, out)
        size = sum(file.stat().st_size for file in out.iterdir())
        dtype = str(network.head.weight.dtype).removeprefix("torch.")
        return Exported(out, to, family.model_type, dtype, size)
    assert tokenizer is not None
    precision = precision or ("f16" if network.head.weight.itemsize == 2 else "f32")
    out.parent.mkdir(parents=True, exist_ok=True)
    write_gguf(network, tokenizer, _sampling(generation), out, precision)
    return Exported(out, to, gguf_architecture(network.config), precision, out.stat().st_size)


def _is_changed(how: str) -> UserError:
    return UserError(
        f"This model cannot be exported, because {how}. The other program would run the stock "
        "blocks in its place. To keep a changed model, use glassformer.save."
    )


def _sampling(generation: dict[str, Any]) -> dict[str, Any]:
    """The model's settings, with the gaps filled as `generate` fills them."""
    settled = vars(Sampling().with_defaults(generation, samples=True))
    return generation | {key: value for key, value in settled.items() if value is not None}


def _open(
    model: str | Path | Bundle, to: Target, edit: Edit | str | Path | None
) -> tuple[Transformer, Tokenizer | None, dict[str, Any], tuple[str, ...]]:
    """The weights as they are stored, what goes with them, and the families to try in order."""
    if isinstance(model, Bundle):
        model = load(model, edit=edit)
        return model.model, model.tokenizer, dict(model.generation), RUNNABLE
    location = locate_trained(model)
    if location.departures:
        raise _is_changed(location.changes_in_words)
    network, _ = load_edited(location, torch.device("cpu"), dtype=None, edit=edit)
    if not location.is_hugging_face:
        return network, *load_companions(location, network.config), RUNNABLE
    own_first = (location.reading().family.model_type, *RUNNABLE)
    if to == "hf" and not has_vocabulary(location):
        return network, None, {}, own_first
    return network, *load_companions(location, network.config), own_first
