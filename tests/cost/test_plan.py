"""What fits, and what to change."""

import json
import re
import shlex
from dataclasses import replace

import pytest
from cost.random_jobs import FAMILIES, own_job, their_job

from glassformer.api.cost import cost
from glassformer.config.presets import PRESETS
from glassformer.config.workload import Workload
from glassformer.costing.advice import largest_micro_batch
from glassformer.costing.fit import largest
from glassformer.costing.hardware import find_gpu, peak_flops
from glassformer.costing.job import Job
from glassformer.costing.timeline import timeline_of
from glassformer.errors import UserError
from glassformer.training.recipe import Overrides


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("axis", ["batch", "seq"])
def test_the_largest_size_fits_and_the_next_does_not(seed, axis):
    job = own_job(seed, scale=4)
    budget = int(1.3 * timeline_of(job).peak)
    size = largest(job, axis, budget)
    assert timeline_of(job.but(**{axis: size})).peak <= budget
    if size != job.config.context:
        assert timeline_of(job.but(**{axis: size + 1})).peak > budget


@pytest.mark.parametrize(("seed", "family"), list(enumerate(FAMILIES * 4 + (None,) * 20)))
def test_a_step_gives_back_all_that_it_takes(seed, family):
    timeline = timeline_of(their_job(family, seed, ranks=(4,))[0] if family else own_job(seed))
    first, last = timeline.spans[2], timeline.spans[-1]
    assert last.start + last.stage.net == first.start
    assert timeline.bytes_by_kind(timeline.alive_at_peak()).total() == timeline.peak
    assert max(alive.total() for _, alive in timeline.levels()) == timeline.peak


@pytest.mark.parametrize("stack", ["glassformer", "transformers"])
@pytest.mark.parametrize("attention", ["fused", "explicit"])
def test_the_table_agrees_with_a_search_for_each_gpu(stack, attention):
    switches = {"precision": "bf16", "lora": 8, "stack": stack, "attention": attention}
    plan = cost("llama-3.1-8b", seq=256, **switches).plan
    for fit in plan.fits:
        job = replace(plan.job, has_bf16=fit.gpu.has_bf16)
        sizes = [largest(job, axis, fit.gpu.tensor_budget) for axis in ("batch", "seq")]
        assert [fit.largest_batch, fit.largest_context] == sizes


def test_a_batch_is_split_until_it_fits():
    config, whole = PRESETS["gpt2-small"], Workload(batch=32, seq=1024)
    assert largest_micro_batch(config, whole, timeline_of(Job(config, whole)).peak) == 32
    five = timeline_of(Job(config, Workload(batch=5, seq=1024, accumulation=7))).peak
    assert largest_micro_batch(config, whole, five) == 5
    assert largest_micro_batch(config, whole, five - 1) == 4


@pytest.mark.parametrize(
    ("switches", "gpus", "gigabytes", "advice"),
    [
        ({}, 1, 2.8, r"Try --recompute, or --seq \d+, or a smaller model.$"),
        ({"attention": "explicit"}, 1, 3.0, "Try --set attention=fused, or --seq"),
        ({"precision": "bf16"}, 8, 1.8, "Try --set parallelism=fsdp --set precision=bf16-mixed"),
        ({}, 1, 1.5, "Try --set precision=bf16 --set optimizer=adamw-8bit --recompute, or a small"),
        ({}, 1, 0.9, "Try a smaller model. If you are fine-tuning with --from, .* --lora 16"),
        ({}, 1, 0.1, "free. Try a smaller model.$"),
    ],
)
def test_where_one_sequence_is_too_much_it_speaks_in_trains_flags(
    switches, gpus, gigabytes, advice
):
    config, workload = PRESETS["gpt2-small"], Workload(batch=4, seq=1024, **switches)
    with pytest.raises(UserError, match=advice) as refusal:
        largest_micro_batch(config, workload, int(gigabytes * 1e9), gpus)
    message = str(refusal.value)
    flags = set(re.findall(r"--[\w-]+", message))
    assert flags <= {"--recompute", "--seq", "--set", "--from", "--lora", "--quantize"}
    Overrides(dict(re.findall(r"--set (\w+)=([\w-]+)", message)))  # which refuses an unknown key
    for seq in re.findall(r"--seq (\d+)", message):
        shorter = Workload(batch=4, seq=int(seq), **switches)
        assert largest_micro_batch(config, shorter, int(gigabytes * 1e9), gpus)


@pytest.mark.parametrize(
    ("switches", "flags"),
    [
        ({"gpus": 8, "gpu": "H100"}, "--sharding zero3"),
        (
            {"gpus": 8, "gpu": "L40S", "precision": "bf16"},
            "--sharding zero3 --precision bf16-mixed",
        ),
        ({"gpus": 2, "gpu": "4090", "precision": "bf16"}, "--lora 16"),
        ({"gpu": "L40S", "stack": "transformers"}, "--precision bf16 --lora 16"),
    ],
)
def test_advice_is_what_the_trainer_can_do_and_no_more(switches, flags):
    assert " ".join(cost("llama-3.1-8b", **switches).plan.change.flags) == flags


