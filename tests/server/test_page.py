"""The live page: what its script is told, and the page itself in a real Chromium."""

import pytest
import torch
from decode.conftest import make_bundle
from explain.conftest import playwright, tab  # noqa: F401
from explain.test_page import HOSTILE, click, point_at

import glassformer
from glassformer.render.cost.page import fragment

COST = {"batch": 8, "seq": 64, "precision": "bf16", "gpu": "H100"}
CURRENT = "body:not([aria-busy=true]):not(:has([role=status], [aria-busy=true]))"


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


def test_a_reader_types_adds_a_token_switches_a_head_off_and_reloads(served, tab):  # noqa: F811
    page, trouble, bundle = tab, [], served.model
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error.stack))

    def settled(expression):
        page.wait_for_selector(CURRENT)
        return page.evaluate(expression)

    def run(text):
        page.fill("#live-text", text)
        page.press("#live-text", "Enter")

    page.goto(served.server.url)
    held = []
    page.route("**/page/trace", lambda route: held.append(route), times=1)
    with page.expect_request("**/page/trace"):
        run("An answer that comes late")
    assert page.get_attribute("body", "aria-busy") == "true"
    run(HOSTILE)
    assert settled("data.text") == page.inner_text("#intro bdi") == HOSTILE
    held[0].continue_()

    ids = bundle.tokenizer.encode_prompt(HOSTILE)
    ids.append(next_probabilities(bundle, ids).topk(2).indices[1].item())
    click(page, "#live-add-1")
    assert_guesses(settled("data.guesses"), next_probabilities(bundle, ids))
    click(page, "#live-heads")
    point_at(page, "layer 0", "1", figure=1)
    assert_guesses(settled("data.guesses"), next_probabilities(bundle, ids, off=1))

    assert "check" in settled("data.left_out")
    click(page, "#view-check")
    page.reload()
    assert settled("data.check.verdict") == "passed" and page.is_visible("#view h2.good")
    assert page.input_value("#live-text") == HOSTILE
    assert_guesses(settled("data.guesses"), next_probabilities(bundle, ids, off=1))
    click(page, "[id='live-on-0.1']")
    assert_guesses(settled("data.guesses"), next_probabilities(bundle, ids))

    click(page, "#view-cost")
    page.select_option("#cost-gpu", "RTX-3060")
    settled("0")
    assert page.is_visible(".verdict.good")
    for slider in ("#cost-batch", "#cost-seq"):
        page.press(slider, "End")
    settled("0")
    assert "RTX-3060" in page.inner_text(".verdict.bad")
    assert not trouble
