"""Tokenizing, in the terminal."""

from collections.abc import Mapping
from typing import NamedTuple

from glassformer.explanation.records import Trace
from glassformer.explanation.story.narration import Story
from glassformer.explanation.tokens.chapter import Learning
from glassformer.explanation.tokens.replay import Word
from glassformer.render.explain import screen


class Amount(NamedTuple):
    """How much the terminal shows."""

    words: int
    moves: int  # of each word
    rounds: int


SHORT, FULL = Amount(words=1, moves=4, rounds=3), Amount(words=12, moves=24, rounds=12)
_BEFORE = 4  # pieces that a row shows before the one that has just been made


def show_tokenizing(trace: Trace, story: Story, full: bool) -> None:
    if (found := trace.tokenizing) is None:
        return
    labels, most = story.labels, FULL if full else SHORT
    screen.heading(labels["tokenizing"])
    screen.paragraph(story.passages["tokenizing"])
    if found.normalised is not None and full:
        screen.paragraph(labels["normalised"] + labels["colon"] + found.normalised, "green", 2)
    if found.method and found.agrees:
        words = list({word.text: word for word in found.words}.values())
        if len(words) > most.words:
            chosen = sorted(words, key=_interest, reverse=True)[: most.words]
            words = [word for word in words if word in chosen]
        for word in words:
            _show_word(word, labels, most.moves)
    if found.method and full:
        screen.caption([labels["tokens_and_ids"]])
        screen.paragraph("  ".join(map(_with_ids, found.words)), "green", indent=2)
    if full or found.method in ("bpe", None):
        screen.paragraph(story.passages["learning"])
        _show_learning(found.learning, labels, most.rounds)


def _interest(word: Word) -> tuple[bool, int]:
    """Most can be seen in a word with many moves, if they all fit the short story."""
    n_moves = len(word.merges or word.matches) or len(word.cuts) + len(word.ids)
    return 1 < n_moves <= SHORT.moves or len(word.cuts) > 1, n_moves


def _with_ids(word: Word) -> str:
    return "  ".join(f"{name}={index}" for name, index in zip(word.tokens, word.ids, strict=True))


def _show_word(word: Word, labels: Mapping[str, str], most: int) -> None:
    as_bytes = " ".join(own for _, own in word.characters)
    stages = [word.text, as_bytes if len(as_bytes) < 48 else as_bytes[:45] + "…", _with_ids(word)]
    screen.paragraph("▸ " + " → ".join(filter(None, stages)), "bold")
    if word.shortcut:
        screen.paragraph(labels[f"shortcut_{word.shortcut}"], "dim", indent=2)
        return
    if word.matches:
        rows = [[labels["rest"], labels["longest_piece"], labels["misses"]]]
        rows += [[rest, token, str(misses)] for rest, token, misses in word.matches]
    elif word.cuts:
        rows = [[labels["cut"], labels["score_sum"]]]
        rows += [[" ".join(pieces), _added_up(scores)] for pieces, scores in word.cuts]
    else:
        rows = [[labels["rank"], labels["pair"], _around(word.start, 0)]]
        for merge, pieces in zip(word.merges, word.stages(), strict=True):
            pair = f"{merge.left} + {merge.right}"
            rows.append([str(merge.rank), pair, _around(pieces, merge.place)])
    if len(rows) > 1:
        screen.table(rows[: 1 + most], header=True)
    if len(rows) > 1 + most:
        screen.caption([labels["first_moves"].format(shown=most, whole=len(rows) - 1)])


def _added_up(scores: list[float]) -> str:
    """The sum is that of the terms as they are shown."""
    terms = [round(score, 2) for score in scores]
    worked = " + ".join(f"{term:.2f}" for term in terms) + " = " if 1 < len(terms) < 5 else ""
    return f"{worked}{sum(terms):.2f}".replace("+ -", "- ").replace("-", "−")


def _around(pieces: list[str], place: int) -> str:
    """A long word's row is cut at its end, so it starts near what has changed."""
    if len(row := " ".join(pieces)) <= 40 or place <= _BEFORE:
        return row
    return " ".join(["…", *pieces[place - _BEFORE :]])


def _show_learning(learning: Learning, labels: Mapping[str, str], most: int) -> None:
    rows = [[labels["round"], labels["pair"], labels["times"], labels["a_word"]]]
    for number, ((best, *_), result, words) in enumerate(learning.rounds[:most]):
        word = next(word for word in words if result in word)
        pair = f"{best.left} + {best.right}"
        rows.append([str(number), pair, str(best.times), _around(word, word.index(result))])
    if learning.rounds:
        screen.table(rows, header=True)
