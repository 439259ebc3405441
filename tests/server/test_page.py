"""What the live page's script is told. explain/test_page.py has it in a real Chromium."""

from unittest.mock import Mock

import pytest
import torch
from decode.conftest import make_bundle

import glassformer
from glassformer.explanation.interventions import experiment
from glassformer.render.cost.page import fragment

COST = {"batch": 8, "seq": 64, "precision": "bf16", "gpu": "H100"}


def next_probabilities(bundle, ids, off=None, source=None):
    """By the model's own forward pass, with one head of its first layer zeroed by a hook."""

    def zero(module, inputs):
        heads = inputs[0].unflatten(-1, (bundle.model.config.n_heads, -1)).clone()
        heads[..., off, :] = 0
        return heads.flatten(-2)

    output = bundle.model.decoder.blocks[0].attention.out
    with (
        torch.no_grad(),
        output.register_forward_pre_hook(lambda *x: None if off is None else zero(*x)),
    ):
        return bundle.model(torch.tensor([ids]), source=source)[0, -1].softmax(-1)


def assert_guesses(guesses, expected):
    top = expected.topk(len(guesses["ids"][-1]))
    assert guesses["ids"][-1] == top.indices.tolist()
    assert guesses["probabilities"][-1] == pytest.approx(top.values.tolist(), rel=2e-3)


def test_a_translation_goes_on_by_ids_and_a_preset_keeps_its_words(serving):
    with serving(bundle := make_bundle(encoder=True)) as served:
        status, data = served.send("/page/trace", {"text": "a cat", "added": [70, 71]})
    source = torch.tensor(bundle.tokenizer.encode_sources(["a cat"]))
    ids = [bundle.tokenizer.start_id, 70, 71]
    assert status == 200
    assert_guesses(data["guesses"], next_probabilities(bundle, ids, source=source))
    with serving("walkthrough") as served:
        _, data = served.send("/page/trace", {"added": [8, 15]})
    assert data["tokens"]["S"][:2] == ["the", "little"]
    assert data["tokens"]["T"] == ["<start>", "Kätzchen", "das"]


def test_the_cost_is_that_of_cost_and_no_request_names_anything_else(served):
    _, reply = served.send("/page/cost", COST | {"lang": "zh"})
    assert reply["html"] == fragment(glassformer.cost(served.model, **COST), "zh")
    refused = [
        *(("cost", COST | more) for more in ({"gpu": "here"}, {"edit": "a.py"}, {"seq": 10**9})),
        *(("trace", body) for body in ({"off": ["decoder"]}, {"off": ["7.0"]}, {"added": [-1]})),
        *(("trace", body) for body in ({"model": "gpt2"}, {"chapter": "../a"}, {"text": " "})),
    ]
    for route, body in refused:
        assert served.send(f"/page/{route}", body)[0] == 400, body


def test_a_head_is_switched_off_in_one_pass_once_the_text_is_known(serving, tmp_path, monkeypatch):
    glassformer.save(bundle := make_bundle(encoder=False), tmp_path / "m")
    passes = Mock(wraps=experiment.required_values)
    monkeypatch.setattr(experiment, "required_values", passes)
    asked = [("a cat", []), ("a cat", ["0.1"]), ("a dog", ["0.1"]), ("a dog", ["0.0"])]
    with serving(tmp_path / "m") as served:
        replies = [served.send("/page/trace", {"text": x, "off": off})[1] for x, off in asked]
    assert passes.call_count == 1  # for the new text
    for (text, _), reply in zip(asked[1:], replies[1:], strict=True):
        ids = glassformer.explain(bundle, text, chapters=()).example.inputs.ids
        plain = next_probabilities(bundle, ids)
        tokens, before, _ = zip(*reply["intervention"]["shifts"][-1], strict=True)
        assert before == pytest.approx(plain[[*tokens]].tolist(), rel=2e-3)
