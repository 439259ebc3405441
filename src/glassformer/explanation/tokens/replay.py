"""A text through the model's own tokenizer, word by word, in code that keeps each move."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import accumulate, count, groupby, pairwise
from math import inf
from typing import Any, Literal

import tokenizers
from tokenizers.models import Unigram

from glassformer.explanation.tokens.subwords import (
    Cut,
    Match,
    Merge,
    likeliest_cuts,
    longest_matches,
    merge_in_order,
)
from glassformer.explanation.vocabulary import name_of_bytes
from glassformer.text.sentence_pieces import LANGUAGE_CODE, UNKNOWN, Splitter
from glassformer.text.tokenizer import Tokenizer

Method = Literal["bpe", "word_piece", "unigram", "words"]
# How a word became its tokens, where that is not by the tokenizer's method.
Shortcut = Literal[
    "whole",  # it is a token, and this tokenizer then skips the merges
    "added",  # a token that is looked for in the text before all else
    "frame",  # no part of the text: the tokenizer puts it around every input
    "unknown",
]

MAX_BYTES = 2_000  # of the words, since a token may take a hundred merges
_LONG_WORD = 64  # characters. One that does not fit is shown in part, and a shorter one not at all
_UNKNOWN_PENALTY = 10  # below the least score, in both libraries


@dataclass(frozen=True)
class Word:
    """A stretch of text that no token crosses, and how it became tokens. All pieces are named."""

    text: str
    ids: list[int]
    tokens: list[str]
    shortcut: Shortcut | None = None
    characters: list[tuple[str, str]] = field(default_factory=list)  # each with its bytes, in hex
    start: list[str] = field(default_factory=list)  # the pieces before any merge
    merges: list[Merge] = field(default_factory=list)
    matches: list[Match] = field(default_factory=list)
    cuts: list[Cut] = field(default_factory=list)

    def stages(self) -> Iterator[list[str]]:
        """Its pieces after each merge."""
        pieces = self.start
        for merge in self.merges:
            pieces = [*pieces[: merge.place], merge.result, *pieces[merge.place + 2 :]]
            yield pieces


class Replay:
    """For a tokenizer of the `tokenizers` library."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.backend = tokenizer, tokenizer.backend
        self.model = _model_of(self.backend, tokenizer.vocab_size)
        methods: dict[str, Method] = {"BPE": "bpe", "WordPiece": "word_piece", "Unigram": "unigram"}
        self.method = methods.get(self.model["type"], "words")
        self.cutter = _word_cutter(self.backend)
        self.is_byte_level = "çĮ«" in "".join(self.cutter.encode("猫").tokens)  # its three bytes
        self.n_dropped = 0  # bytes or characters that have no token at all

    def id_of(self, token: str) -> int | None:
        return self.backend.model.token_to_id(token)

    def rank_of(self, left: str, right: str) -> int | None:
        return self.model["ranks"].get((left, right))

    def normalised(self, text: str) -> str:
        """Added tokens are taken out of the text first, so they stay as they are."""
        if not (normalizer := self.backend.normalizer):
            return text
        cut = self.cutter.encode(text)
        added = (
            edge for index, span in zip(cut.ids, cut.offsets, strict=True) if index for edge in span
        )
        parts = (text[start:end] for start, end in pairwise([0, *added, len(text)]))
        return "".join(x if n % 2 else normalizer.normalize_str(x) for n, x in enumerate(parts))

    def words(self, text: str, room: int) -> Iterator[Word]:
        """As many as have `room` tokens."""
        cut, added = self.cutter.encode(text), self.cutter.get_added_tokens_decoder()
        own_ids = {x.content: index for index, x in self.backend.get_added_tokens_decoder().items()}
        spare = MAX_BYTES if self.method in ("bpe", "unigram") else inf
        for index, word in zip(cut.ids, cut.tokens, strict=True):
            if room <= 0:
                return
            if index:
                found = self.lone(own_ids[added[index].content], "added")
            else:
                ends = [token.offsets[1] for token in self.backend.model.tokenize(word)]
                if len(fitting := [end for end in ends[:room] if end <= spare]) < len(ends):
                    # A beginning that ends where a token does is cut as it is in the whole word.
                    if fitting and len(word) > _LONG_WORD:
                        yield self._word(word.encode()[: fitting[-1]].decode(errors="ignore"))
                    return
                found, spare = self._word(word), spare - len(word.encode())
            room -= len(found.ids)
            yield found

    def lone(self, index: int, shortcut: Shortcut | None) -> Word:
        added = self.backend.get_added_tokens_decoder().get(index)
        token = self.backend.id_to_token(index) or f"#{index}"
        name = name_of_bytes(added.content.encode()) if added else self._name(token)
        return Word(name, [index], [name], shortcut)

    def _word(self, word: str, tie_winners: Sequence[tuple[int, int]] = ()) -> Word:
        unknown = self.model.get("unk_token") or ""
        if self.method == "unigram":
            scores, longest, least = (self.model[key] for key in ("scores", "longest", "least"))
            cuts = likeliest_cuts(word, scores, longest, least - _UNKNOWN_PENALTY, tie_winners)
            named = [Cut(self._names(cut.pieces), cut.scores) for cut in cuts]
            return replace(self._done(word, self._known(cuts[0].pieces)), cuts=named)
        if self.method == "word_piece":
            prefix, matches = self.model["continuing_subword_prefix"], []
            if len(word) <= self.model["max_input_chars_per_word"]:
                matches = longest_matches(word, self._is_token, prefix)
            if not matches:
                return self._done(word, [unknown], shortcut="unknown")
            named_matches = [
                Match(self._name(m.rest), self._name(m.token), m.misses) for m in matches
            ]
            return replace(self._done(word, [m.token for m in matches]), matches=named_matches)
        if self.method == "words":
            return self._done(word, [word if self._is_token(word) else unknown])
        if self.model.get("ignore_merges") and self._is_token(word):
            return self._done(word, [word], shortcut="whole")
        prefix = self.model.get("continuing_subword_prefix") or ""
        marked = [word[:1], *(prefix + character for character in word[1:])]
        marked[-1] += self.model.get("end_of_word_suffix") or ""
        pieces = self._known(marked)
        start = self._names(pieces)
        merges = merge_in_order(pieces, self.rank_of, prefix)
        named_merges = [Merge(m.rank, m.place, *self._names(m[2:])) for m in merges]
        return replace(self._done(word, pieces), start=start, merges=named_merges)

    def _known(self, pieces: list[str]) -> list[str]:
        """What is no token falls back on its bytes, or is unknown, or is dropped."""
        tokens, unknown = [], self.model.get("unk_token")
        for is_token, run in groupby(pieces, self._is_piece):
            found = list(run)
            if is_token:
                tokens += found
                continue
            for piece in ["".join(found)] if self.model.get("fuse_unk") else found:
                as_bytes = [f"<0x{byte:02X}>" for byte in piece.encode()]
                if self.model.get("byte_fallback") and all(map(self._is_token, as_bytes)):
                    tokens += as_bytes
                elif unknown:
                    tokens.append(unknown)
                else:
                    self.n_dropped += len(piece)
        return tokens

    def _is_token(self, token: str) -> bool:
        return self.id_of(token) is not None

    def _is_piece(self, piece: str) -> bool:
        return piece in self.model["scores"] if "scores" in self.model else self._is_token(piece)

    def _done(self, word: str, tokens: list[str], shortcut: Shortcut | None = None) -> Word:
        ids = [index for token in tokens if (index := self.id_of(token)) is not None]
        if not self.is_byte_level:
            return Word(self._name(word), ids, self._names(tokens), shortcut)
        content = b"".join(map(self.tokenizer.bytes_of, ids))
        characters = [
            (name_of_bytes(own := character.encode(errors="surrogateescape")), own.hex(" ").upper())
            for character in content.decode(errors="surrogateescape")
        ]
        return Word(name_of_bytes(content), ids, self._names(tokens), shortcut, characters)

    def _names(self, tokens: Sequence[str]) -> list[str]:
        return list(map(self._name, tokens))

    def _name(self, token: str) -> str:
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", token):
            return name_of_bytes(bytes.fromhex(byte[1]))
        if self.is_byte_level and (index := self.id_of(token)) is not None:
            return name_of_bytes(self.tokenizer.bytes_of(index))
        return name_of_bytes(token.replace("▁", " ").encode())


