"""The chances shown are those of `generate`, and the tree is that of `translate`."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from glassformer.api.explain import explain
from glassformer.decode.sample import Sampling, choose
from glassformer.decode.translate import Choices, Translator
from glassformer.explanation.choosing import SETTINGS, Setting
from glassformer.explanation.story.narration import narrate


@pytest.mark.parametrize("setting", [*SETTINGS, Setting(0.1, 20, 0.8, 0.3)])
def test_the_chances_are_how_often_the_sampler_draws_each_token(walkthrough, setting):
    choosing, sampling, n = walkthrough.choosing, Sampling(**setting._asdict()), 1000
    assert np.allclose(choosing.logits, walkthrough.logits[0, choosing.place], atol=1e-5)
    evenly = SimpleNamespace(random=iter((np.arange(n) + 0.5) / n).__next__)
    drawn = Counter(choose(choosing.logits.copy(), sampling, evenly) for _ in range(n))
    chances = choosing.probabilities(*setting)
    assert chances == pytest.approx([drawn[token] / n for token in range(50)], abs=1.01 / n)
    assert choosing.outcome(setting)[0] == len(drawn)


def test_the_usual_setting_is_the_models_own(reverser, masked):
    def usual(**generation):
        return explain(replace(reverser, generation=generation), "ab", "ba", chapters=()).choosing

    found = usual(do_sample=True, top_k=7, repetition_penalty=1.2)
    assert (found.usual, found.has_rules) == (Setting(0.8, top_k=7), True)
    assert usual(do_sample=True, top_p="high").usual is None
    assert masked.choosing is None


def test_the_tree_ends_in_the_translations_of_translate(reverser):
    tree = explain(reverser, "hcaf", chapters=["beam"]).beam
    (real,) = Translator(reverser, Choices(n_best=4), lambda note: None).translate(["hcaf"])
    assert [x.text for x in tree.translations] == [x.text for x in real]
    assert [x.score for x in tree.translations] == pytest.approx([x.score for x in real], abs=1e-4)
    assert all(tree.branches[x.tokens].fate == "finished" for x in tree.translations)


def test_the_tree_follows_the_models_own_settings_and_has_no_impossible_branch(reverser):
    settings = {"num_beams": 3, "forced_bos_token_id": 70, "min_length": 99, "length_penalty": 2}
    trace = explain(replace(reverser, generation=settings), "ab", "ba", chapters=["beam"])
    assert [branch.tokens for branch in trace.beam.steps[0]] == [(70,)]
    assert [len(x.tokens) for x in trace.beam.translations] == [16] * 3
    told = narrate(trace, "en").passages["beam"]
    assert all(words in told for words in ("length^2", "stopped after 16", "generation settings"))


def doubled(model):
    model.head.register_forward_hook(lambda module, inputs, logits: 2 * logits)


@pytest.mark.parametrize("change", [{}, {"edit": doubled}, {"ablate": ["decoder.0.1"]}])
def test_each_branch_has_the_probability_that_the_model_held_gives_it(change):
    trace = explain(chapters=["beam"], **change)
    tree, source = trace.beam, trace.example.source.ids
    for step in tree.steps:
        scores = [branch.log_probability for branch in step]
        assert scores == sorted(scores, reverse=True)
        assert sum(branch.fate != "dropped" for branch in step) >= tree.width
        assert all(tree.branches[x.tokens[:-1]].fate == "kept" for x in step if x.tokens[1:])
    tokens = tree.translations[-1].tokens
    forced = explain("walkthrough", source, tokens, chapters=(), **change)
    each = torch.tensor(forced.logits[0]).log_softmax(-1)[range(len(tokens)), tokens]
    found = [tree.branches[tokens[: n + 1]].log_probability for n in range(len(tokens))]
    assert found == pytest.approx(each.cumsum(0).tolist(), abs=1e-4)
