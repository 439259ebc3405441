"""`cost --serve`, against real tensors, llama-quantize, and its own advice."""

import json
import shlex
import shutil
import subprocess

import numpy as np
import pytest
import torch
import transformers
from cost.random_jobs import FAMILIES, Dice, their_job

import glassformer
from glassformer.api import this_machine
from glassformer.api.cost import cost
from glassformer.config.presets import PRESETS
from glassformer.costing.hardware import CONTEXT_BYTES, GIB
from glassformer.costing.serving.gguf import MIXES
from glassformer.costing.serving.weights import FORMATS
from glassformer.decode.engines import load_to_decode, open_engine
from glassformer.decode.fast import native
from glassformer.errors import UserError
from glassformer.model.cache import KVCache
from glassformer.model.transformer import Transformer
from glassformer.store.bundle import Bundle
from glassformer.text.bpe import train_tokenizer

# Llama 3.1 8B: the weights of its blocks' matrices, their rows and their columns, and the rest.
BLOCKS, ROWS, COLUMNS, REST = 6_979_321_856, 32 * 43_008, 32 * 38_912, 1_050_939_392
LLAMA = {
    "model_type": "llama",
    **{"hidden_size": 4096, "intermediate_size": 14_336, "vocab_size": 128_256},
    **{"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8},
}


@pytest.fixture
def served(tmp_path):
    def report(values, **options):
        (path := tmp_path / "config.json").write_text(json.dumps(values), encoding="utf-8")
        return cost(path, serve=True, **options)

    return report


@pytest.mark.parametrize("family", FAMILIES)
def test_it_agrees_with_the_formulas_that_real_steps_confirm(served, family, tmp_path):
    job, values = their_job(family, 1)
    sizes = {"seq": job.workload.seq, "source_seq": job.workload.source_seq}
    report = served(values, users=3, quantize="bf16", **sizes)
    trained = cost(
        tmp_path / "config.json", batch=3, precision="bf16", stack="transformers", **sizes
    )
    unused = job.unused_embedding * job.config.vocab_size * job.config.d_model
    assert report.weight_bytes == 2 * (trained.parameters - unused)
    if not job.config.window:  # transformers drops a key one token sooner
        assert report.kv_cache_bytes == trained.figures["memory.kv_cache_bytes"]
    if not job.config.latent:  # whose cache transformers unpacks again
        assert report.deployment.decoding(3).flops == trained.other_flops()["decode_token"]


@pytest.mark.parametrize("name", [name for name in PRESETS if name.startswith("tiny")])
def test_weights_and_cache_are_those_of_the_real_model(name):
    config, ids = PRESETS[name], torch.ones(3, 20, dtype=torch.long)
    model, report = Transformer(config).bfloat16(), cost(name, serve=True, users=3, seq=20)
    assert report.weight_bytes == sum(p.nbytes for p in model.parameters())
    if config.encoder_only:
        assert report.kv_cache_bytes == 0 and "writes no text" in " ".join(repr(report).split())
        return
    with torch.no_grad():
        model(ids, source=ids if config.has_encoder else None, cache=(cache := KVCache(config)))
    assert report.kv_cache_bytes == sum(tensor.nbytes for tensor in cache.tensors)


def test_a_window_bounds_the_cache_and_eight_bits_halve_it():
    changes = {"window": 512, "window_layers": list(range(24))}
    wide, narrow = (
        cost("llama-3.1-8b", serve=True, users=5, seq=9000, changes=changes, cache_bits=bits)
        for bits in (16, 8)
    )
    assert wide.kv_cache_bytes == 5 * (24 * 512 + 8 * 9000) * 4096 == 2 * narrow.kv_cache_bytes


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, BLOCKS + BLOCKS // 4096),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, BLOCKS + 4 * ROWS),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, BLOCKS // 2 + BLOCKS // 16),
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, BLOCKS // 2 + BLOCKS * 5 // 128),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, BLOCKS + 3 * ROWS + 4 * COLUMNS),
        ({"quant_method": "mxfp4"}, 2 * BLOCKS),  # which is for experts alone
        (
            {"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["model.layers.*.self_attn"]},
            32 * (2 * 41_943_040 + 3 * 4096 * 14_336 + 4 * (2 * 14_336 + 4096)),
        ),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"0": {"weights": {"num_bits": 4, "group_size": 128}}},
                "ignore": ["lm_head", r"re:.*layers\.0\."],
            },
            BLOCKS // 32 * 2 + 31 * (BLOCKS // 64 + BLOCKS // 32 // 64),
        ),
    ],
)
def test_it_follows_a_configs_own_quantization(served, settings, size):
    values = LLAMA | {"torch_dtype": "float16", "quantization_config": settings}
    assert served(values).weight_bytes == size + 2 * REST
    assert served(values, quantize="bf16").weight_bytes == 2 * (BLOCKS + REST)


