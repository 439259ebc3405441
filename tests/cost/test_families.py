"""Hugging Face configs: their counts, and transformers' real step."""

import csv
import inspect
import json
import re
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch
from cost.random_jobs import CHECKED_CLOSELY, FAMILIES, measured, their_job

from glassformer.api.cost import cost
from glassformer.costing.figures import predict
from glassformer.errors import UserError
from glassformer.families.describe import read_for_cost
from glassformer.model.devices import has_fast_bf16
from glassformer.store.load import load

EXACT = ("parameters", "flops.forward", "flops.train_step", "memory.kv_cache_bytes")
PEAK = "memory.peak_bytes"


@pytest.fixture
def costed(tmp_path):
    def call(values, **switches):
        (tmp_path / "config.json").write_text(json.dumps(values), encoding="utf-8")
        return cost(tmp_path / "config.json", **switches)

    return call


def test_real_configs_are_counted_exactly(shared):
    with (shared / "configs/expected.tsv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert len(rows) >= 25
    for row in rows:
        path = shared / f"configs/{row['name']}.json"
        if not row["note"].startswith("no formula"):  # those are among the traced ones
            assert cost(path).parameters == int(row["parameters"]), row["name"]
    assert "vision tower" in str(cost(shared / "configs/gemma-3-nested.json").to_dict()["notes"])


@pytest.mark.parametrize(
    ("family", "seed"),
    [(f, seed) for f in FAMILIES for seed in range(3 if f in CHECKED_CLOSELY else 2)],
)
def test_random_configs_match_transformers(family, seed):
    job, values = their_job(family, seed)
    if job.workload.precision != "fp32" and not has_fast_bf16(torch.device("cpu")):
        job = job.but(seq=8, source_seq=8)
    predicted, real = predict(job), measured(job, values)
    assert {key: predicted[key] for key in EXACT} == {key: real[key] for key in EXACT}
    assert predicted[PEAK] == pytest.approx(real[PEAK], rel=0.02)


def test_adamws_loop_meets_opts_two_tables_one_after_the_other():
    job, values = their_job("opt", 0)
    job = job.but(seq=8, precision="fp32")  # so short that the update is the peak, on any CPU
    assert predict(job)[PEAK] == pytest.approx(measured(job, values)[PEAK], rel=0.001)


@pytest.mark.parametrize("seed", range(4))
def test_lora_matches_peft(seed):
    job, values = their_job("qwen3", seed)
    job = job.but(lora_rank=8, seq=32)
    predicted, real = predict(job), measured(job, values)
    assert predicted["flops.train_step"] == real["flops.train_step"]
    assert predicted[PEAK] == pytest.approx(real[PEAK], rel=0.02)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "bf16-mixed", "bf16"])
def test_transformers_on_cuda_is_within_three_percent(precision):
    switches = {"batch": 8, "stack": "transformers", "device": "cuda", "verify": True}
    report = cost("gpt2-small", precision=precision, **switches)
    real = report.comparisons[0].measured["memory.allocator_peak_bytes"]
    assert report.peak_bytes == pytest.approx(real, rel=0.03)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_missing_key_takes_transformers_default(family, costed):
    from transformers import AutoConfig

    spelled_out = AutoConfig.for_model(family).to_dict()
    assert costed(spelled_out).figures == costed({"model_type": family}).figures


def test_a_tied_head_counts_once_and_is_still_multiplied(costed):
    tied, untied = (
        costed({"model_type": "llama", "tie_word_embeddings": t}) for t in (True, False)
    )
    assert untied.parameters - tied.parameters == 32_000 * 4096
    assert tied.totals.flops["head"] == untied.totals.flops["head"] == 2 * 1024 * 32_000 * 4096


def test_head_width_and_kv_heads_come_from_the_config(shared):
    report = cost(shared / "configs/qwen3-0.6b.json", seq=100, precision="bf16")
    assert report.figures["memory.kv_cache_bytes"] == 28 * 2 * 8 * 128 * 100 * 2  # not 1024 / 16


