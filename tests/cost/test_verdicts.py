"""A verdict is true of the GPU and the trainer that it names, and advice can be followed."""

import json
import re
from contextlib import suppress
from itertools import product

import pytest
import torch
from cost.random_jobs import FAMILIES, Dice, their_job

from glassformer.api.cost import cost
from glassformer.config.presets import PRESETS
from glassformer.config.workload import Workload
from glassformer.costing.hardware import CONTEXT_BYTES, GIB
from glassformer.errors import UserError
from glassformer.render.cost import verdicts
from glassformer.render.cost.wording import Wording
from glassformer.store.locate import read_config
from glassformer.training.fitting import fit_step
from glassformer.training.machine import measure_machine
from glassformer.training.recipe import Overrides

CANNOT = {"en": "trainer cannot run", "zh": "训练器不能"}


def said_at_the_verdict(report, lang="en"):
    blocks = verdicts.plan(report, Wording(lang)).blocks
    return [block for block in blocks if isinstance(block, str)]


@pytest.mark.parametrize(
    ("precision", "sharding", "weights", "gradients", "optimizer"),
    [
        ("bf16", "zero1", 2, 2, 12 / 2),
        ("bf16", "zero2", 2, 2 / 2, 12 / 2),
        ("bf16", "zero3", 2 / 2, 2 / 2, 12 / 2),
        ("bf16-mixed", "zero2", 2, 2 / 2, 12 / 2),
        ("fp32", "zero1", 4, 4, 12 / 2),
        ("fp32", "zero2", 4, 4 / 2, 12 / 2),
        ("fp32", "zero3", 4 / 2, 4 / 2, 8 / 2),
        ("bf16", "ddp", 2, 2, 4),
    ],
)
def test_zero_keeps_what_deepspeed_keeps(precision, sharding, weights, gradients, optimizer):
    switches = {"stack": "transformers", "gpus": 2, "gpu": "L40S", "adam_kernel": "fused"}
    report = cost("llama-3.1-8b", precision=precision, sharding=sharding, **switches)
    kinds = ("weights", "gradients", "optimizer")
    held = [report.figures[f"memory.{kind}_bytes"] / report.parameters for kind in kinds]
    assert held == [weights, gradients, optimizer]
    assert not report.plan.fits[0].fits


def test_zero_2_peaks_near_deepspeeds_own_estimate():
    switches = {"stack": "transformers", "precision": "bf16", "adam_kernel": "fused", "seq": 16}
    report = cost("llama-3.1-8b", gpus=4, sharding="zero2", **switches)
    assert report.peak_bytes == pytest.approx(report.parameters * (2 + 18 / 4), rel=0.02)


@pytest.mark.parametrize("stack", ["glassformer", "transformers"])
@pytest.mark.parametrize("gpu", ["T4", "Tesla V100-SXM2-16GB"])
def test_a_gpu_before_ampere_has_no_attention_kernel_for_bf16(stack, gpu):
    def scores(**switches):
        record = cost("gpt2-small", stack=stack, **switches).to_dict()
        return record["memory"]["saved_by_kind_bytes"].get("scores", 0)

    assert scores(gpu=gpu, precision="bf16") >= 12 * 12 * 1024**2 * 4
    assert scores(gpu=gpu, precision="fp32") == scores(gpu="L4", precision="bf16") == 0


@pytest.mark.parametrize("lang", ["en", "zh"])
def test_the_verdict_says_that_a_t4_has_no_bf16(lang):
    named, listed = (cost("gpt2-small", precision="bf16", gpu=gpu) for gpu in ("T4", None))
    assert named.plan.fits[0] == listed.plan.fits[0]
    for report in (named, listed):
        assert re.search("T4.*--precision fp32", said_at_the_verdict(report, lang)[0])
    unasked = cost("gpt2-small", batch=64, gpu="T4", tokens="1B")
    assert "bf16" not in "".join(said_at_the_verdict(unasked, lang))


