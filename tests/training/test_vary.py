import json
import signal
import time
from functools import partial

import pytest
import torch

import glassformer
from glassformer import UserError, resume, train
from glassformer.training import tokenizing
from glassformer.training.events import Note, Stepped
from glassformer.training.grid import Grid
from glassformer.training.interrupts import Interrupted
from glassformer.training.trainer import Trainer

TINY = {"d_model": 16, "n_layers": 1, "precision": "fp32", "vocab_size": 260}
pytestmark = pytest.mark.usefixtures("no_samples")


@pytest.fixture
def vary(tmp_path):
    def call(values, *files, name="set", changes=(), **options):
        options = {"steps": 3, "progress": False, "device": "cpu"} | options
        changes = {key: x for key, x in (TINY | dict(changes)).items() if key not in values}
        return glassformer.vary(values, files, out=tmp_path / name, changes=changes, **options)

    return call


def recipe_of(folder):
    return json.loads((folder / "recipe.json").read_text(encoding="utf-8"))["recipe"]


def weights(runs):
    return [(run.folder / "model.safetensors").read_bytes() for run in runs]


def test_only_what_is_named_changes_and_the_data_is_tokenized_once(
    cli, book, tmp_path, monkeypatch
):
    calls, original, out = [], tokenizing.new_tokenizer, tmp_path / "set"
    monkeypatch.setattr(tokenizing, "new_tokenizer", lambda *x: calls.append(x) or original(*x))
    options = "--vary norm_placement:optimizer=pre:muon,post:adamw --vary seed=0,1 --steps 4"
    result = cli("train", book, "--out", out, "--set", "d_model=16", "--json", *options.split())
    record = json.loads(result.out)
    assert (len(calls), record["steps"], record["comparable"]) == (1, 4, True)
    assert record["runs"][3]["differs"] == {
        "norm_placement": "post",
        "optimizer": "adamw",
        "seed": 1,
    }
    assert "Trained alone, norm_placement=post optimizer=adamw would get" in result.err
    folders = sorted(path for path in out.iterdir() if path.is_dir())
    assert folders[1].name == "norm_placement=post,optimizer=adamw,seed=1"
    expected = recipe_of(folders[2])
    expected["model"]["norm_placement"], expected["workload"]["optimizer"] = "post", "adamw"
    expected["feed"]["seed"] = 1
    assert (len(folders), recipe_of(folders[1])) == (4, expected)
    assert "<svg" in (out / "compare.html").read_text(encoding="utf-8")

    changes = {"norm_placement": "post", "optimizer": "adamw"}
    alone = {"recipe": folders[2], "seed": 1, "progress": False}
    again = train(book, out=tmp_path / "again", changes=changes, **alone)
    assert recipe_of(again.folder) == expected
    assert weights([again]) == [(folders[1] / "model.safetensors").read_bytes()]
    assert "already finished" in cli("train", "--resume", out).out


def wider(model):
    model.head.register_forward_hook(lambda head, inputs, logits: 2 * logits)


def test_a_stopped_set_resumes_to_the_same_results(book, vary, tmp_path):
    def stop(event):
        if isinstance(event, Stepped) and len(seen.append(event) or seen) == 4:
            signal.raise_signal(signal.SIGINT)

    values, seen = {"edit": [None, wider]}, []
    with pytest.raises(Interrupted, match=r"resume\(.*vary=\{'edit': \[None, wider\]\}\)"):
        vary(values, book, progress=stop)
    assert [x.folder.name for x in glassformer.compare(tmp_path / "set").missing] == ["edit=wider"]
    with pytest.raises(UserError, match="has not finished"):
        vary(values, book)
    with pytest.raises(UserError, match="edits again"):
        resume(tmp_path / "set")
    resumed = resume(tmp_path / "set", vary=values, progress=False)
    assert weights(resumed.runs) == weights(vary(values, book, name="whole").runs)
    assert resumed.differences == [{"edit": None}, {"edit": "wider"}]


