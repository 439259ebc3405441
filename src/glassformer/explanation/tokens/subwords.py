"""The three ways to cut a word into tokens, and the learning of merges, with every move kept."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from heapq import nlargest
from itertools import pairwise
from math import inf
from typing import NamedTuple

N_CUTS = 3
_TIE = 1e-4  # SentencePiece adds its scores in 32 bits


class Merge(NamedTuple):
    rank: int  # 0 for the merge that the tokenizer learned first
    place: int  # of the left piece, among the word's pieces just then
    left: str
    right: str
    result: str


class Match(NamedTuple):
    rest: str  # what was left of the word
    token: str  # the longest token that starts it
    misses: int  # longer beginnings that are no tokens


class Cut(NamedTuple):
    pieces: list[str]
    scores: list[float]  # ln p of each


class PairCount(NamedTuple):
    left: bytes
    right: bytes
    times: int


def merge_in_order(
    pieces: list[str], rank_of: Callable[[str, str], int | None], prefix: str = ""
) -> list[Merge]:
    """BPE: join the neighbours of lowest rank, the leftmost first, until no pair has a rank.

    `pieces` become the word's tokens. `prefix` marks a piece that goes on a word.
    """

    def rank_at(place: int) -> float:
        rank = rank_of(pieces[place], pieces[place + 1])
        return inf if rank is None else rank

    merges, ranks = [], [rank_at(place) for place in range(len(pieces) - 1)]
    while (rank := min(ranks, default=inf)) < inf:
        place = ranks.index(rank)
        left, right = pieces[place : place + 2]
        pieces[place : place + 2] = [left + right.removeprefix(prefix)]
        merges.append(Merge(int(rank), place, left, right, pieces[place]))
        del ranks[place]
        for near in range(max(0, place - 1), min(place + 1, len(ranks))):
            ranks[near] = rank_at(near)
    return merges


def longest_matches(word: str, is_token: Callable[[str], bool], prefix: str) -> list[Match]:
    """WordPiece: take the longest token that starts what is left. Empty if that ever fails."""
    matches: list[Match] = []
    while word:
        mark = prefix if matches else ""
        size = next((n for n in range(len(word), 0, -1) if is_token(mark + word[:n])), None)
        if size is None:
            return []
        matches.append(Match(mark + word, mark + word[:size], len(word) - size))
        word = word[size:]
    return matches


def likeliest_cuts(
    word: str,
    scores: Mapping[str, float],
    longest: int,
    unknown: float,
    tie_winners: Collection[tuple[int, int]] = (),
) -> list[Cut]:
    """Unigram: the cuts whose scores have the highest sums, best first, by Viterbi's algorithm.

    A character that is no token scores `unknown`. Where sums tie, the spans of `tie_winners` win.
    """
    best = [[(0.0, Cut([], []))]]  # for each beginning of the word
    for end in range(1, len(word) + 1):
        ways = []
        for start in range(max(0, end - longest), end):
            piece = word[start:end]
            if (score := scores.get(piece, unknown if len(piece) == 1 else None)) is not None:
                gain = score + _TIE * len(piece) if (start, end) in tie_winners else score
                ways += [
                    (total + gain, Cut([*cut.pieces, piece], [*cut.scores, score]))
                    for total, cut in best[start]
                ]
        best.append(nlargest(N_CUTS, ways, key=lambda way: way[0]))
    return [cut for _, cut in best[-1]]


def learn_merges(
    words: Sequence[list[bytes]],
) -> Iterator[tuple[list[PairCount], list[list[bytes]]]]:
    """For each round: the pairs of neighbours, commonest first, and the words with it merged."""
    while counts := Counter(pair for word in words for pair in pairwise(word)):
        pairs = [PairCount(*pair, times) for pair, times in counts.most_common()]
        words = [_joined(word, pairs[0].left, pairs[0].right) for word in words]
        yield pairs, words


def _joined(word: list[bytes], left: bytes, right: bytes) -> list[bytes]:
    pieces: list[bytes] = []
    for piece in word:
        if piece == right and pieces[-1:] == [left]:
            pieces[-1] += piece
        else:
            pieces.append(piece)
    return pieces
