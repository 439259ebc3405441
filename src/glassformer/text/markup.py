"""A template's text -> tokens. The special tokens are those that the template itself wrote."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from glassformer.text.tokenizer import Span, Tokenizer

# Unicode keeps this noncharacter for a program's own use. It breaks up a special token's name in
# the user's text while that passes through a template.
BREAK = "\ufdd0"


@lru_cache(maxsize=16)
def any_of(names: tuple[str, ...]) -> re.Pattern[str]:
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def defuse(value: Any, names: re.Pattern[str]) -> Any:
    """A copy of some JSON, in which no string holds any of the names."""
    if isinstance(value, str):
        text = value.replace(BREAK, "\ufffd")
        if names.search(text):
            return re.sub(f"(?={names.pattern})(?s:.)", rf"\g<0>{BREAK}", text)
        return text
    if isinstance(value, Mapping):
        return {defuse(key, names): defuse(item, names) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [defuse(item, names) for item in value]
    return value


def restore_breaks(text: str) -> str:
    """A template that writes JSON in ASCII has spelled them out."""
    return text.replace(ascii(BREAK)[1:-1], BREAK)


def encode_markup(tokenizer: Tokenizer, texts: Sequence[str]) -> list[tuple[list[int], list[Span]]]:
    """Each text's ids, and where they lie in it."""
    whole = iter(tokenizer.encode_with_spans([x for x in texts if BREAK not in x], markup=True))
    return [_encode_in_parts(tokenizer, text) if BREAK in text else next(whole) for text in texts]


def _encode_in_parts(tokenizer: Tokenizer, text: str) -> tuple[list[int], list[Span]]:
    """The names that are broken up become text."""
    ids, spans, start = [], [], 0
    for part in filter(None, any_of(tuple(tokenizer.special_ids)).split(text)):
        places = [start + at for at, letter in enumerate(part + " ") if letter != BREAK]
        is_name = part in tokenizer.special_ids
        [(part_ids, part_spans)] = tokenizer.encode_with_spans([part.replace(BREAK, "")], is_name)
        ids += part_ids
        spans += [(places[left], places[right]) for left, right in part_spans]
        start += len(part)
    return ids, spans