@pytest.mark.parametrize("settings", [{"quant_method": "hqq"}, {"quant_method": "awq", "bits": 0}])
def test_an_unknown_quantization_is_refused_by_name(served, settings):
    with pytest.raises(UserError, match=f"{settings['quant_method']}.*--quantize"):
        served(LLAMA | {"quantization_config": settings})


def test_weights_are_of_their_own_type(served, tmp_path):
    assert served(LLAMA | {"dtype": "float32"}).weight_bytes == 4 * (BLOCKS + REST)
    assert "taken to be bf16" in served(LLAMA).to_dict()["notes"][0]
    model = Transformer(PRESETS["tiny-llama"])
    assert cost(model, serve=True).weight_bytes == sum(p.nbytes for p in model.parameters())
    model.decoder.blocks[0].ffn = torch.nn.Identity()
    with pytest.raises(UserError, match=r"decoder\.blocks\.0\.ffn"):
        cost(model, serve=True)


def test_fp8_is_what_transformers_holds(served):
    from transformers.integrations.finegrained_fp8 import FP8Linear

    values = LLAMA | {"hidden_size": 192, "intermediate_size": 300, "num_hidden_layers": 1}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**values)).bfloat16()
        held = sum(p.nbytes for p in model.parameters())
        for layer in model.model.layers.modules():
            if isinstance(layer, torch.nn.Linear):
                fp8 = FP8Linear(layer.in_features, layer.out_features, block_size=(128, 128))
                held += sum(p.nbytes for p in fp8.parameters()) - layer.weight.nbytes
    assert served(values, quantize="fp8").weight_bytes == held


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp's programs on PATH")
@pytest.mark.parametrize(
    ("mix", "hidden", "is_tied"),
    [*zip(MIXES, [96] * 5, [0, 1] * 3, strict=False), ("q4_k_m", 256, 0)],
)
def test_gguf_tensors_are_the_size_that_llama_quantize_makes(
    served, tmp_path, mix, hidden, is_tied
):
    gguf = pytest.importorskip("gguf")
    n_layers, source, result = 9, tmp_path / "f16.gguf", tmp_path / "small.gguf"
    block = {"attn_q": (256, 256), "attn_k": (64, 256), "attn_v": (64, 256), "attn_norm": (256,)}
    block |= {"attn_output": (256, 256), "ffn_norm": (256,), "ffn_down": (256, hidden)}
    block |= dict.fromkeys(("ffn_gate", "ffn_up"), (hidden, 256))
    shapes = {f"blk.{i}.{name}": shape for i in range(n_layers) for name, shape in block.items()}
    shapes |= dict.fromkeys(("token_embd", "output")[: 2 - is_tied], (300, 256))
    writer = gguf.GGUFWriter(source, "llama")
    writer.add_block_count(n_layers)
    writer.add_context_length(64)
    writer.add_embedding_length(256)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(4)
    writer.add_head_count_kv(1)
    writer.add_layer_norm_rms_eps(1e-5)
    for name, shape in (shapes | {"output_norm": (256,)}).items():
        writer.add_tensor(f"{name}.weight", np.zeros(shape, "f2" if shape[1:] else "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    subprocess.run(["llama-quantize", source, result, mix, "1"], check=True, capture_output=True)
    values = LLAMA | {"hidden_size": 256, "intermediate_size": hidden, "vocab_size": 300}
    values |= {"num_hidden_layers": n_layers, "num_attention_heads": 4, "num_key_value_heads": 1}
    report = served(values | {"tie_word_embeddings": bool(is_tied)}, quantize=mix)
    made = [int(tensor.n_bytes) for tensor in gguf.GGUFReader(result).tensors]
    assert sorted(report.deployment.weights.sizes) == sorted(made)
    assert report.weight_bytes == pytest.approx(result.stat().st_size, rel=0.01)


def test_modelopt_says_its_format_in_a_file_of_its_own(served, tmp_path):
    served(LLAMA)
    said = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(said), encoding="utf-8")
    assert cost(tmp_path, serve=True).weight_bytes == BLOCKS * 9 // 16 + 2 * REST


def test_mlx_quantizes_the_embeddings_too(served):
    settings = {"bits": 4, "group_size": 64, "lm_head": {"bits": 8, "group_size": 32}}
    table, report = 128_256 * 4096, served(LLAMA | {"quantization_config": settings})
    assert report.weight_bytes == (BLOCKS + table) * 9 // 16 + table * 9 // 8 + 2 * 65 * 4096


def test_advice_that_changes_the_model_is_not_said_to_leave_it_alone():
    report = cost("llama-3.1-8b", serve=True, gpu="3060", users=330)  # no count fits it as it is
    assert report.advice and "no change to the model" not in repr(report)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"gpu": "M2-Max", "gpus": 2}, "one GPU"),
        ({"gpu": "2x4090"}, "--gpu RTX-4090 --gpus 2"),
        ({"device": "cpu"}, "--gpu here"),
        ({"quantize": "int4"}, "awq, gptq"),
    ],
)
def test_what_cannot_be_served_so_is_refused(options, remedy):
    with pytest.raises(UserError, match=remedy):
        cost("tiny-llama", serve=True, **options)


