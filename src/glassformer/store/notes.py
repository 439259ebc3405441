"""Remarks on a model's files, which may be opened several times in one command."""

from functools import cache


@cache
def note_once(message: str) -> None:
    import logging

    logging.getLogger("glassformer").warning(ascii(message)[1:-1])
