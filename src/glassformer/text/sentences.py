"""Find where sentences end, cut text that is too long, and join what comes of the parts.

The text's language is not known, so the rules go by punctuation and letter case, with a few common
words for the full stops that those leave in doubt.
"""

import re
from collections.abc import Callable, Iterable
from itertools import pairwise

from glassformer.text.sentence_words import (
    ABBREVIATIONS,
    AFTER_ORDINALS,
    BEFORE_NUMBERS,
    BEFORE_ORDINALS,
    OPENERS,
)

_UNSPACED = "\u3000-\u9fff\uff00-\uffef"  # Chinese and Japanese, with their punctuation
_WIDE_STOPS = "。｡．！？"
_STOPS = f".!?…।॥؟۔։።{_WIDE_STOPS}"
# The marks that may end a sentence, and the quotes or brackets that close after them.
_ENDING = re.compile(
    rf"(?P<stop>[{_STOPS}]+)"
    rf"(?P<closing>(?:[”’」』）)\]]|[\"'“‘»«](?![\w{_UNSPACED}])|\s[»\"](?!\S))*)"
)
_LAST_WORD = re.compile(r"(?:(\w+)\s+)?(?<![\w'’])(\w+(?:[.'’]\w+)*)$")  # and the one before it
_NEXT_WORD = re.compile(rf"[^\w,;:，、{_STOPS}]*(\w+)(\.?)")
_SHORTENED = re.compile(r"[^\W\d]|(?:[^\W\d]{1,2}\.)+[^\W\d]{1,2}")  # J, or U.S, or z.B
_LONG_WORD = re.compile(r"[^\W\d]{6}$")
_REACH = 40  # characters on each side of a stop, which decide whether it ends a sentence

_WORD = re.compile(r"\w")
_CLAUSE_END = re.compile(r"[,;:]\s+|[，、；：]|\s[–—]\s")
_SPACE = re.compile(r"\s+")
_ENDS_UNSPACED = re.compile(f"[{_UNSPACED}][”’]?$")


def split_sentences(text: str, size: int = 1) -> list[str]:
    """The text in as few parts as have at most `size` sentences each, evenly."""
    starts = [0, *_sentence_borders(text)]
    n_parts = -(-len(starts) // size)
    cuts = [starts[part * len(starts) // n_parts] for part in range(n_parts)]
    return [part for a, b in pairwise([*cuts, len(text)]) if (part := text[a:b].strip())]


def _sentence_borders(text: str) -> list[int]:
    first = _WORD.search(text)
    if not first:
        return []
    # Where a text opens with a small letter, its other sentences may do so too.
    has_capitals = not first[0].islower() and not text.islower()
    endings = _ENDING.finditer(text, first.end())
    return [found.end() for found in endings if _ends_sentence(text, found, has_capitals)]


def _ends_sentence(text: str, ending: re.Match[str], has_capitals: bool) -> bool:
    before = text[max(0, ending.start() - _REACH) : ending.start()]
    after = text[ending.end() : ending.end() + _REACH]
    if not (following := _NEXT_WORD.match(after)):
        return False
    stop, word = ending["stop"], following[1]
    if ending["closing"] and word.startswith(("と", "って")):  # 「行こう。」と言った
        return False
    if stop[-1] in _WIDE_STOPS or (_ENDS_UNSPACED.search(before) and stop[-1] in "!?"):
        return not (stop == "．" and before[-1].isdigit() and after[0].isdigit())
    if not after[0].isspace():  # 3.50, or example.com
        return stop == "." and all(map(_ENDS_UNSPACED.match, (before[-1], after[0])))
    trails_on = stop.endswith(("..", "…")) or (ending["closing"] and stop != ".")
    # Before a small letter, a short word is more likely an abbreviation that no list here has.
    follows_whole_word = ending[0] == "." and _LONG_WORD.search(before)
    if word[0].islower() and (trails_on or (has_capitals and not follows_whole_word)):
        return False
    if stop != "." or ending["closing"]:
        return True
    is_opener = word.istitle() and word.lower() in OPENERS and not following[2]
    return is_opener or not _takes_full_stop(before, word.lower())


def _takes_full_stop(before: str, next_word: str) -> bool:
    """Whether the text ends in an abbreviation, an initial or an ordinal number."""
    if not (found := _LAST_WORD.search(before.lower())):
        return False
    previous, word = found.groups()
    if word.replace(".", "").isdecimal():
        numbers_an_item = not _WORD.search(before[: found.start(2)].rpartition(". ")[2])
        is_ordinal = previous in BEFORE_ORDINALS or next_word in AFTER_ORDINALS
        is_small = len(word.rpartition(".")[2]) <= 3
        return is_small and (numbers_an_item or is_ordinal or next_word.isdecimal())
    if word in BEFORE_NUMBERS:
        return next_word[0].isdecimal()
    return word in ABBREVIATIONS or (word.islower() and bool(_SHORTENED.fullmatch(word)))


def split_to_fit(text: str, fits: Callable[[str], bool], anywhere: bool = True) -> list[str]:
    """Halve the text until each part fits: between sentences, else clauses, words or letters.

    Without `anywhere`, a clause stays whole though it does not fit.
    """
    if len(text) < 2 or fits(text):
        return [text] if text else []
    margin = len(text) // 8 + 1

    def inner_ends(border: re.Pattern[str]) -> list[int]:
        return [found.end() for found in border.finditer(text, margin, len(text) - margin)]

    ends = _sentence_borders(text) or inner_ends(_CLAUSE_END)
    if not ends and not anywhere:
        return [text]
    ends = ends or inner_ends(_SPACE) or [len(text) // 2]
    middle = min(ends, key=lambda end: abs(2 * end - len(text)))
    halves = text[:middle].strip(), text[middle:].strip()
    return [part for half in halves for part in split_to_fit(half, fits, anywhere)]


def join_parts(parts: Iterable[str]) -> str:
    """With spaces between them, except after Chinese or Japanese."""
    spaced = (part if _ENDS_UNSPACED.search(part[-2:]) else part + " " for part in parts if part)
    return "".join(spaced).rstrip(" ")
