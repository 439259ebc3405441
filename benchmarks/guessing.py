"""What guessing ahead gains where an answer quotes its prompt, and what it costs elsewhere.

    python benchmarks/guessing.py TEXT_FILE [MODEL]

MODEL is one that chats. Each task is run on three passages, with and without guessing in turns.
"""

import argparse
import inspect
import os
import statistics
import textwrap
from pathlib import Path

from harness import row, table

import glassformer
from glassformer.decode.engines import load_to_decode
from glassformer.decode.fast import native
from glassformer.decode.fast.engine import NO_GUESSING
from glassformer.text.chat import encode_chat

N_WRITTEN = 96
GREEDY, SAMPLED = {"temperature": 0}, {"temperature": 0.8, "seed": 0}


def tasks(text):
    words = text.split()
    starts = (len(words) * n // 4 for n in (1, 2, 3))
    passages = [" ".join(words[start : start + 90]) for start in starts]
    code = [inspect.getsource(x) for x in (textwrap.wrap, statistics.median, statistics.mode)]
    topics = ["a lighthouse keeper", "why bread rises", "a journey by night train"]
    yield (
        "Correct a passage",
        GREEDY,
        [f"Correct the spelling in this text:\n\n{x}" for x in passages],
    )
    yield "Summarize it", GREEDY, [f"Summarize this text:\n\n{x}" for x in passages]
    yield "Edit a function", GREEDY, [f"Add type hints to this function:\n\n{x}" for x in code]
    yield "Write freely", GREEDY, [f"Write about {x}." for x in topics]
    yield "The same, sampled", SAMPLED, [f"Write about {x}." for x in topics]


def write(bundle, prompt, sampling, is_guessing):
    os.environ[NO_GUESSING] = "" if is_guessing else "1"
    result = glassformer.generate(bundle, prompt, max_tokens=N_WRITTEN, **sampling)
    return (len(result.token_ids) - 1) / result.decode_tokens_per_second, result.token_ids


def speed_up(bundle, sampling, questions, rounds):
    """Of all the answers together, from each one's best time."""
    totals = {False: 0.0, True: 0.0}
    for question in questions:
        ids = encode_chat(bundle.tokenizer, [{"role": "user", "content": question}])
        prompt = bundle.tokenizer.backend.decode(ids, skip_special_tokens=False)
        turns = [{on: write(bundle, prompt, sampling, on) for on in totals} for _ in range(rounds)]
        assert turns[0][False][1] == turns[0][True][1], "guessing has changed the text"
        for on in totals:
            totals[on] += min(turn[on][0] for turn in turns)
    return totals[False] / totals[True]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    native.load()
    bundles = [load_to_decode(options.model, "cpu", name) for name in (None, "int8", "int4")]
    table("Task", "As stored", "int8", "int4")
    for name, sampling, questions in tasks(options.text.read_text("utf-8-sig")):
        row(name, *(f"{speed_up(x, sampling, questions, options.rounds):.2f}×" for x in bundles))
