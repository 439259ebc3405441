"""Ablations and maps of the heads, against hooks written by hand on transformers' GPT-2."""

import copy
import json
import math
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from homework import EDITS
from safetensors.torch import save_file
from strategies import random_model
from twins import make_twin, save_twin

from glassformer import Ablation, evaluate, explain, generate, heads, load, save
from glassformer.cli.main import run
from glassformer.config.mechanisms import Experts, Latent, LinearAttention, RelativeBias
from glassformer.config.model import ModelConfig
from glassformer.edits.departures import departures
from glassformer.errors import UserError
from glassformer.explanation.example import Continued
from glassformer.explanation.interventions import sweep
from glassformer.model import KVCache
from glassformer.store.layout import named_tensors
from glassformer.store.snapshots import Snapshot

IDS, OTHER, BLOCK = [3, 4, 5, 6, 7, 8], [3, 4, 5, 9, 7, 10], "decoder.blocks.0"
SMALL = ModelConfig(vocab_size=19, d_model=8, n_layers=2, n_heads=2, d_ff=12, context=16)
MECHANISMS = {
    "grouped": SMALL.replace(n_heads=4, n_kv_heads=2, window=3, attention_gate=True, parallel=True),
    "hybrid": SMALL.replace(
        head_dim=6,
        linear_attention=LinearAttention(1, 4, d_key=3, d_value=5, softmax_layers=(1,)),
        latent=Latent(query_rank=7, rank=5, d_rotary=2, d_value=3),
        experts=Experts(4, 2, 6),
        logit_cap=2,
    ),
    "translator": SMALL.replace(
        n_encoder_layers=1, positions="none", relative_bias=RelativeBias(8, 16)
    ),
    "encoder": SMALL.replace(encoder_only=True, head_transform=True, norm_placement="post"),
}


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    torch.manual_seed(0)
    theirs = make_twin("gpt2").requires_grad_(False)
    return load(save_twin(theirs, tmp_path_factory.mktemp("gpt2")), "cpu"), theirs


def their_run(model, ids, changes=None):
    """The logits, and each layer's heads as (T, H, E). `changes` write into those, by layer."""
    seen, n_heads = [], model.config.n_head

    def hook(module, arguments):
        z = arguments[0][0].clone().unflatten(-1, (n_heads, -1))
        for index, value in (changes or {}).get(len(seen), ()):
            z[index] = value
        seen.append(z)
        return z.flatten(1)[None]

    with ExitStack() as hooks:
        for block in model.transformer.h:
            hooks.enter_context(block.attn.c_proj.register_forward_pre_hook(hook))
        return model(torch.tensor([ids])).logits[0], seen


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=2e-4)


def test_ablations_equal_the_same_hooks_on_their_model(gpt2):
    ours, theirs = gpt2
    before, own = their_run(theirs, IDS)
    _, other = their_run(theirs, OTHER)
    vector = torch.randn(own[0].shape[-1])
    ablations = [
        "0.1",
        Ablation("0.2", to="mean"),
        Ablation("1.0", other=OTHER, positions=[3, -1]),
        Ablation("decoder.blocks.1.attention.core", to=vector.numpy(), heads=[2, 3], positions=4),
    ]
    first = [(np.s_[:, 1], 0), (np.s_[:, 2], own[0][:, 2].mean(dim=0))]
    second = [(np.s_[[3, 5], 0], other[1][[3, 5], 0]), (np.s_[4, 2:], vector)]
    after, _ = their_run(theirs, IDS, {0: first, 1: second})

    trace = explain(ours, IDS, ablate=ablations)
    assert_close(trace.logits[0], after)
    assert trace.check.passed and not trace.departures and not departures(ours.model)
    assert trace.check.verdict_on(f"{BLOCK}.attention.core.replaced") == "passed"
    assert trace[f"{BLOCK}.attention.core"][0, 1].any()
    assert not trace[f"{BLOCK}.attention.core.replaced"][0, 1].any()
    for shift in trace.to_dict()["intervention"]["prediction"]:
        shares = [x[-1].softmax(dim=-1)[shift["id"]] for x in (before, after)]
        assert_close([shift["before"], shift["after"]], shares)
    # The other chapters run the changed model too.
    assert trace.lens.ids[-1, -1, 0] == trace.decoding.token == after[-1].argmax()
    assert trace.decoding.agrees and trace.backward.check.passed
    assert not trace.backward.gradients[f"{BLOCK}.attention.core"][0, 1].any()
    loss = torch.nn.functional.cross_entropy(after[:-1], torch.tensor(IDS[1:]))
    assert_close([trace.training.loss_before, trace.intervention.losses[1]], [loss, loss])

    edited = load(ours, edit=trace.as_edit()).model
    assert_close(edited(torch.tensor([IDS]))[0].detach(), after)
    again = explain(edited, IDS, chapters=["check"])
    assert again.check.passed and len(again.intervention.replaced) == 4