@pytest.mark.parametrize("given", [["--gpu", "4090"], ["--gpu", "H100", "--gpus", "8"]])
def test_following_the_advice_makes_it_fit(cli, given):
    line = ["cost", "llama-3.1-8b", "--batch", "8", "--seq", "2048", "--json", *given]
    plan = json.loads(cli(*line).out)["plan"]
    assert not plan["gpus"][0]["fits"]
    advised = json.loads(cli(*line, *" ".join(plan["change"]["flags"]).split()).out)["plan"]
    assert advised["gpus"][0]["fits"]
    assert advised["needed_bytes"] <= advised["gpus"][0]["bytes"]


def test_time_follows_from_flops_gpus_and_utilization():
    report = cost("gpt2-small", precision="bf16", gpu="A100", gpus=8, tokens="10B", utilization=0.5)
    per_token = report.figures["flops.train_step"] / 1024
    assert report.plan.fits[0].seconds == pytest.approx(per_token * 1e10 / (8 * 312e12 * 0.5))


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("NVIDIA GeForce RTX 4090", "RTX-4090"),
        ("rtx4090", "RTX-4090"),
        ("Tesla T4", "T4"),
        ("a100", "A100-80GB"),
        ("A100-40G", "A100-40GB"),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("NVIDIA A100-PCIE-40GB", "A100-40GB"),
        ("NVIDIA A100 80GB PCIe", "A100-80GB"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("h100 sxm", "H100"),
        ("NVIDIA L40S", "L40S"),
        ("NVIDIA A10G", "A10G"),
        ("a6000", "RTX-A6000"),
        ("RTX 3060 12GB", "RTX-3060"),
        ("4080", "RTX-4080"),
        ("RTX 4090 24GB", "RTX-4090"),
        ("T4 16G", "T4"),
        ("L40S 48GB", "L40S"),
        ("4060ti 8gb", "RTX-4060-Ti-8GB"),
        ("NVIDIA GeForce RTX 3090 Ti", "RTX-3090-Ti"),
        ("AMD Instinct MI300X", "MI300X"),
    ],
)
def test_a_gpu_is_known_as_people_and_cuda_spell_it(typed, name):
    assert find_gpu(typed).name == name
    assert peak_flops(typed, "fp32") == find_gpu(name).fp32_tflops * 1e12


@pytest.mark.parametrize(
    "name",
    ["NVIDIA H100 PCIe", "H100 NVL", "4090 Laptop", "3060 8GB", "4060 Ti", "L40", "A10", "M9"],
)
def test_a_similar_name_is_another_gpu(name):
    assert peak_flops(name, "bf16") is None
    with pytest.raises(UserError, match="Give its memory"):
        find_gpu(name)


@pytest.mark.parametrize("name", ["MacBook Pro M3 Max 64GB", "apple-m3-max-64gb", "M3-Max-64GB"])
def test_a_mac_gives_its_gpu_a_share_and_has_no_cuda_context(name):
    report = cost("gpt2-small", gpu=name)
    assert (report.gpu.name, report.gpu.bytes) == ("M3-Max-64GB", 48 << 30)
    assert (report.plan.context_bytes, report.plan.job.workload.device) == (0, "mps")
    assert "Allowance for the CUDA" not in repr(report)


def test_a_card_sold_as_24_gb_has_24_gib():
    assert find_gpu("24GB").bytes == find_gpu("24 GiB").bytes == find_gpu("3090").bytes == 24 << 30
    assert find_gpu("24GB").name == "24 GiB"


WIDE = {"hidden_size": 16_384, "intermediate_size": 65_536}  # even in NF4 it must be sharded


@pytest.mark.parametrize(
    ("values", "line", "stack"),
    [
        ({"quantization_config": {"quant_method": "fp8"}}, [], "transformers"),
        ({"quantization_config": {"quant_method": "fp8"}}, ["--stack=glassformer"], "glassformer"),
        ({"quantization_config": {"load_in_4bit": True}, **WIDE}, ["--lora=8"], "transformers"),
        ({}, ["--adam-kernel=foreach"], "transformers"),
    ],
)
def test_the_stack_is_one_that_can_run_the_job(cli, tmp_path, values, line, stack):
    (path := tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | values))
    record = json.loads(cli("cost", path, "--gpu=A6000", "--json", *line).out)
    again = json.loads(cli(*shlex.split(record["plan"]["change"]["command"])[1:], "--json").out)
    assert record["workload"]["stack"] == again["workload"]["stack"] == stack and again["fits"]


def test_accumulation_keeps_the_batch_of_a_step():
    advised = cost("tiny-llama", batch=64, seq=128, gpu="1GB").plan.change.job.workload
    assert advised.batch * advised.accumulation == 64 and 1 < advised.batch < 64
