"""Families without formulas: their traces against real steps, the formulas and published counts."""

import csv
import json
import socket

import pytest
from cost.other_families import other_job
from cost.random_jobs import their_job

from glassformer import UserError, Workload, cost
from glassformer.api.tracing.family import TracedFamily
from glassformer.costing.architecture import Architecture
from glassformer.costing.figures import Totals, predict
from glassformer.costing.serving.from_graph import served_model

PEAK = "memory.peak_bytes"
OLMO = {
    **{"model_type": "olmo", "vocab_size": 50, "hidden_size": 16, "intermediate_size": 24},
    **{"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 8},
}


@pytest.fixture
def saved(tmp_path):
    def save(values):
        (tmp_path / "config.json").write_text(json.dumps(values), encoding="utf-8")
        return tmp_path / "config.json"

    return save


def test_newer_configs_are_counted_exactly(shared):
    with (shared / "newer-configs/expected.tsv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert len(rows) >= 9
    for row in rows:
        values = json.loads((shared / f"newer-configs/{row['name']}.json").read_text("utf-8"))
        counts = TracedFamily(values, {}).describe()["parameters_by_component"]
        assert counts.total() == int(row["parameters"]), row["name"]


@pytest.mark.parametrize("family", ["dbrx", "nemotron_h", "roberta"])  # a benchmark has the rest
def test_a_trace_equals_a_real_step(family, saved):
    values, switches = other_job(family, seed=0)
    report = cost(saved(values), verify=True, **switches | {"seq": 16, "precision": "fp32"})
    (comparison,) = report.comparisons
    assert len(comparison.rows()) == 9 and report.agrees
    assert report.peak_bytes == pytest.approx(comparison.measured[PEAK], rel=0.03)


@pytest.mark.parametrize(
    ("family", "device", "setup"),
    [
        ("gemma2", "cpu", {}),  # under autocast, whose copies outlive their layers
        ("deepseek_v3", "cuda", {"gpus": 4, "sharding": "zero2"}),
        ("t5", "cpu", {"gpus": 8, "sharding": "zero3"}),
    ],
)
def test_a_trace_equals_the_formulas(family, device, setup):
    job, values = their_job(family, seed=0, scale=8, device=device)
    values |= {"num_layers" if family == "t5" else "num_hidden_layers": 5}
    job = Architecture.of(values).job(job.workload, "transformers", **setup)
    subject = TracedFamily(values, {})
    traced, predicted = subject.trace(subject.job(job.workload, job.stack, **setup)), predict(job)
    for key in predicted:
        share = 0.01 if key.endswith(("peak_bytes", "activation_bytes", "weights_bytes")) else 0
        assert traced.figures[key] == pytest.approx(predicted[key], rel=share), key
    assert subject.describe()["parameters_by_component"] == +Totals(job).parameters
    assert traced.flops_by_component == +Totals(job).flops
    assert subject.least_bytes(job) <= traced.figures[PEAK]


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "bart"])
def test_the_record_for_serving_equals_the_graphs(family):
    values = their_job(family, seed=1)[1] | {"tie_word_embeddings": family == "bart"}
    traced, graphed = TracedFamily(values, {}).served_model(), served_model(Architecture.of(values))
    assert sorted(traced.caches, key=repr) == sorted(graphed.caches, key=repr)
    assert traced.active_share == graphed.active_share
    for role in ("embedding", "head", "linear", "expert", "router", "other"):
        a, b = (sum(w.size for w in x.weights if w.role == role) for x in (traced, graphed))
        assert a == b, role


@pytest.mark.parametrize("family", ["olmo", "roberta"])  # whose losses are in fp32 and in bf16
def test_the_bound_that_spares_advice_a_trace_is_close_where_logits_make_the_peak(family):
    subject = TracedFamily(OLMO | {"model_type": family, "vocab_size": 10**5}, {})
    job = subject.job(Workload(500, 4, precision="bf16"), "transformers")
    assert 0.7 < subject.least_bytes(job) / subject.trace(job, False).figures[PEAK] <= 1


def test_a_state_does_not_grow_with_the_text(saved):
    values, _ = other_job("mamba2", seed=0)
    values["num_hidden_layers"] = 1
    record = cost(saved(values), serve=True, seq=400, users=3).to_dict()
    inner = 2 * values["hidden_size"]
    state = 4 * inner * 8 + 2 * (inner + 2 * 8) * 4  # in fp32, and the convolution's in bf16
    assert (record["method"], record["serving"]["kv_cache_bytes"]) == ("trace", 3 * state)


def test_advice_for_a_traced_family_fits(saved):
    path, job = saved(OLMO | {"hidden_size": 4096, "intermediate_size": 2**16}), {"gpu": "12GB"}
    report = cost(path, **job)
    changes = {key.removesuffix("_rank"): x for key, x in report.plan.change.changes.items()}
    assert report.fits is False and cost(path, **job, **changes).fits


