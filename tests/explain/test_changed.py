"""A changed model is explained with its own numbers, and the check marks it honestly."""

import inspect
import json
import random
import textwrap

import homework
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from homework import EDITS, put
from rich.cells import cell_len
from strategies import random_model
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from glassformer import load, save
from glassformer.api.explain import explain
from glassformer.config.model import ModelConfig
from glassformer.errors import UserError
from glassformer.explanation.story.narration import narrate
from glassformer.language import LANGUAGES
from glassformer.model import ExplicitAttention, Transformer, layers

TEXT, BLOCK = "one two three two four", "decoder.blocks.0"
SMALL = ModelConfig(vocab_size=19, d_model=8, n_layers=2, n_heads=2, d_ff=12, context=16)
LLAMA = SMALL.replace(
    norm="rmsnorm", activation="swiglu", positions="rotary", bias="none", n_kv_heads=1
)
GPT = SMALL.replace(norm="layernorm", activation="gelu", positions="learned", bias="all")
TRANSLATOR = GPT.replace(n_encoder_layers=1, norm_placement="post", positions="sinusoidal")


def explained(model, edit=None):
    return explain(
        model, TEXT, "a b" if model.config.has_encoder else None, edit=edit, device="cpu"
    )


def fresh(config):
    torch.manual_seed(0)
    return Transformer(config)


def all_text(trace):
    story = narrate(trace, "en")
    return " ".join([*story.notes, *story.passages.values(), *story.verdicts.values()])


def require_own_numbers(model, trace):
    example, given = trace.example, {}
    source = example.source and torch.tensor([example.source.ids])
    for name, module in model.named_modules():
        module.register_forward_pre_hook(
            lambda _, args, name=name: given.setdefault(name, []).append(args) and None
        )
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        logits = model.eval()(torch.tensor([example.inputs.ids]), source=source).detach()
    np.testing.assert_allclose(trace.logits, logits, atol=1e-4)
    if type(model) is Transformer and not model._forward_hooks:
        np.testing.assert_allclose(trace["head"], logits, atol=1e-4)
    np.testing.assert_allclose(
        trace.guesses.probabilities[:, 0], logits[0].softmax(-1).amax(-1), 1e-4
    )
    assert trace.parameters == sum(tensor.numel() for tensor in model.parameters())
    assert trace.flops == counter.get_total_flops()
    earlier = set()
    for step in trace.steps:
        assert earlier.issuperset(step.inputs.values()) and len(step.axes) == len(step.shape)
        earlier.add(step.name)
        reads_x = step.operation in ("linear", "activation") or step.origin == "replaced"
        calls = given.get(step.name, ())
        if reads_x and "X" in step.inputs and len(calls) == 1 and calls[0][0].ndim == 3:
            np.testing.assert_allclose(trace[step.inputs["X"]], calls[0][0].detach(), atol=1e-4)
    if trace.training:
        labels = torch.tensor(example.labels.ids)
        loss = F.cross_entropy(logits[0], labels)
        assert trace.training.loss_before == pytest.approx(loss.item(), abs=1e-4)


@pytest.mark.parametrize("name", EDITS)
def test_each_edit_shows_the_models_own_numbers(name):
    config = {"no rotary": LLAMA, "q norm": LLAMA, "own residual": TRANSLATOR}.get(name, GPT)
    model = random_model(config)
    EDITS[name](model)
    trace = explained(model)
    require_own_numbers(model, trace)
    textbook = {"own core", "own norm", "wider ffn", "own residual", "last block replaced"}
    textbook |= {"deleted block", "no blocks", "added block", "shared blocks"}
    assert trace.check.passed == (name in textbook or name.startswith("wrapped"))
    assert trace.check.differs == (not trace.check.passed and name not in ("experts", "lora"))
    for language in LANGUAGES:
        narrate(trace, language)
    json.dumps(trace.to_dict(), allow_nan=False)


