"""Train, resume and score a model that a user has changed or built."""

import shutil
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from glassformer import Transformer, UserError, Workload, evaluate, load, preview, resume, train
from glassformer.config.optimizer import OptimizerConfig
from glassformer.config.presets import PRESETS
from glassformer.edits.apply import apply_edit
from glassformer.model import FusedAttention
from glassformer.step.batch import Batch
from glassformer.step.learner import Learner
from glassformer.training import prepare
from glassformer.training.events import Note, Planned, Stepped
from glassformer.training.fitting import fit_changed_step
from glassformer.training.interrupts import Interrupted
from glassformer.training.machine import Machine
from glassformer.training.recipe import Overrides
from glassformer.training.trials import saved_bytes
from glassformer.verify.instruments import SavedTensors, bytes_held, watch_allocator

EXPERTS = Path(__file__).with_name("experts.py")
CONFIG = PRESETS["tiny-llama"].replace(vocab_size=400, d_model=16, d_ff=24, n_layers=1, context=24)


class Gated(nn.Module):
    def __init__(self, inner, start):
        super().__init__()
        self.inner, self.gate = inner, nn.Parameter(torch.full((1, 16), start))

    def forward(self, x):
        return self.gate * self.inner(x)


def gating(start):
    def edit(model):
        block = model.decoder.blocks[0]
        block.ffn = Gated(block.ffn, start)

    return edit


def capping(limit):
    return lambda model: model.head.register_forward_hook(lambda _, __, x: limit * x.tanh())


def batch_norm(model):
    block = model.decoder.blocks[0]
    block.ffn = nn.Sequential(block.ffn, Tokenwise(nn.BatchNorm1d(16)))


class Tokenwise(nn.Sequential):
    def forward(self, x):
        return super().forward(x.flatten(0, 1)).view_as(x)


def stop_halfway(event):
    if isinstance(event, Stepped) and event.step == 4:
        signal.raise_signal(signal.SIGTERM)


def weights_of(run):
    return load_file(run.folder / "model.safetensors")


def notes_in(events):
    return "\n".join(event.text for event in events if isinstance(event, Note))


@pytest.fixture
def fit(book, tmp_path, monkeypatch):
    """In fp32 on every processor, since these tests compare numbers closely."""
    monkeypatch.setattr("glassformer.training.machine.has_fast_bf16", lambda device: False)

    def call(name="m", steps=8, progress=False, **options):
        if not options.keys() & {"base", "recipe"}:
            options.setdefault("model", CONFIG)
        length = {} if "recipe" in options else {"steps": steps, "batch": 4}
        return train(
            book, out=tmp_path / name, progress=progress, device="cpu", **length, **options
        )

    return call


def test_a_changed_head_is_trained_scored_and_reopened_as_it_is(fit, tmp_path):
    events, edit = [], capping(2)
    run = fit(edit=edit, progress=events.append)
    assert "own forward pass and holds all logits, since head has a hook" in notes_in(events)
    with pytest.raises(UserError, match="head has a hook"):
        load(run.folder)

    (text := tmp_path / "short.txt").write_text("the cat sat on a mat", encoding="utf-8")
    model, tokenizer = run.bundle.model.train(), run.bundle.tokenizer
    ids = torch.tensor([[tokenizer.start_id, *tokenizer.encode("the cat sat on a mat")]])
    expected = F.cross_entropy(model(ids[:, :-1])[0], ids[0, 1:]).item()
    for scores in (evaluate(run.bundle, text), evaluate(run.folder, text, edit=edit)):
        assert scores.nats_per_token == pytest.approx(expected, rel=1e-5)
    assert all(module.training for module in model.modules())


def test_an_edit_that_changes_nothing_gives_the_stock_run(fit):
    stock, edited = fit("stock"), fit("edited", edit=lambda model: None)
    assert_close(weights_of(edited), weights_of(stock), rtol=0, atol=0)


def test_new_parameters_start_as_given_and_are_counted(fit):
    events, still = [], {"rate": 0, "embedding_rate": 0, "muon_rate": 0}
    run = fit(edit=gating(0.7), steps=1, changes=still, progress=events.append)
    assert (run.bundle.model.decoder.blocks[0].ffn.gate == 0.7).all()
    planned = next(event for event in events if isinstance(event, Planned))
    n_stock = sum(map(torch.numel, Transformer(run.recipe.model).parameters()))
    assert planned.parameters == run.parameters == run.to_dict()["parameters"] == n_stock + 16


