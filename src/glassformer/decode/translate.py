"""Lines in, as many lines out."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from statistics import fmean
from typing import Any, NamedTuple

from glassformer.config.fields import convert
from glassformer.decode.beam import Hypothesis, Search, beam_search, best_joins
from glassformer.decode.cutting import Cut, Cutter, Split
from glassformer.decode.defaults import BEAM
from glassformer.decode.engines import JobSize, WithoutKernels, open_engine
from glassformer.decode.memory import needing_memory
from glassformer.decode.rules import Rules, first_set, require
from glassformer.decode.state import Engine
from glassformer.errors import UserError
from glassformer.phrases import Phrase
from glassformer.store.bundle import Bundle
from glassformer.text.chat import encode_chat, for_chat, without_preamble
from glassformer.text.files import Notify
from glassformer.text.sentences import join_parts

MAX_BEAM = 1_024
LOOK_AHEAD = 2_048  # lines that are sorted by length together
# A batch of the default size. A CPU's has fewer hypotheses, so that they stay in its caches.
BATCH_ROWS, CPU_BATCH_ROWS = 256, 128
BATCH_TOKENS = 16_384  # of their sources
MAX_NOTES = 10  # of each kind


class Candidate(NamedTuple):
    text: str
    score: float  # log-probability / length ** length_penalty


@dataclass(frozen=True)
class Choices:
    """What is None is left to the model's defaults."""

    beam: int | None = None
    n_best: int = 1
    length_penalty: float | None = None
    max_tokens: int | None = None
    batch: int | None = None  # sentences
    quantize: str | None = None
    split: str | None = None
    prefix: str | None = None  # goes before each source, such as the name of a task


