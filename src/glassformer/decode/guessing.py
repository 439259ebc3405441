"""Guess the next tokens from the text so far, and read them together with the latest one.

Decoding spends its time on fetching the weights, so four tokens cost little more than one. The
logits after each guess are put by. They are handed out only once the caller has itself chosen that
very token, and they are the same to the last bit, so the text never depends on the guessing.
"""

from collections.abc import Sequence
from math import inf
from time import perf_counter
from typing import TYPE_CHECKING

from glassformer.decode.state import Logits, Rows

if TYPE_CHECKING:
    from glassformer.decode.fast.engine import FastState, Ints

# Numbers of guesses that fill the kernels' tiles, and what they typically add, in plain steps.
_EXTRA_STEPS = {3: 0.4, 7: 1.2}
_KEY_LENGTHS = (4, 2, 1)  # of the endings that are looked up, in this order
_LONGEST_MATCH = 8  # longer ones are counted with it
_MARGIN = 1.1  # by which guessing must promise to win


class Echo:
    """Finds where the end of a text has come before, and learns how often it goes on as then."""

    def __init__(self, source: Sequence[int] = ()) -> None:
        self.ids: list[int] = []
        self.places: dict[tuple[int, ...], int] = {}  # an ending -> where it was last continued
        self.place = self.n_matched = 0  # of the token that is expected next, and before it
        # By the length of the match. Before any evidence, a longer one is the likelier to go on.
        self.trials = [3.0] * (_LONGEST_MATCH + 1)
        self.hits = [3.0 * n / (n + 3) for n in range(_LONGEST_MATCH + 1)]
        self.read(source)

    def read(self, tokens: Sequence[int]) -> None:
        """Text that the model did not choose, and so says nothing of how it writes."""
        ids, start = self.ids, len(self.ids)
        ids += tokens
        for n in _KEY_LENGTHS:
            self.places |= {tuple(ids[i - n : i]): i for i in range(max(n, start), len(ids))}
        self._look_up()

    def add(self, token: int) -> None:
        ids, n = self.ids, self.n_matched
        is_hit = n > 0 and ids[self.place] == token
        if n:  # old evidence fades, since a text may quote for a while and then stop
            self.hits[n], self.trials[n] = 0.95 * self.hits[n] + is_hit, 0.95 * self.trials[n] + 1
        for length in _KEY_LENGTHS:
            self.places[tuple(ids[-length:])] = len(ids)
        ids.append(token)
        if is_hit and n >= _KEY_LENGTHS[0]:
            self.place, self.n_matched = self.place + 1, min(n + 1, _LONGEST_MATCH)
        else:
            self._look_up()

    def guesses(self, count: int) -> list[int]:
        """A text that has reached its own end goes round again."""
        period = len(self.ids) - self.place
        return [self.ids[self.place + i % period] for i in range(count)]

    def expected_hits(self, count: int) -> float:
        total, chance = 0.0, 1.0
        for n in range(self.n_matched, self.n_matched + count):
            n = min(n, _LONGEST_MATCH)
            chance *= self.hits[n] / self.trials[n]
            total += chance
        return total

    def _look_up(self) -> None:
        ids, self.n_matched = self.ids, 0
        places = (self.places.get(tuple(ids[-n:])) for n in _KEY_LENGTHS)
        self.place = place = next(filter(None, places), 0)
        most = min(place, _LONGEST_MATCH)
        while self.n_matched < most and ids[place - 1 - self.n_matched] == ids[-1 - self.n_matched]:
            self.n_matched += 1


class GuessingState:
    """A state of one row. It stops guessing if it is ever made into several."""

    def __init__(self, state: "FastState", source: Sequence[int] = ()) -> None:
        self.state, self.echo = state, Echo(source)
        self.guessed: list[int] = []  # read by the state, and not yet chosen by the caller
        self.step_seconds, self.price = inf, 1.0  # of guesses here, against the typical one
        self.is_guessing = True

    def feed(self, tokens: Rows) -> Logits:
        if len(tokens) == 1 and self.guessed and list(tokens[0]) == self.guessed[:1]:
            self.echo.add(self.guessed.pop(0))
            return self.state.next_logits()
        self._drop_guesses()
        # Anything else is the state's to read, or to refuse.
        is_step = [*map(len, tokens)] == [1] and 0 <= tokens[0][0] < self.state.config.vocab_size
        if not (self.is_guessing and is_step):
            logits = self.state.feed(tokens)
            self.echo.read(tokens[0] if self.is_guessing else ())
            return logits
        self.echo.add(tokens[0][0])
        guesses, started = self.echo.guesses(self._best_count()), perf_counter()
        logits = (
            self.state.feed_ahead([*tokens[0], *guesses]) if guesses else self.state.feed(tokens)
        )
        self._note_time(len(guesses), perf_counter() - started)
        self.guessed = guesses
        return logits

    def select(self, rows: Sequence[int]) -> None:
        if list(rows) != [0] or not self.is_guessing:
            self._drop_guesses()
            self.state.select(rows)
            self.is_guessing = False

    def likeliest(self, count: int) -> tuple[Logits, "Ints"]:
        return self.state.likeliest(count)

    def _drop_guesses(self) -> None:
        if self.guessed:
            self.state.forget(len(self.guessed))
            self.guessed = []

    def _note_time(self, count: int, seconds: float) -> None:
        """An estimate rises only by steps, since other programs can add to any one time."""
        if count:
            price = (seconds / self.step_seconds - 1) / _EXTRA_STEPS[count]
            self.price = max(0.25, min(price, 1.7 * self.price))
        else:
            self.step_seconds = min(seconds, 1.15 * self.step_seconds)

    def _best_count(self) -> int:
        """The one that promises the most tokens a second."""
        if not self.echo.n_matched or self.step_seconds == inf:
            return 0
        best, best_speed = 0, _MARGIN
        for count, extra in _EXTRA_STEPS.items():
            speed = (1 + self.echo.expected_hits(count)) / (1 + self.price * extra)
            if speed > best_speed and count < self.state.room():
                best, best_speed = count, speed
        return best