def test_train_neither_chooses_nor_advises_bf16_on_a_t4(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (15 * GIB, 15 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    machine = measure_machine(torch.device("cuda"), 1, None, timed=False)
    assert machine.precision == "fp32"
    config = PRESETS["llama-3.1-8b"].replace(n_layers=16)  # it would fit, with LoRA in bf16
    with pytest.raises(UserError, match="smaller model") as refusal:
        fit_step(config, Workload(seq=256, device="cuda"), machine, Overrides({}))
    assert "bf16" not in str(refusal.value)


@pytest.mark.parametrize(
    ("switches", "flag"),
    [
        ({"gpu": "4090", "seq": 16_384}, "--seq 8192"),
        ({"gpu": "4090", "seq": 8192, "stack": "transformers"}, "--stack glassformer"),
        ({"gpu": "4090", "lora": 4096}, "--lora 16"),
    ],
)
def test_it_looks_beyond_the_usual_switches(switches, flag):
    assert flag in cost("llama-3.1-8b", **switches).plan.change.flags


def random_request(seed, folder):
    """A model, switches, and a GPU that is too small for them."""
    pick = Dice(seed).pick
    model, is_ours = pick(*PRESETS), True
    if seed % 3:
        values = their_job(pick(*FAMILIES, *["llama", "qwen3"] * 4), seed, scale=8)[1]
        if values["model_type"] == "llama" and pick(False, True):
            values["quantization_config"] = {"bits": 4}
        (model := folder / "config.json").write_text(json.dumps(values), encoding="utf-8")
        is_ours = cost(model).job.stack == "glassformer"
    switches = {
        "stack": pick("glassformer", "transformers") if is_ours and seed % 3 else None,
        "batch": pick(1, 6),
        "precision": pick("fp32", "bf16-mixed", "bf16"),
        "attention": pick("fused", "explicit"),
        "lora": pick(None, None, 64),
        "gpus": pick(1, 1, 4),
        "sharding": pick("ddp", "zero1", "zero2", "zero3"),
    }
    room = cost(model, device="cuda", **switches).peak_bytes * pick(0.8, 0.4, 0.1, 0.04, 0.01)
    return model, switches | {"gpu": f"{(CONTEXT_BYTES + room) / GIB:.6f}GB"}


def train_accepts(model, job):
    workload = job.workload
    try:
        read_config(model)
    except UserError:
        return False
    is_fsdp = job.sharding == "zero3" and workload.precision != "bf16"
    return job.stack == "glassformer" and (job.gpus == 1 or job.sharding == "ddp" or is_fsdp)


def fits(model, switches):
    report = cost(model, **switches)
    return report.peak_bytes <= report.gpu.tensor_budget


@pytest.mark.parametrize("seed", range(18))
def test_advice_fits_and_can_be_run_or_says_that_it_cannot(seed, tmp_path):
    model, switches = random_request(seed, tmp_path)
    report = cost(model, **switches)
    assert not report.plan.fits_target
    if report.plan.change is None:
        least = {"batch": 1, "seq": 1, "lora": 1, "optimizer": "sgd", "recompute": True}
        for stack, sharding in product(("glassformer", "transformers"), ("ddp", "zero3")):
            way = {"stack": stack, "sharding": sharding, "precision": "bf16"}
            with suppress(UserError):  # one of the stacks may lack the model
                assert not fits(model, switches | least | way)
        return
    for flag in report.plan.change.flags:
        name, _, value = flag.removeprefix("--").partition(" ")
        switches[name.replace("-", "_")] = int(value) if value.isdecimal() else value or True
    assert fits(model, switches)
    can_run = train_accepts(model, cost(model, **switches).job)
    for lang, warning in CANNOT.items():
        assert (warning in said_at_the_verdict(report, lang)[0]) != can_run


@pytest.mark.parametrize("sharding", ["zero1", "zero2"])
def test_advice_leaves_a_stage_that_our_trainer_lacks(sharding):
    switches = {"gpus": 8, "gpu": "H100", "sharding": sharding, "precision": "bf16"}
    flags = cost("llama-3.1-8b", batch=64, **switches).plan.change.flags
    assert flags[:2] == ("--sharding zero3", "--precision bf16-mixed")
    assert CANNOT["en"] in said_at_the_verdict(cost("llama-3.1-8b", **switches))[0]
