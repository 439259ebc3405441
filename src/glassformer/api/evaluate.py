"""Score a model on text, on conversations or on pairs."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glassformer.errors import UserError
from glassformer.render.training import ProgressDisplay
from glassformer.text.account import Account
from glassformer.text.corpus import Piece
from glassformer.text.kinds import as_pairs, is_plain
from glassformer.text.messages import Conversation
from glassformer.text.pairs import Pairs
from glassformer.text.scores import TranslationScores, score_translations
from glassformer.training.events import Listener, Note
from glassformer.training.request import Data, Files

if TYPE_CHECKING:
    from glassformer.decode.cutting import Split
    from glassformer.edits.apply import Edit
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
    edit: "Edit | str | Path | None" = None,
    progress: bool = True,
) -> TextScores | PairScores:
    """The likelihood of text or of conversations' answers, or BLEU and chrF on pairs."""
    import torch

    from glassformer.model.devices import limited_threads
    from glassformer.store.load import load
    from glassformer.training.dataset import describe, read_contents, report, supervised

    data, account = Data.of(files, pairs, source, target, columns, field, encoding), Account()
    bundle = load(model, device, torch.float32 if data.files else None, edit)
    has_encoder = bundle.model.config.has_encoder
    if has_encoder and data.files:
        raise UserError(
            "This model is a translator. Score it with --pairs FILE, or --source and --target."
        )
    with ProgressDisplay() as display, limited_threads():
        listen = display if progress else lambda event: None
        found = read_contents(data, has_encoder, bundle.tokenizer, account)
        if isinstance(found, Iterator):
            return _score_likelihood(bundle, found, account, listen)
        found = supervised(found, account)
        if data.pairs and not isinstance(found, Pairs) and all(map(is_plain, found)):
            found = as_pairs(found, account, keep_lines=True)
        listen(Note(describe(found, f"{len(found):,}")))
        if isinstance(found, Pairs):
            report(account, listen)
            return _score_pairs(bundle, found, beam, max_tokens, split, listen)
        if data.pairs:  # these are conversations after all, whose likelihood is taken in fp32
            del bundle
            bundle = load(model, device, torch.float32, edit)
        return _score_likelihood(bundle, found, account, listen)


def _score_likelihood(
    bundle: "Bundle",
    found: Iterator[Piece] | list[Conversation],
    account: Account,
    listen: Listener,
) -> TextScores:
    from glassformer.training.dataset import report
    from glassformer.training.likelihood import score_answers, score_text

    if isinstance(found, list):
        total = score_answers(bundle, found, account, listen)
    else:
        total = score_text(bundle, found, listen)
    if not total.tokens or not total.bytes:
        raise UserError("\n".join(["There is no text to score.", *account.lines()]))
    report(account, listen)
    per_byte = total.nats / total.bytes
    return TextScores(
        per_byte, per_byte / math.log(2), total.nats / total.tokens, total.tokens, total.bytes
    )


def _score_pairs(
    bundle: "Bundle",
    pairs: Pairs,
    beam: int | None,
    max_tokens: int | None,
    split: "Split | None",
    listen: Listener,
) -> PairScores:
    from glassformer.api.translate import translate

    lines = translate(
        bundle,
        pairs.sources,
        beam=beam,
        max_tokens=max_tokens,
        split=split,
        note=lambda text: listen(Note(text)),
    ).texts
    # A translation is one line, whatever line breaks the model wrote.
    both = zip(lines, pairs.targets, strict=True)
    exact = 100 * sum(line.split() == target.split() for line, target in both) / len(lines)
    return PairScores(**asdict(score_translations(lines, pairs.targets)), exact=exact)