class SentencePieceReplay(Replay):
    """For Marian's source side: a SentencePiece model cuts, and a separate table gives the ids."""

    def __init__(self, splitter: Splitter) -> None:
        self.splitter, processor = splitter, splitter.processor
        is_marker = processor.is_control, processor.is_unknown, processor.is_unused
        scores = {
            processor.id_to_piece(index): processor.get_score(index)
            for index in range(len(processor))
            if not any(test(index) for test in is_marker)
        }
        self.model = _with_scores({"unk_token": UNKNOWN}, scores)
        # In one that merges, a piece's score is minus its rank.
        self.method = "bpe" if all(score.is_integer() for score in scores.values()) else "unigram"
        self.is_byte_level, self.n_dropped = False, 0

    def id_of(self, token: str) -> int | None:
        return self.splitter.vocabulary.get(token, self.splitter.vocabulary[UNKNOWN])

    def rank_of(self, left: str, right: str) -> int | None:
        score = self.model["scores"].get(left + right)
        return None if score is None else int(-score)

    def normalised(self, text: str) -> str:
        code, pieces = self._pieces(text)
        return code + "".join(pieces)

    def words(self, text: str, room: int) -> Iterator[Word]:
        code, pieces = self._pieces(text)
        if code:
            yield self._done(code, [code], shortcut="added")
        ends = accumulate(len(piece.encode()) for piece in pieces[: room - 1 if code else room])
        pieces = pieces[: sum(end <= MAX_BYTES for end in ends)]
        starts = [place for place, piece in enumerate(pieces) if not place or piece[0] == "▁"]
        for start, end in pairwise([*starts, len(pieces)]):
            spans = pairwise(accumulate(map(len, pieces[start:end]), initial=0))
            yield self._word("".join(pieces[start:end]), list(spans))

    def lone(self, index: int, shortcut: Shortcut | None) -> Word:
        name = next(self._name(x) for x, own in self.splitter.vocabulary.items() if own == index)
        return Word(name, [index], [name], shortcut)

    def _pieces(self, text: str) -> tuple[str, list[str]]:
        code, rest = LANGUAGE_CODE.findall(text)[0]
        return code, self.splitter.processor.encode(rest, out_type=str)


