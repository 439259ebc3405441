"""Take a model to transformers or to llama.cpp, its adapter to PEFT, or write it out in Python."""

from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from glassformer.config.fields import convert
from glassformer.decode.rules import Rules
from glassformer.decode.sample import Sampling
from glassformer.edits.apply import Edit
from glassformer.edits.copying import copy_of
from glassformer.edits.cores import use_edited_core
from glassformer.edits.departures import departures
from glassformer.errors import UserError
from glassformer.explanation.subject import task_of
from glassformer.families.family import Family
from glassformer.families.registry import RUNNABLE, find_family
from glassformer.language import in_language, speaking
from glassformer.model.lora import adapters_of
from glassformer.model.nf4 import nf4_sizes
from glassformer.model.transformer import Transformer
from glassformer.phrases import LANGUAGE, Joined, Language, Phrase, localize
from glassformer.program.listing import write_program
from glassformer.program.script import Vocabulary
from glassformer.store.adapted import (
    AdapterRecord,
    adapter_record,
    open_as_stored,
    without_adapters,
)
from glassformer.store.bundle import Bundle
from glassformer.store.export_gguf import GgufType, overflows, write_gguf
from glassformer.store.export_hf import companion_files, write_hugging_face
from glassformer.store.files import ADAPTER_CONFIG, ADAPTER_FILES, is_unused, to_json, write_files
from glassformer.store.load import load, load_companions, load_edited, locate_trained
from glassformer.store.peft import to_peft
from glassformer.store.targets import fitting_family
from glassformer.store.tensors import write_weights
from glassformer.store.vocabulary import has_vocabulary, vocabulary_files
from glassformer.text.tokenizer import Tokenizer

Target = Literal["hf", "gguf", "peft", "python"]
FloatType = Literal["f32", "f16", "bf16"]

_READERS = {"hf": "transformers", "gguf": "llama.cpp", "peft": "PEFT", "python": "PyTorch"}
_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Exported:
    path: Path
    to: Target
    family: str  # the architecture that the other program sees, or "model.py"
    precision: str
    bytes: int
    note: str | None = None
    lang: Language = field(default_factory=LANGUAGE.get, compare=False)

    def __repr__(self) -> str:
        what = f"{self.family}, {self.precision}, {self.bytes / 1e6:,.1f} MB"
        wrote = Phrase(
            "Wrote {path} for {reader}: {what}.",
            path=self.path,
            reader=_READERS[self.to],
            what=what,
        )
        with speaking(self.lang):
            return localize(Joined(" ", [wrote, self.note or ""]))


class _Opened(NamedTuple):
    network: Transformer
    tokenizer: Tokenizer | None
    generation: dict[str, Any]
    base: AdapterRecord = AdapterRecord()
    task: str = ""

    def family(self, reader: str) -> Family:
        own_first = (self.base.family, *RUNNABLE) if self.base.family in RUNNABLE else RUNNABLE
        return fitting_family(self.network.config, own_first, reader)


@in_language
def export(
    model: str | Path | Bundle | Transformer,
    to: Target,
    out: str | Path,
    precision: FloatType | GgufType | None = None,
    edit: Edit | str | Path | None = None,
    *,
    lang: str | None = None,
) -> Exported:
    """Write a Hugging Face folder, a GGUF file, a PEFT adapter or a program at the new path `out`.

    An adapter is merged in, except for PEFT. With no `precision`, weights that are stored in 16
    bits stay so, and others, merged ones too, get 32. The other program builds the model from its
    config, so an `edit` may change the weights and nothing else. `lang` is also that of the
    comments in a written-out program.
    """
    to, out = convert("format", to, Target), Path(out).expanduser()
    chosen = convert("type", precision, (GgufType if to == "gguf" else FloatType) | None)
    if out.exists() and not (to != "gguf" and out.is_dir() and is_unused(out)):
        raise UserError("{out} already exists. Give --out a new name, or remove it first.", out=out)
    if to == "peft" and edit:
        raise UserError("A PEFT adapter cannot hold what an edit changes. Use --to hf.")
    dtype = None if to == "gguf" else _DTYPES.get(chosen)
    opened = _open(model, to, edit, dtype)
    if changed := departures(opened.network):
        raise _is_changed(str(changed))
    if to == "gguf":
        return _export_gguf(opened, out, chosen)
    write = {"hf": _export_hf, "peft": _export_peft, "python": _export_python}[to]
    return write(opened, out, dtype)


def _export_gguf(opened: _Opened, out: Path, precision: GgufType | None) -> Exported:
    network = without_adapters(opened.network)
    assert opened.tokenizer is not None
    precision = precision or ("f16" if network.head.weight.itemsize == 2 else "f32")
    out.parent.mkdir(parents=True, exist_ok=True)
    sampling = _sampling(opened.generation)
    architecture = write_gguf(
        network, opened.tokenizer, sampling, out, precision, opened.base.family
    )
    return Exported(out, "gguf", architecture, precision, out.stat().st_size)


