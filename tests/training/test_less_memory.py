"""NF4 weights and 8-bit moments against bitsandbytes' own classes, and fp16 with loss scaling."""

import builtins
import copy
import runpy
import signal
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from glassformer import ModelConfig, Transformer, UserError, Workload, resume, train
from glassformer.config.optimizer import OptimizerConfig
from glassformer.config.quantized import nf4_bytes
from glassformer.model import nf4
from glassformer.model.lora import quantize
from glassformer.step import adamw_8bit, scaling
from glassformer.step.batch import Batch
from glassformer.step.learner import Learner
from glassformer.store.load import locate_trained
from glassformer.training import start
from glassformer.training.events import Stepped
from glassformer.training.interrupts import Interrupted
from glassformer.verify.instruments import bytes_held, watch_allocator
from glassformer.verify.their_adapters import scales_of

CONFIG = ModelConfig(100, 64, 1, 2, 96, context=16)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
CPU = torch.device("cpu")


def batch_of(rows=2):
    return Batch(*torch.randint(CONFIG.vocab_size, (2, rows, 8)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(192, 128), (50, 70)])
def test_an_nf4_layer_is_the_librarys_in_values_gradients_and_bytes(shape, device, monkeypatch):
    monkeypatch.setattr(nf4, "_SLAB", 64)
    ours = nn.Linear(*shape).requires_grad_(False)
    theirs = nf4.bitsandbytes().nn.LinearNF4(*shape, compute_dtype=torch.float32)
    theirs.load_state_dict(ours.state_dict())
    quantize([ours], torch.device(device))
    ours, theirs = ours.to(device), theirs.to(device)
    x, pull = torch.randn(3, 5, shape[0], device=device), torch.randn(3, 5, shape[1], device=device)
    found = [
        (y := layer(x.requires_grad_()), *torch.autograd.grad(y, x, pull))
        for layer in (ours, theirs)
    ]
    assert_close(*found)
    with torch.no_grad():
        assert_close(ours(x), found[1][0])
    held = bytes_held([theirs.weight, *scales_of(theirs)])
    assert bytes_held(ours.buffers()) == held == nf4_bytes(shape[0] * shape[1])