@pytest.mark.parametrize("seed", range(8))
def test_random_edits_show_the_models_own_numbers(seed):
    dice = random.Random(seed)
    model = random_model(dice.choice([LLAMA, GPT, TRANSLATOR, LLAMA.replace(window=2)]), seed)
    # An edit that hides a module from the others comes after them.
    hiding = [name for name in EDITS if name.startswith("wrapped")]
    hiding += ["deleted block", "no blocks"]
    chosen = dice.sample(sorted(EDITS.keys() - {*hiding, "patched block"}), 3)
    for name in [*chosen, *dice.sample(hiding, dice.randrange(2))]:
        EDITS[name](model)
    trace = explained(model)
    require_own_numbers(model, trace)
    assert trace.html()


@pytest.mark.parametrize("name", ["zero core", "core hook"])
def test_a_core_that_returns_zeros_is_shown_and_differs(name):
    model = fresh(LLAMA)
    EDITS[name](model)
    trace, core = explained(model), f"{BLOCK}.attention.core"
    assert not trace[core].any() and not trace[f"{BLOCK}.attention.out"].any()
    assert trace.check.failures == [core]
    assert [step.name for step in trace.steps if step.name.startswith(core)] == [core]
    assert list(trace.step(core).inputs.values()) == [
        f"{BLOCK}.attention.{name}" for name in ("q_rotate", "k_rotate", "v_heads")
    ]
    assert trace.layers_with("decoder_weights") == trace.decoding.layers == [1]
    assert f"no attention weights to show for {BLOCK}.attention." in all_text(trace)
    assert "If you meant to compute something new" in all_text(trace)


def test_a_cores_own_weights_feed_the_attention_views():
    trace = explained(fresh(GPT), put("attention.core", lambda config: homework.ALiBi()))
    core, stock = f"{BLOCK}.attention.core", explained(fresh(GPT))
    scores = stock[f"{core}.masked"] - abs(np.arange(5)[:, None] - np.arange(5))
    expected = torch.tensor(scores).softmax(-1)
    np.testing.assert_allclose(trace.attention("decoder_weights")[:1], expected, atol=1e-6)
    assert trace.check.failures == [f"{core}.weights", core]
    assert trace.step(core).flops == stock.step(core).flops + stock.step(f"{core}.scores").flops
    assert trace.decoding.agrees and trace.decoding.layers == [0, 1]


def test_a_core_that_is_wrong_under_a_cache_is_told_so():
    trace = explained(fresh(GPT), put("attention.core", lambda c: homework.ALiBiWithoutCache()))
    assert not trace.decoding.agrees
    assert "With a KV cache" in all_text(trace) and "match a full pass" not in all_text(trace)


@pytest.mark.parametrize("config", [LLAMA, GPT])
@pytest.mark.parametrize(
    ("make", "finding"),
    [
        (homework.Norm, None),
        (lambda config: homework.Norm(config, uses_gain=False), "random"),
        (lambda config: nn.RMSNorm(8, config.norm_eps, elementwise_affine=False), "lacks"),
    ],
)
def test_a_norm_must_use_its_gain(config, make, finding):
    check = explained(fresh(config), put("/decoder.norm", make)).check
    assert check.findings.get("decoder.norm") == finding
    assert check.passed == (finding is None)
    assert check.failures == ([] if finding is None else ["decoder.norm"])


def test_a_patched_norm_that_forgets_its_gain_differs(monkeypatch):
    def forward(self, x):
        return x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()

    monkeypatch.setattr(layers.RMSNorm, "forward", forward)
    check = explain(LLAMA, TEXT, device="cpu").check
    assert check.failures[0] == f"{BLOCK}.attention_residual.norm"
    assert set(check.findings.values()) == {"random"}


