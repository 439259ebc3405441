"""The backward formulas are autograd's, and the check names whatever makes the two differ."""

import json
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from homework import EDITS, Norm, Scale, first, put
from hypothesis import example, given, settings
from strategies import configs, random_inputs, random_model
from torch import nn
from torch.utils.checkpoint import checkpoint

from glassformer.api.explain import explain
from glassformer.config.mechanisms import Experts
from glassformer.config.model import ModelConfig
from glassformer.edits import formulas
from glassformer.errors import UserError
from glassformer.explanation.checks.chain_rule import ChainRule
from glassformer.explanation.story.narration import narrate
from glassformer.graph import attention, layers
from glassformer.graph.code import gradient_variable
from glassformer.graph.experts import ChosenExperts
from glassformer.graph.node import INPUT, Node
from glassformer.graph.positions import Waves
from glassformer.graph.wiring import forward_pass
from glassformer.model import Transformer

TEXT, BLOCK = "one two three two four", "decoder.blocks.0"
SMALL = ModelConfig(vocab_size=19, d_model=8, n_layers=1, n_heads=2, d_ff=12, context=16)
GPT = SMALL.replace(norm="layernorm", activation="relu", positions="learned", bias="all")
MIXTURE = {"count": 6, "active": 2, "d_ff": 5}
# Between them, these have every kind of node.
EVERY_KIND = [
    GPT.replace(n_encoder_layers=1, positions="sinusoidal", scale_embeddings=True, sinks=True),
    GPT.replace(encoder_only=True, activation="gelu", segments=2, scale_output=True),
    SMALL.replace(n_kv_heads=1, activation="geglu_tanh", attention_gate=True, score_cap=1.5),
    SMALL.replace(
        n_layers=2,
        linear_attention={"key_heads": 1, "value_heads": 2, "d_key": 3, "d_value": 4}
        | {"softmax_layers": (1,)},
        latent={"query_rank": None, "rank": 5, "d_rotary": 2, "d_value": 3},
        experts=MIXTURE | {"scoring": "sigmoid", "scale": 2.5},
    ),
    SMALL.replace(
        relative_bias={"buckets": 4, "max_distance": 6},
        gate_clamp={"limit": 0.5, "sharpness": 1.7},
        experts=MIXTURE,
    ),
]


def explained(model, edit=None, **options):
    target = "a b" if model.config.has_encoder else None
    return explain(model, TEXT, target, edit=edit, device="cpu", chapters=["backward"], **options)


def forward_lines(node, values, weights, length):
    """With autograd on, which the check's own way of running them turns off."""
    inputs = [values[name] for name in node.inputs.values()]
    if isinstance(node, ChosenExperts):

        def expert(n, x):
            own = {key: weights[each.name.format(n)] for key, each in node.weights.items()}
            inner = {INPUT: x}
            for each in node.network:
                inner[each.name] = forward_lines(each, inner, own, length)
            return inner[each.name]

        return node.compute(torch, *inputs, [partial(expert, n) for n in range(6)])
    t = torch.arange(length, dtype=torch.double if isinstance(node, Waves) else None)[None]
    own = [weights[each.name] for each in node.weights.values()]
    return node.compute(torch, *inputs, *own, *[t] * node.reads_positions)


