"""Which engine a model gets, and what becomes of the compiled kernels."""

import gc
import platform
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from strategies import random_model

import glassformer
from glassformer.config.presets import PRESETS
from glassformer.decode import engines
from glassformer.decode.checked import CheckedEngine
from glassformer.decode.eager import EagerEngine
from glassformer.decode.engines import JobSize, load_to_decode, open_engine
from glassformer.decode.fast import native
from glassformer.decode.fast.engine import FastEngine
from glassformer.decode.fast.record import Unrecordable, record
from glassformer.decode.translate import Choices, Translator
from glassformer.edits.departures import Departures
from glassformer.errors import UserError
from glassformer.faster.layers import FastRMSNorm
from glassformer.faster.stand_in import use_faster_equals
from glassformer.model.attention import MultiHeadAttention
from glassformer.model.layers import RMSNorm
from glassformer.model.lora import add_lora
from glassformer.model.transformer import Embedding
from glassformer.store.bundle import Bundle
from glassformer.store.folder import save_folder
from glassformer.text.bpe import train_tokenizer

PROMPT = [[5, 6, 7]]


@pytest.fixture(autouse=True)
def compiled():
    native.load()


def bundle_of(preset="tiny-gpt", **changes):
    return Bundle(random_model(PRESETS[preset].replace(**changes)), None)


def logits(engine):
    return engine.start(1).feed(PROMPT)


@pytest.mark.parametrize("preset", ["tiny-gpt", "tiny-gemma", "tiny-moe", "tiny-t5"])
@pytest.mark.parametrize("attention", ["fused", "explicit"])
def test_the_fast_engine_is_the_default(preset, attention):
    bundle = bundle_of(preset)
    bundle.model.use_attention(attention)
    assert isinstance(open_engine(bundle), FastEngine)


@pytest.mark.parametrize("mechanism", ["latent", "linear"])
def test_a_stock_mechanism_without_a_kernel_runs_eagerly_and_refuses_int8(mechanism):
    bundle = bundle_of(f"tiny-{mechanism}")
    assert type(open_engine(bundle, note=pytest.fail)) is EagerEngine
    with pytest.raises(UserError, match=f"int8: there is no kernel for {mechanism} attention"):
        open_engine(bundle, "int8")


def test_fp32_copies_no_matrix():
    model = (bundle := bundle_of("tiny-moe")).model
    programs = open_engine(bundle).programs.values()
    used = {op.weight.value for x in programs for ops in (x.ops, *x.experts) for op in ops}
    assert {m.weight.data_ptr() for m in model.modules() if type(m) is torch.nn.Linear} <= used


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_changed_weights_are_noticed(quantize):
    bundle = bundle_of()
    before = logits(open_engine(bundle, quantize))
    bundle.model.decoder.blocks[0].ffn.down.weight.data.neg_()
    after, expected = logits(open_engine(bundle, quantize)), logits(EagerEngine(bundle.model))
    assert np.abs(after - expected).max() < 0.1 * np.abs(before - expected).max()


def test_a_model_is_recorded_again_only_for_other_tensors(monkeypatch):
    model, calls = (bundle := bundle_of()).model, []
    monkeypatch.setattr(engines, "record", lambda model: calls.append(1) or record(model))
    ffn = model.decoder.blocks[0].ffn
    for n_calls, change in [
        (1, lambda: None),
        (1, lambda: model.decoder.embedding.positions.weight.data.normal_()),
        (1, lambda: setattr(ffn.up.weight, "data", -ffn.up.weight.data)),
        (2, lambda: setattr(ffn.up, "bias", torch.nn.Parameter(ffn.up.bias.data + 1))),
        (3, lambda: add_lora(model, 2)),
    ]:
        change()
        found = logits(open_engine(bundle))
        np.testing.assert_allclose(found, logits(EagerEngine(model)), atol=1e-5)
        assert len(calls) == n_calls


def test_a_model_that_has_decoded_can_be_freed():
    open_engine(bundle := bundle_of())
    weight = weakref.ref(bundle.model.head.weight)
    del bundle
    gc.collect()
    assert weight() is None


def test_a_bundle_is_quantized_once():
    bundle = bundle_of()
    assert open_engine(bundle, "int8") is open_engine(bundle, "INT8")