@pytest.mark.parametrize(
    ("kind", "old", "new", "first"),
    [
        (layers.RMSNorm, " * gain_of(self)", "", "attention_residual.norm"),
        (ExplicitAttention, " * (scale or q.shape[-1] ** -0.5)", "", "attention.core.scores"),
        (ExplicitAttention, "self.scores(scores)", "2 * scores", "attention.core.weights"),
    ],
)
def test_edited_source_never_passes(monkeypatch, kind, old, new, first):
    source, found = textwrap.dedent(inspect.getsource(kind.forward)), {}
    assert old in source
    code = compile(source.replace(old, new), inspect.getfile(kind), "exec")
    exec(code, vars(inspect.getmodule(kind)), found)
    monkeypatch.setattr(kind, "forward", found["forward"])
    trace = explain(LLAMA, TEXT, device="cpu")
    assert trace.check.failures[0] == f"{BLOCK}.{first}"
    assert "edited source code" in all_text(trace)
    model = fresh(LLAMA)
    model.use_attention("explicit")
    require_own_numbers(model, trace)


@pytest.mark.parametrize(
    ("config", "path", "make", "agrees"),
    [
        (LLAMA, "ffn", lambda config: homework.SwiGLU(8, 12), True),
        (LLAMA.replace(activation="gelu"), "ffn.activation", lambda config: nn.ReLU(), False),
        (GPT.replace(bias="none"), "attention", homework.Attention, True),
        (LLAMA.replace(n_kv_heads=2), "attention", homework.Attention, False),  # it has no RoPE
        (GPT, "ffn_residual", homework.Residual, True),
        (GPT, "ffn_residual", lambda config: homework.Residual(config, 0.5), False),
    ],
)
def test_a_module_with_other_names_is_one_step_and_is_marked(config, path, make, agrees):
    model = fresh(config)
    put(path, make)(model)
    trace, path = explained(model), f"{BLOCK}.{path}"
    assert [name for name in trace if f"{name}.".startswith(f"{path}.")] == [path]
    own = sum(tensor.numel() for tensor in model.get_submodule(path).parameters())
    assert trace.step(path).parameters == own
    assert (trace.check.passed, trace.check.failures) == (agrees, [] if agrees else [path])


def test_an_edited_core_that_the_model_does_not_run_is_named(monkeypatch):
    model = fresh(GPT)
    monkeypatch.setattr(ExplicitAttention, "forward", homework.ZeroCore.forward)
    trace = explained(model)
    assert trace[f"{BLOCK}.attention.core"].any()
    assert "ExplicitAttention is edited, but this model does not run it" in all_text(trace)


def test_a_replaced_module_has_its_own_flops_and_saved_bytes():
    step = explained(fresh(LLAMA), put("ffn", lambda c: homework.SwiGLU(8, 20))).step(
        f"{BLOCK}.ffn"
    )
    assert step.flops == 3 * 2 * 5 * 8 * 20
    # Its input, the gate before and after SiLU, the other factor, and their product.
    assert step.saved_bytes == 4 * 5 * (8 + 4 * 20)


def test_added_modules_and_hooks_are_steps_that_the_next_ones_read():
    edits = ["q norm", "layer scale", "hook in place", "pre-hook", "root hook"]
    trace = explained(fresh(LLAMA), lambda model: [EDITS[name](model) for name in edits])
    readers = {
        "attention.hook": "attention_residual.sum",
        "attention.q_norm": "attention.q_rotate",
        "ffn.pre_hook": "ffn.up",
        "ffn_residual.dropout": "ffn_residual.sum",
    }
    for name, reader in readers.items():
        assert f"{BLOCK}.{name}" in trace.step(f"{BLOCK}.{reader}").inputs.values()
    assert set(trace.check.failures) == {"hook", *(f"{BLOCK}.{name}" for name in readers)}
    np.testing.assert_array_equal(trace["hook"], -trace["head"])
    assert trace.lens is None and trace.decoding.agrees
    assert trace.decoding.token == trace.guesses.ids[-1, 0] != trace["head"][0, -1].argmax()
    assert "logit lens is left out" in all_text(trace)


def test_a_layer_scale_of_ones_is_not_checked():
    edit = put("ffn_residual.dropout", lambda config: homework.Scale(8, 1.0))
    check = explained(fresh(GPT), edit).check
    assert (check.not_checked, check.differs) == ([f"{BLOCK}.ffn_residual.dropout"], False)