def hold_each_node_to_autograd(config):
    model, nodes = random_model(config), forward_pass(config)
    weights = {name: x.double().requires_grad_() for name, x in model.state_dict().items()}
    ids, source = random_inputs(config, batch=1, length=14)
    labels, values = ids.roll(1).masked_fill(torch.arange(14) % 3 == 0, -100), {}
    for node in nodes:
        stack_ids = source if node.stack == "encoder" and config.has_encoder else ids
        if node.operation == "ids":
            values[node.name] = stack_ids
            continue
        length, found = stack_ids.shape[1], {}
        result = forward_lines(node, values, weights, length)
        values[node.name] = result.detach().requires_grad_(result.is_floating_point())
        if not result.requires_grad:
            continue
        pull = torch.randn_like(result)
        total = (result.nan_to_num(neginf=0) * pull).sum()
        if node.topic == "probabilities":
            total = F.nll_loss(result[0].log(), labels[0])
        names = [x.name.format(n) for x in node.weights.values() for n in range(6)]
        leaves = {name: weights[name] for name in names}
        leaves |= {x: values[x] for x in node.inputs.values() if values[x].requires_grad}
        expected = torch.autograd.grad(total, [*leaves.values()], materialize_grads=True)

        def keep(name, rows, gradient, found=found):
            found.setdefault(name, torch.full_like(weights[name], torch.nan))[rows] = gradient

        with torch.no_grad():
            rule = ChainRule(weights, keep, length, labels)
            found |= rule.through([node], values, {node.name: pull})
        assert found.keys() == leaves.keys(), node
        for name, gradient in zip(leaves, expected, strict=True):
            assert found[name].shape == gradient.shape, (node, name)
            assert (found[name] - gradient).abs().max() < 1e-11 * (1 + gradient.abs().max()), node


def with_every_kind(test):
    for config in EVERY_KIND:
        test = example(config)(test)
    return test


@given(configs(encoder_only=True))
@with_every_kind
@settings(max_examples=12)
def test_the_backward_lines_of_each_node_are_autograd_in_64_bits(config):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(formulas, "_VALUES_AT_ONCE", 150)  # so that matrices go in slices
        hold_each_node_to_autograd(config)


def test_every_kind_of_node_is_among_those_and_has_a_formula_for_all_it_reads():
    def kinds(kind):
        return {kind}.union(*map(kinds, kind.__subclasses__()))

    nodes = [node for config in EVERY_KIND for node in forward_pass(config)]
    nodes += [each for node in nodes for each in getattr(node, "network", ())]
    tried = {base for node in nodes for base in type(node).__mro__}
    own = {kind for kind in kinds(Node) if {"lines", "backward_lines"} & vars(kind).keys()}
    assert {kind.__name__ for kind in own - tried} <= {"Replace"}
    for node in nodes:
        if node.operation not in ("ids", "waves", "choose"):
            symbols = {*node.inputs, *(node.weights if node.operation != "experts" else ())}
            for symbol in symbols - {"ids", "e"}:
                assert f"d{symbol}" in node.backward_formula.replace("d(", "d"), node
            assert "grad" not in node.backward_code


@pytest.mark.parametrize("config", [GPT.replace(tie_embeddings=True), EVERY_KIND[-1]])
def test_a_steps_gradient_is_that_of_the_cross_entropy(config):
    model, seen = random_model(config), {}
    trace = explained(model)
    for name, module in model.named_modules():
        if name in trace.backward.steps and trace.step(name).operation in ("linear", "add", "norm"):
            module.register_forward_hook(lambda _, __, y, name=name: seen.update({name: y}))
    labels = torch.tensor(trace.example.labels.ids)
    loss = F.cross_entropy(model(torch.tensor([trace.example.inputs.ids]))[0], labels)
    expected = torch.autograd.grad(loss, [*seen.values()])
    for name, gradient in zip(seen, expected, strict=True):
        np.testing.assert_allclose(trace.gradient(name), gradient, atol=1e-6)
    stream = trace.backward.steps[f"{BLOCK}.attention_residual.sum"]
    assert stream.readers == (f"{BLOCK}.ffn_residual.norm", f"{BLOCK}.ffn_residual.sum")
    shares = [trace.backward.steps[reader].shares[stream.name] for reader in stream.readers]
    np.testing.assert_allclose(sum(shares), trace.gradient(stream.name), atol=1e-7)
    with pytest.raises(UserError, match="has no gradient"):
        trace.gradient("decoder.embedding.ids")


