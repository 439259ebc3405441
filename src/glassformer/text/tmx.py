"""A TMX translation memory -> a table with a column for each language."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from glassformer.errors import UserError
from glassformer.phrases import Joined, Phrase
from glassformer.text.account import Account
from glassformer.text.tables import MAX_COLUMNS, Table, as_row, too_wide

_OPENING = re.compile(
    r"(?:\s++|<\?.*?\?>|<!--.*?-->|<!DOCTYPE[^>\[]*+(?:\[.*?\])?\s*>)*+<tmx\b", re.S
)
_CODES = ("bpt", "ept", "it", "ph", "ut")  # these hold the markup of the translated document
_TWO_SCRIPTS = ("zh", "sr")  # their variants are not written alike
_LANG = "{http://www.w3.org/XML/1998/namespace}lang"


class Unit(NamedTuple):
    source_language: str
    texts: dict[str, str]  # by language


def holds_tmx(opening: str) -> bool:
    return bool(_OPENING.match(opening))


def read_tmx(chunks: Iterable[str], name: str, account: Account) -> Iterator[Unit]:
    from xml.etree.ElementTree import ParseError, XMLPullParser

    parser: Any = XMLPullParser()  # it fetches no DTD, and refuses entities that grow without end
    source_language = ""
    try:
        for chunk in chain(chunks, [None]):
            parser.close() if chunk is None else parser.feed(chunk)
            for _, element in parser.read_events():
                tag = element.tag = element.tag.rpartition("}")[2]
                if tag == "header":
                    source_language = element.get("srclang", "")
                elif tag in ("note", "prop") and (element.text or "").strip():
                    account.leave_out(Phrase("<{tag}> elements", tag=tag))
                elif tag == "tu":
                    language = _language(element.get("srclang", source_language))
                    yield Unit(language, _read_unit(element, account))
                    element.clear()
    except ParseError as error:
        raise UserError(
            f"{name} is not valid TMX ({error}). Repair it, or export it again."
        ) from error


def tabulate_units(units: Iterable[Unit], name: str, account: Account) -> Table:
    """The source language comes first."""
    units = [unit for unit in units if unit.texts]
    names = _merge_variants(units, account)
    votes = Counter(unit.source_language for unit in units)
    source = max(votes, key=votes.__getitem__, default="")
    source = names.get(source, source)
    columns = list(dict.fromkeys(names.values()))
    header = tuple(sorted(columns, key=lambda x: (x != source, _base(x) != _base(source))))
    if len(header) > MAX_COLUMNS:
        raise too_wide(name)
    texts = ({names[language]: text for language, text in unit.texts.items()} for unit in units)
    rows = [as_row([cells.get(language, "") for language in header]) for cells in texts]
    return Table(rows, header or None, Phrase("A translation memory"), noun=Phrase("language"))


def _read_unit(unit: Any, account: Account) -> dict[str, str]:
    texts: dict[str, str] = {}
    for variant in unit.iter("tuv"):
        language = _language(variant.get(_LANG) or variant.get("lang") or "unnamed")
        for segment in variant.iter("seg"):
            if not (text := _text_of(segment, account)).strip():
                continue
            if language in texts:
                account.leave_out(
                    Phrase("further translations into {language!r} in one unit", language=language)
                )
            texts.setdefault(language, text)
    return texts


def _text_of(segment: Any, account: Account) -> str:
    parts, waiting = [], [segment]
    while waiting:
        if isinstance(node := waiting.pop(), str):
            parts.append(node)
        elif node.tag in _CODES:
            account.leave_out(
                Phrase("inline formatting codes"), any(map(str.strip, node.itertext()))
            )
        else:
            parts.append(node.text or "")
            for child in reversed(node):
                waiting += [child.tail or "", child]
    return "".join(parts)


def _merge_variants(units: list[Unit], account: Account) -> dict[str, str]:
    """Each language's column. "en-us" and "en-gb" share one, unless a unit has them both."""
    variants: dict[str, list[str]] = {}
    for language in dict.fromkeys(chain.from_iterable(unit.texts for unit in units)):
        variants.setdefault(_base(language), []).append(language)
    distinct = set(_TWO_SCRIPTS)
    for together in {tuple(unit.texts) for unit in units}:
        distinct |= {base for base, count in Counter(map(_base, together)).items() if count > 1}
    names: dict[str, str] = {}
    for base, languages in variants.items():
        is_merged = len(languages) > 1 and base not in distinct
        names |= {language: base if is_merged else language for language in languages}
        if is_merged:
            account.note(
                Phrase(
                    "{names} are read as one language, {base!r}.",
                    names=Joined(", ", languages[:8]),
                    base=base,
                )
            )
    return names


def _language(code: str) -> str:
    return code.strip().lower().replace("_", "-")


def _base(language: str) -> str:
    return language.partition("-")[0]
