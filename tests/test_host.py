"""Containers, other processors and other devices, each simulated."""

import ctypes
import os
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import glassformer
from glassformer import host
from glassformer.cli import main
from glassformer.config.presets import PRESETS
from glassformer.decode.eager import EagerEngine
from glassformer.decode.fast.threads import pool_size
from glassformer.explanation.update import mean_loss, train_once
from glassformer.model import Transformer, devices
from glassformer.model.devices import free_bytes
from glassformer.step.batch import Batch
from glassformer.training.machine import measure_machine

CPU, GIB = torch.device("cpu"), 2**30
TINY = {"steps": 2, "changes": {"d_model": 16, "n_layers": 1}, "device": "cpu"}


@pytest.fixture
def book(tmp_path):
    path = tmp_path / "book.txt"
    path.write_bytes(b"The cat sat on the mat, and the dog ran. " * 100)
    return path


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Puts this process into control groups on a machine with 64 processors and 100 GiB free."""
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "THREADS" not in k})
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GIB))
    monkeypatch.setattr(host, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(host, "_ALL_GROUPS", tmp_path / "groups")

    def enter(own, files):
        (tmp_path / "own").write_text(own, encoding="utf-8")
        for name, value in files.items():
            (tmp_path / "groups" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "groups" / name).write_text(f"{value}\n", encoding="utf-8")
        host._processor_limit.cache_clear()

    yield enter
    host._processor_limit.cache_clear()
    torch.set_num_threads(1)


V1 = "4:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f\n1:name=systemd:/docker/1f\n"
LAYOUTS = {
    "v2": (
        "0::/\n",
        {
            "memory.max": 4 * GIB,
            "memory.current": 3 * GIB,
            "memory.stat": f"anon {2 * GIB}\nactive_file {GIB // 4}\ninactive_file {3 * GIB // 4}",
            "cpu.max": "150000 100000",
        },
    ),
    "v2, limited from above": (
        "0::/pod/job\n",
        {
            "pod/memory.max": 4 * GIB,
            "pod/memory.current": 2 * GIB,
            "pod/cpu.max": "200000 100000",
            "pod/job/memory.max": "max",
            "pod/job/memory.current": GIB,
            "pod/job/cpu.max": "max 100000",
        },
    ),
    "v1": (
        V1,
        {
            "memory/memory.limit_in_bytes": 4 * GIB,
            "memory/memory.usage_in_bytes": 3 * GIB,
            "memory/memory.stat": f"inactive_file 5\ntotal_inactive_file {GIB}",
            "cpu/cpu.cfs_quota_us": 100000,
            "cpu/cpu.cfs_period_us": 50000,
        },
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_container_with_two_gibibytes_free_and_two_processors(container, layout):
    container(*LAYOUTS[layout])
    assert free_bytes(CPU) == 2 * GIB
    assert GIB < measure_machine(CPU, 1, "fp32", timed=False).memory_bytes < 2 * GIB
    assert [host.allowed_threads(wanted) for wanted in (1, 32)] == [1, 2]


@pytest.mark.parametrize("own", ["", V1])
def test_no_limit(container, own):
    files = {"memory/memory.limit_in_bytes": 2**63 - 4096, "memory/memory.usage_in_bytes": GIB}
    container(own, files | {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000})
    assert (host.free_memory(), host.allowed_threads(80)) == (100 * GIB, 80)


def test_affinity_limits_the_threads_unless_the_user_has_chosen(container, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 4, 5})
    container("", {})
    assert host.allowed_threads(32) == 3
    os.environ["OMP_NUM_THREADS"] = "32"
    assert host.allowed_threads(32) == 32


def test_the_functions_keep_to_the_limit_and_leave_their_callers_settings(
    container, book, tmp_path, monkeypatch
):
    container("0::/\n", {"cpu.max": "100000 100000"})
    torch.set_num_threads(3)
    threads, options, decode, library = [], [], Transformer.decode, ctypes.CDLL
    libc = SimpleNamespace(mallopt=lambda *option: options.append(option))

    def counting_decode(*arguments, **keywords):
        threads.append(torch.get_num_threads())
        return decode(*arguments, **keywords)

    def settings():
        precision = torch.backends.mkldnn.matmul.fp32_precision
        return torch.get_num_threads(), torch.get_rng_state().tolist(), precision

    monkeypatch.setattr(ctypes, "CDLL", lambda x, *a, **k: library(x, *a, **k) if x else libc)
    before = settings()
    run = glassformer.train(book, out=tmp_path / "m", progress=False, **TINY)
    monkeypatch.setattr(Transformer, "decode", counting_decode)
    glassformer.evaluate(run.folder, book, device="cpu", progress=False)
    EagerEngine(glassformer.load(run.folder, "cpu").model).start(1).feed([[1, 2]])
    assert (set(threads), pool_size()) == ({1}, 1)
    assert (settings(), options) == (before, [])


def test_training_keeps_to_the_limit(container, book, tmp_path):
    container("0::/\n", {"cpu.max": "100000 100000"})
    torch.set_num_threads(3)
    threads = set()
    glassformer.train(
        book, out=tmp_path / "m", progress=lambda _: threads.add(torch.get_num_threads()), **TINY
    )
    assert threads == {1}


@pytest.mark.skipif(sys.platform != "linux", reason="mallopt is glibc's")
def test_the_command_sets_up_its_own_process(container, monkeypatch):
    container(*LAYOUTS["v2"])
    options = []
    libc = SimpleNamespace(mallopt=lambda *option: options.append(option))
    monkeypatch.setattr(ctypes, "CDLL", lambda _: libc)
    monkeypatch.setattr(main.gc, "set_threshold", lambda _: None)
    monkeypatch.setattr(main, "run", sys.exit)
    monkeypatch.setattr(sys, "argv", ["glassformer", "train"])
    with pytest.raises(SystemExit):
        main.main()
    assert (os.environ["OMP_NUM_THREADS"], os.environ["RAYON_NUM_THREADS"]) == ("2", "2")
    assert len(options) == 2


class Products(TorchDispatchMode):
    """A oneDNN that rounds the inputs of these products whenever it is allowed to."""

    def __init__(self, rounded):
        super().__init__()
        self.rounded = rounded

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name not in ("mm", "bmm"):
            return func(*args, **kwargs or {})
        if name in self.rounded and torch.backends.mkldnn.matmul.fp32_precision == "bf16":
            args = [tensor.bfloat16() for tensor in args]
        return func(*(tensor.double() for tensor in args)).float()


@pytest.mark.parametrize("rounded", [(), ("mm",), ("bmm",)])
def test_fp32_products_go_to_onednn_only_if_it_keeps_them_exact(rounded, monkeypatch):
    monkeypatch.setattr(devices, "has_fast_bf16", lambda _: True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    monkeypatch.setattr(devices, "onednn_stays_exact", devices.onednn_stays_exact.__wrapped__)
    setting = torch.backends.mkldnn.matmul
    before = setting.fp32_precision
    with Products(rounded), devices.quick_fp32(CPU):
        assert setting.fp32_precision == (before if rounded else "bf16")
    assert setting.fp32_precision == before


class NoDoubles(TorchDispatchMode):
    """Apple's GPUs have no float64. Here a tensor is on one, unless it descends from a `.cpu()`."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        on_cpu = any(hasattr(argument, "on_cpu") for argument in tree_leaves(args))
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if on_cpu:
                tensor.on_cpu = True
            else:
                assert tensor.dtype != torch.float64, f"{func} makes a float64 on the device"
        return result


@pytest.mark.parametrize("preset", ["tiny-transformer", "tiny-gpt", "tiny-llama"])
def test_no_float64_reaches_the_device(preset, monkeypatch):
    def to_cpu(tensor):
        copy = tensor.clone()
        copy.on_cpu = True
        return copy

    monkeypatch.setattr(torch.Tensor, "cpu", to_cpu)
    model, ids = Transformer(PRESETS[preset].replace(vocab_size=16)), torch.tensor([[1, 2, 3]])
    has_encoder = model.config.has_encoder
    batch = Batch(ids, ids, ids if has_encoder else None)
    with NoDoubles():
        mean_loss(model(ids, source=batch.source), batch).backward()
        training = train_once(model, batch, {}, None)
        EagerEngine(model).start(1, [[1, 2]] if has_encoder else None).feed([[1, 2]])
    assert training.loss_after < training.loss_before