def test_too_few_heads_are_copied():
    one, eight, sixteen = (cost("llama-3.1-8b", serve=True, gpus=n) for n in (1, 8, 16))
    assert one.kv_cache_bytes == eight.kv_cache_bytes == sixteen.kv_cache_bytes // 2
    norms, keys_and_values = 2 * 65 * 4096, 2 * 32 * 2 * 1024 * 4096
    assert sixteen.weight_bytes == one.weight_bytes + 15 * norms + keys_and_values
    assert "copies of each" in repr(sixteen).replace("\n ", "") and "copies" not in repr(eight)


def test_speed_follows_from_bandwidth_and_flops(cli):
    line = ("--serve", "--gpu", "H100", "--seq", 1000, "--efficiency", 0.5, "--json")
    serving = json.loads(cli("cost", "llama-3.1-8b", *line).out)["serving"]
    read = 2 * (BLOCKS + REST - 128_256 * 4096) + 1000 * 131_072
    assert serving["tokens_per_second"] == pytest.approx(0.5 * 3.35e12 / read)
    flops = 2 * 1000 * BLOCKS + 2 * 128_256 * 4096 + 32 * 4 * 4096 * 1000 * 1001 // 2
    assert serving["first_token_seconds"] == pytest.approx(flops / (0.4 * 989e12))