def test_a_subclass_of_the_model_stays_open():
    class Capped(Transformer):
        def forward(self, ids, **others):
            return super().forward(ids, **others).tanh() / 2

    model = Capped(GPT)
    trace = explained(model)
    assert list(trace) == [*list(explained(fresh(GPT)))[:-1], "output", "probabilities"]
    assert trace.check.failures == ["output"]
    require_own_numbers(model, trace)


def test_a_block_that_reorders_its_sublayers_breaks_the_chain():
    def reorder(model):
        block = homework.first(model)
        block.forward = lambda x, mask, *rest: block.attention_residual(
            block.ffn_residual(x, block.ffn), lambda y: block.attention(y, mask=mask)
        )

    trace = explained(random_model(GPT), reorder)
    assert trace.step(f"{BLOCK}.attention_residual.sum").inputs["X"] == f"{BLOCK}.ffn_residual.sum"
    assert trace.check.differs and not trace.check.failures


def test_what_a_change_freezes_is_not_trained():
    def edit(model):
        model.requires_grad_(False)
        put("/decoder.norm", homework.Norm)(model)

    training = explained(fresh(LLAMA), edit).training
    assert list(training.gradients) == ["decoder.norm.gamma"]
    assert training.update.after == pytest.approx(training.update.optimizer_after)


def test_a_changed_translator_is_shown_its_own_translation(reverser):
    def edit(model):
        model.register_forward_hook(lambda _, __, logits: logits.roll(1, dims=-1))

    trace = explain(reverser, "abcd", edit=edit)
    assert trace.example.labels.ids == trace.logits[0].argmax(-1).tolist()
    assert trace.example.target != explain(reverser, "abcd").example.target


def test_a_saved_change_is_explained_with_its_edit(reverser, tmp_path):
    save(changed := load(reverser, edit=EDITS["experts"]), tmp_path / "m")
    trace = explain(tmp_path / "m", "abcd", "dcba", edit=EDITS["experts"], device="cpu")
    require_own_numbers(changed.model, trace)


def test_the_users_model_is_left_as_it_was(reverser):
    before = {
        name: (module, len(module._forward_hooks))
        for name, module in reverser.model.named_modules()
    }
    trace = explain(reverser, "abcd", edit=put("cross.core", lambda config: homework.ZeroCore()))
    assert trace.to_dict()["alignment"] is None
    with pytest.raises(UserError, match="No layer"):
        trace.alignment()
    assert before == {
        name: (x, len(x._forward_hooks)) for name, x in reverser.model.named_modules()
    }


@pytest.mark.parametrize("language", LANGUAGES)
def test_experts_are_not_checked_and_nothing_says_passed(cli, monkeypatch, tmp_path, language):
    monkeypatch.setattr("glassformer.render.terminal.results.width", 80)
    edit = tmp_path / "experts.py"
    edit.write_text(
        "from homework import Experts\n"
        "def edit(model):\n"
        "    model.decoder.blocks[1].ffn = Experts(model.config.d_model)\n",
        encoding="utf-8",
    )
    arguments = "explain", "tiny-gpt", "--edit", edit, "--lang", language, "--text", "a b"
    result, record = cli(*arguments), json.loads(cli(*arguments, "--json").out)
    assert (result.status, result.err) == (0, "")
    assert max(map(cell_len, result.out.splitlines())) <= 80
    assert {"en": "? Not checked", "zh": "? 未验算"}[language] in result.out
    assert "✓" not in result.out and "passed" not in result.out
    assert record["check"]["not_checked"] == ["decoder.blocks.1.ffn"]
    assert not record["check"]["passed"] and not record["check"]["failures"]
    assert record["departures"][0]["detail"] == "Experts"


def test_an_edit_that_breaks_the_model_names_its_line():
    with pytest.raises(UserError, match=r"does not run.*homework\.py"):
        explained(fresh(GPT), put("ffn", lambda config: homework.SwiGLU(5, 12)))


def test_a_hook_on_a_weights_gradient_is_kept():
    model, seen = fresh(SMALL), []
    model.decoder.norm.weight.register_hook(seen.append)
    explain(model, TEXT, chapters=["training"])
    assert seen
