"""Experts, other kinds of cache, an encoder alone, and large shapes with mixed layers."""

import numpy as np
import pytest
import tokenizers
import torch
import torch.nn.functional as F
from rich.cells import cell_len
from strategies import random_model
from torch import nn

from glassformer.api.explain import explain
from glassformer.config.mechanisms import Experts, LinearAttention
from glassformer.config.model import ModelConfig
from glassformer.config.presets import PRESETS
from glassformer.errors import UserError
from glassformer.explanation.cutting import count_parameters, cut_down
from glassformer.explanation.story.narration import narrate
from glassformer.explanation.vocabulary import running_names
from glassformer.language import LANGUAGES
from glassformer.render.explain.terminal import show_layer, show_story
from glassformer.render.terminal import results
from glassformer.store.bundle import Bundle
from glassformer.text.tokenizer import Tokenizer

TEXT, FFN = "one two three two four five six seven", "decoder.blocks.0.ffn"
SMALL = ModelConfig(vocab_size=19, d_model=8, n_layers=1, n_heads=2, d_ff=12, context=16)
MIXTURE = SMALL.replace(experts=Experts(count=6, active=2, d_ff=10))
ENCODER = SMALL.replace(encoder_only=True, head_transform=True, context=8)


def test_the_routing_is_what_each_expert_was_really_given():
    model, loads = random_model(MIXTURE), [0] * 6
    trace = explain(model, TEXT, chapters=())
    for n, expert in enumerate(model.get_submodule(FFN).experts):
        expert.register_forward_pre_hook(lambda _, x, n=n: loads.__setitem__(n, len(x[0])))
    model(torch.tensor([trace.example.inputs.ids]))
    (record,) = trace.to_dict()["routing"]
    assert record["loads"] == loads
    best = torch.tensor(trace[f"{FFN}.router.logits"][0]).topk(2)
    assert record["chosen"] == best.indices.tolist()
    np.testing.assert_allclose(record["shares"], best.values.softmax(-1), atol=1e-6)
    assert (
        "1,440 parameters in all, and one token uses 480"
        in narrate(trace, "en").passages["experts"]
    )


def test_a_tie_that_rounding_decides_is_no_failure():
    model = random_model(MIXTURE)
    router = model.get_submodule(FFN).router.logits.weight.data
    router[:] = router[0] + 3e-8 * torch.randn_like(router)
    trace = explain(model, TEXT, chapters=["check", "lens"])
    exact = (torch.tensor(trace[f"{FFN}_residual.norm"]).double() @ router.double().T).topk(2)
    assert (np.sort(exact.indices) != np.sort(trace[f"{FFN}.router.choice"])).any()
    assert trace.check.passed and trace.lens


@pytest.mark.parametrize(("error", "agrees"), [(1e-6, True), (0.1, False)])
def test_a_cache_may_settle_a_tie_otherwise_but_no_more(error, agrees):
    model = random_model(MIXTURE)
    logits = model.get_submodule(FFN).router.logits
    logits.weight.data.zero_()
    rising = error * torch.arange(6)
    logits.register_forward_hook(lambda _, x, y: y + (rising if y.shape[1] == 1 else -rising))
    assert explain(model, TEXT, chapters=["decoding"]).decoding.agrees == agrees


@pytest.mark.parametrize(
    ("config", "changes", "idle"),
    [
        (SMALL, {"rope_theta": 500, "d_ff": 20}, []),
        (SMALL, {"rope_theta": 500, "positions": "learned"}, ["rope_theta"]),
        (MIXTURE, {"d_ff": 20, "qk_norm_over": "all"}, ["qk_norm_over", "d_ff"]),
    ],
)
def test_a_setting_that_changes_nothing_is_named(config, changes, idle):
    trace = explain(config, "a b", changes=changes, chapters=())
    assert [note.facts["name"] for note in trace.notes if note.key == "idle_setting"] == idle


def test_a_sentence_piece_shows_its_leading_space():
    pieces = [(piece, -1.0) for piece in ("<unk>", "▁", "a", "▁cat", "s")]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    tokenizer = Tokenizer(backend, 0, (0,))
    assert running_names(tokenizer, tokenizer.encode("a cats")) == ["␣", "a", "·cat", "s"]


def test_a_wrong_choice_fails_even_among_close_scores():
    model = random_model(MIXTURE)
    router = model.get_submodule(FFN).router
    router.logits.weight.data *= 0.01
    router.choice.register_forward_hook(lambda _, x, __: x[0].topk(3).indices[..., [0, 2]])
    assert explain(model, TEXT, chapters=["check"]).check.failures == [f"{FFN}.router.choice"]


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 6, bias=False)

    def forward(self, x):
        best = self.gate(x).topk(2)
        return best.indices, best.values.softmax(-1)


@pytest.mark.parametrize(
    ("edit", "failures", "shows_routing"),
    [
        (lambda ffn: setattr(ffn, "router", Router()), [], False),
        (
            lambda ffn: ffn.router.register_forward_hook(lambda _, x, y: (y[0] * 0, y[1])),
            [FFN],
            False,
        ),
        (
            lambda ffn: [setattr(x, "activation", nn.Tanh()) for x in ffn.experts],
            [f"{FFN}.experts"],
            True,
        ),
    ],
)
def test_a_changed_mixture_is_marked(edit, failures, shows_routing):
    model = random_model(MIXTURE)
    edit(model.get_submodule(FFN))
    trace = explain(model, TEXT, chapters=["backward"])
    assert (trace.check.failures, trace.check.passed) == (failures, not failures)
    assert not trace.backward.check.failures
    assert trace.parameters == sum(tensor.numel() for tensor in model.parameters())
    assert bool(trace.routing()) == shows_routing
    assert ("no routing to show" in " ".join(narrate(trace, "en").notes)) != shows_routing


