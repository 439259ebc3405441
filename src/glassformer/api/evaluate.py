"""Score a model on text, conversations, preference records or pairs."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from glassformer.api.pages import page_path, write_page
from glassformer.api.scores import Compared, PairScores, TextScores
from glassformer.decode.defaults import BATCH
from glassformer.errors import UserError
from glassformer.language import in_language
from glassformer.phrases import Phrase
from glassformer.render.training import ProgressDisplay
from glassformer.text.account import Account
from glassformer.text.conversations import Dialogues
from glassformer.text.corpus import Piece
from glassformer.text.kinds import as_pairs, is_plain
from glassformer.text.messages import sides_of
from glassformer.text.pairs import Pairs
from glassformer.text.questions import question_at
from glassformer.text.scores import score_translations
from glassformer.training import contents
from glassformer.training.events import Counted, Listener, Note
from glassformer.training.request import Data, Files

if TYPE_CHECKING:
    from glassformer.decode.cutting import Split
    from glassformer.edits.apply import Edit
    from glassformer.store.bundle import Bundle


_SIGNATURE = '{"is_exact": '  # opens a file of answers


@in_language
def evaluate(
    model: "str | Path | Bundle",
    files: Files = (),
    *,
    pairs: str | Path | None = None,
    source: str | Path | None = None,
    target: str | Path | None = None,
    generate: bool = False,
    answers: str | Path | None = None,
    batch: int = BATCH,
    beam: int | None = None,
    max_tokens: int | None = None,
    split: "Split | None" = None,
    prefix: str | None = None,
    columns: str | None = None,
    field: str | None = None,
    encoding: str | None = None,
    device: str | None = None,
    edit: "Edit | str | Path | None" = None,
    progress: bool = True,
    lang: str | None = None,
) -> TextScores | PairScores:
    """The likelihood of text or of conversations' answers, or BLEU and chrF on pairs.

    With `generate`, the model also writes each answer, for exact match and chrF. `answers` is a
    file to save those or the translations in, and implies that.
    """
    import torch

    from glassformer.model.devices import limited_threads
    from glassformer.store.load import load
    from glassformer.training.tasks import require_decoder

    data, account = Data.among(locals()), Account()
    path = answers and page_path(answers, _SIGNATURE)
    bundle = load(model, device, torch.float32 if data.files else None, edit)
    require_decoder(bundle.model.config)
    has_encoder = bundle.model.config.has_encoder
    if has_encoder and data.files:
        raise UserError(
            "This model is a translator. Score it with --pairs FILE, or --source and --target."
        )
    scores: TextScores | PairScores
    with ProgressDisplay() as display, limited_threads():
        listen = display if progress else lambda event: None
        found = contents.read_contents(data, has_encoder, bundle.tokenizer, account)
        if isinstance(found, Iterator):
            if generate or path:
                raise UserError(
                    "Running text has no answers to write. Give conversations or pairs."
                )
            return _score_likelihood(bundle, found, account, listen)
        contents.require_answers(found, account)
        if data.pairs and contents.are_conversations(found) and all(map(is_plain, found)):
            found = as_pairs(found, account, keep_lines=True)
        listen(Note(contents.describe(found, f"{len(found):,}")))
        if isinstance(found, Pairs):
            contents.report(account, listen)
            scores = _score_pairs(bundle, found, beam, max_tokens, split, prefix, listen)
        elif has_encoder:
            raise UserError("Preference records are scored by a model with no encoder. Name one.")
        else:
            # The likelihood is taken in fp32, and --pairs may have turned out to be conversations.
            if data.pairs and next(bundle.model.parameters()).dtype != torch.float32:
                del bundle
                bundle = load(model, device, torch.float32, edit)
            scores = _score_likelihood(bundle, found, account, listen)
            if generate or path:
                scores = _with_answers(scores, bundle, found, max_tokens, batch, listen)
    if path:
        lines = (json.dumps(asdict(x), ensure_ascii=False) + "\n" for x in scores.answers)
        write_page(path, "".join(lines), _SIGNATURE)
    return scores


def _score_likelihood(
    bundle: "Bundle",
    found: Iterator[Piece] | Dialogues,
    account: Account,
    listen: Listener,
) -> TextScores:
    from glassformer.training.likelihood import score_answers, score_text

    if isinstance(found, list):
        total = score_answers(bundle, found, account, listen)
    else:
        total = score_text(bundle, found, listen)
    if not total.tokens or not total.bytes:
        raise account.refusal(Phrase("There is no text to score."))
    contents.report(account, listen)
    per_byte = total.nats / total.bytes
    per_token, bits = total.nats / total.tokens, per_byte / math.log(2)
    return TextScores(per_byte, bits, per_token, total.tokens, total.bytes, total.win_rate)


def _with_answers(
    scores: TextScores,
    bundle: "Bundle",
    records: Dialogues,
    max_tokens: int | None,
    batch: int,
    listen: Listener,
) -> TextScores:
    """Each scored answer is written anew, greedily, after the data's own earlier turns."""
    from glassformer.api.answers import answer_all
    from glassformer.decode.sample import Sampling

    conversations = (sides_of(record)[0] for record in records)
    questions = [question_at(x, turn) for x in conversations for turn in x.answers if turn]
    if not questions:
        raise UserError("No answer in the data follows a question, so there is none to write.")
    greedy, compared = Sampling(max_tokens, temperature=0), []
    written = answer_all(
        bundle, questions, greedy, batch, None, Account(), lambda text: listen(Note(text))
    )
    for question, answer in zip(questions, written, strict=True):
        # What counts is the answer, and not the reasoning that led to it.
        text, expected = (x.rpartition("</think>")[2] for x in (answer.text, answer.expected or ""))
        place = str(question.conversation.place)
        compared.append(Compared.of(answer.prompt, text, expected, place))
        listen(Counted(Phrase("Answering"), len(compared), len(questions)))
    found = _compare(compared)
    return replace(
        scores,
        answers=compared,
        exact=found.exact,
        chrf=found.chrf,
        chrf_signature=found.chrf_signature,
    )


def _score_pairs(
    bundle: "Bundle",
    pairs: Pairs,
    beam: int | None,
    max_tokens: int | None,
    split: "Split | None",
    prefix: str | None,
    listen: Listener,
) -> PairScores:
    from glassformer.api.translate import translate

    lines = translate(
        bundle,
        pairs.sources,
        beam=beam,
        max_tokens=max_tokens,
        split=split,
        prefix=prefix,
        note=lambda text: listen(Note(text)),
    ).texts
    places = (f"Pair {number:,}" for number in count(1))
    return _compare(list(map(Compared.of, pairs.sources, lines, pairs.targets, places)))


def _compare(answers: list[Compared]) -> PairScores:
    scores = score_translations([x.text for x in answers], [x.expected for x in answers])
    exact = 100 * sum(answer.is_exact for answer in answers) / len(answers)
    return PairScores(**asdict(scores), exact=exact, answers=answers)
