"""The text of model.py: what it is, its constants, its definitions and its script."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from glassformer.config.model import ModelConfig
from glassformer.graph.wiring import forward_pass
from glassformer.language import Language, read_wording
from glassformer.program.definitions import Row, define
from glassformer.program.layout import laid_out
from glassformer.program.names import Constants
from glassformer.program.script import Vocabulary, kind_of, script_for
from glassformer.program.whole import transformer

_IMPORTS = """\
import math
import sys
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_model
from tokenizers import Tokenizer
from torch import nn"""
_PAIRS = {"ENCODER_LAYERS": "depth", "DECODER_LAYERS": "depth", "START": "roles", "ENDS": "roles"}
_MAKERS = {
    "weight": "nn.Parameter(0.02 * torch.randn(shape))",
    "fixed": "nn.Buffer(torch.zeros(shape))",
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
    body = "\n\n\n".join([*(laid_out(rows, words) for rows in (*makers, *definitions)), script])
    is_needed = {"math": "math" in used, "Tokenizer": vocabulary.reads_text}
    imports = [x for x in _IMPORTS.splitlines() if is_needed.get(x.rpartition(" ")[2], True)]
    about = words["about"]
    usage = about["usage"].replace("$source", about["source"] if config.has_encoder else "")
    docstring = f'"""{about[kind_of(config)]}\n\n{usage}"""'
    head = [docstring, "\n".join(imports), _constants(constants, body, words)]
    return Program("\n\n".join(head) + f"\n\n\n{body}", whole.tensors)


def _constants(constants: Constants, body: str, words: Mapping[str, Any]) -> str:
    """Those that the body names, in the order of the wording."""
    named = {*re.findall(r"\w+", body)} & constants.values.keys()
    rows = [
        Row(f"{name} = {constants.values[name]}", "", f"constants.{name}", _PAIRS.get(name, ""))
        for name in words["constants"]
        if name in named
    ]
    return laid_out([*rows, Row("print_once = cache(print)", remark="script.once")], words)