@pytest.mark.parametrize(("config", "of"), [*zip(EVERY_KIND, "WXWXX", strict=True)])
def test_a_formula_that_is_wrong_by_a_hundredth_fails_at_every_step(monkeypatch, config, of):
    def wrong(node):
        symbols = [x for x in (node.weights if of == "W" else node.inputs) if x not in ("ids", "e")]
        names = [gradient_variable(x) for x in symbols if "." not in x]
        return node.filled([*node.backward_lines, *(f"{x} = 1.01 * {x}" for x in names)])

    monkeypatch.setattr(Node, "backward_code", property(wrong))
    model = random_model(config)
    text, target = ("a [MASK] b", "c") if config.encoder_only else (TEXT, "a b")
    trace = explain(model, text, target, device="cpu", chapters=["backward"])
    steps = trace.backward.steps.values()
    assert trace.check.passed and trace.differs
    assert trace.backward.check.failures == [
        step.name for step in steps if (step.weights if of == "W" else step.shares)
    ]


def test_a_wrong_formula_is_named_and_ends_the_command_with_status_1(monkeypatch, cli):
    monkeypatch.setattr(attention.Weights, "backward_lines", ["dR = A * (1 - A) * dA"])
    arguments = "explain", "tiny-gpt", "--set", "n_layers=1", "--text", "a b c"
    told, result = cli(*arguments), cli(*arguments, "--json")
    check, name = json.loads(result.out)["check"], f"{BLOCK}.attention.core.weights"
    assert (told.status, result.status) == (1, 1)
    assert check["passed"] and not check["failures"]  # these are still the forward pass's
    assert (check["backward"]["passed"], check["backward"]["failures"]) == (False, [name])
    assert f"\n{name}\n" in told.out and "✗ The backward pass differs" in told.out


def test_a_table_that_forgets_a_repeated_token_fails_even_when_it_is_tied(monkeypatch):
    lines = ["dW = torch.zeros_like(W)", "dW[ids] = dX"]
    monkeypatch.setattr(layers.Lookup, "backward_lines", lines)
    model = random_model(GPT.replace(tie_embeddings=True))
    trace = explain(model, "a b a b", device="cpu", chapters=["backward"])
    assert trace.backward.check.failures == ["head", "decoder.embedding.tokens"]


class NormByHand(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain, mistake):
        scale = (x.square().mean(-1, keepdim=True) + SMALL.norm_eps).rsqrt()
        ctx.save_for_backward(x * scale, scale, gain)
        ctx.mistake = mistake
        return x * scale * gain

    @staticmethod
    def backward(ctx, dy):
        unit, scale, gain = ctx.saved_tensors
        g = dy if ctx.mistake == "no gain" else dy * gain
        along = 0 if ctx.mistake == "no mean" else (g * unit).mean(-1, keepdim=True)
        d_gain = (dy if ctx.mistake == "gain's own" else dy * unit).sum((0, 1))
        return (g - unit * along) * (torch.nan if ctx.mistake == "NaN" else scale), d_gain, None


class OwnNorm(nn.Module):
    def __init__(self, mistake):
        super().__init__()
        self.gain, self.mistake = nn.Parameter(torch.ones(8)), mistake

    def forward(self, x):
        y = NormByHand.apply(x, self.gain, self.mistake)
        return y.detach() if self.mistake == "detached" else y


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (None, None),
        ("no mean", "backward method of NormByHand"),
        ("gain's own", f"hands to {BLOCK}.ffn_residual.norm.gain is not"),
        ("no gain", "With random gains"),
        ("NaN", "is not the formula's"),
        ("detached", "cut off from autograd"),
    ],
)
def test_a_module_that_is_right_forward_and_wrong_backward_is_named(mistake, words):
    trace = explained(Transformer(SMALL), put("ffn_residual.norm", lambda _: OwnNorm(mistake)))
    name, check = f"{BLOCK}.ffn_residual.norm", trace.backward.check
    assert trace.check.passed
    assert (check.passed, check.failures) == (not mistake, [name] if mistake else [])
    assert not mistake or words in narrate(trace, "en").passages[f"backward verdict {name}"]
    json.dumps(trace.to_dict(), allow_nan=False)


