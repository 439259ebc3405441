"""Beam search over a batch of sentences, none of which affects another.

N is the sentences still being searched, and W the hypotheses that each has alive.
"""

from bisect import insort
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from heapq import nlargest
from operator import itemgetter
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from glassformer.decode.candidates import Scores, largest, likeliest, log_totals
from glassformer.decode.defaults import BEAM
from glassformer.decode.rules import Ids, Rules
from glassformer.decode.sample import no_finite_scores
from glassformer.decode.state import Logits, Rows, State


class Hypothesis(NamedTuple):
    score: float  # log-probability / length ** length_penalty
    tokens: tuple[int, ...]  # with the end token, unless the length limit came first


@dataclass(frozen=True)
class Search:
    rules: Rules
    beam: int = BEAM
    length_penalty: float = 1.0
    # With `beam` hypotheses finished, a sentence stops: at once (True), when none alive scores
    # better as it stands (False), or when none could at any length ("never").
    early_stopping: bool | Literal["never"] = False


class Ranking(NamedTuple):
    """One step's ways to go on, (N, ways), best first. The search goes on to change the arrays."""

    log_probabilities: Scores  # of the whole hypothesis
    rows: Ids  # that they extend
    tokens: Ids
    ends: NDArray[np.bool_]
    alive: Ids  # (N, W): the ways that stay in the beam, unless they end


def beam_search(
    state: State,
    prompts: Rows,
    limits: Sequence[int],
    search: Search,
    watch: Callable[[Ranking], None] | None = None,
) -> list[list[Hypothesis]]:
    """For each row of a new state, up to `beam` continuations of at most `limit` tokens."""
    finished = _Finished(len(prompts), search)
    sentences, limit = np.arange(len(prompts)), np.array(limits)  # (N,)
    scores = np.zeros((len(prompts), 1), np.float32)  # (N, W)
    history = np.array([prompt[-1:] for prompt in prompts])  # (N·W, 1 + new tokens)
    logits = state.feed(prompts)  # (N·W, V)
    is_end = np.zeros(logits.shape[1], bool)
    is_end[list(search.rules.end_ids)] = True
    # Enough from each hypothesis to fill the beam alone, even if its best tokens are all ends.
    count = 1 if search.beam == 1 else min(search.beam + len(search.rules.end_ids), len(is_end))
    ranker = getattr(state, "likeliest", None)  # an engine may have a faster way of its own
    while True:
        length = history.shape[1]  # of a hypothesis after this step
        is_last = limit == length
        if search.rules.change_scores:
            options = _likeliest_allowed(logits, count, history, is_last, search.rules)
        else:
            options = ranker(count) if ranker else likeliest(logits, count)  # (N·W, count)
        values, rows, tokens = _rank(scores, *options)  # (N, W·count), best first
        ends = is_end[tokens] | is_last[:, None]

        # A candidate that ends counts only if it would have had a place in the beam.
        if len((done := ends[:, : search.beam].nonzero())[0]):
            ids = np.concatenate([history[rows[done], 1:], tokens[done][:, None]], axis=1)
            finished.add(sentences[done[0]], values[done], ids)

        alive = np.argsort(ends, kind="stable")[:, : search.beam]  # (N, W), best first
        if watch:
            watch(Ranking(values, rows, tokens, ends, alive))
        values[ends] = -np.inf
        best = values[np.arange(len(values)), alive[:, 0]]
        going = finished.may_improve(sentences, best, length, limit).nonzero()[0]
        if not len(going):
            return finished.results()
        kept = going[:, None], alive[going]
        scores, rows, tokens = values[kept], rows[kept].reshape(-1), tokens[kept].reshape(-1)
        sentences, limit = sentences[going], limit[going]
        history = np.concatenate([history[rows], tokens[:, None]], axis=1)
        state.select(rows.tolist())
        logits = state.feed(list(zip(tokens.tolist())))


def best_joins(parts: Sequence[Sequence[Hypothesis]], count: int) -> list[list[Hypothesis]]:
    """The `count` ways to take one hypothesis from each part whose scores have the best sums."""
    totals, steps = [0.0], []
    for part in parts:
        # The i-th way so far with the j-th hypothesis ranks i·j-th at best, counting from 1.
        ways = (
            (total + hypothesis.score, way, hypothesis)
            for way, total in enumerate(totals)
            for hypothesis in part[: count // (way + 1)]
        )
        steps.append(nlargest(count, ways, key=itemgetter(0)))
        totals = [total for total, _, _ in steps[-1]]
    joins = []
    for way in range(len(totals)):
        chosen = []
        for step in reversed(steps):
            _, way, hypothesis = step[way]
            chosen.append(hypothesis)
        joins.append(chosen[::-1])
    return joins


def _likeliest_allowed(
    logits: Logits, count: int, history: Ids, is_last: NDArray[np.bool_], rules: Rules
) -> tuple[Scores, Ids]:
    logits -= log_totals(logits, logits.max(axis=1))[:, None]
    rules.apply(logits, history, history.shape[1] - 1, is_last.repeat(len(logits) // len(is_last)))
    values, tokens = largest(logits, count)
    if rules.renormalize:
        possible = values[:, 0] > -np.inf
        values[possible] -= log_totals(logits[possible], values[possible, 0])[:, None]
    return values, tokens


def _rank(scores: Scores, log_probabilities: Scores, tokens: Ids) -> tuple[Scores, Ids, Ids]:
    """Each sentence's ways to go on: their scores, the rows that they extend, and their tokens."""
    if np.isnan(log_probabilities).any():
        raise no_finite_scores()
    values = (scores.reshape(-1, 1) + log_probabilities).reshape(len(scores), -1)
    order = np.argsort(-values, kind="stable") + np.arange(0, values.size, values.shape[1])[:, None]
    return values.take(order), order // tokens.shape[1], tokens.take(order)


class _Finished:
    """Each sentence's best complete hypotheses."""

    def __init__(self, n_sentences: int, search: Search) -> None:
        self.search = search
        self.best: list[list[Hypothesis]] = [[] for _ in range(n_sentences)]
        self.bar = np.full(n_sentences, -np.inf)  # the score that a newcomer must beat

    def add(self, sentences: Ids, log_probabilities: Scores, ids: Ids) -> None:
        scores = log_probabilities / np.float64(ids.shape[1]) ** self.search.length_penalty
        for sentence, score, tokens in zip(sentences.tolist(), scores.tolist(), ids, strict=True):
            if score > self.bar[sentence]:
                best = self.best[sentence]
                insort(best, Hypothesis(score, tuple(tokens.tolist())), key=lambda x: -x.score)
                del best[self.search.beam :]
                if len(best) == self.search.beam:
                    self.bar[sentence] = best[-1].score

    def may_improve(
        self, sentences: Ids, best_alive: Scores, length: int, limit: Ids
    ) -> NDArray[np.bool_]:
        search, bar = self.search, self.bar[sentences]
        if search.early_stopping is True or search.beam == 1:
            return (bar == -np.inf) & (best_alive > -np.inf)
        may_grow = search.early_stopping == "never" and search.length_penalty > 0
        return best_alive / np.float64(limit if may_grow else length) ** search.length_penalty > bar

    def results(self) -> list[list[Hypothesis]]:
        if not all(self.best):
            raise no_finite_scores()
        return self.best