def test_experts_all_take_memory_but_few_take_time(shared):
    report = cost(shared / "configs/mixtral-8x7b.json", seq=1, precision="bf16")
    assert report.totals.active == pytest.approx(12.9e9, rel=0.002)  # as Mistral AI gives it
    assert report.figures["memory.weights_bytes"] == 2 * 46_702_792_704
    assert report.figures["flops.forward"] == pytest.approx(2 * 12.9e9, rel=0.02)


def test_caches_are_sized_layer_by_layer(shared):
    def by_layer(name):
        path = shared / f"configs/{name}.json"
        report = cost(path, seq=8192, precision="bf16", stack="transformers")
        return report.to_dict()["memory"]["kv_cache_by_layer_bytes"]

    assert by_layer("gemma-2-2b") == [2 * 2 * 4 * 256 * tokens for tokens in (4095, 8192)] * 13
    assert by_layer("deepseek-v3") == [2 * (512 + 64) * 8192] * 61


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"model_type": "mamba"}, "mamba.*pip install transformers"),
        ({"model_type": "gemma2", "num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        ({"model_type": "opt", "layer_norm_elementwise_affine": False}, "elementwise_affine"),
        ({"model_type": "phi3", "hidden_act": "xielu"}, "xielu"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "9 of 8 experts"),
        ({"model_type": "olmo3", "layer_types": ["linear_attention"] * 32}, "layer_types"),
        ({"model_type": "gemma3", "text_config": 3}, "text_config"),
        ({"model_type": "deepseek_v3", "num_hidden_layers": 10**12}, "n_layers"),
    ],
)
def test_without_transformers_what_has_no_formula_is_refused_by_name(
    costed, values, named, monkeypatch
):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=named):
        costed(values)


def test_a_key_that_transformers_does_not_read_gets_a_note(cli, costed):
    path = Path(__file__).parents[1] / "cases/moe_use_qk_norm.json"
    record = json.loads(cli("cost", path, "--json").out)
    assert record["parameters"] == 107_392
    assert any("use_qk_norm" in note and "auto_map" not in note for note in record["notes"])
    with_code = costed(
        json.loads(path.read_text(encoding="utf-8")) | {"auto_map": {"AutoModel": "a.B"}}
    )
    assert re.search("use_qk_norm.*auto_map", repr(with_code), re.DOTALL)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_key_that_transformers_reads_is_passed_over(family):
    from transformers import AutoConfig, cache_utils, masking_utils

    config = AutoConfig.for_model(family)
    home = Path(inspect.getfile(type(config)))
    files = [home.with_name(home.name.replace("configuration", "modeling"))]
    files += [Path(module.__file__) for module in (cache_utils, masking_utils)]
    code = "".join(file.read_text("utf-8") for file in files)
    read = re.findall(r'(?:config\.|attr\(\s*[\w.]*config,\s*")(\w+)\b(?!\()', code)
    # These belong to a classifier's head and to a vision tower.
    elsewhere = {"hidden_dropout", "mm_tokens_per_image", "text_config", "vision_config"}
    for key in {*read, *config.to_dict()} - elsewhere - {"model_type"}:
        with suppress(UserError):
            assert key not in read_for_cost({"model_type": family, key: 2}).ignored


@pytest.mark.parametrize("call", [partial(cost, stack="glassformer"), load])
@pytest.mark.parametrize("family", ["roberta", "mbart", "gptj", "qwen2_moe"])
def test_another_family_is_not_taken_for_a_slip(call, family, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}), encoding="utf-8")
    with pytest.raises(UserError, match=f"'{family}' is not a family") as refusal:
        call(tmp_path)
    assert "Did you mean" not in str(refusal.value)


def test_changes_take_our_names_or_theirs(costed):
    values = {"model_type": "gemma2", "layer_types": ["full_attention"] * 26}
    ours, theirs = (costed(values, changes={key: 3}) for key in ("n_layers", "num_hidden_layers"))
    assert ours.figures == theirs.figures
    assert len(ours.totals.by_layer) == 3
    assert (
        costed(values, changes={"n_layers": 3, "positions": "learned"}).parameters > ours.parameters
    )
