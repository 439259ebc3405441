"""The kernels of a bf16 step on a CPU, against PyTorch's own operations in fp64."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from strategies import configs, random_inputs, random_model
from torch import nn
from torch.testing import assert_close

from glassformer.config import model as settings
from glassformer.config.optimizer import OptimizerConfig
from glassformer.config.presets import PRESETS
from glassformer.config.workload import Workload
from glassformer.edits.departures import departures
from glassformer.faster.kernels import formulas
from glassformer.faster.kernels.layers import (
    KernelAttention,
    KernelDropout,
    KernelRMSNorm,
    KernelRotate,
    KernelSwiGLU,
)
from glassformer.faster.layers import FastRotaryAngles
from glassformer.model import layers
from glassformer.model.attention import ExplicitAttention
from glassformer.model.block import Residual
from glassformer.model.positions import RotaryAngles, Rotate
from glassformer.step.batch import IGNORE, Batch
from glassformer.step.learner import Learner
from glassformer.step.loss import score_in_place, score_logits
from glassformer.step.objective import CrossEntropy

STEP = Workload(precision="bf16", attention="explicit", optimizer="muon")
CONFIG = PRESETS["tiny-llama"].replace(vocab_size=30, d_model=16, d_ff=24, dropout=0)
WIDTHS = st.sampled_from([2, 6, 16, 22, 64, 150])  # with and without whole vectors and a rest

pytestmark = pytest.mark.skipif(not STEP.runs_kernels, reason="This system runs no kernels.")


def noise(*shape, spread=1.0):
    return (spread * torch.randn(shape)).bfloat16()


def distance(found, expected):
    return float((found.double() - expected).norm() / expected.norm().clamp(min=1e-9))


def assert_same(ours, theirs, *inputs, within=0.01):
    """In the result and in every gradient."""

    def run(function, dtype):
        torch.manual_seed(0)
        given = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        y = function(*given)
        return y.detach(), *torch.autograd.grad((y * noise(*y.shape)).sum(), given)

    for pair in zip(run(ours, torch.bfloat16), run(theirs, torch.float64), strict=True):
        assert distance(*pair) < within


@given(WIDTHS, st.sampled_from([(), (0,), (3, 5), (7, 61, 3)]))
def test_the_norm(width, rows):
    ours = KernelRMSNorm(width, eps=0.3).normed
    assert_same(
        ours, lambda x, gain: F.rms_norm(x, [width], gain, 0.3), noise(*rows, width), noise(width)
    )


@given(WIDTHS, st.integers(1, 3))
def test_the_rotation(width, n_rows):
    config, positions = CONFIG.replace(head_dim=width), torch.randint(99, (n_rows, 50))
    ours = partial(KernelRotate(), rotation=FastRotaryAngles(config)(positions, torch.bfloat16))
    theirs = partial(Rotate(), rotation=RotaryAngles(config)(positions))
    assert_same(ours, theirs, noise(n_rows, 50, 3, width))


@given(WIDTHS, st.sampled_from([1.0, 300.0]))
def test_the_gate(width, spread):
    network = KernelSwiGLU(1, 1, "swiglu")
    network.gate, network.up, network.down = nn.Identity(), nn.Tanh(), nn.Identity()
    assert_same(
        network, lambda x: F.silu(x) * x.tanh(), noise(200, width, spread=spread), within=0.02
    )


@given(WIDTHS, st.sampled_from([1, 2, 4]), st.sampled_from(["causal", "padding", "any", None]))
def test_attention(length, n_groups, mask):
    shapes = {"padding": (3, 1, 1, length), "any": (length, length)}
    mask = torch.rand(shapes[mask]) < 0.4 if mask in shapes else mask  # some queries see nothing
    q, k, v = noise(3, 4, length, 8), noise(3, n_groups, length, 8), noise(3, n_groups, length, 5)
    cores = (
        lambda *x, core=core: core()(*x, mask, 0.3)[0]
        for core in (KernelAttention, ExplicitAttention)
    )
    assert_same(*cores, q, k, v, within=0.02)


@given(WIDTHS, st.sampled_from([0.0, 0.1]), st.sampled_from([1.0, 100.0]))
def test_the_loss(width, smoothing, spread):
    logits, labels = noise(150, width, spread=spread), torch.randint(width, (150,))
    labels[::7] = IGNORE
    wide = logits.double().requires_grad_()
    expected = F.cross_entropy(wide, labels, reduction="sum", label_smoothing=smoothing)
    loss, error = score_in_place(logits, labels, smoothing)
    assert float(loss) == pytest.approx(expected.item(), rel=1e-5)
    assert_close(error.double(), torch.autograd.grad(expected, wide)[0], rtol=0.004, atol=1e-5)


@pytest.mark.parametrize("wild", [torch.nan, torch.inf])
def test_a_run_that_diverges_shows_it(wild):
    x = noise(1, 1, 20, 20)
    x[..., 19, 3] = wild
    assert not KernelRMSNorm(20)(x).isfinite().all()
    assert not KernelAttention()(x, x, torch.ones_like(x), "causal")[0].isfinite().all()
    assert not score_in_place(x[0, 0], torch.zeros(20).long(), 0.0)[0].isfinite()


def test_a_store_rounds_as_pytorch_does():
    master = torch.cat([torch.randn(999), 1 + torch.arange(8) / 256])  # half of these are ties
    formulas.descend(master, narrow := noise(1007), noise(1007), 1, 0)
    assert torch.equal(narrow, master.bfloat16())


def test_dropout_throws_fair_dice_and_its_gradient_follows():
    torch.manual_seed(0)
    x, dropout = (
        torch.ones(16, 100, 70, dtype=torch.bfloat16, requires_grad=True),
        KernelDropout(0.2),
    )
    y, again = dropout(x), dropout(x)
    assert y.unique().tolist() == [0, 1.25]
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    for other in (torch.ones_like(y), again, *(y.roll(1, axis) for axis in range(3))):
        both = ((y > 0) & (other > 0)).float().mean() / (other > 0).float().mean()
        assert float(both) == pytest.approx(0.8, abs=0.005)
    assert dropout.eval()(x) is x


@pytest.mark.parametrize("gain", [noise(7), noise(3, 8), noise(16)[::2], noise(1, 1, 1, 1, 8)])
def test_a_tensor_that_does_not_fit_is_refused(gain):
    with pytest.raises(ValueError, match="cannot read"):
        formulas.rms_norm(noise(2, 8), noise(2, 8), gain, 0.1)


def gradients(learner, batch):
    learner.objective.eval()  # or two kinds of dice would be thrown
    learner.loss(batch).backward()
    return torch.cat([p.grad.flatten() for p in learner.model.parameters() if p.grad is not None])


def assert_as_close_as_without_kernels(model, batch, workload=STEP):
    make = partial(Learner, tuning=OptimizerConfig())
    exact = gradients(make(copy.deepcopy(model).bfloat16().double(), Workload()), batch)
    ours, plain = (make(copy.deepcopy(model), workload, kernels=x) for x in (True, False))
    assert distance(gradients(ours, batch), exact) < 0.02 + 2 * distance(
        gradients(plain, batch), exact
    )
    return ours


@given(configs(), st.booleans(), st.booleans())
def test_a_whole_step(config, lean, packed):
    model, (ids, source) = random_model(config), random_inputs(config, batch=3)
    labels = ids.flip(1)
    if packed:
        labels[1:, 3:] = IGNORE
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(settings, "LEAN_FROM_WIDTH", 1 if lean else 999)
        learner = assert_as_close_as_without_kernels(model, Batch(ids, labels, source))
    assert learner.objective.runs_kernels and not departures(learner.model)


@pytest.mark.parametrize(("optimizer", "within"), [("muon", 0.02), ("adamw", 1e-4)])
def test_the_weights_move_as_without_kernels(optimizer, within):
    def moves(kernels):
        tuning = OptimizerConfig(rate=0.01, eps=0.1, weight_decay=0.5)
        learner = Learner(
            random_model(CONFIG), replace(STEP, optimizer=optimizer), tuning, kernels=kernels
        )
        slots = list(learner.optimizer.slots)
        before = [slot.master.clone() for slot in slots]
        for _ in range(3):
            for slot in slots:
                slot.parameter.grad = noise(*slot.master.shape)
            learner.optimizer.step(0.5)
        assert all(torch.equal(slot.parameter, slot.master.bfloat16()) for slot in slots)
        return [slot.master - start for slot, start in zip(slots, before, strict=True)]

    assert max(map(distance, moves(True), moves(False))) < within


def test_adamw_without_a_memory_follows_the_sign_of_a_shrinking_gradient():
    tuning = OptimizerConfig(rate=0.01, beta1=0, beta2=0, eps=1e-12, weight_decay=0)
    optimizer = Learner(random_model(CONFIG), replace(STEP, optimizer="adamw"), tuning).optimizer
    slot = optimizer.adamw[0]
    for spread in (1, 1e-4):
        before = slot.master.clone()
        slot.parameter.grad = gradient = noise(*before.shape, spread=spread)
        optimizer.step()
        assert_close(before - slot.master, 0.01 * gradient.sign().float(), atol=1e-5, rtol=0)


def negated(module, arguments, output):
    return -output


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        inner.activation = nn.Softplus()

    def forward(self, x):
        return self.inner(x)


class InPlace(Residual):
    def forward(self, x, sublayer):
        x = x.clone()
        x += sublayer(self.norm(x))
        return x


EDITS = {
    "a tap": lambda block: block.attention.core.weights.register_forward_hook(negated),
    "an activation": lambda block: block.ffn.activation.register_forward_hook(negated),
    "a module within a user's": lambda block: setattr(block, "ffn", Wrapper(block.ffn)),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("lean_from", [1, 999])
def test_no_kernel_stands_in_for_what_a_user_has_changed(edit, lean_from, monkeypatch):
    monkeypatch.setattr(settings, "LEAN_FROM_WIDTH", lean_from)
    model, (ids, _) = random_model(CONFIG), random_inputs(CONFIG)
    model.use_attention("explicit")
    EDITS[edit](model.decoder.blocks[0])
    plain = copy.deepcopy(model).bfloat16().double()
    F.cross_entropy(plain(ids).transpose(1, 2), ids, reduction="sum").backward()
    expected = torch.cat([p.grad.flatten() for p in plain.parameters()])
    learner = Learner(model, STEP, OptimizerConfig())
    assert distance(gradients(learner, Batch(ids, ids)), expected) < 0.04
    untouched = model.decoder.blocks[1]
    assert (type(untouched.attention.core), type(untouched.ffn)) == (KernelAttention, KernelSwiGLU)


@pytest.mark.parametrize("share", [1, 0.001])  # bf16's rounding would hide the second
def test_a_gradient_that_a_user_has_cut_stays_cut(monkeypatch, share):
    def silu(x, inplace=False):
        return x * x.sigmoid().lerp(x.sigmoid().detach(), share)

    monkeypatch.setattr(F, "silu", silu)
    learner = Learner(random_model(CONFIG), STEP, OptimizerConfig())
    assert type(learner.model.decoder.blocks[0].ffn) is layers.FeedForward


def test_a_users_block_may_add_to_its_norms_input_in_place():
    model, (ids, _) = random_model(CONFIG), random_inputs(CONFIG)
    expected = gradients(Learner(copy.deepcopy(model), STEP, OptimizerConfig()), Batch(ids, ids))
    model.decoder.blocks[0].ffn_residual.__class__ = InPlace
    found = gradients(Learner(model, STEP, OptimizerConfig()), Batch(ids, ids))
    assert distance(found, expected.double()) < 0.04


def test_an_edited_loss_is_the_one_that_runs(monkeypatch):
    def score(logits, labels, smoothing):
        seen.append(logits.dtype)
        loss, error = score_logits(logits, labels, smoothing)
        return loss, 1.001 * error

    seen, (ids, _) = [], random_inputs(CONFIG)
    monkeypatch.setattr(CrossEntropy, "score", staticmethod(score))
    Learner(random_model(CONFIG), STEP, OptimizerConfig()).step([Batch(ids, ids)])
    assert torch.bfloat16 in seen
