"""The text of model.py: what it is, its constants, its definitions and its script."""

import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from rich.cells import cell_len

from glassformer.config.model import ModelConfig
from glassformer.graph.wiring import forward_pass
from glassformer.language import Language, read_wording
from glassformer.program.definitions import Row, define
from glassformer.program.names import Constants
from glassformer.program.script import Vocabulary, kind_of, script_for
from glassformer.program.whole import transformer

WIDTH = 100

_CHOICE = re.compile(r"( +)if (.+):\n\1    ([\w.]+) = (.+)\n\1else:\n\1    \3 = (.+)")
_PAIRS = {"ENCODER_LAYERS": "depth", "DECODER_LAYERS": "depth", "START": "roles", "ENDS": "roles"}
_MAKERS = {
    "weight": "nn.Parameter(torch.empty(shape))",
    "fixed": "nn.Buffer(torch.empty(shape))",
}


class Program(NamedTuple):
    text: str
    tensors: Mapping[str, str]  # by their names in the program, their names in the model


def write_program(config: ModelConfig, vocabulary: Vocabulary, language: Language) -> Program:
    nodes = forward_pass(config)[:-1]  # the model stops at the logits
    constants = Constants(config, nodes)
    whole = transformer(config, nodes, constants)
    definitions = define(whole)
    used = {*re.findall(r"\w+", " ".join(row.code for rows in definitions for row in rows))}
    makers = [
        [Row(f"def {name}(*shape):"), Row(remark=f"parts.{name}"), Row(f"    return {made}")]
        for name, made in _MAKERS.items()
        if name in used
    ]
    words = read_wording(Path(__file__).with_name("wording"), language)
    script = script_for(vocabulary, constants, words)
    pieces = ["\n".join(_laid_out(rows, words)) for rows in (*makers, *definitions)]
    body = "\n\n\n".join([*pieces, script])
    imports = ["import math"] * ("math" in used) + [
        "import sys",
        "from functools import cache",
        "from pathlib import Path",
        "",
    ]
    imports += ["import torch", "from safetensors.torch import load_model"]
    imports += ["from tokenizers import Tokenizer"] * vocabulary.reads_text + [
        "from torch import nn"
    ]
    about = words["about"]
    usage = about["usage"].replace("$source", about["source"] * config.has_encoder)
    docstring = f'"""{about[kind_of(config)]}\n\n{usage}"""'
    head = [docstring, "\n".join(imports), _constants(constants, body, words)]
    return Program("\n\n".join(head) + f"\n\n\n{body}", whole.tensors)


def _constants(constants: Constants, body: str, words: Mapping[str, Any]) -> str:
    """Those that the body names, in the order of the wording."""
    named, rows = {*re.findall(r"\w+", body)}, []
    for name in sorted(named & constants.values.keys(), key=[*words["constants"]].index):
        code = f"{name} = {constants.values[name]}"
        first, *rest = textwrap.wrap(code, WIDTH, subsequent_indent=" " * (len(name) + 4))
        rows += [Row(first, "", f"constants.{name}", _PAIRS.get(name, "")), *map(Row, rest)]
    rows.append(Row("print_once = cache(print)", remark="script.once"))
    return "\n".join(_laid_out(rows, words))


def _laid_out(rows: Sequence[Row], words: Mapping[str, Any]) -> Iterator[str]:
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
    """What is in its last brackets gets a line of its own, if the code is too long."""
    end = code.removesuffix(":").removesuffix(")")
    starts = [
        i for i, x in enumerate(end) if x == "(" and end.count("(", i + 1) == end.count(")", i)
    ]
    if len(code) <= WIDTH or not starts:
        return [code]
    indent, inside = _indent_of(code), starts[-1] + 1
    lines = textwrap.wrap(end[inside:], WIDTH - len(indent) - 4)
    return [code[:inside], *(f"{indent}    {x}" for x in lines), indent + code[len(end) :]]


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
