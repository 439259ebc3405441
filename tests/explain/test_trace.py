"""The trace holds the model's own values, and the check can tell when it does not."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import configs, random_model
from torch.utils.flop_counter import FlopCounterMode

import glassformer
from glassformer.api.explain import explain
from glassformer.config.presets import PRESETS
from glassformer.errors import UserError
from glassformer.explanation import follow, subject
from glassformer.explanation.chapters import CHAPTERS
from glassformer.model import FusedAttention, KVCache, Transformer, attention, layers, positions

TEXT, TARGET = "one two three two four one five", "six seven six eight"


def explained(model, *chapters):
    target = TARGET if model.config.has_encoder else None
    return explain(model, TEXT, target, device="cpu", chapters=chapters)


def tensors_of(example):
    source = example.source and torch.tensor([example.source.ids])
    return torch.tensor([example.inputs.ids]), source, torch.tensor(example.labels.ids)


def test_the_walkthrough_is_the_promised_one(walkthrough):
    example = walkthrough.example
    assert walkthrough.parameters == 17_426
    assert example.source.ids == [3, 7, 12, 5, 9]
    assert example.inputs.ids == [2, 15, 8, 4]
    assert example.labels.ids == [15, 8, 4, 1]
    assert walkthrough.check.passed
    assert 0 < walkthrough.check.largest_difference < 1e-5
    assert walkthrough.training.loss_after < walkthrough.training.loss_before


@given(configs(dropout=True, encoder_only=True))
@settings(max_examples=10)
def test_values_are_the_models_own_and_costs_add_up(config):
    model = random_model(config)
    trace = explained(model, "backward")
    assert trace.check.passed
    assert config.encoder_only or trace.backward.check.passed  # which has no [MASK] to learn from
    ids, source, _ = tensors_of(trace.example)

    seen = {}
    for name, module in model.named_modules():
        module.register_forward_hook(lambda _, __, output, name=name: seen.update({name: output}))
    logits = model(ids, source=source).detach()
    np.testing.assert_allclose(trace.logits, logits, atol=1e-4)
    for step in trace.steps:
        assert trace[step.name].shape == step.shape
        assert len(step.axes) == len(step.shape)
        assert step.origin is None and "strays" not in step.asides
        is_plain = step.operation in ("linear", "add", "lookup", "activation", "choose", "shares")
        if is_plain and not (step.name == "head" and config.logit_cap):
            np.testing.assert_allclose(trace[step.name], seen[step.name].detach(), atol=1e-4)

    assert trace.parameters == sum(tensor.numel() for tensor in model.parameters())
    assert sum(trace.parameters_by_component().values()) == trace.parameters
    model.use_attention("explicit")
    with FlopCounterMode(display=False) as counter:
        model(ids, source=source)
    assert trace.flops == counter.get_total_flops()


@given(configs(encoder_only=True))
@settings(max_examples=10)
def test_the_steps_flops_and_bytes_add_up_to_costs(config):
    trace = explain(
        config, TEXT, "a b c d e f" if config.has_encoder else None, device="cpu", chapters=()
    )
    report = glassformer.cost(config, batch=1, seq=7, attention="explicit").to_dict()
    assert sum(step.flops for step in trace.steps) == report["flops"]["forward"]
    assert trace.parameters == report["parameters"]
    saved = sum(step.saved_bytes for step in trace.steps)
    assert saved == report["memory"]["saved_activation_bytes"]


@given(configs(encoder_only=True), st.data())
@settings(max_examples=10)
def test_the_check_names_the_step_that_was_tampered_with(config, data):
    model = random_model(config)
    modules = dict(model.named_modules())
    names = [step.name for step in explained(model).steps if step.name in modules]
    # These return several tensors, or whole numbers, or are never called, or end in a later step.
    others = ("core", "_conv", "choice", "experts", *(["head"] if config.logit_cap else []))
    name = data.draw(st.sampled_from([name for name in names if not name.endswith(others)]))
    modules[name].register_forward_hook(lambda _, __, output: output + 0.01)
    check = explained(model, "check").check
    assert not check.passed
    assert check.failures == [name]


@pytest.mark.parametrize(
    ("owner", "name", "fault", "first"),
    [
        (attention, "causal_mask", lambda t, s, device: torch.ones(t, s).bool(), "core.masked"),
        (layers.RMSNorm, "forward", lambda self, x: F.layer_norm(x, x.shape[-1:]), ".norm"),
        (attention, "_share_among_heads", lambda x, q: x.repeat(1, 2, 1, 1), "core.scores"),
        (positions.Rotate, "forward", lambda self, x, rotation: x, "q_rotate"),
    ],
)
def test_the_check_catches_textbook_mistakes(monkeypatch, owner, name, fault, first):
    monkeypatch.setattr(owner, name, fault)
    assert (
        explain("tiny-llama", TEXT, device="cpu", chapters=["check"])
        .check.failures[0]
        .endswith(first)
    )


def test_the_check_catches_a_change_between_two_steps():
    model = random_model(PRESETS["tiny-gpt"])
    model.decoder.blocks[0].register_forward_hook(lambda _, __, output: output.flip(1))
    assert explained(model, "check").check.failures == ["decoder.blocks.0.hook"]


def test_a_fault_in_the_fused_kernel_alone_is_found(monkeypatch, cli):
    forward = FusedAttention.forward
    monkeypatch.setattr(FusedAttention, "forward", lambda s, q, k, v, mask: forward(s, q, k, v))
    check = explain("tiny-gpt", TEXT, device="cpu", chapters=["check"]).check
    assert check.failures == [f"decoder.blocks.{layer}.attention.core" for layer in (0, 1)]
    assert not check.passed
    result = cli("explain", "tiny-gpt")
    assert result.status == 1
    assert "The model differs from the textbook" in result.out


@given(configs(dropout=True))
@settings(max_examples=10)
def test_the_training_step_is_torchs_adam_on_the_shifted_labels(config):
    if config.experts:
        config = config.replace(experts=replace(config.experts, balancing_weight=0))
    model = random_model(config)
    trace = explained(model, "training")
    ids, source, labels = tensors_of(trace.example)
    assert labels[:-1].tolist() == ids[0, 1:].tolist()
    training, update = trace.training, trace.training.update

    optimizer = torch.optim.Adam(model.parameters(), lr=training.tuning.rate)
    loss = F.cross_entropy(model(ids, source=source)[0], labels)
    loss.backward()
    assert training.loss_before == pytest.approx(loss.item(), abs=1e-5)
    assert np.mean([*trace.label_losses().values()]) == pytest.approx(loss.item(), abs=1e-5)
    norms = {name: tensor.grad.norm().item() for name, tensor in model.named_parameters()}
    assert training.gradients == pytest.approx(norms, rel=1e-3, abs=1e-5)
    whole = math.hypot(*trace.gradients_by_layer().values())
    assert whole == pytest.approx(math.hypot(*norms.values()), rel=1e-3)

    optimizer.step()
    name, index = update.name.rstrip("]").split("[")
    weight = model.get_parameter(name)[tuple(map(int, index.split(",")))].item()
    assert [update.after, update.optimizer_after] == pytest.approx([weight, weight], abs=1e-6)
    after = F.cross_entropy(model(ids, source=source)[0], labels).item()
    assert training.loss_after == pytest.approx(after, abs=1e-3)


def test_the_flow_is_the_gradient_at_each_layers_output():
    model = random_model(PRESETS["tiny-gpt"])
    trace, outputs = explained(model, "training"), []
    ids, _, labels = tensors_of(trace.example)
    model.decoder.blocks[0].register_forward_hook(lambda _, __, output: outputs.append(output))
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(ids)[0], labels), outputs)
    expected = gradient[0].norm(dim=-1)
    np.testing.assert_allclose(trace.training.flow["decoder"][1], expected, atol=1e-6)


@given(configs())
@settings(max_examples=10)
@torch.no_grad()
def test_the_lens_and_the_cached_step(config):
    model = random_model(config)
    trace = explained(model, "lens", "decoding")
    ids, source, _ = tensors_of(trace.example)
    model.requires_grad_(False).use_attention("explicit")
    memory = None if source is None else model.encode(source)

    cache, decoding = KVCache(config), trace.decoding
    read = model.decode(ids[:, : decoding.n_cached], memory, cache=cache)
    assert decoding.token == model.head(read)[0, -1].argmax()
    with FlopCounterMode(display=False) as counter:
        logits = model.head(model.decode(torch.tensor([[decoding.token]]), memory, cache=cache))
    assert (decoding.following, decoding.flops) == (logits.argmax(), counter.get_total_flops())
    assert decoding.difference < 1e-4
    assert decoding.cache_bytes == sum(tensor.nbytes for tensor in cache.tensors)
    assert decoding.layers == trace.layers_with("decoder_weights")
    for row in decoding.attention:
        assert row.sum() < 1 if config.sinks else row.sum() == pytest.approx(1, abs=1e-5)

    for depth in reversed(range(config.n_layers + 1)):  # the lens is the model with fewer layers
        del model.decoder.blocks[depth:]
        best = model(ids, source=source)[0].softmax(dim=-1).amax(dim=-1)
        np.testing.assert_allclose(trace.lens.probabilities[depth, :, 0], best, atol=1e-4)


def test_explaining_changes_neither_the_model_nor_the_random_state():
    model = Transformer(PRESETS["tiny-gpt"].replace(dropout=0.1)).to(torch.bfloat16).train()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        assert explained(model, *CHAPTERS).check.passed
    explain(device="cpu")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert all(tensor.grad is None for tensor in model.parameters())
    assert isinstance(model.decoder.blocks[0].attention.core, FusedAttention)


def test_tensors_are_reached_by_name(walkthrough):
    assert walkthrough["decoder.blocks.1.cross.core.weights"].shape == (1, 4, 4, 5)
    assert next(iter(walkthrough)) == "encoder.embedding.ids"
    with pytest.raises(KeyError, match=r"decoder\.blocks\.1\.cross\.core\.weights"):
        walkthrough["decoder.blocks.1.cross.weights"]


@pytest.mark.parametrize("changes", [{"context": 1}, {"d_model": 15, "n_heads": 3}, {"d_ff": 1}])
@pytest.mark.parametrize("preset", ["walkthrough", "tiny-gpt"])
@pytest.mark.parametrize("text", [None, "one"])
def test_extreme_shapes(preset, changes, text):
    trace = explain(preset, text, changes=changes, device="cpu")
    assert trace.check.passed and trace.backward.check.passed
    assert trace.training.loss_before > 0
    assert trace.html()


def test_a_shape_too_large_to_hold_is_cut_down_with_a_label(monkeypatch):
    monkeypatch.setattr(subject, "MAX_RANDOM_PARAMETERS", 1_000_000)
    trace = explain("llama-3.1-8b", changes={"d_model": 64, "d_ff": 128}, device="cpu", chapters=())
    assert (trace.config.n_layers, trace.config.vocab_size) == (4, 4096)
    record, seq = trace.to_dict(), len(trace.example.inputs.ids)
    assert "4 of its 32 layers" in record["notes"][0]
    assert "Cut down" in repr(trace)
    whole = trace.config.replace(n_layers=32, vocab_size=128_256)
    for figures, shape in ((record, whole), (record["cut_down"], trace.config)):
        report = glassformer.cost(shape, batch=1, seq=seq).to_dict()
        assert figures["parameters"] == report["parameters"]
        assert figures["flops"] == report["flops"]["forward"]
    assert sum(step["flops"] for step in record["steps"]) == record["cut_down"]["flops"]
    with pytest.raises(UserError, match="Even one layer"):
        explain("llama-3.1-8b", device="cpu")


def test_short_of_memory_the_training_step_goes_first_and_then_the_model(monkeypatch, reverser):
    monkeypatch.setattr(follow, "free_bytes", lambda device: 300_000)
    trace = explain(reverser, "abcd")
    assert trace.training is None
    assert "training step is left out" in trace.html()
    with pytest.raises(UserError, match="shorter --text"):
        explain(reverser, "abcd" * 4, "dcba" * 4)
    monkeypatch.setattr(subject, "free_bytes", lambda device: 1000)
    with pytest.raises(UserError, match="GB free"):
        explain(reverser, "abcd")


def test_damaged_weights_are_refused_by_step():
    model = random_model(PRESETS["tiny-gpt"])
    model.decoder.blocks[1].ffn.up.weight.data[0, 0] = math.nan
    with pytest.raises(UserError, match=r"decoder\.blocks\.1\.ffn\.up"):
        explained(model)


@pytest.mark.cuda
@pytest.mark.parametrize("preset", ["walkthrough", "tiny-llama"])
def test_a_gpu_gives_the_same_explanation(preset):
    on_cpu, on_gpu = (explain(preset, device=device) for device in ("cpu", "cuda"))
    assert on_gpu.check.passed
    np.testing.assert_allclose(on_gpu["head"], on_cpu["head"], atol=1e-4)
    assert on_gpu.training.loss_after == pytest.approx(on_cpu.training.loss_after, abs=1e-2)
    assert on_gpu.training.update.after == pytest.approx(on_gpu.training.update.optimizer_after)
    assert on_gpu.html()
