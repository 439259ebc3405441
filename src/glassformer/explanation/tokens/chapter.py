"""The chapter before the model: how this text becomes ids, and how a tokenizer learns merges."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from tokenizers import Regex, pre_tokenizers

from glassformer.explanation.story.passage import Passage, true_keys
from glassformer.explanation.tokens.replay import Method, Replay, Word, replay_of
from glassformer.explanation.tokens.subwords import learn_merges
from glassformer.explanation.vocabulary import MASK, mask_token, name_of_bytes
from glassformer.text.bpe import WORD_PATTERN

if TYPE_CHECKING:
    from glassformer.explanation.records import Example, Trace
    from glassformer.store.bundle import Bundle

MAX_CHARACTERS = 300  # that merges are learned from, or that are quoted
MIN_ROUNDS, MAX_ROUNDS = 3, 12
N_PAIRS = 5  # of the commonest, in each round


class Pair(NamedTuple):
    left: str
    right: str
    times: int


class Round(NamedTuple):
    """The first of its pairs is merged into `result`, wherever it stands."""

    pairs: list[Pair]
    result: str
    words: list[list[str]]  # after that


class Learning(NamedTuple):
    """BPE's training, run on the example. The model's own tokenizer learned from other text."""

    n_characters: int
    n_whole: int  # of the example, which may be longer
    words: list[list[str]]  # as bytes
    rounds: list[Round]


@dataclass(frozen=True)
class Tokenizing:
    method: Method | None  # None for a vocabulary that was made from the text
    words: list[Word]
    n_tokens: int  # of the whole text, which may have more than the words shown
    learning: Learning
    is_byte_level: bool = False
    normalised: str | None = None  # the text after the tokenizer's normaliser, if that changed it
    n_dropped: int = 0
    n_unknown: int = 0
    agrees: bool = True  # whether the replay gave the tokenizer's ids. If not, `words` are those

    @property
    def ids(self) -> list[int]:
        return [index for word in self.words for index in word.ids]

    def passages(self, trace: "Trace") -> Iterator[Passage]:
        shortcuts = {word.shortcut for word in self.words}
        method = "byte_level" if self.is_byte_level and self.method == "bpe" else self.method
        said = {
            f"tokenizing_{method or 'made'}": True,
            "tokenizing_whole": "whole" in shortcuts,
            "tokenizing_dropped": self.n_dropped,
            "tokenizing_unknown": self.n_unknown,
            "tokenizing_cut": len(self.ids) < self.n_tokens,
            "replay_agrees": self.method and self.agrees,
            "replay_differs": not self.agrees,
        }
        facts = {"shown": len(self.ids), "whole": self.n_tokens}
        facts |= {"dropped": self.n_dropped, "unknown": self.n_unknown}
        yield "tokenizing", true_keys(said), facts
        n_characters, n_whole, _, rounds = self.learning
        said = {
            "learning_by_others": self.method not in ("bpe", None),
            "learning": True,
            "learning_not_own": self.method == "bpe",
            "learning_marks": self.method != "bpe",
            "learning_cut": n_characters < n_whole,
            "learning_ties": bool(rounds),
            "learning_nothing": not rounds,
        }
        facts = {"shown": n_characters, "whole": n_whole}
        yield "learning", true_keys(said), facts

    def to_dict(self) -> dict[str, Any]:
        words = [
            vars(word)
            | {
                moves: [move._asdict() for move in getattr(word, moves)]
                for moves in ("merges", "matches", "cuts")
            }
            for word in self.words
        ]
        rounds = [
            {"pairs": [pair._asdict() for pair in pairs], "result": result, "words": after}
            for pairs, result, after in self.learning.rounds
        ]
        return vars(self) | {
            "words": words,
            "learning": self.learning._asdict() | {"rounds": rounds},
        }


def tokenize_slowly(bundle: "Bundle | None", example: "Example", limit: int) -> Tokenizing:
    """The text, or a translator's source, as far as its first `limit` tokens."""
    learning = _learning(" ".join(filter(None, [example.text, example.target])))
    if bundle is None:
        ids, names = example.source or example.inputs
        words = [Word(name, [index], [name]) for index, name in zip(ids, names, strict=True)]
        return Tokenizing(None, words, len(words), learning)

    tokenizer = bundle.tokenizer
    text = example.text.strip() if example.source else example.text
    if example.masks:
        text = text.replace(MASK, mask_token(tokenizer))
    real, frame = tokenizer.encode_sources([text, ""], markup=True)
    replay = replay_of(tokenizer)
    words = list(replay.words(text, limit - len(frame)))
    unknown = replay.model.get("unk_token")
    found = Tokenizing(
        replay.method,
        words,
        len(real),
        learning,
        replay.is_byte_level,
        _normalised(replay, text),
        replay.n_dropped,
        sum(x == replay.id_of(unknown) for x in real) if unknown else 0,
    )
    is_whole = len(found.ids) + len(frame) == len(real)
    around = [replay.lone(index, "frame") for index in frame]
    for n_before in range(len(frame), -1, -1):
        after = around[n_before:] if is_whole else []
        framed = replace(found, words=[*around[:n_before], *words, *after])
        if framed.ids == real[: len(framed.ids)]:
            return framed
    return replace(found, words=[replay.lone(index, None) for index in real[:limit]], agrees=False)


def _normalised(replay: Replay, text: str) -> str | None:
    """The text's beginning, if more than its spaces change."""
    after = replay.normalised(text[:MAX_CHARACTERS]).replace("▁", " ").split()
    if "".join(after) == "".join(text[:MAX_CHARACTERS].split()):
        return None
    return " ".join(after) + ("…" if len(text) > MAX_CHARACTERS else "")


def _learning(text: str) -> Learning:
    """As `train` learns: from bytes, and within words."""

    def named(words: list[list[bytes]]) -> list[list[str]]:
        return [list(map(name_of_bytes, word)) for word in words]

    part = text[:MAX_CHARACTERS]
    cut = pre_tokenizers.Split(Regex(WORD_PATTERN), "isolated").pre_tokenize_str(part)
    words = [[bytes([byte]) for byte in word.encode()] for word, _ in cut]
    rounds: list[Round] = []
    for counts, after in learn_merges(words):
        # A short text may repeat nothing, and should still show a few rounds.
        if len(rounds) >= (MAX_ROUNDS if counts[0].times > 1 else MIN_ROUNDS):
            break
        pairs = [Pair(name_of_bytes(a), name_of_bytes(b), n) for a, b, n in counts[:N_PAIRS]]
        rounds.append(Round(pairs, name_of_bytes(counts[0].left + counts[0].right), named(after)))
    return Learning(len(part), len(text), named(words), rounds)
