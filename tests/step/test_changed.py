"""A step on a changed model, against plain autograd on that model."""

import pytest
import torch
import torch.nn.functional as F
from strategies import random_inputs, random_model
from torch import nn
from torch.testing import assert_close

from glassformer.config.optimizer import OptimizerConfig
from glassformer.config.presets import PRESETS
from glassformer.config.workload import Workload
from glassformer.model import RMSNorm, Transformer
from glassformer.model.roles import roles
from glassformer.step.batch import IGNORE, Batch
from glassformer.step.learner import Learner
from glassformer.step.objective import Objective
from glassformer.store.adapted import without_adapters

CONFIG = PRESETS["tiny-llama"].replace(vocab_size=30, d_model=16, d_ff=24, dropout=0)


class Capped(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class Uniform(nn.Module):
    def forward(self, q, k, v, mask):
        return v.cumsum(-2).repeat_interleave(2, dim=1) + 0.1 * q, None


def first(model):
    return model.decoder.blocks[0]


def doubled(module, arguments, output):
    return 2 * output


EDITS = {
    "another head": lambda m: setattr(m, "head", Capped(16, 30)),
    "a head without a weight": lambda m: setattr(m, "head", nn.Sequential(m.head, nn.Tanh())),
    "a hooked head": lambda m: m.head.register_forward_hook(doubled),
    "a hooked model": lambda m: m.register_forward_hook(doubled),
    "a patched model": lambda m: setattr(m, "forward", lambda ids, f=m.forward: f(ids).sin()),
    "another core": lambda m: setattr(first(m).attention, "core", Uniform()),
    "a hooked core": lambda m: first(m).attention.core.register_forward_hook(
        lambda module, arguments, output: (-output[0], None)
    ),
    "another norm": lambda m: setattr(m.decoder, "norm", nn.LayerNorm(16)),
    "another activation": lambda m: setattr(first(m).ffn, "activation", nn.Softplus()),
    "a deleted block": lambda m: m.decoder.blocks.pop(1),
    "a frozen block": lambda m: first(m).requires_grad_(False),
}


def edited(edit):
    model = random_model(CONFIG)
    torch.manual_seed(0)
    edit(model)
    return model.double()


@pytest.fixture
def batch():
    ids, _ = random_inputs(CONFIG, batch=3)
    return Batch(ids, ids.roll(1, dims=1).masked_fill(ids % 4 == 0, IGNORE))


def assert_steps_as_autograd_does(ours, plain, batch, **workload):
    tuning = OptimizerConfig(rate=0.5, label_smoothing=0.1)
    found = Learner(ours, Workload(optimizer="sgd", **workload), tuning).step(batch.split(2))
    logits = plain.train()(batch.ids).flatten(0, 1)
    loss = F.cross_entropy(logits, batch.labels.flatten(), label_smoothing=0.1)
    loss.backward()
    torch.optim.SGD(plain.parameters(), lr=0.5).step()
    assert_close(found, loss.float())
    assert_close(ours.state_dict(), plain.state_dict(), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("name", EDITS)
@pytest.mark.parametrize("workload", [{}, {"attention": "explicit", "recompute": True}])
def test_a_step_follows_the_edited_models_own_gradient(name, workload, batch):
    assert_steps_as_autograd_does(edited(EDITS[name]), edited(EDITS[name]), batch, **workload)


@pytest.mark.parametrize("kind", [RMSNorm, Transformer])
def test_a_step_follows_a_patched_class(kind, batch, monkeypatch):
    stock = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x, **more: stock(self, x, **more).tanh())
    assert_steps_as_autograd_does(edited(id), edited(id), batch)


def test_roles_follow_modules_and_not_names_or_ranks():
    model = Transformer(CONFIG.replace(tie_embeddings=True))
    block = first(model)
    block.ffn.down = nn.Sequential(block.ffn.down)
    block.extra = nn.ModuleDict({"embedding": nn.Embedding(4, 4), "out": nn.Linear(4, 4)})
    block.extra["router"], block.extra.bias = nn.Linear(16, 4), nn.Parameter(torch.ones(4, 4))
    expected = {
        model.head.weight: "embedding",
        block.attention.q.weight: "reads",
        block.ffn.down[0].weight: "writes",
        block.ffn_residual.norm.weight: "gain",
        block.extra["router"].weight: "own_linear",
        block.extra["router"].bias: "bias",
        block.extra["embedding"].weight: "own",
        block.extra["out"].weight: "own",
        block.extra.bias: "own",
    }
    assert [roles(model)[parameter] for parameter in expected] == list(expected.values())


def test_a_users_table_gets_adamw_without_decay_and_an_idle_layer_stays(batch):
    model = random_model(CONFIG)
    block = first(model)
    block.table, block.idle = nn.Parameter(torch.full((2, 16), 3.0)), nn.Linear(16, 16)
    block.register_forward_hook(lambda module, arguments, x: x + module.table[0])
    idle, tuning = block.idle.weight.clone(), OptimizerConfig(rate=0.01, weight_decay=5)
    Learner(model, Workload(optimizer="muon"), tuning).step([batch])
    assert_close((block.table - 3).abs(), torch.tensor([[0.01], [0]]).expand(2, 16))  # Adam's first
    assert torch.equal(block.idle.weight, idle)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("kept", [slice(10), slice(0, 20, 2)])
def test_a_pruned_matrix_learns_as_a_copy_of_it_does(precision, kept, batch):
    def trained(take):
        model = random_model(CONFIG)
        ffn = first(model).ffn
        for layer in (ffn.gate, ffn.up):
            layer.weight = nn.Parameter(take(layer.weight.detach()[kept]))
        ffn.down.weight = nn.Parameter(take(ffn.down.weight.detach()[:, kept]))
        Learner(model, Workload(precision=precision), OptimizerConfig(rate=0.1)).step([batch])
        return list(ffn.parameters())

    assert_close(trained(lambda x: x), trained(torch.clone))


def test_lora_keeps_what_changed_layers_do_and_trains_what_is_new(batch):
    def edit(model):
        attention, ffn = first(model).attention, first(model).ffn
        attention.q.register_forward_hook(doubled)
        attention.k.__class__ = Capped
        attention.v.requires_grad_(False)
        ffn.gate.weight = ffn.up.weight
        ffn.lora_a = nn.Parameter(torch.ones(16))  # a user's own, whatever it is called
        ffn.register_forward_hook(lambda module, arguments, x: x * module.lora_a)

    model, plain = edited(edit), edited(edit)
    gain = first(model).ffn.lora_a
    learner = Learner(model, Workload(lora_rank=2), OptimizerConfig(rate=0.05), new=[gain])
    assert_close(model(batch.ids), plain(batch.ids))
    learner.step([batch])
    skipped = [path.rpartition(".")[2] for path in learner.adapted.left_alone]
    assert skipped == ["q", "k", "v", "gate", "up"]
    assert (gain != 1).all()
    plain.load_state_dict(without_adapters(model).state_dict())
    assert_close(model(batch.ids), plain(batch.ids), atol=1e-5, rtol=1e-5)


def test_the_objective_is_handed_in(batch):
    class SmallLogits(Objective):
        def count(self, batch):
            return len(batch.ids)

        def forward(self, batch):
            return self.logits(batch).square().mean(dim=(1, 2)).sum()

    ours, plain = edited(id), edited(id)
    learner = Learner(
        ours, Workload(optimizer="sgd"), OptimizerConfig(rate=0.5), objective=SmallLogits
    )
    learner.step(batch.split(2))
    plain(batch.ids).square().mean().backward()
    torch.optim.SGD(plain.parameters(), lr=0.5).step()
    assert_close(ours.state_dict(), plain.state_dict(), atol=1e-6, rtol=1e-6)
