"""What `evaluate` finds."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from glassformer.language import speaking
from glassformer.phrases import LANGUAGE, Language, Phrase, localize, plain
from glassformer.text.scores import TranslationScores


@dataclass(frozen=True)
class Compared:
    """One answer or translation, beside the one that the data has."""

    is_exact: bool
    prompt: str
    text: str
    expected: str
    place: str  # in the data

    @classmethod
    def of(cls, prompt: str, text: str, expected: str, place: str) -> "Compared":
        """Spaces and line breaks may differ. A translation, for one, is always a single line."""
        return cls(text.split() == expected.split(), prompt, text, expected, place)


@dataclass(frozen=True, kw_only=True, repr=False)
class _Scores:
    answers: list[Compared] = field(default_factory=list)
    lang: Language = field(default_factory=LANGUAGE.get, compare=False)

    def to_dict(self) -> dict[str, Any]:
        values = {x.name: getattr(self, x.name) for x in fields(self)}
        del values["answers"], values["lang"]
        return plain({name: value for name, value in values.items() if value is not None})

    def _lines(self) -> Iterator[str]:
        raise NotImplementedError

    def __repr__(self) -> str:
        with speaking(self.lang):
            return "\n".join(map(localize, self._lines()))


@dataclass(frozen=True, repr=False)
class TextScores(_Scores):
    nats_per_byte: float  # unlike the scores for each token, it compares across tokenizers
    bits_per_byte: float
    nats_per_token: float
    tokens: int
    bytes: int
    win_rate: float | None = None  # the share of preference records whose chosen answer is likelier
    # If the model wrote its own answers:
    exact: float | None = None  # the percentage that equal the data's
    chrf: float | None = None
    chrf_signature: str | None = None

    def _lines(self) -> Iterator[str]:
        yield Phrase(
            "{nats:.4f} nats a byte ({bits:.4f} bits), over {n:,} bytes.",
            nats=self.nats_per_byte,
            bits=self.bits_per_byte,
            n=self.bytes,
        )
        perplexity = math.exp(min(self.nats_per_token, 700))
        yield Phrase(
            "{nats:.4f} nats a token (perplexity {perplexity:,.2f}), over {n:,} tokens.",
            nats=self.nats_per_token,
            perplexity=perplexity,
            n=self.tokens,
        )
        if self.win_rate is not None:
            yield Phrase(
                "Win rate: the chosen answer is likelier than the rejected one in {win_rate:.1%} "
                "of the records.",
                win_rate=self.win_rate,
            )
        if self.answers:
            yield f"chrF {self.chrf:.2f}  {self.chrf_signature}"
            yield Phrase(
                "Exactly right: {exact:.1f}% of {n:,} answers.",
                exact=self.exact,
                n=len(self.answers),
            )


@dataclass(frozen=True, repr=False)
class PairScores(_Scores, TranslationScores):
    exact: float  # the percentage that equal their targets: BLEU is 0 on answers of a few words

    def _lines(self) -> Iterator[str]:
        yield f"BLEU {self.bleu:.2f}  {self.bleu_signature}"
        yield f"chrF {self.chrf:.2f}  {self.chrf_signature}"
        yield Phrase("Exactly right: {exact:.1f}%", exact=self.exact)
