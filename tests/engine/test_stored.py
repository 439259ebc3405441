"""Weights that are read as they are stored, and quantized ones that are kept in the cache."""

import os

import numpy as np
import pytest
import torch
from strategies import random_model

from glassformer import ModelConfig, UserError, chat, generate, load
from glassformer.decode.engines import WithoutKernels, load_to_decode, open_engine
from glassformer.decode.fast import native, quantize, weight_cache
from glassformer.store.bundle import Bundle
from glassformer.store.folder import save_folder
from glassformer.text.bpe import train_tokenizer

SMALL = ModelConfig(vocab_size=257, d_model=32, n_layers=1, n_heads=2, d_ff=48, context=16)


def saved(folder, config=SMALL):
    folder.mkdir(exist_ok=True)
    save_folder(Bundle(random_model(config).bfloat16(), train_tokenizer([], 257)), folder)
    return folder


def logits(bundle):
    return open_engine(bundle).start(1).feed([[1, 2, 3]]).copy()


def test_a_bf16_folder_decodes_from_its_own_bytes_as_it_does_in_fp32(tmp_path, monkeypatch):
    native.load()
    stored, wide = load_to_decode(saved(tmp_path), "cpu"), load(tmp_path, "cpu")
    assert {x.dtype for x in stored.model.parameters()} == {torch.bfloat16}
    assert np.array_equal(logits(stored), logits(wide))
    monkeypatch.setattr(native, "is_compiled", lambda: False)
    assert isinstance(open_engine(stored), WithoutKernels)
    assert np.array_equal(logits(stored), logits(wide))


def test_a_model_without_kernels_is_widened(tmp_path):
    stored = load_to_decode(saved(tmp_path, SMALL.replace(segments=2)), "cpu")
    assert np.array_equal(logits(stored), logits(load(tmp_path, "cpu")))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Its folder, and a list that grows by one whenever a model is quantized."""
    native.load()
    folder, made, listen = tmp_path / "cache", [], quantize.usual_inputs
    folder.mkdir()
    monkeypatch.setattr(weight_cache, "cache_folder", lambda: folder)
    monkeypatch.setattr(weight_cache, "SMALLEST", 0)
    monkeypatch.setattr(quantize, "usual_inputs", lambda *x: made.append(1) or listen(*x))
    return folder, made


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_a_second_start_maps_what_the_first_made(name, cache, tmp_path):
    model, (_, made) = saved(tmp_path / "model"), cache
    first, second = (logits(load_to_decode(model, quantize=name)) for _ in range(2))
    assert np.array_equal(first, second) and len(made) == 1


def test_new_weights_in_the_same_place_are_quantized_anew(cache, tmp_path):
    model = saved(tmp_path / "model")
    before, file = logits(load_to_decode(model, quantize="int4")), model / "model.safetensors"
    stamp, content = file.stat(), file.read_bytes()
    file.write_bytes(content[:-2000] + bytes(2000))
    os.utime(file, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))  # as `cp -p` would
    assert not np.array_equal(logits(load_to_decode(model, quantize="int4")), before)


@pytest.mark.parametrize(
    "damage",
    [
        lambda x: b"",
        lambda x: x[:-40],
        lambda x: x[:99] + bytes([x[99] ^ 1]) + x[100:],
        bytes.upper,
    ],
)
def test_a_damaged_file_is_made_again(damage, cache, tmp_path):
    model, (folder, made) = saved(tmp_path / "model"), cache
    expected = logits(load_to_decode(model, quantize="int4"))
    (file,) = folder.iterdir()
    file.write_bytes(damage(whole := file.read_bytes()))
    assert np.array_equal(logits(load_to_decode(model, quantize="int4")), expected)
    assert len(made) == 2 and file.read_bytes() == whole


def test_the_least_recently_used_go_when_the_cache_is_full(cache, tmp_path, monkeypatch):
    (folder, made), (a, b, c) = cache, (saved(tmp_path / name) for name in "abc")
    for model in (a, b):
        load_to_decode(model, quantize="int4")
    for file in folder.iterdir():
        os.utime(file, (0, 0))
    (folder / "notes.bin").write_text("not ours")
    monkeypatch.setenv(weight_cache.LIMIT_VARIABLE, str(2.5e-9 * file.stat().st_size))
    for model in (a, c, a):
        load_to_decode(model, quantize="int4")
    assert len(made) == 3 and len(list(folder.iterdir())) == 3
    monkeypatch.setenv(weight_cache.LIMIT_VARIABLE, "lots")
    with pytest.raises(UserError, match="GLASSFORMER_CACHE_GB must be a number"):
        load_to_decode(b, quantize="int4")


def test_a_limit_of_zero_keeps_nothing_new_and_uses_what_is_there(cache, tmp_path, monkeypatch):
    (folder, made), model = cache, saved(tmp_path / "model")
    load_to_decode(model, quantize="int4")
    monkeypatch.setenv(weight_cache.LIMIT_VARIABLE, "0")
    for name in ("int8", "int4"):
        load_to_decode(model, quantize=name)
    assert len(made) == 2 and len(list(folder.iterdir())) == 1


def test_a_file_that_has_vanished_does_not_keep_others_out(cache, tmp_path):
    (folder, made), model = cache, saved(tmp_path / "model")
    (folder / "weights-0.bin").symlink_to(tmp_path / "gone")
    for _ in range(2):
        load_to_decode(model, quantize="int4")
    assert len(made) == 1


def test_a_cache_that_cannot_be_written_costs_only_time(cache, tmp_path, monkeypatch):
    cache[0].rmdir()
    monkeypatch.setattr(quantize, "_NOTED_BYTES", 0)
    monkeypatch.setattr(quantize, "note_once", pytest.fail)  # it would say that the result is kept
    assert generate(saved(tmp_path / "model"), "a", max_tokens=2, quantize="INT4").token_ids


def test_with_no_cache_folder_no_weights_are_kept(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert weight_cache.place_for("model", weight_cache.SMALLEST) is None


def test_a_bundle_that_has_only_int4_weights_is_not_run_as_int8(tmp_path):
    with pytest.raises(UserError, match="opened in int4"):
        open_engine(load_to_decode(saved(tmp_path), quantize="int4"), "int8")


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_a_callers_autocast_and_default_dtype_do_not_reach_the_codes(name, tmp_path):
    model = saved(tmp_path, SMALL.replace(positions="learned", tie_embeddings=False))
    expected = logits(load_to_decode(model, quantize=name))
    with torch.autocast("cpu"):
        assert np.array_equal(logits(load_to_decode(model, quantize=name)), expected)
    torch.set_default_dtype(torch.float64)
    try:
        assert np.array_equal(logits(load_to_decode(model, quantize=name)), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", [None, "int8"])
def test_a_chat_follows_weights_that_are_changed_through_data(name, tmp_path):
    bundle = load(saved(tmp_path, SMALL.replace(context=64)), "cpu", torch.bfloat16)
    settings = {"max_tokens": 2, "temperature": 0, "logprobs": 0, "note": str, "quantize": name}
    earlier = chat(bundle, **settings)
    bundle.model.decoder.norm.weight.data *= 5
    later = chat(bundle, **settings)
    assert earlier.say("a") == later.say("a")
    assert earlier.last_answer.logprobs == later.last_answer.logprobs