def _export_hf(opened: _Opened, out: Path, dtype: torch.dtype | None) -> Exported:
    family, network = opened.family("transformers"), _merged(opened.network, dtype)
    write_hugging_face(network, opened.tokenizer, opened.generation, family, out)
    return _folder(out, "hf", family.model_type, network.head.weight.dtype)


def _export_python(opened: _Opened, out: Path, dtype: torch.dtype | None) -> Exported:
    network, tokenizer = _merged(opened.network, dtype), opened.tokenizer
    opening = Rules.read(opened.generation, (), network.config.vocab_size).forced_first
    vocabulary = Vocabulary(tokenizer, opening, opened.task)
    program = write_program(network.config, vocabulary, LANGUAGE.get())
    stored = network.state_dict()
    weights = partial(write_weights, {own: stored[name] for own, name in program.tensors.items()})
    files = vocabulary_files(tokenizer) if tokenizer else {}
    write_files(out, {**files, "model.safetensors": weights, "model.py": program.text.encode()})
    note = None
    if not vocabulary.reads_text:
        note = Phrase("The model has no tokenizer.json, so model.py reads and prints token ids.")
    return _folder(out, "python", "model.py", network.head.weight.dtype, note)


def _merged(network: Transformer, dtype: torch.dtype | None) -> Transformer:
    network = without_adapters(network)
    return copy_of(network, lambda tensor: _narrowed(tensor, dtype)) if dtype else network


def _export_peft(opened: _Opened, out: Path, dtype: torch.dtype | None) -> Exported:
    network, tokenizer, generation, base, _ = opened
    if not (adapters := adapters_of(network)):
        raise UserError(
            "This model has no adapter apart from its weights. Give the folder of a run with "
            "--lora (what `load` returns is merged), or export the whole model with --to hf."
        )
    family = find_family(base.family) if base.family else opened.family("PEFT")
    dtype = dtype or torch.float32
    settings, tensors = to_peft(adapters, network, family)
    settings |= {"base_model_name_or_path": base.base, "revision": base.revision}
    weights = partial(write_weights, {name: _narrowed(x, dtype) for name, x in tensors.items()})
    files = companion_files(network.config, tokenizer, generation) if tokenizer else {}
    write_files(out, {**files, ADAPTER_FILES[0]: weights, ADAPTER_CONFIG: to_json(settings)})
    return _folder(out, "peft", family.model_type, dtype, _what_it_needs(network, base))


def _what_it_needs(network: Transformer, base: AdapterRecord) -> str:
    if base.base is None:
        return Phrase(
            "It names no base, since it was trained on weights that were in memory or edited."
        )
    needs: list[str] = [Phrase("Its base is {base}.", base=base.base)]
    if base.family is None:
        needs.append(Phrase("PEFT needs that exported too, with --to hf."))
    if nf4_sizes(network):
        needs.append(
            Phrase(
                "It was trained on that in NF4 with double quantization, so load it the same way."
            )
        )
    return Joined(" ", needs)


def _folder(
    out: Path, to: Target, family: str, dtype: torch.dtype, note: str | None = None
) -> Exported:
    size = sum(file.stat().st_size for file in out.iterdir())
    return Exported(out, to, family, str(dtype).removeprefix("torch."), size, note)


def _narrowed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    narrow = tensor.detach().to(dtype)
    if dtype == torch.float16 and overflows(narrow):
        raise UserError("Some of the weights are too large for f16. Use --type bf16.")
    return narrow


def _is_changed(how: str) -> UserError:
    return UserError(
        "This model cannot be exported, because {how}. The other program would run the stock "
        "blocks in its place. To keep a changed model, use glassformer.save.",
        how=how,
    )


def _sampling(generation: dict[str, Any]) -> dict[str, Any]:
    """The model's settings, with the gaps filled as `generate` fills them."""
    settled = vars(Sampling().with_defaults(generation, samples=True))
    return generation | {key: value for key, value in settled.items() if value is not None}


def _open(
    model: str | Path | Bundle | Transformer,
    to: Target,
    edit: Edit | str | Path | None,
    dtype: torch.dtype | None,
) -> _Opened:
    """The weights, as they are stored unless there is a `dtype`, and what goes with them."""
    if isinstance(model, Transformer) and to in ("hf", "python") and not edit:
        return _Opened(model, None, {})
    if not isinstance(model, str | PathLike):
        model = load(model, edit=edit)  # type: ignore[arg-type]  # which refuses all but a bundle
        return _Opened(model.model, model.tokenizer, dict(model.generation))
    location = locate_trained(model)
    if location.departures:
        raise _is_changed(location.changes_in_words)
    if to == "peft":
        use_edited_core(network := open_as_stored(location, location.config()))
    else:
        network, _ = load_edited(location, torch.device("cpu"), None if edit else dtype, edit=edit)
    if to != "gguf" and location.is_hugging_face and not has_vocabulary(location):
        return _Opened(network, None, {}, adapter_record(location))
    companions = load_companions(location, network.config)
    return _Opened(network, *companions, adapter_record(location), task_of(location.values))