class Translator:
    """Translates any number of lines, in as many calls as they take to arrive."""

    def __init__(self, bundle: Bundle, choices: Choices, note: Notify) -> None:
        self.bundle, self.choices, self.note = bundle, choices, note
        self.tokenizer, self.config = bundle.tokenizer, bundle.model.config
        if not (self.config.has_encoder or self.tokenizer.chat_template):
            raise UserError(
                "This model has no encoder, so it continues text: use `generate` or `chat`. "
                "`train --pairs` makes a translator."
            )
        # Without an encoder, a line is a message to answer, and shares the context with its answer.
        room = self.config.context if self.config.has_encoder else self.config.context // 2
        if not self.config.has_encoder:
            self.tokenizer = for_chat(self.tokenizer)
        self.rules = Rules.of(replace(bundle, tokenizer=self.tokenizer), note)
        self.search = _settle(bundle.generation, self.rules, choices)
        self.cutter = self._cutter(room)
        self.engine: Engine | None = None  # chosen once the size of the job shows
        self.n_lines = 0
        self.n_notes: dict[str, int] = {}

    def translate(self, lines: Iterable[str]) -> Iterator[list[Candidate]]:
        """The `n_best` translations of each line, best first. A blank line has one, also blank."""
        lines = iter(lines)
        while group := [line.strip() for line in islice(lines, LOOK_AHEAD)]:
            with needing_memory("translate", "Lower --batch or --beam, or use a smaller model."):
                cuts = self.cutter.cut(group)
                found = iter(self._search([source for cut in cuts for source in cut.sources]))
            for cut in cuts:
                self.n_lines += 1
                if cut.overlong:
                    self._report_overlong(self.n_lines, cut)
                yield self._combine(self.n_lines, list(islice(found, len(cut.sources))))

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if prefix := self.choices.prefix:
            texts = [join_parts([prefix.rstrip(" "), text]) for text in texts]
        if self.config.has_encoder:
            return self.tokenizer.encode_sources(texts)
        return [encode_chat(self.tokenizer, [{"role": "user", "content": text}]) for text in texts]

    def _cutter(self, context: int) -> Cutter:
        framing = len(self._encode(["a"])[0]) - len(self.tokenizer.encode_sources(["a"])[0])
        split = convert("split", self.choices.split, Split | None)
        summarises = self.rules.min_tokens > 1  # a translation has no least length
        trained = self.tokenizer.source_lengths
        return Cutter(self._encode, context, framing, trained, split, summarises)

    def _report_overlong(self, number: int, cut: Cut) -> None:
        context = self.cutter.context
        if cut.overlong > context:
            limit = Phrase("the model reads {context:,}", context=context)
        else:
            limit = Phrase("the model was trained on up to {usual:,}", usual=self.cutter.usual)
        self._report(
            Phrase("too long for the model"),
            Phrase(
                "Line {number:,} has {overlong:,} tokens in one piece and {limit}, so it was "
                "translated in {n:,} parts.",
                number=number,
                overlong=cut.overlong,
                limit=limit,
                n=len(cut.sources),
            ),
        )

    def _search(self, sources: list[list[int]]) -> list[list[Hypothesis]]:
        order = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
        weight = next(self.bundle.model.parameters())  # a quantized model's is on no device
        most_rows = CPU_BATCH_ROWS if weight.is_cpu or weight.is_meta else BATCH_ROWS
        batches, start = [], 0
        while start < len(order):
            rows = min(most_rows, BATCH_TOKENS // len(sources[order[start]]))
            size = self.choices.batch or max(1, rows // self.search.beam)
            batches.append([sources[index] for index in order[start : start + size]])
            start += size
        if not self.engine or isinstance(self.engine, WithoutKernels):
            # A translation is about as long as its source, and a batch's first is its longest.
            n_steps = sum(len(batch[0]) for batch in batches)
            job = JobSize(n_steps, (1 + self.search.beam) * sum(map(len, sources)))
            self.engine = open_engine(self.bundle, self.choices.quantize, self.note, job)
        results = getattr(self.engine, "map", map)(partial(self._run, self.engine), batches)
        found = dict(zip(order, chain.from_iterable(results), strict=True))
        return [found[index] for index in range(len(sources))]

    def _run(self, engine: Engine, sources: list[list[int]]) -> list[list[Hypothesis]]:
        if self.config.has_encoder:
            state = engine.start(len(sources), sources)
            prompts = [[self.tokenizer.start_id]] * len(sources)
        else:
            state, prompts = engine.start(len(sources)), sources
        asked = first_set(self.choices.max_tokens, self.rules.max_tokens)
        limits = [
            min(
                asked or 3 * len(source) + 50 + self.rules.min_tokens,
                self.config.context + 1 - len(prompt),
            )
            for source, prompt in zip(sources, prompts, strict=True)
        ]
        return beam_search(state, prompts, limits, self.search)

    def _combine(self, number: int, parts: list[list[Hypothesis]]) -> list[Candidate]:
        if not parts:
            return [Candidate("", 0.0)]
        candidates = [
            Candidate(join_parts(map(self._text, row)), fmean([part.score for part in row]))
            for row in best_joins(parts, self.choices.n_best)
        ]
        if any(best.tokens[-1] not in self.tokenizer.end_ids for best, *_ in parts):
            self._report(
                Phrase("stopped at the length limit"),
                Phrase(
                    "The translation of line {number:,} stopped at the length limit "
                    "(--max-tokens).",
                    number=number,
                ),
            )
        elif not candidates[0].text:
            self._report(
                Phrase("given no text"),
                Phrase("The model wrote nothing for line {number:,}.", number=number),
            )
        return candidates

    def _text(self, hypothesis: Hypothesis) -> str:
        """On one line, whatever bytes the model chose."""
        ids = [token for token in hypothesis.tokens if token not in self.tokenizer.end_ids]
        text = self.tokenizer.decode(ids)
        if not self.config.has_encoder:
            text = "".join(without_preamble(self.tokenizer, [text]))
        return " ".join(text.splitlines()).strip()

    def _report(self, kind: str, message: str) -> None:
        self.n_notes[kind] = count = self.n_notes.get(kind, 0) + 1
        if count <= MAX_NOTES:
            self.note(message)

    def report_totals(self) -> None:
        for kind, count in self.n_notes.items():
            if count > MAX_NOTES:
                self.note(Phrase("In all, {count:,} lines were {kind}.", count=count, kind=kind))


def _settle(settings: Mapping[str, Any], rules: Rules, choices: Choices) -> Search:
    n_best = require("n_best", choices.n_best, 1, MAX_BEAM, whole=True)
    usual = require("num_beams", settings.get("num_beams") or BEAM, 1, MAX_BEAM, whole=True)
    beam = require("beam", first_set(choices.beam, max(usual, n_best)), 1, MAX_BEAM, whole=True)
    if n_best > beam:
        raise UserError(
            "A beam of {beam} finds no more than {beam} translations. Raise --beam.", beam=beam
        )
    require("batch", first_set(choices.batch, 1), 1, whole=True)
    require("max_tokens", first_set(choices.max_tokens, 1), 1, whole=True)
    penalty = first_set(choices.length_penalty, settings.get("length_penalty"), 1.0)
    return Search(
        rules,
        beam,
        float(require("length_penalty", penalty, -10, 10)),
        settings.get("early_stopping") or False,
    )
