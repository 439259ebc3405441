"""A learner's slips are named, also those that raise no error."""

import pytest
import torch.nn.functional as F
from strategies import random_model
from torch import nn

import glassformer
from glassformer import UserError
from glassformer.config.presets import PRESETS
from glassformer.edits.apply import require_runs
from glassformer.edits.departures import departures
from glassformer.edits.mistakes import notes_on_mistakes
from glassformer.model.initialize import start_quietly
from glassformer.training import trials

LLAMA = PRESETS["tiny-llama"].replace(vocab_size=30, dropout=0.1)


class Core(nn.Module):
    def __init__(self, is_causal=True, finish=lambda mixed: (mixed, None)):
        super().__init__()
        self.is_causal, self.finish = is_causal, finish

    def forward(self, q, k, v, mask):
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal, enable_gqa=True)
        return self.finish(mixed)


@pytest.fixture
def model():
    return random_model(LLAMA).eval()


@pytest.mark.parametrize("is_causal", [True, False])
def test_a_model_that_looks_ahead_gets_a_note(model, is_causal):
    model.decoder.blocks[1].attention.core = Core(is_causal)
    scoring = notes_on_mistakes(model, departures(model))
    start_quietly(model)
    for notes in (scoring, trials.mistakes(model)):
        assert ["looks ahead" in note for note in notes] == ([] if is_causal else [True])


def test_a_module_under_a_wrong_name_does_not_pass(model):
    block = model.decoder.blocks[0]
    block.attention.q_norm = nn.Identity()
    block.gains = nn.ParameterList([nn.Parameter(block.ffn.up.weight[0].clone())])
    assert not trials.mistakes(model)
    block.attn = Core()
    assert "decoder.blocks.0.attn was added, but nothing calls it" in trials.mistakes(model)[0]
    check = glassformer.explain(model, "the cat sat").check
    assert not check.passed and "decoder.blocks.0.attn" in check.not_checked


@pytest.mark.parametrize(
    "core",
    [
        Core(finish=lambda mixed: mixed),
        Core(finish=lambda mixed: (mixed.transpose(1, 2), None)),
        nn.Bilinear(1, 1, 1),
    ],
)
def test_a_core_that_does_not_fit_is_told_how_cores_are_called(model, core):
    model.decoder.blocks[1].attention.core = core
    with pytest.raises(UserError, match=r"in decoder\.blocks\.1\.attention.*returns a pair"):
        require_runs(model)


def test_an_error_names_the_module_in_which_it_arose(model):
    model.decoder.blocks[1].ffn = nn.Linear(512, 512)
    with pytest.raises(UserError, match=r"in decoder\.blocks\.1\.ffn: ") as error:
        require_runs(model)
    assert "core" not in str(error.value)
