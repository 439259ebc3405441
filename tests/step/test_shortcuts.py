"""A step skips padding, runs shared openings once, and keeps less. Its gradients are the same."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from strategies import configs, random_model
from torch.testing import assert_close

from glassformer import Workload
from glassformer.config import model as settings
from glassformer.config.optimizer import OptimizerConfig
from glassformer.config.presets import PRESETS
from glassformer.edits.departures import departures
from glassformer.faster.packing import packing_of
from glassformer.faster.stand_in import faster_twin
from glassformer.model.lora import add_lora
from glassformer.step.batch import IGNORE, Batch
from glassformer.step.learner import Learner

# Of two tokens only, so that rows often begin alike. Each has its first scored place.
ROWS = st.lists(
    st.tuples(st.lists(st.integers(1, 2), min_size=1, max_size=9), st.integers(0, 8)),
    min_size=1,
    max_size=5,
)


def batch_of(rows, config=None):
    ids = torch.zeros(len(rows), 9, dtype=torch.int64)
    labels = torch.full_like(ids, IGNORE)
    for index, (tokens, first) in enumerate(rows):
        ids[index, : len(tokens)] = torch.tensor(tokens)
        labels[index, first : len(tokens)] = 3 + index
    source = torch.randint(19, (len(rows), 4)) if config and config.has_encoder else None
    return Batch(ids, labels, source)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return loss.detach(), {n: p.grad for n, p in model.named_parameters() if p.requires_grad}


@given(ROWS)
def test_packing_keeps_each_distinct_opening_once(rows):
    batch = batch_of(rows)
    openings = {
        (b, t): tuple(batch.ids[b, : t + 1].tolist()) for b, t in batch.needed.nonzero().tolist()
    }
    packing = packing_of(batch.ids, batch.needed)
    if packing is None:
        assert not openings or len(set(openings.values())) > 0.9 * batch.ids.numel()
        return
    kept = [openings[divmod(place, 9)] for place in packing.kept.tolist()]
    assert all(kept[packing.slots[place]] == opening for place, opening in openings.items())
    assert len(kept) == len(set(openings.values()))


@given(configs(), ROWS, st.booleans(), st.booleans(), st.booleans())
def test_the_loss_and_its_gradients_are_the_textbooks(config, rows, lean, lora, recompute):
    if config.experts:
        config = config.replace(**{"experts.balancing_weight": 0})
    plain, batch = random_model(config).double(), batch_of(rows, config)
    if lora:
        add_lora(plain, 2, scale=0.5)
        for name, tensor in plain.named_parameters():
            tensor.data += 0.1 * torch.randn_like(tensor) * name.endswith("lora_b")
    model = copy.deepcopy(plain)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(settings, "LEAN_FROM_WIDTH", 1 if lean else 999)
        learner = Learner(model, Workload(recompute=recompute), OptimizerConfig())
    assert not departures(model)

    def by_row():
        logits = plain(batch.ids, source=batch.source).transpose(1, 2)
        return F.cross_entropy(logits, batch.labels, reduction="none").sum(dim=1)

    assert_close(gradients(model, learner.loss(batch)), gradients(plain, by_row().sum()))
    pull = torch.randn(len(rows), dtype=torch.float64)
    found = gradients(model, learner.objective.log_probabilities(batch) @ pull)
    assert_close(found, gradients(plain, -by_row() @ pull))


def test_a_wide_head_of_which_half_turns_keeps_the_textbooks_rotation():
    config = PRESETS["tiny-llama"].replace(n_layers=1, head_dim=512, rotary_share=0.5)
    model, ids = random_model(config), torch.tensor([[1, 2, 3]])
    assert_close(faster_twin(model)(ids), model(ids), atol=1e-4, rtol=1e-3)


def test_a_shared_opening_and_unscored_places_cost_no_work():
    model, n_rows = random_model(PRESETS["tiny-llama"]), []
    learner = Learner(model, Workload(), OptimizerConfig())
    model.decoder.blocks[0].ffn.register_forward_hook(lambda _, __, y: n_rows.append(y.shape[:2]))
    batch = batch_of([([1, 1, 1, 1, 2, 2], 5), ([1, 1, 1, 1, 1], 4), ([2, 2], 1)])
    hidden, _ = learner.objective.scored_hidden(batch)
    assert n_rows == [(1, 9)] and len(hidden) == 3


def test_a_wide_model_keeps_neither_a_norms_result_nor_a_gates(monkeypatch):
    config, ids = PRESETS["tiny-llama"], torch.randint(1000, (2, 16))

    def kept_bytes(width):
        monkeypatch.setattr(settings, "LEAN_FROM_WIDTH", width)
        learner, kept = Learner(random_model(config), Workload(), OptimizerConfig()), {}

        def keep(x):
            kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            learner.loss(Batch(ids, ids))
        return sum(kept.values())

    for_each_token = config.n_layers * 4 * (2 * config.d_model + 2 * config.d_ff)
    assert kept_bytes(999) - kept_bytes(1) == ids.numel() * for_each_token


def test_the_balancing_gradient_is_that_of_transformers():
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    config = PRESETS["tiny-moe"].replace(n_layers=1)
    plain, batch = random_model(config), batch_of([([1, 2, 2, 1, 2], 2), ([2, 1, 1], 0)])
    learner, routed = Learner(copy.deepcopy(plain), Workload(), OptimizerConfig()), []
    plain.decoder.blocks[0].ffn.router.logits.register_forward_hook(
        lambda _, __, logits: routed.append(logits.flatten(0, 1))
    )
    loss = F.cross_entropy(plain(batch.ids).transpose(1, 2), batch.labels, reduction="sum")
    balancing = load_balancing_loss_func(tuple(routed), 8, 2, batch.needed)
    _, expected = gradients(plain, loss + 0.01 * batch.n_scored * balancing)
    assert_close(gradients(learner.model, learner.loss(batch)), (loss, expected))
    (loads,) = learner.objective.balancer.take_loads().values()
    chosen = routed[0][batch.needed.flatten()].topk(2).indices
    assert loads == (chosen.flatten().bincount(minlength=8) / 16).tolist()