@pytest.mark.parametrize("device", DEVICES)
def test_8_bit_adamw_is_the_librarys_in_values_and_bytes(device, monkeypatch):
    monkeypatch.setattr(adamw_8bit, "PIECE", 1024)
    twin = copy.deepcopy(model := Transformer(CONFIG).to(device))
    workload = Workload(optimizer="adamw-8bit", device=device)
    ours = Learner(model, workload, OptimizerConfig(0.01, weight_decay=0.1)).optimizer
    groups = [
        {"params": [x for x in twin.parameters() if x.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((1, 0), (2, 0.1))
    ]
    theirs = nf4.bitsandbytes().optim.AdamW8bit(groups, lr=0.01)
    for _ in range(3):
        for one, other in zip(model.parameters(), twin.parameters(), strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        ours.step()
        theirs.step()
    assert_close(model.state_dict(), twin.state_dict())
    held = [x for state in theirs.state.values() for x in state.values() if torch.is_tensor(x)]
    moments = [moment for slot in ours.slots for moment in slot.moments]
    assert bytes_held(moments + ours.in_8bit.levels) == bytes_held(held)


@pytest.mark.parametrize("device", DEVICES)
def test_fp16_keeps_small_gradients_and_repeats_a_step_that_overflows(device, monkeypatch):
    model, batch = Transformer(CONFIG).to(device), batch_of()
    before = nn.utils.parameters_to_vector(model.parameters())

    def moved(precision, n_scored, scale=None):
        workload = Workload(precision=precision, optimizer="sgd", device=device)
        learner = Learner(twin := copy.deepcopy(model), workload, OptimizerConfig(n_scored))
        if scale:
            learner.loss_scale.state[0] = scale
        learner.step([batch], n_scored=n_scored)
        return nn.utils.parameters_to_vector(twin.parameters()) - before, learner.loss_scale

    exact, _ = moved("fp32", 1)

    def error(step):
        return (step - exact).norm() / exact.norm()

    assert error(moved("fp16-mixed", 1e7)[0]) < 0.01 < 0.2 < error(moved("fp16-mixed", 1e7, 1)[0])
    step, scale = moved("fp16-mixed", 1, scale=2**24)
    assert error(step) < 0.01
    assert 1 < scale.state[0] < 2**17
    monkeypatch.setattr(scaling, "_PATIENCE", 1)
    assert moved("fp16-mixed", 1, scale=4)[1].state[0] == 8


def test_the_targets_get_the_adapters():
    model, batch = Transformer(CONFIG), batch_of()
    workload = Workload(lora_rank=2, lora_targets="o_proj, ffn.up", quantize="nf4")
    learner = Learner(model, workload, OptimizerConfig(0.1))
    assert learner.adapted.layers == ("decoder.blocks.0.attention.out", "decoder.blocks.0.ffn.up")
    before = model(batch.ids)
    learner.step([batch])
    assert not torch.allclose(model(batch.ids), before)
    with pytest.raises(UserError, match=r"'query'.*Choose from q, k, v, out, gate, up, down"):
        Learner(Transformer(CONFIG), Workload(lora_rank=2, lora_targets="query"), OptimizerConfig())


def test_a_mixtures_experts_are_quantized_but_not_adapted_and_its_router_is_neither():
    model = Transformer(CONFIG.replace(experts={"count": 2, "active": 1, "d_ff": 8, "shared": 1}))
    learner = Learner(model, Workload(lora_rank=2, quantize="nf4"), OptimizerConfig(0.1))
    assert learner.step([batch_of()]).isfinite()
    ffn = model.decoder.blocks[0].ffn
    kinds = [type(x).__name__ for x in (ffn.router.logits, ffn.experts[1].up, ffn.shared.up)]
    assert kinds == ["Linear", "NF4Linear", "QLoRALinear"]


@pytest.fixture
def base(book, quick):
    return quick(book, name="base", steps=4, changes={"d_model": 64, "n_layers": 4}).folder


def test_a_base_goes_from_its_file_to_nf4_and_is_never_whole(base):
    location = locate_trained(base)
    rise = watch_allocator(lambda: start.open_in_nf4(location, location.config(), CPU), CPU)
    mapped = (base / "model.safetensors").stat().st_size  # which the profiler counts too
    assert rise.allocator - mapped < 0.5 * mapped


def test_a_run_with_every_saving_resumes_bit_for_bit(base, book, tmp_path, monkeypatch):
    def stop(event):
        if isinstance(event, Stepped) and event.step == 2:
            signal.raise_signal(signal.SIGTERM)

    # The scale overflows at once, and then grows at the step after the stop.
    monkeypatch.setattr(scaling, "_FIRST", 2.0**24)
    monkeypatch.setattr(scaling, "_PATIENCE", 3)
    monkeypatch.setattr("glassformer.training.samples._MOST_TOKENS", 2)
    options = {"base": base, "lora": 64, "lora_targets": "down", "quantize": "nf4", "steps": 5}
    changes = {"optimizer": "adamw-8bit", "precision": "fp16-mixed", "validation_tokens": 64}
    changes["rate"] = 1e-3
    book.write_text("the cat sat on the mat. " * 99)
    options |= {"batch": 2, "seq": 8, "changes": changes, "device": "cpu"}
    whole = train(book, out=tmp_path / "whole", progress=False, **options)
    with pytest.raises(Interrupted):
        train(book, out=tmp_path / "stopped", progress=stop, **options)
    resumed = resume(tmp_path / "stopped", progress=False)
    assert whole.best_step == 5
    assert whole.recipe.workload.recompute
    assert len({(x.folder / "model.safetensors").read_bytes() for x in (whole, resumed)}) == 1


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_bitsandbytes_cannot_ask_the_hub_for_code(monkeypatch):
    """It asks as it is imported, on a CPU with bf16, so this runs that part of it again."""
    library, asked = nf4.bitsandbytes(), []
    monkeypatch.setitem(sys.modules, "kernels", kernels := ModuleType("kernels"))
    kernels.get_kernel = lambda name, **_: asked.append(name)
    monkeypatch.setattr(library.functional, "has_avx512bf16", lambda: True)
    monkeypatch.setattr(library._ops, "register_kernel", lambda *_: lambda kernel: kernel)

    def import_it(name, *arguments, original=builtins.__import__):
        if name == "bitsandbytes":
            runpy.run_module("bitsandbytes.backends.cpu.ops")
        return original(name, *arguments)

    monkeypatch.setattr(builtins, "__import__", import_it)
    nf4.bitsandbytes.__wrapped__()
    assert (asked, sys.modules["kernels"]) == ([], kernels)
    __import__("bitsandbytes")
    assert asked
    apple = Path(library.__file__).parent / "backends/mps/ops.py"
    assert "if _kernel_load_failed:\n        return None" in apple.read_text(encoding="utf-8")