def test_a_shut_gate_and_a_frozen_head_still_learn(fit):
    """A stock run starts with zeros at the head and at each block's end, which would stay."""
    gated = fit("gated", edit=gating(0.0)).bundle.model.decoder.blocks[0].ffn
    assert gated.gate.all()
    heads = []

    def freeze(model):
        heads.append(model.head.requires_grad_(False).weight.clone())

    run = fit("frozen", edit=freeze, steps=20)
    assert torch.equal(run.bundle.model.head.weight, heads[-1])
    assert run.validation_loss < torch.tensor(run.recipe.model.vocab_size).log() - 0.05


def test_a_model_object_is_trained_from_its_own_weights_and_left_alone(fit, book):
    model = Transformer(CONFIG)
    gating(0.7)(model)
    model.decoder.embedding.requires_grad_(False)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    kinds = list(map(type, model.modules()))
    run = fit(model=model)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert list(map(type, model.modules())) == kinds
    assert run.recipe.model == CONFIG
    same = [name for name, x in weights_of(run).items() if torch.equal(x, before[name])]
    assert same == ["decoder.embedding.tokens.weight"]
    assert preview(book, model=model, edit=EXPERTS, progress=False).kind == "text"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": Transformer(CONFIG.replace(vocab_size=50))}, "larger vocab_size"),
        ({"model": Transformer(CONFIG), "changes": {"d_ff": 8}}, "its own d_ff"),
        ({"model": nn.Linear(1, 1)}, "not a Linear"),
        ({"base": Transformer(CONFIG)}, "no tokenizer"),
        ({"edit": EXPERTS, "changes": {"parallelism": "fsdp"}}, "never held whole"),
        ({"edit": lambda model: model.requires_grad_(False)}, "nothing to train"),
        ({"edit": batch_norm, "recompute": True}, "Leave out --recompute"),
    ],
)
def test_what_cannot_be_done_is_refused(fit, options, cause):
    with pytest.raises(UserError, match=cause):
        fit(**options)


def test_an_edit_that_fails_leaves_the_old_run(fit, tmp_path):
    def fails_when_large(model):
        model.decoder.norm.register_forward_hook(lambda _, __, x: x if len(x) < 3 else 1 / 0)

    with pytest.raises(Interrupted):
        fit(progress=stop_halfway)
    for edit in (lambda model: model.nothing, gating(float), fails_when_large):
        with pytest.raises(UserError, match=r"test_changed.py.*untouched.*--resume \S+`"):
            fit(edit=edit, overwrite=True)
    assert resume(tmp_path / "m", progress=False).steps == 8


def test_resuming_needs_the_same_edit_and_is_exact(fit, tmp_path):
    edit, other = shutil.copy(EXPERTS, tmp_path / "my edit.py"), tmp_path / "other.py"
    other.write_text(EXPERTS.read_text("utf-8").replace("softmax(-1)", "sigmoid()"), "utf-8")
    whole = fit("whole", edit=edit)
    with pytest.raises(Interrupted, match=r"--resume .* --edit .*my edit.py"):
        fit(edit=edit, progress=stop_halfway)
    again = partial(resume, tmp_path / "m", progress=False)
    with pytest.raises(UserError, match=r"began with an edit.*--edit .*my edit.py"):
        again()
    with pytest.raises(UserError, match=r"another edit.*other logits"):
        again(edit=other)
    resumed = again(edit=EXPERTS)
    assert_close(weights_of(resumed), weights_of(whole), rtol=0, atol=0)
    assert weights_of(whole)["decoder.blocks.0.ffn.n_passes"] == whole.best_step
    assert again(edit=edit).bundle.model.decoder.blocks[0].ffn.n_passes == whole.best_step

    with pytest.raises(UserError, match=r"recipe.*--edit .*my edit.py again"):
        fit("repeated", recipe=whole.folder / "recipe.json")
    repeated = fit("repeated", recipe=whole.folder / "recipe.json", edit=edit)
    assert_close(weights_of(repeated), weights_of(whole), rtol=0, atol=0)


def test_resuming_takes_the_model_object_again(fit, tmp_path):
    batch_norm(model := Transformer(CONFIG))
    whole = fit("whole", model=model)
    with pytest.raises(Interrupted, match=r"glassformer.resume\(.*model=\.\.\.\)"):
        fit(model=model, progress=stop_halfway)
    for wrong in (None, Transformer(CONFIG)):
        with pytest.raises(UserError, match=r"a model object|another model"):
            resume(tmp_path / "m", model=wrong, progress=False)
    batch_norm(rebuilt := Transformer(CONFIG))
    resumed = resume(tmp_path / "m", model=rebuilt, progress=False)
    assert_close(weights_of(resumed), weights_of(whole), rtol=0, atol=0)
    assert resumed.bundle.model.decoder.blocks[0].ffn[1][0].running_mean.all()


