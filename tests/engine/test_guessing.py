"""Guessing ahead changes the number of passes, and nothing else."""

import random

import numpy as np
import pytest
from strategies import random_model

from glassformer import ModelConfig, UserError, generate
from glassformer.decode import guessing
from glassformer.decode.engines import open_engine
from glassformer.decode.fast import engine as fast
from glassformer.decode.fast import native
from glassformer.decode.fast.workspace import Workspace
from glassformer.store.bundle import Bundle
from glassformer.text.bpe import train_tokenizer

SMALL = ModelConfig(vocab_size=257, d_model=40, n_layers=2, n_heads=4, d_ff=50, context=90)
LONG_ROPE = {"kind": "longrope", "factor": 4, "original_context": 37}
LONG_ROPE |= {"short_factors": [1.0] * 5, "long_factors": [3.0] * 5}


@pytest.fixture(autouse=True)
def small_models_guess(monkeypatch):
    native.load()
    monkeypatch.setattr(fast, "FEWEST_PRODUCTS_TO_GUESS", 0)
    monkeypatch.setattr(guessing, "perf_counter", iter(range(10**9)).__next__)  # all steps alike


@pytest.fixture
def passes(monkeypatch):
    """The number of tokens in each pass through the blocks."""
    sizes, run = [], Workspace.run

    def counted(self, rows):
        sizes.extend([] if self.program.takes_input else [len(rows)])
        run(self, rows)

    monkeypatch.setattr(Workspace, "run", counted)
    return sizes


def bundle_of(**changes):
    return Bundle(random_model(SMALL.replace(**changes)), train_tokenizer([], 257))


def quoting_text(seed, length):
    draw, text = random.Random(seed), []
    while len(text) < length:
        start = draw.randrange(len(text) + 1)
        text += text[start : start + draw.randint(2, 25)] + draw.choices(range(257), k=3)
    return text[:length]


@pytest.mark.parametrize(
    ("changes", "quantize"),
    [
        ({"window": 5, "n_kv_heads": 1, "sinks": True}, None),
        ({"rope_scaling": LONG_ROPE}, None),
        ({"n_encoder_layers": 1, "relative_bias": {"buckets": 8, "max_distance": 20}}, "int8"),
        ({"experts": {"count": 4, "active": 2, "d_ff": 24}}, "int4"),
    ],
)
def test_the_logits_are_the_same_to_the_last_bit(changes, quantize, passes):
    engine = open_engine(bundle_of(**changes), quantize)
    for seed in range(4):
        text = quoting_text(seed, SMALL.context)
        sources = [text[20:50]] if engine.config.has_encoder else None
        feeds = [text[:9], *([x] for x in text[9:60]), text[60:63], *([x] for x in text[63:])]
        plain = fast.FastState(engine, 1, sources)
        expected = [(plain.feed([x]).copy(), plain.likeliest(3)[1].copy()) for x in feeds]
        state = engine.start(1, sources)
        passes.clear()
        for tokens, (logits, best) in zip(feeds, expected, strict=True):
            assert np.array_equal(state.feed([tokens]), logits)
            assert np.array_equal(state.likeliest(3)[1], best)
            state.select([0])
        assert len(passes) < len(feeds)


def test_a_row_that_is_forked_or_refused_has_none_of_its_guesses():
    engine, text = open_engine(bundle_of()), [1, 2, 3, 4, 5] * 4
    state = engine.start(1)
    for token in text:
        state.feed([[token]])
    assert state.guessed
    with pytest.raises(UserError, match="id 999"):
        state.feed([[999]])
    state.feed([[1]])
    state.select([0, 0])
    expected = engine.start(2).feed([[*text, 1, 7], [*text, 1, 2]])
    assert np.array_equal(state.feed([[7], [2]]), expected)


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.05, "seed": 3}])
def test_the_text_is_the_same_past_the_end_of_the_context(sampling, monkeypatch, passes):
    bundle = bundle_of()
    options = {"max_tokens": 200, "ignore_eos": True, "logprobs": 1} | sampling
    guessed = generate(bundle, "ab ab ab", **options)
    n_passes = len(passes)
    monkeypatch.setenv(fast.NO_GUESSING, "1")
    assert generate(bundle, "ab ab ab", **options).completions == guessed.completions
    assert n_passes < len(passes) - n_passes


def test_guesses_that_keep_failing_are_given_up(passes):
    state, draw = open_engine(bundle_of(context=600)).start(1), random.Random(0)
    for _ in range(600):
        state.feed([[draw.randrange(30)]])
    assert np.mean(np.array(passes[300:]) > 1) < 0.1  # even where, as here, they cost nothing