def test_the_maps_equal_the_same_hooks_on_their_model(gpt2, monkeypatch):
    ours, theirs = gpt2
    monkeypatch.setattr(sweep, "MAX_TOKENS", 10)  # so that a layer's heads take several passes
    before, _ = their_run(theirs, IDS)
    their_best, other = their_run(theirs, OTHER)
    best, rival = before[-1].argmax(), their_best[-1].argmax()
    assert best != rival
    found = heads(ours, IDS, other=OTHER, key=2, maps=["ablation", "patching", "attention"])
    for layer, head in np.ndindex(found["patching"].shape):
        off, _ = their_run(theirs, IDS, {layer: [(np.s_[:, head], 0)]})
        change = off[-1].log_softmax(dim=-1) - before[-1].log_softmax(dim=-1)
        assert_close(found["ablation"][layer, head], change[best])
        patched, _ = their_run(theirs, IDS, {layer: [(np.s_[:, head], other[layer][:, head])]})
        change = (patched - before)[-1]
        assert_close(found["patching"][layer, head], change[best] - change[rival])
    theirs.set_attn_implementation("eager")
    weights = torch.cat(theirs(torch.tensor([IDS]), output_attentions=True).attentions)
    assert_close(found["attention"], weights[..., -1, 2])
    layer, head = np.unravel_index(int(weights[..., -1, 2].argmax()), weights.shape[:2])
    assert found.ranking("attention")[0].head == f"{layer}.{head}"
    previous = sum(weights[..., at, at - 1] for at in range(1, len(IDS))) / (len(IDS) - 1)
    assert_close(heads(ours, IDS, maps="previous-token")["previous-token"], previous)


def test_a_head_that_was_built_for_induction_is_found():
    class Induction(torch.nn.Module):
        """Head 1 looks just after the earlier place of its token, and head 0 at that place."""

        def forward(self, q, k, v, mask):
            ids = read[-1]
            same = (ids[:, :, None] == ids[:, None]).tril(-1).float()
            return v, torch.stack([same, same.roll(1, dims=-1)], dim=1)

    model, read = random_model(SMALL), []
    model.decoder.blocks[1].attention.core = Induction()
    model.decoder.embedding.tokens.register_forward_pre_hook(lambda _, x: read.append(x[0]))
    scores = heads(model, IDS, maps="induction")["induction"]
    assert scores[1].tolist() == [0, 1] and scores[0].max() < 0.3


@pytest.mark.parametrize("name", MECHANISMS)
def test_the_quick_maps_equal_one_whole_pass_for_each_head(name):
    model = random_model(config := MECHANISMS[name])
    target = None if config.encoder_only else [11, 12]
    asked = {"other": OTHER, "mean": name in ("grouped", "translator")}  # which adds that map
    quick = heads(model, IDS, target, **asked)
    calls = []
    model.register_forward_hook(lambda *_: calls.append(0))  # now it is a changed model
    slow = heads(model, IDS, target, **asked)
    assert len(calls) > len(quick.ranking("patching"))
    for kind in quick.maps["patching"].values:
        for each in quick:
            np.testing.assert_allclose(quick[each, kind], slow[each, kind], atol=1e-5)
    assert len(quick.maps["patching"].values) == (3 if config.has_encoder else 1)


@pytest.mark.parametrize("name", MECHANISMS)
def test_a_head_switched_off_is_its_columns_of_the_output_matrix_at_zero(name):
    model = random_model(config := MECHANISMS[name])
    target, twin = [11, 12] if config.has_encoder else None, copy.deepcopy(model)
    paths = {f"{n}.1": f"{config.main_stack}.blocks.{n}.attention" for n in range(2)}
    if config.has_encoder:
        paths |= {"cross.0.1": f"{BLOCK}.cross", "encoder.0.1": "encoder.blocks.0.attention"}
    trace = explain(model, IDS, target, ablate=paths, chapters=["check", "decoding"])
    for path in paths.values():
        width = trace[f"{path}.core"].shape[-1]
        twin.get_submodule(path).out.weight.data[:, width : 2 * width] = 0
    source = torch.tensor([IDS]) if target else None
    assert_close(
        trace.logits, twin(torch.tensor([trace.example.inputs.ids]), source=source).detach()
    )
    assert trace.check.passed and (config.encoder_only or trace.decoding.agrees)


