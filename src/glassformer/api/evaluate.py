"""Score a model on text, on conversations or on pairs."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glassformer.errors import UserError
from glassformer.render.training import ProgressDisplay
from glassformer.text.scores import TranslationScores, score_translations
from glassformer.training.events import Listener, Note
from glassformer.training.request import Data, Files

if TYPE_CHECKING:
    from glassformer.decode.cutting import Split
    from glassformer.store.bundle import Bundle


@dataclass(frozen=True)
class TextScores:
    nats_per_byte: float  # unlike the scores for each token, it compares across tokenizers
    bits_per_byte: float
    nats_per_token: float
    tokens: int
    bytes: int

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        return (
            f"{self.nats_per_byte:.4f} nats a byte ({self.bits_per_byte:.4f} bits), "
            f"over {self.bytes:,} bytes.\n{self.nats_per_token:.4f} nats a token "
            f"(perplexity {math.exp(min(self.nats_per_token, 700)):,.2f}), "
            f"over {self.tokens:,} tokens."
        )


@dataclass(frozen=True, repr=False)
class PairScores(TranslationScores):
    exact: float  # the percentage that equal their targets: BLEU is 0 on answers of a few words

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        return (
            f"BLEU {self.bleu:.2f}  {self.bleu_signature}\n"
            f"chrF {self.chrf:.2f}  {self.chrf_signature}\n"
            f"Exactly right: {self.exact:.1f}%"
        )


def evaluate(
    model: "str | Path | Bundle",
    files: Files = (),
    *,
    pairs: str | Path | None = None,
    source: str | Path | None = None,
    target: str | Path | None = None,
    beam: int | None = None,
    max_tokens: int | None = None,
    split: "Split | None" = None,
    columns: str | None = None,
    field: str | None = None,
    encoding: str | None = None,
    device: str | None = None,
    progress: bool = True,
) -> TextScores | PairScores:
    """The likelihood of text or of conversations' answers, or BLEU and chrF on pairs."""
    import torch

    from glassformer.decode.engines import load_to_decode
    from glassformer.store.load import load

    data = Data.of(files, pairs, source, target, columns, field, encoding)
    with ProgressDisplay() as display:
        listen = display if progress else lambda event: None
        if data.files:
            return _score_files(load(model, device, torch.float32), data, listen)
        return _score_pairs(load_to_decode(model, device), data, beam, max_tokens, split, listen)


def _score_files(bundle: "Bundle", data: Data, listen: Listener) -> TextScores:
    from glassformer.training.likelihood import score_answers, score_text
    from glassformer.training.machine import keep_freed_memory
    from glassformer.training.material import read_all_conversations, read_all_text

    keep_freed_memory()
    if bundle.model.config.has_encoder:
        raise UserError(
            "This model is a translator. Score it with --pairs FILE, or --source and --target."
        )
    if conversations := read_all_conversations(data):
        listen(Note(f"Conversations: {len(conversations):,}. Only the answers are scored."))
        total = score_answers(bundle, conversations, listen)
    else:
        total = score_text(bundle, read_all_text(data, listen), listen)
    if not total.tokens or not total.bytes:
        raise UserError("There is no text to score.")
    per_byte = total.nats / total.bytes
    return TextScores(
        per_byte, per_byte / math.log(2), total.nats / total.tokens, total.tokens, total.bytes
    )


def _score_pairs(
    bundle: "Bundle",
    data: Data,
    beam: int | None,
    max_tokens: int | None,
    split: "Split | None",
    listen: Listener,
) -> PairScores:
    from glassformer.api.translate import translate
    from glassformer.training.material import describe_pairs, read_all_pairs

    pairs = read_all_pairs(data)
    listen(Note(describe_pairs(pairs, f"Pairs: {len(pairs):,}.")))
    lines = translate(
        bundle,
        pairs.sources,
        beam=beam,
        max_tokens=max_tokens,
        split=split,
        note=lambda text: listen(Note(text)),
    ).texts
    exact = 100 * sum(map(str.__eq__, lines, pairs.targets)) / len(lines)
    return PairScores(**asdict(score_translations(lines, pairs.targets)), exact=exact)