def test_a_patched_class_is_part_of_the_run(fit, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(FusedAttention, "forward", lambda self, q, k, v, mask: (q, None))
        with pytest.raises(Interrupted):
            fit(progress=stop_halfway)
    with pytest.raises(UserError, match=r"patched FusedAttention\.forward"):
        resume(tmp_path / "m", progress=False)


def test_a_patched_class_that_fails_is_named_when_the_machine_is_timed(book, tmp_path, monkeypatch):
    monkeypatch.setattr(FusedAttention, "forward", lambda self, q, k, v, mask: q.nothing)
    with pytest.raises(UserError, match=r"nothing.*test_changed\.py"):
        train(book, out=tmp_path / "m", minutes=0.05, progress=False, device="cpu")


def test_lora_trains_an_edits_parameters_in_a_folder_or_a_bundle(fit):
    edit, base = gating(1.0), fit("base")
    tuned = fit("tuned", base=base.folder, edit=edit, lora=2)
    from_bundle = fit("bundle", base=base.bundle, edit=edit, lora=2)
    assert_close(weights_of(from_bundle), weights_of(tuned), rtol=0, atol=0)
    assert tuned.starting_loss == pytest.approx(base.validation_loss, rel=1e-5)
    old, new = base.bundle.model, tuned.bundle.model
    assert torch.equal(new.head.weight, old.head.weight)
    assert (new.decoder.blocks[0].ffn.gate != 1).all()
    change = new.decoder.blocks[0].ffn.inner.up.weight - old.decoder.blocks[0].ffn.up.weight
    assert torch.linalg.matrix_rank(change, rtol=1e-3) == 2

    with pytest.raises(UserError, match="--edit"):
        fit("further", base=tuned.folder)
    further = fit("further", base=tuned.folder, edit=edit)
    assert further.starting_loss == pytest.approx(tuned.validation_loss, rel=1e-5)


def test_a_module_that_fails_in_bf16_trains_in_fp32(fit, monkeypatch):
    def through_numpy(model):
        model.head.register_forward_hook(lambda _, __, x: x - float(x.detach().numpy().mean()))

    measure, events = prepare.measure_machine, []
    with_bf16 = lambda *given, **more: replace(measure(*given, **more), precision="bf16")  # noqa: E731
    monkeypatch.setattr(prepare, "measure_machine", with_bf16)
    assert (
        fit(edit=through_numpy, steps=1, progress=events.append).recipe.workload.precision == "fp32"
    )
    assert "fails in bf16" in notes_in(events)
    assert fit("n", edit=gating(1.0), steps=1).recipe.workload.precision == "bf16-mixed"


def widened():
    model = Transformer(CONFIG.replace(context=96), "explicit")
    model.decoder.blocks[0].ffn = nn.Sequential(nn.Linear(16, 2048), nn.GELU(), nn.Linear(2048, 16))
    return model


def test_a_changed_models_batch_is_split_by_its_own_memory():
    budget, model = 12_000_000, widened()
    machine = Machine("cpu", 1, "fp32", budget, can_compile=False, prefers_explicit=False)
    workload = fit_changed_step(model, Workload(8, 96), machine, Overrides({}), print)
    learner, ids = Learner(model, workload, OptimizerConfig()), torch.ones(8, 96).long()
    step = partial(learner.step, Batch(ids, ids).split(workload.batch))
    peak = 3 * bytes_held(model.parameters()) + watch_allocator(step, learner.device).tensors
    assert budget * workload.batch / (workload.batch + 1) < peak <= budget


def test_a_model_that_cannot_be_traced_is_estimated_with_a_note():
    model, ids, events = widened(), torch.ones(1, 96).long(), []
    with (saved := SavedTensors(model.parameters())):
        model.decode(ids)
    assert saved_bytes(model, 96) == pytest.approx(saved.total, rel=0.02)
    apply_edit(model, EXPERTS)
    machine = Machine("cpu", 1, "fp32", 2_000_000, can_compile=False, prefers_explicit=False)
    assert (
        fit_changed_step(model, Workload(64, 96), machine, Overrides({}), events.append).batch < 64
    )
    assert "only estimated" in notes_in(events)
