"""A verdict is true of the GPU and the trainer that it names, and advice can be followed."""

import json
import re
import shlex
from dataclasses import replace

import pytest
import torch
from cost.random_jobs import FAMILIES, Dice, their_job

from glassformer.api import train as train_api
from glassformer.api.cost import cost
from glassformer.config.optimizer import OptimizerConfig
from glassformer.config.presets import PRESETS
from glassformer.config.workload import Workload
from glassformer.costing.commands import flags
from glassformer.costing.hardware import CONTEXT_BYTES, GIB
from glassformer.errors import UserError
from glassformer.render.cost import outline
from glassformer.render.cost.wording import Wording
from glassformer.store.locate import locate
from glassformer.training.fitting import fit_step
from glassformer.training.machine import measure_machine
from glassformer.training.recipe import Feed, Overrides, Recipe
from glassformer.training.schedule import Schedule

CANNOT = {"en": "trainer cannot run", "zh": "训练器不能"}


def said_at_the_verdict(report, lang="en"):
    blocks = (
        block for each in outline.sections(report, Wording(lang))[:2] for block in each.blocks
    )
    return " ".join(block for block in blocks if isinstance(block, str))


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


def test_deepspeed_divides_a_stack_of_experts_among_more_gpus_than_it_has_experts():
    switches = {"stack": "transformers", "precision": "bf16", "sharding": "zero3"}
    report = cost("tiny-moe", gpus=32, **switches)
    assert report.figures["memory.weights_bytes"] == 2 * report.parameters / 32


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
    assert named.plan.fits[0] in listed.plan.fits
    for report in (named, listed):
        assert re.search("T4.*--precision fp16-mixed", said_at_the_verdict(report, lang))
    unasked = cost("gpt2-small", batch=64, gpu="T4", tokens="1B")
    assert "bf16" not in said_at_the_verdict(unasked, lang)


