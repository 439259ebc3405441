"""The Chinese catalogue against the sentences that the source marks."""

import ast
import copy
import json
import pickle
import re
import tomllib
from collections import Counter
from functools import cache
from pathlib import Path
from string import Formatter

import pytest

import glassformer
from glassformer import phrases
from glassformer.errors import UserError
from glassformer.language import speaking
from glassformer.phrases import Joined, Phrase, catalogue, localize, say

SOURCE = Path(glassformer.__file__).parent
MECHANISM = (SOURCE / "phrases" / "__init__.py", SOURCE / "errors.py")
ERRORS = ("UserError", "NotText", "Empty")


@cache
def marked():
    """Each call that marks a sentence, with its place. An error may be given any text."""
    found = []
    for path in SOURCE.rglob("*.py"):
        text = path.read_text("utf-8")
        if not re.search("phrases|UserError", text):
            continue
        for node in ast.walk(ast.parse(text)):
            name = getattr(node.func, "id", "") if isinstance(node, ast.Call) else ""
            is_literal = name and node.args and isinstance(node.args[0], ast.Constant)
            is_passed_on = name and path in MECHANISM and not is_literal
            if (name in ("say", "Phrase") or (name in ERRORS and is_literal)) and not is_passed_on:
                found.append((f"{path.relative_to(SOURCE)}:{node.lineno}", node))
    return found


def fields(template):
    return {field[1:] for field in Formatter().parse(template) if field[1] is not None}


def test_a_marked_sentence_is_a_literal_and_is_given_its_facts():
    for place, call in marked():
        assert isinstance(call.args[0], ast.Constant), place
        names = {name for name, _, _ in fields(call.args[0].value)}
        assert names == {keyword.arg for keyword in call.keywords}, place


def test_every_sentence_is_translated_once_and_every_translation_is_used():
    used = {call.args[0].value for _, call in marked()}
    files = (SOURCE / "phrases" / "zh").glob("*.toml")
    translated = Counter(key for file in files for key in tomllib.loads(file.read_text("utf-8")))
    # An error with no facts bears no mark of its own, and a rare one may stay English.
    needed = [(place, x) for place, x in marked() if x.keywords or x.func.id not in ERRORS]
    assert not {x.args[0].value: place for place, x in needed if x.args[0].value not in translated}
    assert not [key for key in translated if key not in used]
    assert not [key for key, count in translated.items() if count > 1]


def test_a_translation_is_chinese_and_shows_the_same_facts_in_the_same_way():
    for english, chinese in catalogue("zh").items():
        assert re.search("[\u3000-\u9fff\uff00-\uffef]", chinese), english
        assert fields(chinese) == {x for x in fields(english) if "|" not in x[1]}, english


def test_a_phrase_is_english_until_it_is_shown(monkeypatch):
    words = {"{n} {n:cat|cats}": "{n} 只猫", "{name!r} has {pets}.": "{name!r} 有 {pets}。"}
    monkeypatch.setattr(phrases, "catalogue", lambda language: words)
    with speaking("ZH"):
        pets = Joined(", ", [Phrase("{n} {n:cat|cats}", n=n) for n in (1, 2)])
        phrase = Phrase("{name!r} has {pets}.", name="{x}", pets=pets)
        assert json.dumps(phrase) == "\"'{x}' has 1 cat, 2 cats.\""
        for each in (phrase, copy.deepcopy(phrase), pickle.loads(pickle.dumps(phrase))):
            assert localize(each) == "'{x}' 有 1 只猫、2 只猫。"
        assert localize("{n} {n:cat|cats}") == "{n} {n:cat|cats}"  # as a user might have written
    assert say("{n} {n:cat|cats}", n=0) == "0 cats"
    with pytest.raises(UserError, match="只猫"), speaking("zh"):
        raise UserError(phrase)