@pytest.mark.parametrize("name", MECHANISMS)
def test_every_step_can_be_patched_and_is_still_checked(name):
    """With every value taken from the other text, the model gives that text's logits."""
    model = random_model(config := MECHANISMS[name])
    target = [11, 12] if config.has_encoder else None
    other = explain(model, OTHER, target, chapters=[])
    names = [x.name for x in other.steps[:-1] if x.operation != "ids"]
    trace = explain(model, IDS, target, ablate=Ablation(*names, other=OTHER), chapters=["check"])
    assert trace.check.passed and len(trace.steps) == len(other.steps) + len(names)
    for step in names:
        assert_close(trace[f"{step}.replaced"], other[step])
    assert_close(trace.logits, other.logits)
    assert trace.routing().keys() == other.routing().keys()


def test_the_check_sees_a_replacement_that_goes_wrong(monkeypatch):
    monkeypatch.setattr(
        "glassformer.explanation.interventions.replacing._is_among", lambda x, _: x >= 0
    )
    check = explain(random_model(SMALL), IDS, ablate="1.0", chapters=["check"]).check
    assert check.failures == ["decoder.blocks.1.attention.core.replaced"]


@pytest.mark.parametrize(
    ("edit", "name"),
    [
        ("own core", f"{BLOCK}.attention.v_heads"),
        ("last block replaced", "1.1"),
        ("wider ffn", f"{BLOCK}.ffn"),
        ("hook in place", f"{BLOCK}.attention"),
    ],
)
def test_an_edited_model_is_ablated_and_marked_as_before(edit, name):
    model = random_model(SMALL)
    EDITS[edit](model)
    before, after = (explain(model, IDS, ablate=x, chapters=["check"]) for x in ([], name))
    assert after.check.failures == before.check.failures and after.check.chain_difference < 1e-4
    assert len(after.steps) == len(before.steps) + 1
    assert np.abs(after.logits - before.logits).max() > 1e-3


@torch.no_grad()
def test_an_edit_finds_its_positions_under_padding_and_a_cache():
    model = random_model(MECHANISMS["grouped"])
    rows = torch.randn(2, 8)
    ablations = [Ablation(BLOCK, to=rows, positions=[4, 1]), Ablation("1.3", positions=[2, 5])]
    expected = explain(model, IDS, ablate=ablations, chapters=[])
    assert_close(expected[f"{BLOCK}.ffn_residual.sum.replaced"][0, [4, 1]], rows)
    expected.as_edit()(model)
    ids, cache = torch.tensor([[0, 0, *IDS], [1, 2, *OTHER]]), KVCache(model.config)
    parts = [
        model(ids[:, a:b], real=ids[:, :b] > 0, cache=cache) for a, b in [(0, 5), (5, 6), (6, 8)]
    ]
    assert_close(torch.cat(parts, dim=1)[0, 2:], expected.logits[0])


def test_generate_and_evaluate_run_an_ablated_model(gpt2, tmp_path):
    ours, _ = gpt2
    twin, edit = copy.deepcopy(ours), Ablation("0.0", "0.1", "0.2", "0.3")
    twin.model.decoder.blocks[0].attention.out.weight.data.zero_()
    (file := tmp_path / "text.txt").write_text("Hello, world! It goes on and on.")

    def results(model, edit=None):
        written = generate(model, "Hello", max_tokens=6, temperature=0, edit=edit)
        return written.token_ids, round(evaluate(model, file, edit=edit).nats_per_byte, 3)

    assert results(ours, edit) == results(twin) != results(ours)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: "2.0", "layers run from 0 to 1"),
        (lambda: "0.2", "no head 2"),
        (lambda: 0.1, "by a string"),
        (lambda: "cross.0.1", "no cross attention"),
        (lambda: f"{BLOCK}.ffn.dwon", f"nearest steps are {BLOCK}.ffn.down"),
        (lambda: Ablation("0.1", positions=6), "no position 6"),
        (lambda: Ablation(BLOCK, heads=0), "has no heads"),
        (lambda: Ablation(BLOCK, other=[3, 4]), "text has 6.*other has 2"),
        (lambda: Ablation(BLOCK, other=[3, 19]), "no token 19"),
        (lambda: Ablation(BLOCK, to=np.ones((5, 8))), "B=1 × T=6 × D=8"),
        (lambda: Ablation(BLOCK, to=math.nan), "no NaN"),
        (lambda: Ablation(f"{BLOCK}.attention.core.weights", to="mean"), "set the scores"),
        (lambda: Ablation("0.1", to="mean")(random_model(SMALL)), "as_edit"),
    ],
)
def test_a_mistake_is_named(make, words):
    with pytest.raises(UserError, match=words):
        explain(SMALL, IDS, ablate=make(), chapters=[])


