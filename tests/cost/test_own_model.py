"""The formulas for our own trainer, against its real step."""

import re
from collections import Counter

import pytest
import torch
from cost.random_jobs import later_job, measured, own_job

from glassformer.api.cost import cost
from glassformer.config.mechanisms import LINEAR_CHUNK
from glassformer.config.model import LEAN_FROM_WIDTH, ModelConfig
from glassformer.config.presets import PRESETS
from glassformer.config.workload import Workload
from glassformer.costing import timeline
from glassformer.costing.figures import Totals, predict
from glassformer.costing.job import Job
from glassformer.costing.walk.ops import Ops
from glassformer.model import KVCache, Transformer
from glassformer.model.devices import has_fast_bf16
from glassformer.verify.harnesses import OwnHarness
from glassformer.verify.instruments import FlopCounter, watch_allocator
from glassformer.verify.measure import measure

PEAK = "memory.peak_bytes"


def assert_agrees(job):
    torch.manual_seed(0)  # which decides where a router sends the tokens
    predicted, real = predict(job), measured(job)
    assert predicted.pop(PEAK) == pytest.approx(real[PEAK], rel=0.01)
    assert predicted == {key: real[key] for key in predicted}


@pytest.mark.parametrize("seed", range(20))
def test_all_but_the_peak_is_exact(seed):
    job = own_job(seed) if seed % 2 else later_job(seed)
    if job.workload.precision != "fp32" and not has_fast_bf16(torch.device("cpu")):
        job = job.but(seq=8, source_seq=8)
    assert_agrees(job)


@pytest.mark.parametrize(
    ("preset", "switches"),
    [
        ("tiny-moe", {"seq": 33, "lora_rank": 8, "quantize": "nf4"}),
        ("tiny-moe", {"seq": 2, "optimizer": "adamw-8bit"}),  # some experts stay idle
        ("tiny-linear", {"seq": 4 * LINEAR_CHUNK + 9, "recompute": True}),
    ],
)
def test_like_runs_are_walked_once_and_multiplied(preset, switches):
    assert_agrees(Job(PRESETS[preset].replace(context=512), Workload(1, **switches)))


@pytest.mark.parametrize(
    ("changes", "switches"),
    [
        ({"qk_norm": True}, {"precision": "bf16-mixed"}),
        ({"n_encoder_layers": 1, "embedding_norm": True}, {"recompute": True}),
        ({"norm_placement": "post"}, {"recompute": True, "lora_rank": 4}),
        ({"experts": {"count": 4, "active": 2, "d_ff": 16}}, {"lora_rank": 4}),
    ],
)
def test_a_wide_model_keeps_less(changes, switches):
    config = ModelConfig(50, LEAN_FROM_WIDTH, 2, 2, 64, 32, head_dim=8).replace(**changes)
    assert_agrees(Job(config, Workload(2, 16, **switches)))


@pytest.mark.parametrize(
    ("changes", "switches"),
    [
        ({"qk_norm": True, "dropout": 0.1}, {"optimizer": "muon"}),
        ({"n_encoder_layers": 1, "n_kv_heads": 1}, {"recompute": True}),
        ({"d_model": LEAN_FROM_WIDTH}, {"lora_rank": 4, "lora_targets": ("v", "down")}),
    ],
)
def test_a_step_with_kernels(changes, switches):
    config = ModelConfig(50, 32, 2, 2, 64, 32, head_dim=8).replace(**changes)
    assert_agrees(Job(config, Workload(2, 16, precision="bf16", attention="explicit", **switches)))


def test_a_router_that_collapses_moves_nothing_but_the_peak():
    mixture = {"count": 8, "active": 2, "d_ff": 96, "choice_bias": True}
    job = Job(PRESETS["tiny-moe"].with_depth(1).replace(experts=mixture), Workload(2, 32))
    model, cpu = Transformer(job.config), torch.device("cpu")
    model.decoder.blocks[0].ffn.router.choice.bias[:2] = 9
    predicted, real = predict(job), measure(OwnHarness(model, job.workload, cpu), job.workload, cpu)
    del predicted[PEAK]
    assert predicted == {key: real[key] for key in predicted}


def test_the_walk_does_not_grow_with_the_experts_or_the_layers():
    def n_events(count, n_layers):
        config = PRESETS["tiny-moe"].with_depth(n_layers)
        config = config.replace(experts={"count": count, "active": 2, "d_ff": 8})
        spans = timeline.Timeline(Job(config, Workload(4, 128))).spans
        return sum({id(x.stage): len(x.stage.events) for x in spans[:-1]}.values())

    assert n_events(256, 58) < 1.2 * n_events(4, 3)


@pytest.mark.parametrize(
    "switches",
    [
        {"batch": 4, "seq": 512, "attention": "explicit"},
        {"batch": 1, "seq": 4, "optimizer": "muon", "changes": {"d_model": 384, "d_ff": 768}},
        {"batch": 1, "seq": 300, "lora": 4, "changes": {"vocab_size": 30_000}},
    ],
    ids=["activations", "weights", "logits"],
)
def test_a_large_peak_is_within_one_percent(switches):
    report = cost("tiny-llama", verify=True, **switches)
    real = report.to_dict()["measured"]["memory"]["peak_bytes"]
    assert real > 30e6
    assert report.peak_bytes == pytest.approx(real, rel=0.01)