def test_more_users_read_more_of_the_experts(served):
    values = LLAMA | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
    way, expert = served(values, seq=1).deployment, 32 * 2 * 3 * 4096 * 14_336
    one, four, many = (way.decoding(n).bytes - n * way.cache_bytes for n in (1, 4, 500))
    assert many - one == 6 * expert
    draws = np.random.default_rng(0).random((20_000, 4, 8)).argsort()[..., :2]
    visited = np.mean([len(set(step.flat)) for step in draws])
    assert (four - one) / expert + 2 == pytest.approx(visited, rel=0.01)


@pytest.mark.parametrize("seed", range(16))
def test_the_limits_are_tight_and_advice_pasted_back_fits(served, cli, seed):
    pick = Dice(seed).pick
    values = their_job(pick(*FAMILIES), seed, scale=8)[1]
    options = {"users": pick(1, 40), "quantize": pick(None, None, *FORMATS[:: pick(1, 7)])}
    room = served(values, **options).deployment.peak * pick(3, 0.9, 0.5, 0.2)
    options["gpu"] = f"{(CONTEXT_BYTES + room) / GIB:.6f}GB"
    report = served(values, **options)
    answers = report.answers
    for name, most in ("users", answers.max_users), ("gpus", answers.min_gpus):
        assert not most or served(values, **options | {name: most}).fits
    assert not served(values, **options | {"users": answers.max_users + 1}).fits
    assert not answers.max_context or served(values, **options, seq=answers.max_context).fits
    for advice in report.to_dict()["serving"]["advice"]:
        again = json.loads(cli(*shlex.split(advice["command"])[1:], "--json").out)
        assert again["fits"] and again["serving"]["gpus"] == advice["gpus"]
    assert report.fits or report.advice or "Even in 4 bits" in repr(report)


def test_this_machine_is_measured(cli, monkeypatch):
    monkeypatch.setattr("glassformer.api.this_machine._STREAMED_BYTES", 2**22)
    monkeypatch.setattr("glassformer.api.this_machine._SECONDS", 0)
    line = ("cost", "tiny-llama", "--serve", "--gpu", "here", "--device", "cpu", "--json")
    record = json.loads(cli(*line).out)
    assert record["fits"] and record["serving"]["context_bytes"] == 0
    assert record["serving"]["weight_bytes"] == 4 * record["parameters"]  # as our engine has them
    assert record["gpu"]["bandwidth"] > 0 and record["serving"]["tokens_per_second"] > 0
    asked = json.loads(cli(*line, "--utilization", "0.4").out)
    assert record["serving"]["utilization"] > asked["serving"]["utilization"] == 0.4


def test_changes_are_served_and_an_edit_of_the_blocks_is_refused():
    whole, cut = (cost("llama-3.1-8b", serve=True, changes=c) for c in ({}, {"n_layers": 8}))
    assert whole.kv_cache_bytes == 4 * cut.kv_cache_bytes
    assert "--set n_layers=8" in cut.command(cut.deployment)

    def edit(model):
        model.decoder.blocks[0].ffn = torch.nn.Identity()

    with pytest.raises(UserError, match="no figures for a changed model"):
        cost("tiny-llama", serve=True, edit=edit)


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_on_a_cpu_the_weights_take_what_the_engine_holds(quantize, tmp_path, monkeypatch):
    monkeypatch.setattr(this_machine, "_least_seconds", lambda work: 1.0)
    monkeypatch.setattr(this_machine, "_STREAMED_BYTES", 4096)
    shape = glassformer.ModelConfig(512, 512, 1, 4, 1024, context=8)
    bundle = Bundle(glassformer.Transformer(shape), train_tokenizer([], 257))
    folder = glassformer.export(bundle, "hf", tmp_path / "model", "bf16").path
    native.load()
    programs = open_engine(load_to_decode(folder, "cpu", quantize)).programs.values()
    held = sum({x.data_ptr(): x.nbytes for each in programs for x in each.tensors}.values())
    report = glassformer.cost(folder, serve=True, gpu="here", device="cpu", quantize=quantize)
    assert report.to_dict()["serving"]["weight_bytes"] == pytest.approx(held, rel=0.05)
