"""The error for every mistake that a user can put right."""

from collections.abc import Iterable
from typing import Any

from glassformer.phrases import Joined, Phrase, first_few

MAX_CHOICES = 28  # that a message lists


class UserError(ValueError):
    """Bad input. The message names the cause and the remedy; the command shows no traceback.

    The arguments are those of a `Phrase`, or one that is already made.
    """

    def __init__(self, message: str, /, **facts: Any) -> None:
        is_made = isinstance(message, Phrase | Joined)
        super().__init__(message if is_made else Phrase(message, **facts))


def system_cause(error: OSError) -> str:
    """The system's own words. The catalogue has those for the commonest mishaps."""
    known = (
        Phrase("No such file or directory"),
        Phrase("Permission denied"),
        Phrase("Is a directory"),
        Phrase("Not a directory"),
        Phrase("No space left on device"),
    )
    return next((x for x in known if x == error.strerror), error.strerror or str(error))


def unknown_name(kind: str, name: object, known: Iterable[str]) -> UserError:
    """An error for a name that is not among `known`, which suggests the nearest one."""
    from difflib import get_close_matches

    choices = list(known)
    typed = str(name).lower()
    nearest = [choice for choice in choices if choice.startswith(f"{typed}-")]  # fp16-mixed
    nearest = nearest or get_close_matches(typed, choices, n=1)
    sentences = (
        Phrase("Unknown {kind} {name!r}.", kind=kind, name=name),
        Phrase("Did you mean {nearest!r}?", nearest=nearest[0]) if nearest else "",
        Phrase("Choose from: {choices}.", choices=first_few(choices, MAX_CHOICES)),
    )
    return UserError(Joined(" ", sentences))