@pytest.mark.parametrize(
    "alter",
    [
        lambda ffn: ffn.register_forward_hook(lambda module, inputs, output: 0 * output),
        lambda ffn: setattr(ffn, "activation", torch.nn.Tanh()),
        lambda ffn: setattr(ffn, "activation", torch.nn.PReLU()),
        lambda ffn: setattr(ffn, "activation", torch.nn.ReLU()),
        lambda ffn: setattr(ffn, "activation", torch.nn.Dropout(1.0)),
    ],
)
def test_a_changed_model_runs_itself_and_int8_is_refused_by_name(alter):
    bundle = bundle_of()
    open_engine(bundle, "int8")
    alter(bundle.model.decoder.blocks[0].ffn)
    with pytest.warns(UserWarning, match="decoder.blocks.0.ffn"):
        assert isinstance(open_engine(bundle), CheckedEngine)
    with pytest.raises(UserError, match=r"cannot run in int8: decoder\.blocks\.0\.ffn"):
        open_engine(bundle, "int8")


@pytest.mark.parametrize("axis", [0, 1])
def test_int8_notices_weights_that_only_change_places(axis):
    bundle = bundle_of()
    weight = bundle.model.decoder.blocks[0].ffn.down.weight.data
    weight.copy_((64 * weight).round() / 64)  # so that any order gives the same sum
    before = open_engine(bundle, "int8")
    weight.copy_(weight.flip(axis))
    assert open_engine(bundle, "int8") is not before


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_adapters_faster_equals_and_training_mode_keep_the_kernels(quantize):
    model = (bundle := bundle_of("tiny-llama", dropout=0.5)).model
    add_lora(model, 2)
    expected = logits(EagerEngine(model.eval()))
    use_faster_equals(model.train(), Departures())
    engine = open_engine(bundle, quantize)
    assert isinstance(engine, FastEngine) and all(each.training for each in model.modules())
    np.testing.assert_allclose(logits(engine), expected, atol=0.05 if quantize else 1e-5)


def test_a_stock_model_without_kernels_has_the_faster_equals_in_a_twin():
    model = (bundle := bundle_of("tiny-llama")).model.double().train()
    twin = open_engine(bundle).model
    assert type(twin.decoder.norm) is FastRMSNorm and not twin.decoder.training
    assert type(model.decoder.norm) is RMSNorm and model.decoder.training