def replay_of(tokenizer: Tokenizer) -> Replay:
    pieces = tokenizer.sentence_pieces
    return SentencePieceReplay(pieces.source) if pieces else Replay(tokenizer)


@lru_cache(maxsize=1)  # a live page reads many texts with one tokenizer
def _model_of(backend: tokenizers.Tokenizer, size: int) -> dict[str, Any]:
    """The library shows a model's merges and scores only as JSON. A new `size` reads them anew."""
    model = json.loads(backend.model.__getstate__())
    vocabulary, merges = model.pop("vocab"), model.pop("merges", [])
    if model["type"] == "Unigram":
        unknown = None if model["unk_id"] is None else vocabulary[model["unk_id"]][0]
        return _with_scores(model | {"unk_token": unknown}, dict(vocabulary))
    return model | {"ranks": dict(zip(map(tuple, merges), count()))}


def _with_scores(model: dict[str, Any], scores: dict[str, float]) -> dict[str, Any]:
    bounds = {"longest": max(map(len, scores)), "least": min(scores.values())}
    return model | bounds | {"scores": scores, "fuse_unk": True}


def _word_cutter(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """The same tokenizer with no vocabulary: each word is then one unknown token, of id 0."""
    cutter = tokenizers.Tokenizer(Unigram([("\U0010ffff" * 8, 0.0)], 0, False))
    if backend.normalizer:
        cutter.normalizer = backend.normalizer
    if backend.pre_tokenizer:
        cutter.pre_tokenizer = backend.pre_tokenizer
    cutter.add_tokens(list(backend.get_added_tokens_decoder().values()))
    return cutter
