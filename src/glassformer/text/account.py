"""Every piece of text in a user's file is used, or named and counted here."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import starmap

from glassformer.errors import UserError
from glassformer.phrases import Joined, Phrase


@dataclass
class Account:
    notes: list[str] = field(default_factory=list)  # how the files were understood, in sentences
    left_out: Counter[str] = field(default_factory=Counter)  # a reason, and how often it applied

    def note(self, sentence: str) -> None:
        self.notes.append(sentence)

    def leave_out(self, reason: str, count: int = 1) -> None:
        """`reason` names what is left out and why, as in "records with no text in 'body'"."""
        if count:
            self.left_out[reason] += int(count)

    def add(self, other: "Account") -> None:
        self.notes += other.notes
        self.left_out.update(other.left_out)

    def lines(self) -> list[str]:
        return [*self.notes, *starmap(describe_left_out, self.left_out.items())]

    @contextmanager
    def noting_refusal(self) -> Iterator[None]:
        """For a preview, which goes on where training would not."""
        try:
            yield
        except UserError as error:
            self.note(Phrase("Training would stop: {error}", error=error))

    def refusal(self, reason: str) -> UserError:
        """For data of which nothing is left. The account says where it has gone."""
        return UserError(Joined("\n", [reason, *self.lines()]))


def describe_left_out(reason: str, count: int) -> str:
    return Phrase("Left out, {reason}: {count:,}.", reason=reason, count=count)