def test_a_cache_is_told_as_what_it_holds(hybrid):
    told = narrate(hybrid, "en").passages["decoding"]
    # Six tokens of four-byte numbers. A latent is 5 + 2 wide; two heads' keys and values, 6 + 3.
    assert f"{6 * 7 * 4} bytes" in told and f"would take {6 * 2 * 9 * 4}." in told
    assert "(1 × 1 × 6 × 5)" in told and "(1 × 4 × 3 × 5)" in told
    # Four states of 3 × 5, and the last three inputs of the convolutions' 3 + 3 + 20 channels.
    assert f"{4 * (60 + 3 * 26)} bytes" in told and "their keys and values" not in told
    assert hybrid.check.passed and hybrid.decoding.layers == [1]


@pytest.mark.parametrize("language", LANGUAGES)
def test_the_terminal_tells_each_kind_of_step_within_80_columns(
    monkeypatch, hybrid, masked, language
):
    monkeypatch.setattr(results, "width", 80)
    for trace in hybrid, masked:
        with results.capture() as captured:
            show_story(trace, language, full=True)
        out = captured.get()
        titles = narrate(trace, language).steps
        for step in {(step.topic, step.variant): step for step in reversed(trace.steps)}.values():
            assert f"▸ {titles[step.name].title} " in out
        with results.capture() as captured:
            show_layer(trace, language, 0, head=3)
            show_layer(trace, language, 1, head=None)
        assert max(map(cell_len, (out + captured.get()).splitlines())) <= 80


@pytest.fixture(scope="module")
def encoder():
    special = ["[UNK]", "[CLS]", "[SEP]", "<mask>"]
    vocabulary = {word: n for n, word in enumerate([*special, "a", "b", "c", "d"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    backend.add_special_tokens(special)
    named = {"mask_token": "<mask>"}
    return Bundle(random_model(ENCODER), Tokenizer(backend, 1, (2,), named_tokens=named))


def test_an_encoder_answers_for_its_first_mask_and_learns_from_all(encoder):
    trace = explain(encoder, "a [MASK] b [MASK] c", "d a")
    assert trace.example.inputs.ids == [1, 4, 3, 5, 3, 6, 2]
    logits = encoder.model(torch.tensor([trace.example.inputs.ids]))[0].detach()
    record, best = trace.to_dict(), logits[2].softmax(-1).topk(5)
    assert [guess["id"] for guess in record["likeliest"]] == best.indices.tolist()
    np.testing.assert_allclose(trace.lens.probabilities[-1, 2], best.values, atol=1e-5)
    loss = F.cross_entropy(logits[[2, 4]], torch.tensor([7, 4]))
    assert trace.training.loss_before == pytest.approx(loss.item(), abs=1e-5)
    assert trace.check.passed and trace.decoding is None
    assert "has 2 masks" in " ".join(record["notes"])


def test_with_no_mask_an_encoder_reads_the_text_as_it_is(encoder):
    trace = explain(encoder, "a b c d a b c d")
    record = trace.to_dict()
    assert (trace.example.inputs.ids, record["likeliest_at"]) == ([1, 4, 5, 6, 7, 4, 5, 2], 6)
    assert trace.training is None
    assert all(x in " ".join(record["notes"]) for x in ("no [MASK]", "training step is left out"))


@pytest.mark.parametrize(
    ("text", "target", "message"),
    [
        ("a [MASK]", "b c", "text has 1, and the target has 2"),
        ("a b", "c", "text has 0"),
        ("a b c d a b c d [MASK]", None, "lies beyond"),
    ],
)
def test_masks_and_hidden_words_that_do_not_pair_up_are_refused(encoder, text, target, message):
    for model in encoder, ENCODER:
        with pytest.raises(UserError, match=message):
            explain(model, text, target)


def test_the_sample_of_an_encoder_has_a_mask_and_its_answer(masked):
    example = masked.example
    assert (example.inputs.names[example.place], example.labels.names[example.place]) == (
        "[MASK]",
        "Paris",
    )
    assert masked.training.loss_after < masked.training.loss_before


def test_a_cut_down_shape_keeps_each_kind_of_layer_and_all_its_experts():
    whole = PRESETS["llama-3.1-8b"].replace(
        experts=Experts(count=128, active=8, d_ff=2048, dense_layers=(0, 1, 2)),
        linear_attention=LinearAttention(16, 32, 128, 128, softmax_layers=tuple(range(5, 32, 6))),
    )
    cut = cut_down("It", whole, room=1_000_000_000)
    config = cut.config
    assert cut.layers == [0, 3, 5] and count_parameters(config) <= 250_000_000
    kinds = [(config.has_experts(i), config.has_linear_attention(i)) for i in range(3)]
    assert kinds == [(False, True), (True, True), (True, False)]
    assert (config.experts.count, config.n_heads, config.d_head) == (128, 32, 128)
    assert whole.d_model // config.d_model == 2048 // config.experts.d_ff > 1


def test_a_special_tokens_name_in_a_source_is_that_token():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1}, "?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.add_special_tokens(["<extra_id_0>"])
    bundle = Bundle(random_model(SMALL.replace(n_encoder_layers=1)), Tokenizer(backend, 0, (0,)))
    assert explain(bundle, "a <extra_id_0> a", "a").example.source.ids == [1, 2, 1]
