"""Published and recorded figures, each in its own convention."""

import pytest

from glassformer.api.cost import cost
from glassformer.config.presets import PRESETS
from glassformer.costing.states import states_of

GPT3 = PRESETS["gpt2-small"].replace(
    d_model=12_288, n_layers=96, n_heads=96, d_ff=49_152, context=2048
)
LLAMA_405B = PRESETS["llama-3.1-8b"].replace(d_model=16_384, n_layers=126, n_heads=128, d_ff=53_248)


def test_gpt3():
    report = cost(GPT3)
    assert report.parameters == pytest.approx(174.6e9, rel=1e-3)
    per_token = report.other_flops()["six_nd"] / report.job.workload.step_tokens
    assert per_token * 300e9 == pytest.approx(3.14e23, rel=2e-3)


def test_llama_3_405b():
    report = cost(LLAMA_405B)
    per_token = report.other_flops()["six_nd"] / report.job.workload.step_tokens
    assert per_token * 15.6e12 == pytest.approx(3.8e25, rel=2e-3)


def test_palm():
    palm = PRESETS["llama-3.1-8b"].replace(
        vocab_size=256_000,
        d_model=18_432,
        n_layers=118,
        n_heads=48,
        n_kv_heads=1,
        head_dim=256,
        d_ff=73_728,
        tie_embeddings=True,
    )
    per_token = cost(palm, seq=2048).other_flops()["palm"] / 2048
    share = per_token * 238_300 / (6144 * 275e12)
    assert share == pytest.approx(0.462, abs=1e-3)


@pytest.mark.parametrize(
    ("sharding", "gigabytes"), [("ddp", 120), ("zero1", 31.4), ("zero2", 16.6), ("zero3", 1.9)]
)
def test_zero(sharding, gigabytes):
    config = GPT3.replace(vocab_size=58_560, d_model=4096, n_layers=36, n_heads=32, d_ff=16_384)
    report = cost(config, precision="bf16", gpus=64, sharding=sharding)
    assert report.parameters == pytest.approx(7.5e9, rel=4e-4)
    held = sum(states_of(report.job).bytes_by_kind().values())
    assert held / 1e9 == pytest.approx(gigabytes, abs=0.05)


def test_a_shard_is_rounded_up_along_the_first_axis():
    one, three = (cost("tiny-llama", gpus=n, sharding="zero3").figures for n in (1, 3))
    rows = {1000: 334, 64: 22, 32: 11, 176: 59}
    block = 2 * rows[64] * 64 + 2 * rows[32] * 64 + 2 * rows[176] * 64 + rows[64] * (176 + 2)
    assert three["memory.weights_bytes"] == 4 * (2 * rows[1000] * 64 + 2 * block + rows[64])
    assert three["flops.train_step"] == one["flops.train_step"]


def test_korthikanti():
    """Their count leaves out the norms' statistics, which is all that the walk adds to it."""
    config = GPT3.replace(dropout=0.1, attention_dropout=0.1)
    report = cost(config, batch=2, seq=2048, precision="bf16", attention="explicit", device="cuda")
    saved = report.timeline.saved_by_module()
    layer = sum(size for path, size in saved.items() if path.startswith("decoder.blocks.7."))
    published = 2048 * 2 * 12_288 * (34 + 5 * 96 * 2048 // 12_288)  # sbh(34 + 5as/h)
    assert layer - published == 2 * 2 * 4 * (2 * 2048)


@pytest.mark.parametrize(
    ("name", "batch", "seq", "recompute", "flops", "peak"),
    [
        ("gpt2", 4, 512, False, 544_641_908_736, 6_824_562_264),
        ("smollm2-135m-instruct", 2, 1024, False, 695_784_701_952, 5_576_332_360),
        ("smollm2-135m-instruct", 2, 1024, True, 695_784_701_952, 2_978_411_592),
    ],
)
def test_recorded_peaks_of_transformers(shared, name, batch, seq, recompute, flops, peak):
    path = shared / f"configs/{name}.json"
    report = cost(path, batch=batch, seq=seq, recompute=recompute, stack="transformers")
    assert report.figures["flops.forward"] == flops
    assert report.peak_bytes == pytest.approx(peak, rel=1e-4)
    assert report.to_dict()["memory"]["peak_at"] == {"phase": "backward", "module": "log_softmax"}