def test_a_run_that_diverges_loses_no_other_and_a_new_set_leaves_no_old_run(table, vary, tmp_path):
    result = vary({"rate": [1e30, 0.01]}, pairs=table, changes={"optimizer": "sgd"})
    assert [run.recipe.tuning.rate for run in result.runs] == [0.01]
    assert "rate=1e+30 diverged at step" in repr(glassformer.compare(result))
    for wrong, message in (result.folder, "not a model folder"), (tmp_path / "typo", "no folder"):
        with pytest.raises(UserError, match=message):
            glassformer.snapshots(wrong)
    result = vary({"vocab_size": [260, 300]}, pairs=table, overwrite=True)
    assert result.differences == [{"vocab_size": 260}, {"vocab_size": 300}]
    assert len(result.rankings) == 1  # other tokens, but the same held-out sentences
    assert sum(path.is_dir() for path in (tmp_path / "set").iterdir()) == 2


@pytest.mark.parametrize("slowing", [1, 3])
def test_minutes_bound_the_set_and_all_runs_take_the_same_steps(slowing, book, vary, monkeypatch):
    now, pace, step = [0.0], [2.0], Trainer.step

    def timed_step(trainer, *arguments, **named):
        now[0] += pace[0] * trainer.recipe.model.n_layers
        return step(trainer, *arguments, **named)

    def slow_down(event):
        if isinstance(event, Note) and event.text.startswith("Run 2"):
            pace[0] *= slowing

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(Trainer, "step", timed_step)
    options = {"steps": None, "minutes": 2, "batch": 2, "seq": 8, "progress": slow_down}
    options |= {"checkpoint_seconds": 1e6, "changes": {"validation_tokens": 16}}
    result = vary({"n_layers": [1, 2]}, book, **options)
    if slowing == 1:
        assert 90 < now[0] <= 120
    else:  # it stops after the step in which the time runs out
        assert now[0] <= 120 + 2 * pace[0]
        assert "--resume" in result.resume_command
        result = resume(result.folder, progress=False)
    first, second = (run.recipe.schedule for run in result.runs)
    assert first == second
    assert [run.summary.steps for run in result.runs] == [first.steps] * 2


def patch_class(monkeypatch, model):
    monkeypatch.setattr(torch.nn.SiLU, "forward", lambda self, x: x.relu())


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ({"norm_placment": ["pre", "post"]}, {}, "Did you mean 'norm_placement'"),
        ({"seed": [1]}, {}, "two values"),
        ({"epochs": [1, 2]}, {}, "cannot be varied"),
        ({"seed": [0, 1]}, {"seed": 2}, "given twice"),
        ({("d_ff", "seed"): [(8, 0), (16,)]}, {}, "needs 2 parts"),
        ({"steps": [1, 2]}, {}, "leave out"),
        ({"positions": ["none", "nowhere"]}, {}, "Unknown positions"),
        ({"norm": ["RMSNorm", "rmsnorm"]}, {}, "the same run"),
        ({"momentum": [0.8, 0.9]}, {"changes": {"optimizer": "adamw"}}, "the same run"),
        ({"edit": [None, lambda model: None]}, {}, "the same run"),
        ({"edit": [None, patch_class]}, {}, "patches a class"),
    ],
)
def test_a_bad_set_is_refused_before_any_step(values, options, message, book, vary, monkeypatch):
    if values.get("edit") == [None, patch_class]:
        values = {"edit": [None, partial(patch_class, monkeypatch)]}
    monkeypatch.delattr(Trainer, "step")
    with pytest.raises(UserError, match=message):
        vary(values, book, **options)
    assert list(book.parent.iterdir()) == [book]


def test_any_values_get_distinct_and_harmless_folder_names():
    edits = ["../a/x.py", "b/X.py", "; rm -rf ~", "..", "长" * 200, wider, lambda model: None]
    names = [
        x.name for x in Grid.of({"edit": edits, "window_layers": [[0], [0, 1]]}).combinations()
    ]
    assert len({name.lower() for name in names}) == 14
    assert not any(set(name) & set('/\\:*?"<>| ;~') or len(name.encode()) > 130 for name in names)
