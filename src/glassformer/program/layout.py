"""Finished lines -> text, with their remarks in one language."""

import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from typing import Any

from rich.cells import cell_len

from glassformer.program.definitions import Row

WIDTH = 100

_CHOICE = re.compile(r"( +)if (.+):\n\1    ([\w.]+) = (.+)\n\1else:\n\1    \3 = (.+)")


def laid_out(rows: Sequence[Row], words: Mapping[str, Any]) -> str:
    return "\n".join(_lines(rows, words))


def _lines(rows: Sequence[Row], words: Mapping[str, Any]) -> Iterator[str]:
    """A remark is made once: beside its line if it fits, and otherwise above it."""
    said: set[str] = set()
    for code, shape, key, _ in _joined(_with_short_choices(rows)):
        table, _, name = key.partition(".")
        if table == "parts":
            yield f'    """{words[table][name]}"""'
            continue
        remark = words.get(table, {}).get(name, "")
        remark, indent = "" if remark in said else remark, _indent_of(code)
        said.add(remark)
        if remark and cell_len(_beside(code, shape, remark)) > WIDTH:
            yield f"{indent}# {remark}"
            remark = ""
        line = _beside(code, shape, remark)
        yield from [line] if cell_len(line) <= WIDTH else _wrapped(code)


def _wrapped(code: str) -> list[str]:
    """If the code is too long, what is in its last brackets gets lines of its own."""
    end = re.sub(r"[)\]]:?$", "", code)
    opened = []
    for bracket in re.finditer(r"[][()]", end):
        opened.append(bracket.end()) if bracket[0] in "([" else opened.pop()
    if len(code) <= WIDTH or not opened:
        return [code]
    indent, start = _indent_of(code), opened[0]
    lines = textwrap.wrap(end[start:], WIDTH - len(indent) - 4, break_on_hyphens=False)
    return [code[:start], *(f"{indent}    {line}" for line in lines), indent + code[len(end) :]]


def _with_short_choices(rows: Sequence[Row]) -> list[Row]:
    """`x = a if test else b`, where that fits on a line."""
    done: list[Row] = []
    for row, following in pairwise([*rows, Row()]):
        done.append(row)
        found = _CHOICE.fullmatch("\n".join(each.code for each in done[-4:]))
        if found and _indent_of(following.code) != _indent_of(row.code):
            code = found.expand(r"\1\3 = \4 if \2 else \5")
            if len(code) <= WIDTH:
                done[-4:] = [row._replace(code=code, group="")]
    return done


def _joined(rows: Sequence[Row]) -> Iterator[Row]:
    """Such as `Q, K = rotate(Q), rotate(K)`."""
    for (group, indent), run in groupby(rows, lambda row: (row.group, _indent_of(row.code))):
        alike = list(run)
        if group and all(" = " in row.code for row in alike):
            targets, values = zip(*(x.code.strip().split(" = ") for x in alike), strict=True)
            code = f"{indent}{', '.join(targets)} = {', '.join(values)}"
            shape = ", ".join(dict.fromkeys(row.shape for row in alike))
            if len(_beside(code, shape)) <= WIDTH and len({*targets}) == len(targets):
                alike = [alike[0]._replace(code=code, shape=shape)]
        yield from alike


def _indent_of(code: str) -> str:
    return code.removesuffix(code.lstrip())


def _beside(code: str, *remarks: str) -> str:
    return f"{code}  # {' '.join(filter(None, remarks))}" if any(remarks) else code