def test_train_neither_chooses_nor_advises_bf16_on_a_t4(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (15 * GIB, 15 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    machine = measure_machine(torch.device("cuda"), 1, None, timed=False)
    assert machine.precision == "fp16-mixed"
    config = PRESETS["llama-3.1-8b"].replace(n_layers=16)  # it would fit, with LoRA in bf16
    with pytest.raises(UserError, match="smaller model") as refusal:
        fit_step(config, Workload(seq=256, device="cuda"), machine, Overrides({}))
    assert "bf16" not in str(refusal.value)


@pytest.mark.parametrize(
    ("switches", "flag"),
    [
        ({"gpu": "16GB"}, "--quantize nf4"),
        ({"gpu": "T4"}, "--precision fp16-mixed"),
        ({"gpu": "100GB"}, "--optimizer adamw-8bit"),
        ({"gpu": "16GB", "seq": 32_768}, "--seq 16384"),
        ({"gpu": "16GB", "seq": 8192, "stack": "transformers"}, "--stack glassformer"),
        ({"gpu": "16GB", "changes": {"n_layers": 40, "d_ff": 2**16}}, "--sharding zero3"),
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
        "precision": pick("fp32", "bf16-mixed", "bf16", "fp16-mixed"),
        "optimizer": pick("adamw", "adamw", "adamw-8bit"),
        "attention": pick("fused", "explicit"),
        "lora": pick(None, None, 64),
        "gpus": pick(1, 1, 4),
        "sharding": pick("ddp", "zero1", "zero2", "zero3"),
    }
    switches["quantize"] = pick(None, "nf4") if switches["lora"] else None
    if switches["quantize"] or switches["optimizer"] == "adamw-8bit":
        switches["sharding"] = "ddp"
    room = cost(model, device="cuda", **switches).peak_bytes * pick(0.8, 0.4, 0.1, 0.04, 0.01)
    return model, switches | {"gpu": f"{(CONTEXT_BYTES + room) / GIB:.6f}GB"}


def pasted(cli, command):
    program, *words = shlex.split(command)
    assert program == "glassformer"
    return json.loads(cli(*words, "--json").out)


def recipe_of(cli, monkeypatch, command):
    """What `train` makes of a command, as far as the recipe, which refuses what it cannot run."""
    words, requests = shlex.split(command), []
    monkeypatch.setattr(train_api, "check_paths", lambda request, out: requests.append(request))
    monkeypatch.setattr(train_api, "leads", lambda: False)
    monkeypatch.setattr(train_api, "run_in", lambda *arguments, **named: None)
    assert cli(*words[words.index("train") :]).status == 0
    (request,) = requests
    given = Overrides(json.loads(request.changes))
    config = PRESETS["tiny-gpt"] if request.base == "FOLDER" else locate(request.shape).config()
    parts = map(given.applied_to, (Feed(1, 1), Workload(), OptimizerConfig(), Schedule(((0, 1),))))
    return given.applied_to(Recipe("text", config, *parts))


@pytest.mark.parametrize("seed", range(18))
def test_advice_pasted_back_fits_and_train_accepts_it(seed, tmp_path, cli, monkeypatch):
    model, switches = random_request(seed, tmp_path)
    report = cost(model, **switches)
    plan = report.to_dict()["plan"]
    assert not report.fits
    if plan["change"] is None:
        least = {"batch": 1, "seq": 1, "lora": 16, "quantize": "nf4", "precision": "bf16"}
        assert not cost(model, **switches | least | {"recompute": True, "sharding": "ddp"}).fits
    for advice in filter(None, (plan["change"], plan["on_more_gpus"])):
        again = pasted(cli, advice["command"])
        assert again["fits"] and again["memory"]["peak_bytes"] == advice["peak_bytes"]
        assert again["workload"]["gpus"] == advice["gpus"]
        given = flags(switches)
        line = " ".join(["glassformer cost", shlex.quote(str(model)), *given, *advice["flags"]])
        assert pasted(cli, line)["memory"] == again["memory"]
        if report.job.obstacle in (None, "sharding"):
            assert advice["obstacle"] is None
            recipe, costed = recipe_of(cli, monkeypatch, advice["train_command"]), again["workload"]
            rows = recipe.feed.batch // recipe.workload.accumulation // costed["gpus"]
            step = replace(recipe.workload, batch=rows, seq=recipe.feed.seq, device="cuda")
            assert vars(step).items() <= costed.items()
            if costed["gpus"] > 1:
                assert (recipe.parallelism == "fsdp") == (costed["sharding"] == "zero3")
    if plan["change"]:
        for lang, warning in CANNOT.items():
            assert (warning in said_at_the_verdict(report, lang)) == bool(
                plan["change"]["obstacle"]
            )


def test_the_advised_train_command_runs(cli, chat_model, tmp_path):
    (text := tmp_path / "text.txt").write_text("To be, or not to be. " * 300, encoding="utf-8")
    switches = {"batch": 4, "seq": 16, "lora": 2}
    room = 0.9 * cost(chat_model, device="cuda", **switches).plan.needed_bytes - 0.9 * CONTEXT_BYTES
    plan = cost(chat_model, gpu=f"{(CONTEXT_BYTES + room) / GIB:.9f}GB", **switches).to_dict()[
        "plan"
    ]
    names = {"FILE": text, "DIR": tmp_path / "out"}
    words = [names.get(word, word) for word in shlex.split(plan["change"]["train_command"])]
    assert cli(*words[1:], "--steps", 1, "--device", "cpu").status == 0


@pytest.mark.parametrize("sharding", ["zero1", "zero2"])
def test_advice_leaves_a_stage_that_our_trainer_lacks(sharding):
    switches = {"gpus": 8, "gpu": "H100", "sharding": sharding, "precision": "bf16"}
    flags = cost("llama-3.1-8b", batch=64, **switches).plan.change.flags
    assert flags[:2] == ("--sharding zero3", "--precision bf16-mixed")
    assert CANNOT["en"] in said_at_the_verdict(cost("llama-3.1-8b", **switches))