@pytest.mark.parametrize(("lang", "words"), [("en", "vision tower"), ("zh", "视觉塔")])
def test_the_command_traces_the_text_model(cli, saved, tmp_path, lang, words):
    path = saved({"model_type": "llava", "text_config": OLMO, "vision_config": {"patch_size": 14}})
    page = tmp_path / "cost.html"
    done = cli("cost", path, "--set", "n_layers=3", "--json", "--html", page, "--lang", lang)
    record = json.loads(done.out)
    assert record["parameters"] == 2 * 50 * 16 + 3 * (4 * 16 * 16 + 3 * 16 * 24)
    assert record["method"] == "trace" and "OlmoForCausalLM" in record["notes"][0]
    assert words in page.read_text("utf-8")


def test_a_flat_config_is_not_taken_for_the_default_one():
    subject = TracedFamily(OLMO | {"model_type": "llava"}, {})
    assert (subject.config.d_model, subject.config.n_layers) == (16, 1)


def test_a_setting_that_the_formulas_refuse_is_traced(saved):
    values = OLMO | {"model_type": "llama", "hidden_act": "mish"}
    assert cost(saved(values)).to_dict()["method"] == "trace"
    assert cost(saved(values | {"hidden_act": "silu"})).to_dict()["method"] == "formula"


def test_a_family_of_ours_that_the_walk_lacks_is_traced_under_transformers():
    ours, theirs = (cost("tiny-bert", seq=8, stack=stack) for stack in (None, "transformers"))
    assert (ours.to_dict()["method"], theirs.to_dict()["method"]) == ("formula", "trace")
    assert ours.figures["flops.forward"] == theirs.figures["flops.forward"]


def test_a_config_in_four_bits_is_followed_under_lora(saved):
    stored = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    path = saved(OLMO | stored | {"model_type": "llama"})
    adapted, whole = cost(path, lora=2), cost(path)
    assert adapted.job.workload.quantize == "nf4" and "quantization" not in adapted.caveats
    assert whole.job.workload.quantize is None and "quantization" in whole.caveats


def test_what_cannot_be_traced_keeps_its_parameters(saved):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    report = cost(saved({"model_type": "clip_vision_model", "num_hidden_layers": 1, **sizes}))
    assert report.parameters > 3 * 32 * 32 * 8 and report.peak_bytes is None
    assert "Only the parameters are known" in repr(report)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ({"model_type": "no_such", "auto_map": {"AutoConfig": "a.B"}}, {}, "never run"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, {}, "9 of 8 experts"),
        (OLMO | {"num_hidden_layers": 10**9}, {}, "num_hidden_layers"),
        (OLMO, {"changes": {"depth": 2}}, "no setting 'depth'"),
        (OLMO, {"stack": "glassformer"}, "Without --stack glassformer"),
        (OLMO, {"optimizer": "muon"}, "Muon"),
        (OLMO | {"model_type": "roberta"}, {"seq": 99}, "positions for"),
    ],
)
def test_refusals(saved, values, options, message):
    with pytest.raises(UserError, match=message):
        cost(saved(values), **options)


def test_no_code_is_fetched_or_run(saved, tmp_path, monkeypatch):
    from transformers.integrations import hub_kernels
    from transformers.models.rwkv import modeling_rwkv

    asked = []
    monkeypatch.setattr(socket.socket, "connect", lambda *args: asked.append(args))
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", lambda *a, **_: asked.append(a), False)
    # On a machine with CUDA, this family asks for a kernel as it is built.
    for check in ("is_ninja_available", "is_torch_cuda_available", "is_kernels_available"):
        monkeypatch.setattr(modeling_rwkv, check, lambda: True)
    monkeypatch.setattr(hub_kernels, "is_kernels_available", lambda: True)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')", encoding="utf-8")
    values = {
        **{"model_type": "rwkv", "vocab_size": 9, "hidden_size": 4, "num_hidden_layers": 2},
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
        "attn_implementation": "someone/a-kernel",
    }
    report = cost(saved(values).parent, seq=2)
    assert report.peak_bytes and "was not run" in " ".join(repr(report).split())
    assert not asked and not (tmp_path / "ran").exists()
    modeling_rwkv.RwkvSelfAttention(modeling_rwkv.RwkvConfig(hidden_size=4))
    assert asked  # as it would have, left alone


def test_a_step_of_too_many_tensors_stops_and_still_has_its_parameters(saved, monkeypatch):
    monkeypatch.setattr("glassformer.verify.recorder._MOST_EVENTS", 20)
    report = cost(saved(OLMO), gpu="T4")
    assert report.parameters == 2 * 50 * 16 + 4 * 16 * 16 + 3 * 16 * 24
    assert (report.peak_bytes, report.fits) == (None, None) and "Shorten --seq" in report.obstacle
