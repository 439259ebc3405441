"""What follows the model in model.py: loading it, and trying it on a text."""

import json
from collections.abc import Mapping
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

from glassformer.config.model import ModelConfig
from glassformer.program.names import Constants
from glassformer.text.tokenizer import Tokenizer

_MASKS = ("[MASK]", "<mask>")
_MAX_TASK = 200  # characters


class Vocabulary(NamedTuple):
    """What the script knows of the model's tokens."""

    tokenizer: Tokenizer | None = None
    opening: tuple[int, ...] = ()  # what a translation must begin with, after the start token
    task: str = ""  # the words before a source that ask for a translation, if it needs any

    @property
    def reads_text(self) -> bool:
        """Otherwise the script reads and prints ids."""
        return self.tokenizer is not None and self.tokenizer.sentence_pieces is None


def kind_of(config: ModelConfig) -> str:
    return "translator" if config.has_encoder else config.main_stack


def script_for(vocabulary: Vocabulary, constants: Constants, words: Mapping[str, Any]) -> str:
    config, tokenizer = constants.config, vocabulary.tokenizer
    specials = tokenizer.special_ids if tokenizer else {}
    mask = next((name for name in _MASKS if name in specials), "")
    start = tokenizer.start_id if tokenizer else 0
    constants.named("CONTEXT", config.context)
    constants.named("START", (start, *vocabulary.opening))
    constants.named("ENDS", tokenizer.end_ids if tokenizer else ())
    constants.named("MASK", specials.get(mask, start))

    given = "source" if config.has_encoder else "ids"
    if vocabulary.reads_text:
        reading = [
            'tokenizer = Tokenizer.from_file(str(Path(__file__).with_name("tokenizer.json")))',
            f"{given} = torch.tensor([tokenizer.encode(text).ids])",
        ]
        if config.has_encoder:
            reading.insert(1, "tokenizer.encode_special_tokens = True  # $plain_text")
        sample, written = _sample(vocabulary, config, mask, words), "tokenizer.decode({})"
    else:
        reading = [f"{given} = torch.tensor([[int(word) for word in text.split()]])  # $as_ids"]
        ids = range(min(4, config.smallest_vocab_size, config.context - 1))
        sample, written = " ".join(map(str, ids)), "{}"
    task, trying = _template(kind_of(config)).split("\n\n\n")
    text = _template("common").replace("$task", task)
    text = text.replace("$reading", "\n    ".join(reading))
    text = text.replace("$trying", "\n    ".join(trying.splitlines()))
    facts = {
        "given": given,
        "strip": ".strip()" if config.has_encoder else "",
        "written": written.format("ids[0].tolist()"),
    }
    return Template(text).substitute(words["script"] | facts, sample=_quoted(sample))


def _template(name: str) -> str:
    return (Path(__file__).with_name("scripts") / f"{name}.txt").read_text("utf-8")


def _sample(
    vocabulary: Vocabulary, config: ModelConfig, mask: str, words: Mapping[str, Any]
) -> str:
    """The one that the vocabulary suits best, as far as it fits the context."""
    tokenizer = vocabulary.tokenizer
    assert tokenizer

    def length(text: str) -> int:
        return len(tokenizer.encode_prompt(text))

    text = vocabulary.task[:_MAX_TASK] + min(words["samples"][kind_of(config)], key=length)
    text = text.replace("[MASK]", mask or "Paris")
    while len(text) > 1 and length(text) >= config.context:
        text = text[:-1]
    return text.strip()


def _quoted(text: str) -> str:
    """A task's words come from the model's files, and must stay text."""
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else ascii(text)