@pytest.mark.parametrize("seed", range(8))
def test_the_parts_are_the_models_own_modules(seed):
    job = later_job(seed).but(lora_rank=None, quantize=None, lora_targets=None)
    with torch.device("meta"):
        model = Transformer(job.config, "explicit")

    def part_of(module):
        """Blocks that are alike share their parts, and so do a layer's experts."""
        return re.sub(r"^\w+\.blocks\.\d+\.|(?<=experts)\.\d+", "", module)

    totals, owned, counted = Totals(job), Counter(), Counter()
    for name, parameter in model.named_parameters():
        owned[part_of(name.rpartition(".")[0])] += parameter.numel()
    for part, n_blocks in totals.parts:
        counted[part.path] += n_blocks * totals.sizes[part.parameters]
    assert counted == owned
    assert counted.keys() <= {part_of(path) for path, _ in model.named_modules()}
    for path, size in totals.by_layer.items():
        assert size == sum(x.numel() for x in model.get_submodule(path).parameters())


@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_decoding_one_token(seed):
    # With a window, the kernel is handed one key that it hides.
    config = later_job(seed).config.replace(window=None, encoder_only=False)
    model, ids, cache = Transformer(config).eval(), torch.zeros(2, 30).long(), KVCache(config)
    memory = model.encode(ids[:, :9]) if config.has_encoder else None
    model.decode(ids[:, :-1], memory, cache=cache)
    with FlopCounter() as counter:
        model.head(model.decode(ids[:, -1:], memory, cache=cache))
    report = cost(config, batch=2, seq=30, source_seq=9)
    assert report.other_flops()["decode_token"] == counter.total


def test_verify_catches_a_wrong_formula(monkeypatch, request):
    request.addfinalizer(timeline.timeline_of.cache_clear)
    assert cost("tiny-gpt", seq=16, verify=True).agrees
    honest = Ops.map
    monkeypatch.setattr(Ops, "map", lambda self, x, keeps="": honest(self, x))  # GELU keeps nothing
    timeline.timeline_of.cache_clear()
    report = cost("tiny-gpt", seq=16, verify=True)
    wrong = [key for key, *_, agrees in report.comparisons[0].rows() if not agrees]
    assert wrong == ["memory.saved_activation_bytes"]
    assert "DIFFER" in repr(report)


def test_the_allocator_is_followed_to_the_byte():
    def work():
        kept = torch.empty(1000)
        torch.empty(5000)
        return kept, torch.empty(2000)

    assert watch_allocator(work, torch.device("cpu")).tensors == 24_000


def test_a_model_too_large_to_run_is_checked_in_part(monkeypatch):
    monkeypatch.setattr("glassformer.api.verification._MOST_FLOPS", {"cpu": 2e8})
    record = cost("tiny-llama", changes={"n_layers": 12}, verify=True).to_dict()
    assert record["measured_on"] == "meta"
    assert record["measured"]["parameters"] == record["parameters"]
    assert record["measured"]["flops"] == {
        "forward": record["flops"]["forward"],
        "train_step": None,
    }
    assert record["reduced"]["changes"] == {"n_layers": 2}
    assert record["agrees"]


@pytest.mark.parametrize(
    ("switches", "changes"),
    [({"device": "mps"}, {"device": "cpu"}), ({"gpus": 4, "sharding": "zero3"}, {"gpus": 1})],
)
def test_a_stand_ins_peak_is_not_given_as_the_jobs(switches, changes):
    report = cost("tiny-llama", seq=16, verify=True, **switches)
    record = report.to_dict()
    assert record["measured"]["memory"]["peak_bytes"] is None
    assert record["reduced"]["changes"] == changes
    assert record["reduced"]["measured"]["memory"]["peak_bytes"] > 0
    assert "step as given was not measured" in " ".join(repr(report).split())


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("config", "workload"),
    [
        (PRESETS["gpt2-small"], Workload(16, 1024, precision="bf16-mixed")),
        (PRESETS["gpt2-small"], Workload(4, 1024, attention="explicit")),
        (PRESETS["transformer-base"], Workload(64, 256, precision="bf16-mixed", optimizer="muon")),
        (
            ModelConfig(32_000, 2048, 8, 16, 5632, 2048, n_kv_heads=4),
            Workload(8, 2048, precision="bf16", recompute=True),
        ),
        *(
            (PRESETS[f"tiny-{name}"], Workload(2048, 128, precision="bf16-mixed"))
            for name in ("moe", "latent", "linear", "sinks", "t5")
        ),
    ],
)
def test_the_peak_on_cuda_is_within_three_percent(config, workload):
    job = Job(config, workload).but(device="cuda")
    before = torch.cuda.memory_allocated()
    harness = OwnHarness(config, job.workload, torch.device("cuda"))
    harness.step()
    torch.cuda.reset_peak_memory_stats()
    harness.step()
    assert predict(job)[PEAK] == pytest.approx(torch.cuda.max_memory_allocated() - before, rel=0.03)