def test_what_a_map_cannot_measure_is_named():
    found = heads(MECHANISMS["hybrid"], "a b c", maps="previous_token")
    assert np.isnan(found["previous_token"][0]).all() and f"{BLOCK}.attention" in repr(found)
    for asked, words in [
        ({"maps": "patching"}, "needs --other"),
        ({"other": "a b c"}, "same tokens"),
        ({"key": "d"}, "a@0 b@1 c@2"),
        ({"key": "c", "query": "a"}, "no later one"),
        ({"target": "a", "versus": "a"}, "no token that differs"),
    ]:
        with pytest.raises(UserError, match=words):
            heads(SMALL, "a b c", **asked)


def test_a_text_is_continued_by_ids_and_keeps_its_words():
    lesson = explain("walkthrough", Continued(None, [15]), chapters=[]).example
    assert lesson.source.ids == [3, 7, 12, 5, 9] and lesson.inputs.ids == [2, 15]
    assert explain(SMALL, Continued("a b", [3]), chapters=[]).example.inputs.names == [*"aba"]


def test_the_commands(capsys):
    assert run(["explain", "--ids", "3,7,12", "--ablate", "cross.1.2", "--lang", "zh"]) == 0
    assert "Y[h = 2] ← 0" in (shown := capsys.readouterr().out) and "替换前后" in shown
    assert run(["heads", "walkthrough", "--text", "a <b>", "--key", "@1", "--json"]) == 0
    ranking = json.loads(capsys.readouterr().out)["maps"]["attention"]["ranking"]
    found = heads("walkthrough", "a <b>", key="<")
    assert [x["head"] for x in ranking] == [x.head for x in found.ranking("attention")]
    assert "a &lt;b&gt;" in found._repr_html_()
    assert run(["explain", "--mean"]) == 2


@pytest.fixture(scope="module")
def grown(gpt2, tmp_path_factory):
    """The trace of a folder with two snapshots, and that of its second snapshot alone."""
    tmp_path = tmp_path_factory.mktemp("snapshots")
    save(gpt2[0], tmp_path / "run")
    for step, scale in [(0, 0.3), (7, 0.7)]:
        (path := Snapshot.at(step, tmp_path / "run").path).parent.mkdir(exist_ok=True)
        save_file({k: scale * x.detach() for k, x in named_tensors(gpt2[0].model).items()}, path)
    trace = explain(tmp_path / "run", IDS, ablate="0.1", device="cpu", chapters=["growth"])
    alone = explain(Snapshot.at(7, tmp_path / "run").load(), IDS, ablate="0.1", chapters=[])
    return trace, alone


def test_each_snapshot_is_shown_as_its_own_trace_would(grown):
    trace, alone = grown
    growth = trace.growth
    assert growth.steps == [0, 7] == [x["step"] for x in trace.to_dict()["snapshots"]]
    assert_close(growth.attention["decoder"][1][1], alone.attention("decoder_weights")[1])
    assert_close(growth.guesses.probabilities[1], alone.guesses.probabilities)
    assert_close(growth.losses[1], alone.intervention.losses[1])
    assert abs(growth.losses[0] - growth.losses[1]) > 0.01


def test_the_slider_moves_through_the_snapshots_under_both_predictions(grown, show):
    trace, _ = grown
    page = show(trace.html(), "growth")
    for index, loss in enumerate(trace.growth.losses):
        page.locator("#snapshot").fill(str(index))
        assert f"loss {loss:.2f}" in page.inner_text(".timeline")
    best = trace.intervention.shifts[-1][0]
    assert trace.token_names[best.id] in page.inner_text(".shift p >> nth=0")
    page.click("#view-intervention")
    page.click("#replaced-0")
    assert "Y[h = 1] ← 0" in page.inner_text("#view")
