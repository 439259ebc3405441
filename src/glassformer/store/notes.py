"""Remarks on a model's files, which may be opened several times in one command."""

from functools import cache

from glassformer.phrases import localize


def note_once(message: str) -> None:
    _warn_once(localize(message))


@cache
def _warn_once(message: str) -> None:
    import logging

    # A file's own words are in it, and a terminal must not obey them.
    spelled = (x if x.isprintable() and x != "\\" else ascii(x)[1:-1] for x in message)
    logging.getLogger("glassformer").warning("".join(spelled))