class Reversed(nn.Module):
    def forward(self, x):
        return 2 * x.detach() - x


def halve(module, arguments, y):
    if y.requires_grad:
        y.register_hook(lambda gradient: gradient / 2)


@pytest.mark.parametrize(
    ("edit", "name"),
    [
        (put("ffn_residual.dropout", lambda _: Reversed()), "ffn_residual.dropout"),
        (lambda m: first(m).ffn.register_forward_hook(lambda _, __, y: y.detach()), "ffn"),
        (lambda m: first(m).ffn.up.register_forward_hook(halve), "ffn.up"),
        (lambda m: first(m).ffn.register_full_backward_hook(lambda _, x, y: (-x[0],)), "ffn"),
        (
            lambda m: first(m).attention.k.register_full_backward_hook(lambda _, x, y: (-x[0],)),
            "attention.k",
        ),
    ],
)
def test_what_changes_only_the_gradient_is_named(edit, name):
    trace = explained(random_model(GPT), edit)
    assert (trace.check.passed, trace.backward.check.failures) == (True, [f"{BLOCK}.{name}"])


def freeze_all_but_the_ffn(model):
    model.requires_grad_(False)
    put("ffn_residual.norm", Norm)(model)
    first(model).ffn.down.requires_grad_()


def recompute(reentrant):
    def edit(model):
        ffn = first(model).ffn
        ffn.forward = lambda x: checkpoint(type(ffn).forward, ffn, x, use_reentrant=reentrant)

    return edit


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    ("edit", "not_checked"),
    [
        (freeze_all_but_the_ffn, []),
        (put("ffn.activation", lambda _: nn.ReLU(inplace=True)), []),
        (put("ffn_residual.norm", lambda _: nn.Identity()), ["ffn_residual.norm"]),
        (put("ffn_residual.dropout", lambda _: Scale(8, 1.0)), ["ffn_residual.dropout"]),
        (lambda m: first(m).attention.core.register_full_backward_hook(lambda *_: None), []),
        (recompute(False), []),
        (recompute(True), ["ffn_residual.sum"]),
    ],
)
def test_a_change_with_the_right_gradients_raises_no_alarm(edit, not_checked):
    check = explained(random_model(GPT.replace(tie_embeddings=True)), edit).backward.check
    assert (check.failures, check.not_checked) == ([], [f"{BLOCK}.{x}" for x in not_checked])


def test_a_step_of_the_users_shows_its_gradient_and_has_no_formula():
    model = random_model(GPT)
    trace, name = explained(model, EDITS["hook in place"]), f"{BLOCK}.attention.hook"
    assert (trace.backward.check.not_checked, trace.backward.steps[name].rules) == ([name], ())
    np.testing.assert_allclose(trace.gradient(f"{BLOCK}.attention.out"), 3 * trace.gradient(name))
    assert "no backward formula" in narrate(trace, "en").passages[f"backward verdict {name}"]


def test_no_gradient_goes_through_a_head_that_is_switched_off():
    trace = explained(random_model(GPT), ablate=["0.1"])
    gradient = trace.gradient(f"{BLOCK}.attention.v_heads")[0]
    assert trace.backward.check.passed and gradient[0].any() and not gradient[1].any()


def test_the_training_step_adds_a_mixtures_balancing_loss_and_the_steps_do_not():
    def explained_with(weight):
        config = SMALL.replace(experts=Experts(**MIXTURE, balancing_weight=weight))
        return explain(random_model(config), TEXT, chapters=["backward", "training"])

    plain, balanced, router = *map(explained_with, (0, 1.0)), f"{BLOCK}.ffn.router.logits"
    assert balanced.backward.check.passed
    np.testing.assert_array_equal(plain.gradient(router), balanced.gradient(router))
    norms = [trace.training.gradients[f"{router}.weight"] for trace in (plain, balanced)]
    assert norms[0] == pytest.approx(balanced.backward.steps[router].weights["W_router"].norm)
    assert norms[1] != pytest.approx(norms[0], rel=0.1)