@pytest.mark.parametrize(
    ("owner", "forward", "said"),
    [
        (MultiHeadAttention, lambda s, x, **_: s.core(x, x, x, torch.ones(1, 1)), "mask"),
        (MultiHeadAttention, lambda s, x, **_: s.core(x, x, x, "causal"), "mask"),
        (MultiHeadAttention, lambda s, x, **_: s.core(x, x, x, None, bias=1), "argument"),
        (MultiHeadAttention, lambda s, x, **_: x.add(x, alpha=2), "argument"),
        (MultiHeadAttention, lambda s, x, **_: x.to(torch.bfloat16), "for to"),
        (MultiHeadAttention, lambda s, x, **_: F.relu(x, inplace=True), "in place"),
        (MultiHeadAttention, lambda s, x, **_: F.linear(x, x.view(1, -1)), "weights"),
        (MultiHeadAttention, lambda s, x, **_: x[..., range(63, -1, -1)], "getitem"),
        (MultiHeadAttention, lambda s, x, **_: x.view(2, -1).softmax(dim=-1), "softmax"),
        (MultiHeadAttention, lambda s, x, **_: x.view(2, -1).sum(dim=-1), "sum"),
        (MultiHeadAttention, lambda s, x, **_: x.gather(-1, x), "gather"),
        (MultiHeadAttention, lambda s, x, **_: x / x, "divide"),
        (Embedding, lambda s, ids, positions: s.tokens(ids // 2), "ids"),
    ],
)
def test_the_recorder_refuses_what_it_would_ignore(owner, forward, said, monkeypatch):
    monkeypatch.setattr(owner, "forward", forward)
    with pytest.raises(Unrecordable, match=rf"in decoder\..*{said}"):
        record(bundle_of().model)


def test_the_recorder_refuses_experts_that_differ_in_more_than_their_weights():
    model = bundle_of("tiny-moe").model
    model.decoder.blocks[1].ffn.experts[5].activation = torch.nn.ReLU()
    with pytest.raises(Unrecordable, match=r"blocks\.1\.ffn, .* not alike"):
        record(model)


def test_an_unknown_quantization_is_refused():
    with pytest.raises(UserError, match="int8, int4"):
        open_engine(bundle_of(), "int2")


def test_int8_copes_with_a_channel_that_is_far_louder_than_the_rest():
    bundle = bundle_of(tie_embeddings=False, d_model=256)
    bundle.model.decoder.norm.bias.data[3] = 300
    weight = bundle.model.head.weight.data
    weight[:, 3] /= 10  # as training leaves it
    exact, ours = (logits(open_engine(bundle, quantize)) for quantize in (None, "int8"))
    step = weight.abs().amax(dim=1, keepdim=True) / 127
    weight.copy_((weight / step).round() * step)
    plainly_rounded = logits(open_engine(bundle))
    assert (ours - exact).std() < 0.4 * (plainly_rounded - exact).std()


def test_int8_sums_do_not_overflow_in_a_very_wide_layer():
    bundle = bundle_of(n_layers=1, d_ff=2**15, activation="relu")
    ffn = bundle.model.decoder.blocks[0].ffn
    with torch.no_grad():  # every code and every input is then as large as it can be
        ffn.up.weight.zero_()
        ffn.up.bias.zero_()[::32] = 1
        ffn.down.weight.zero_()[::2, ::32] = 1e-3
    exact, rounded = (logits(open_engine(bundle, quantize)) for quantize in (None, "int8"))
    assert np.abs(rounded - exact).max() < 0.1 * exact.std()


def test_an_int8_engine_holds_a_byte_a_weight_and_nothing_of_the_model():
    bundle = bundle_of(d_model=256, d_ff=1024)
    n_weights = sum(p.numel() for p in bundle.model.parameters())
    parameters = [weakref.ref(p.untyped_storage()) for p in bundle.model.parameters()]
    engine = open_engine(bundle, "int8")
    del bundle
    gc.collect()
    assert not any(parameter() is not None for parameter in parameters)
    held = {t.data_ptr(): t.nbytes for program in engine.programs.values() for t in program.tensors}
    assert sum(held.values()) < 1.1 * n_weights


def test_a_folder_opened_in_int8_keeps_no_other_weights(tmp_path):
    tokenizer = train_tokenizer(["to be or not to be"], 260)
    bundle = Bundle(bundle_of(vocab_size=tokenizer.vocab_size).model.bfloat16(), tokenizer)
    save_folder(bundle, tmp_path)
    opened = load_to_decode(tmp_path, quantize="int8")
    assert all(parameter.is_meta for parameter in opened.model.parameters())
    exact = logits(EagerEngine(bundle.model.float()))
    assert np.abs(logits(open_engine(opened, "int8")) - exact).max() < 0.1 * exact.std()


def test_threads_may_decode_at_once(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    bundle = bundle_of(d_model=256)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: logits(open_engine(bundle)), range(16)))
    np.testing.assert_allclose(found, [logits(EagerEngine(bundle.model))] * 16, atol=1e-5)


def test_whole_tasks_go_to_threads_of_their_own_and_give_the_same_logits(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    engine = open_engine(bundle_of("tiny-llama", context=1024))
    prompts = [[n % 50 for n in range(length)] for length in (3, 700, 20, 300, 1)]

    def read(prompt):
        state = engine.start(1)
        return state.decoder.n_threads, state.feed([prompt]).tobytes()

    assert engine.map(read, prompts) == [(1, read(prompt)[1]) for prompt in prompts]
    assert engine.map(read, prompts[:1])[0][0] == 2


@pytest.fixture
def waits(monkeypatch):
    """The kernels are not compiled until a job has waited for them, as this list records."""
    waits = []
    monkeypatch.setattr(native, "is_compiled", lambda: bool(waits))
    monkeypatch.setattr(native, "load", lambda load=native.load: waits.append(1) or load())
    return waits


def with_tokenizer(preset):
    tokenizer = train_tokenizer(["to be or not to be"], 260, end_sources="transformer" in preset)
    return Bundle(bundle_of(preset, vocab_size=tokenizer.vocab_size).model, tokenizer)


def test_a_short_first_job_does_not_wait_and_a_long_one_does(waits):
    writer = with_tokenizer("tiny-llama")
    short = glassformer.generate(writer, "to", max_tokens=5, temperature=0)
    assert not waits
    long = glassformer.stream(writer, "to", max_tokens=10**6, temperature=0)
    assert waits and short.text.startswith(next(long))


def test_a_first_translation_waits_once_the_lines_are_many(waits, monkeypatch):
    monkeypatch.setattr(engines, "LONG_JOB_SECONDS", 0.02)
    translator = Translator(with_tokenizer("tiny-transformer"), Choices(max_tokens=2), print)
    list(translator.translate(["to be"]))
    assert not waits
    list(translator.translate(["to be or not to be " * 4] * 300))
    assert isinstance(translator.engine, FastEngine)


def test_a_first_chat_takes_up_the_kernels_at_the_turn_after_they_are_ready(waits):
    chat = glassformer.chat(with_tokenizer("tiny-llama"), max_tokens=2, note=print)
    chat.say("to")
    assert not waits and chat.current_engine() is chat.current_engine()
    waits.append(1)
    assert isinstance(chat.current_engine(), FastEngine)


def test_a_compiler_that_fails_costs_only_speed(monkeypatch):
    def fail():
        raise native.CompileError("no LLVM")

    monkeypatch.setattr(native, "is_compiled", lambda: False)
    monkeypatch.setattr(native, "load", fail)
    bundle = bundle_of()
    with pytest.warns(UserWarning, match="no LLVM"):
        found = logits(open_engine(bundle, size=JobSize(10**6, 10**6)))
    np.testing.assert_allclose(found, logits(EagerEngine(bundle.model)), atol=1e-5)


def test_a_damaged_kernel_file_is_never_linked(monkeypatch, tmp_path):
    whole, path, builds = native.object_path().read_bytes(), tmp_path / "kernels.o", []
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 1
    monkeypatch.setattr(native, "object_path", lambda: path)
    monkeypatch.setattr(native, "_compile_in_background", lambda: builds.append(1))
    for content in (b"", whole[:20], whole[:-1], flipped, bytes(len(whole))):
        path.write_bytes(content)
        assert not native.is_compiled()
    path.write_bytes(whole)
    assert native.is_compiled() and len(builds) == 5


def test_an_interrupt_stops_the_tasks_that_are_under_way(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    engine, threads, finished = open_engine(bundle_of()), [], []
    both_began, caught = threading.Barrier(2), threading.Event()

    def work(task):
        threads.append(threading.current_thread())
        both_began.wait(20)
        if task == 0:
            raise KeyboardInterrupt  # the caller meets it where it would meet its own
        caught.wait(20)
        finished.append(logits(engine))

    with pytest.raises(KeyboardInterrupt):
        engine.map(lambda task: work(task) if task < 2 else None, range(4))
    caught.set()
    for thread in threads:
        thread.join()
    assert not finished


FORKING = """
import multiprocessing, sys, torch, glassformer

def write(bundle):
    torch.ones(2**20).exp()  # large enough for OpenMP
    found = glassformer.generate(bundle, ["to be", "or not"] * 4, max_tokens=5, temperature=0)
    return found.token_ids, torch.get_num_threads()

def write_as_loaded(_):
    return write(loaded)

torch.set_num_threads(2)
loaded = glassformer.load(sys.argv[1], device="cpu")
expected = write(loaded)
with multiprocessing.get_context("fork").Pool(2) as pool:
    found = pool.map_async(write, [loaded, loaded]).get(30)
    found += pool.map_async(write_as_loaded, range(2)).get(30)
assert found == [expected] * 4 and write(loaded) == expected
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only on Linux is it safe to fork")
def test_a_forked_pool_generates_after_its_parent_has(monkeypatch, tmp_path):
    tokenizer = train_tokenizer(["to be or not to be"], 260)
    model = bundle_of(vocab_size=tokenizer.vocab_size, d_model=256).model
    save_folder(Bundle(model, tokenizer), tmp_path)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    done = subprocess.run(
        [sys.executable, "-c", FORKING, tmp_path], capture_output=True, text=True, encoding="utf-8"
    )
    assert done.returncode == 0, done.stderr[-2000:]


def test_without_a_cache_folder_the_kernels_go_to_a_temporary_one(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    path = native.object_path.__wrapped__()
    assert path.parent.is_dir() and tmp_path not in path.parents


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")
@pytest.mark.slow
def test_the_kernels_compile_and_agree_with_narrow_vectors(monkeypatch, tmp_path):
    """Four lanes and no fused multiply-add, from a cache whose file is cut short."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("NUMBA_CPU_NAME", "x86-64-v2")
    native.object_path.__wrapped__().write_bytes(native.object_path().read_bytes()[:20_000])
    tests = [
        Path(__file__).with_name("test_parity.py"),
        "-k",
        "awkward or likeliest or bit or product",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *tests], capture_output=True, text=True, encoding="utf-8"
    )
    assert done.returncode == 0, done.stdout[-2000:]
    assert len(list(tmp_path.glob("glassformer/*.o"))) == 1
