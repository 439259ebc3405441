"""Cut lines into sources like those that a model was trained on."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

from glassformer.errors import UserError
from glassformer.text.sentences import split_sentences, split_to_fit
from glassformer.text.source_lengths import SourceLengths

Split = Literal["sentence", "line"]
Encode = Callable[[list[str]], list[list[int]]]

# A cut inside a clause costs more than it saves, until a source is this many times as long as
# any in training.
_STRETCH = 1.5


class Cut(NamedTuple):
    sources: list[list[int]]  # none for a blank line
    overlong: int  # the tokens of the longest text that had to be cut to fit, or 0


class Cutter:
    """`encode` gives what the model reads for each text, of which `context` tokens fit.

    `framing` is how many of those tokens a chat template adds.
    """

    def __init__(
        self,
        encode: Encode,
        context: int,
        framing: int,
        trained: SourceLengths | None,
        split: Split | None,
        summarises: bool,
    ) -> None:
        self.encode, self.context = encode, context
        if split == "sentence":
            trained = replace(trained or SourceLengths(), sentences=1, divisible=True)
        # A line that is to be read whole may overfill the context. A translator is then best at
        # single sentences, and any other model at the fewest parts.
        self.falls_back_to_sentences = not (trained or split or summarises)
        if split == "line" or (trained and not trained.divisible):
            trained = None
        self.sentences = trained.sentences if trained else None
        self.usual = self.most = context
        if trained and trained.tokens:
            self.usual = min(context, framing + trained.tokens)
            self.most = min(context, framing + round(_STRETCH * trained.tokens))

    def cut(self, lines: list[str]) -> list[Cut]:
        size = self.sentences
        texts = [split_sentences(line, size) if size else [line] for line in lines]
        encoded = iter(self.encode([text for line in texts for text in line]))
        cuts = []
        for line in texts:
            sources, overlong = [], 0
            for text, ids in zip(line, encoded, strict=False):
                if len(ids) <= self.usual:
                    sources += [ids] if text and ids else []
                    continue
                parts = self._shorten(text)
                sources += parts
                if len(parts) > 1:
                    overlong = max(overlong, len(ids))
            cuts.append(Cut(sources, overlong))
        return cuts

    def _shorten(self, text: str) -> list[list[int]]:
        def within(limit: int) -> Callable[[str], bool]:
            return lambda part: len(self.encode([part])[0]) <= limit

        parts = [
            part
            for sentence in (split_sentences(text) if self.falls_back_to_sentences else [text])
            for clause in split_to_fit(sentence, within(self.usual), anywhere=False)
            for part in split_to_fit(clause, within(self.most))
        ]
        sources = self.encode(parts)
        if max(map(len, sources), default=0) > self.context:
            raise UserError(
                f"One character of {text!r:.40} overfills a context of {self.context}. "
                "Use a model with a longer context."
            )
        return sources
