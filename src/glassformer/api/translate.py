"""Translate lines with an encoder-decoder."""

import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from glassformer.decode.cutting import Split
from glassformer.decode.engines import load_to_decode
from glassformer.decode.translate import Candidate, Choices, Translator
from glassformer.edits.apply import Edit
from glassformer.language import in_language, localizing
from glassformer.phrases import LANGUAGE, Language, Phrase
from glassformer.render.writing import pairs_html
from glassformer.store.bundle import Bundle
from glassformer.text.files import Notify, group_lines, read_chunks


@dataclass(frozen=True)
class Translations:
    """Reads as a list of the best translation of each line."""

    sources: list[str]
    candidates: list[list[Candidate]]  # for each line, the `n_best` best with their scores
    lang: Language = field(default_factory=LANGUAGE.get, repr=False, compare=False)

    @property
    def texts(self) -> list[str]:
        return list(self)

    def __getitem__(self, line: int) -> str:
        return self.candidates[line][0].text

    def __iter__(self) -> Iterator[str]:
        return (best.text for best, *_ in self.candidates)

    def __len__(self) -> int:
        return len(self.candidates)

    def __str__(self) -> str:
        return "\n".join(self)

    def _repr_html_(self) -> str:
        found = ("\n".join(candidate.text for candidate in line) for line in self.candidates)
        return pairs_html(list(zip(self.sources, found, strict=True)), self.lang)


@in_language
def translate(
    model: str | Path | Bundle,
    lines: str | Path | Iterable[str],
    *,
    beam: int | None = None,
    n_best: int = 1,
    length_penalty: float | None = None,
    max_tokens: int | None = None,
    batch: int | None = None,
    split: Split | None = None,
    prefix: str | None = None,
    encoding: str | None = None,
    edit: Edit | str | Path | None = None,
    quantize: str | None = None,
    device: str | None = None,
    note: Notify = warnings.warn,
    lang: str | None = None,
) -> Translations:
    """Translate each line of a text, of a file given as a Path, or of a list, by beam search.

    A setting that is None is the model's own. `split` says whether the model is given each
    "sentence" alone or the whole "line". `prefix` goes before each of those, as T5 wants:
    "translate English to German:". `note` hears of any text that was too long.
    """
    note = localizing(note, lang)
    if isinstance(lines, str) and os.path.isfile(lines):  # noqa: PTH113 (it takes any text)
        note(
            Phrase(
                "{text!r} is taken as the text. To translate that file, pass Path({text!r}).",
                text=lines,
            )
        )
    if isinstance(lines, str | Path):
        chunks = read_chunks(lines, encoding, note) if isinstance(lines, Path) else [lines]
        lines = (line for group in group_lines(chunks, Phrase("the text")) for line in group)
    sources = list(lines)
    choices = Choices(beam, n_best, length_penalty, max_tokens, batch, quantize, split, prefix)
    translator = Translator(load_to_decode(model, device, quantize, edit), choices, note)
    translations = Translations(sources, list(translator.translate(sources)))
    translator.report_totals()
    return translations
