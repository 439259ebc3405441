"""Whatever stops a run, the last good state is whole, and the run goes on bit for bit."""

import errno
import gc
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import threading
from multiprocessing import get_context
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from glassformer import UserError, resume, train
from glassformer.training import checkpoint
from glassformer.training.events import Note, Planned, Stepped
from glassformer.training.folder import RunFolder
from glassformer.training.interrupts import Interrupted
from glassformer.training.trainer import Trainer

NOISY = {"dropout": 0.1, "input_noise": 0.1, "token_splitting": 0.1}


@pytest.fixture(autouse=True)
def samples_only_where_files_are_watched(request):
    if "windows" not in request.fixturenames:
        request.getfixturevalue("no_samples")


def at_step(step, action):
    return lambda event: action() if isinstance(event, Stepped) and event.step == step else None


def weights_file(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.fixture
def stopped(book, quick, tmp_path):
    """A run with checkpoints at steps 6 and 7, and the weights that it should end with."""
    with pytest.raises(Interrupted):
        quick(
            book,
            checkpoint_seconds=0,
            progress=at_step(7, lambda: signal.raise_signal(signal.SIGINT)),
        )
    return RunFolder(tmp_path / "m"), weights_file(quick(book, name="whole").folder)


@pytest.mark.parametrize(
    ("kind", "number", "changes"),
    [
        ("text", signal.SIGINT, {"precision": "bf16"}),
        ("text", signal.SIGTERM, {"optimizer": "adamw"}),
        ("pairs", signal.SIGINT, {}),
    ],
)
def test_a_signal_saves_and_the_run_resumes_bit_for_bit(
    kind, number, changes, book, table, quick, tmp_path
):
    files, options = ([book], {}) if kind == "text" else ([], {"pairs": table})
    options["changes"] = NOISY | changes
    with pytest.raises(Interrupted, match=r"saved at step 7.*glassformer train --resume"):
        quick(*files, progress=at_step(7, lambda: signal.raise_signal(number)), **options)
    events = []
    resumed, whole = (
        resume(tmp_path / "m", progress=events.append),
        quick(*files, name="whole", **options),
    )
    assert [event.step for event in events if isinstance(event, Stepped)] == [8, 9, 10, 11, 12]
    assert weights_file(resumed.folder) == weights_file(whole.folder)
    losses = [
        [
            json.loads(line).get("loss")
            for line in (run.folder / "metrics.jsonl").open(encoding="utf-8")
        ]
        for run in (resumed, whole)
    ]
    assert losses[0] == losses[1]


@pytest.mark.skipif(
    sys.platform != "linux", reason="forks, to kill a run without starting Python anew"
)
@pytest.mark.filterwarnings("ignore:.*fork")
def test_kills_at_random_moments_change_nothing(book, quick, tmp_path):
    options = {"steps": 25, "changes": NOISY, "checkpoint_seconds": 0}  # so most kills hit a save
    expected, out, dice = (
        weights_file(quick(book, name="whole", **options).folder),
        tmp_path / "m",
        random.Random(0),
    )

    def life(n_steps, delay):
        seen = []

        def fuse(event):
            seen.extend([event] * isinstance(event, Stepped))
            if len(seen) == n_steps:
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()

        resume(out, progress=fuse) if out.exists() else quick(book, progress=fuse, **options)

    n_kills = 0
    while not RunFolder(out).is_finished:
        process = get_context("fork").Process(
            target=life, args=(dice.randint(1, 4), dice.uniform(0, 0.03))
        )
        process.start()
        process.join(60)
        assert process.exitcode in (0, -signal.SIGKILL)
        n_kills += process.exitcode != 0
    assert n_kills >= 3
    assert weights_file(out) == expected


def test_a_signal_at_the_last_step_lets_the_run_finish(book, quick):
    run = quick(book, progress=at_step(12, lambda: signal.raise_signal(signal.SIGINT)))
    assert RunFolder(run.folder).is_finished


@pytest.mark.parametrize("name", ["plan.json", "request.json"])
def test_an_altered_record_is_refused(cli, stopped, name):
    path = stopped[0].state / name
    path.write_text(path.read_text(encoding="utf-8").replace("12", "13", 1), encoding="utf-8")
    result = cli("train", "--resume", stopped[0].path, "--device", "cpu")
    assert result.status == 2
    assert f"{name} is damaged" in result.err


def test_a_mistyped_file_destroys_nothing(cli, stopped):
    assert cli("train", "typo.txt", "--out", stopped[0].path, "--overwrite").status == 2
    assert len(stopped[0].checkpoints) == 2


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def out_of_memory(*_):
    raise MemoryError


@pytest.mark.parametrize("fault", ["data", "plan", "set-up", "memory", "NaN", "Ctrl-C"])
def test_a_stopped_run_outlives_an_overwrite_that_cannot_start(
    fault, stopped, book, table, quick, tmp_path, monkeypatch
):
    (folder, expected), files, options = stopped, [book], {}
    before = contents(folder.path)
    with monkeypatch.context() as patch:
        if fault == "data":
            files = [tmp_path / "empty.txt"]
            files[0].touch()
        elif fault == "plan":
            options = {"lora": 2}
        elif fault == "set-up":
            files, options = [], {"pairs": table, "seq": 1}
        elif fault == "memory":
            patch.setattr("glassformer.step.learner.Learner.step", out_of_memory)
        elif fault == "NaN":
            options = {"changes": {"optimizer": "sgd", "rate": 1e30, "weight_decay": 1e30}}
        else:
            patch.setattr(Trainer, "step", lambda *_: signal.raise_signal(signal.SIGINT))
        with pytest.raises((UserError, Interrupted), match="the old one is untouched"):
            quick(*files, overwrite=True, **options)
    assert contents(folder.path) == before
    assert weights_file(resume(folder.path, progress=False).folder) == expected


def test_a_kill_at_any_moment_of_an_overwrite_leaves_the_old_run_or_the_new(
    stopped, book, quick, tmp_path, monkeypatch
):
    """A kill leaves the folder as it is at that moment, so copies of it stand in for kills."""
    (folder, old), copies, rename = stopped, [], Path.rename

    def copy():
        name, ignore = tmp_path / f"killed-{len(copies)}", shutil.ignore_patterns(".lock")
        copies.append(shutil.copytree(folder.path, name, ignore=ignore))

    def copy_and_rename(path, target):
        copy()
        return rename(path, target)

    def listen(event):
        if isinstance(event, Planned) or (isinstance(event, Stepped) and event.step == 1):
            copy()

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", copy_and_rename)
        new = weights_file(quick(book, seed=1, overwrite=True, progress=listen).folder)
    assert new == weights_file(quick(book, seed=1, name="fresh").folder) != old
    ends = [weights_file(resume(path, progress=False).folder) for path in copies]
    assert ends == [old, old, new, new, new]
    assert not [path for copy in copies for path in copy.glob("*checkpoint*")]


def test_a_first_run_resumes_from_its_first_moment(book, quick, tmp_path):
    with pytest.raises(Interrupted, match="To go on"):
        quick(book, progress=lambda _: signal.raise_signal(signal.SIGINT))
    assert not RunFolder(tmp_path / "m").plan_file.exists()
    resumed = resume(tmp_path / "m", progress=False)
    assert weights_file(resumed.folder) == weights_file(quick(book, name="whole").folder)


@pytest.fixture
def windows(monkeypatch):
    """As on Windows, nothing that is open or mapped can be moved or removed, nor its folder."""
    if sys.platform != "linux":
        pytest.skip("finds the open files in Linux's /proc")
    refused = []

    def in_use():
        with os.scandir("/proc/self/fd") as descriptors:
            opened = "".join(f"{Path(entry).readlink()}\n" for entry in descriptors)
        return opened + Path("/proc/self/maps").read_text(encoding="utf-8")

    def guarded(function):
        def call(*paths, **options):
            for path in filter(os.path.isabs, paths):
                if os.path.lexists(path) and re.search(f"{re.escape(str(path))}[/\n ]", in_use()):
                    refused.append(Path(path).name)
                    raise PermissionError(errno.EACCES, "The file is in use", str(path))
            return function(*paths, **options)

        return call

    for module, name in ((os, "rename"), (os, "replace"), (os, "unlink"), (shutil, "rmtree")):
        monkeypatch.setattr(module, name, guarded(getattr(module, name)))
    gc.disable()  # a collection might happen to close a file in time
    yield
    gc.enable()
    assert set(refused) <= {".lock"}  # which on Windows its library removes


@pytest.mark.parametrize("kind", ["text", "pairs"])
def test_no_file_is_moved_or_removed_while_it_is_open(kind, windows, book, table, quick, tmp_path):
    files, options = ([book], {}) if kind == "text" else ([], {"pairs": table})
    options |= {"overwrite": True, "steps": 5, "checkpoint_seconds": 0}
    stop, errors = at_step(2, lambda: signal.raise_signal(signal.SIGINT)), []
    for changes in ({"seq": 64, "context": 32}, {}, {"warmup": -1}, {}):
        with pytest.raises((UserError, Interrupted)) as error:
            quick(*files, progress=stop, changes=changes, **options)
        errors.append(error)  # a notebook keeps its last error in the same way
    assert [error.type for error in errors] == [UserError, Interrupted] * 2
    assert resume(tmp_path / "m", progress=False).steps == 5
    tuned = train(files, out=tmp_path / "tuned", base=tmp_path / "m", progress=False, **options)
    quick(*files, **options)
    assert not [*tmp_path.glob("m/*checkpoint*"), *tuned.folder.glob("*checkpoint*")]


def test_a_changed_base_model_is_noticed(book, quick, tmp_path):
    base, stop = (
        quick(book, name="base").folder,
        at_step(2, lambda: signal.raise_signal(signal.SIGINT)),
    )
    with pytest.raises(Interrupted):
        train(book, out=tmp_path / "tuned", base=base, lora=2, steps=4, progress=stop)
    quick(book, name="base", seed=1, overwrite=True)
    with pytest.raises(UserError, match="base model has changed"):
        resume(tmp_path / "tuned")


def test_resuming_a_finished_run_says_so(cli, book, quick):
    folder = quick(book).folder
    before, result = weights_file(folder), cli("train", "--resume", folder)
    assert result.status == 0
    assert "already finished" in result.out
    assert weights_file(folder) == before


def test_changed_data_is_noticed(stopped, book):
    book.write_text(book.read_text(encoding="utf-8").replace("cat", "rat", 1), encoding="utf-8")
    with pytest.raises(UserError, match="data has changed"):
        resume(stopped[0].path)
    assert len(stopped[0].checkpoints) == 2


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "victim", ["step-*7/*.safetensors", "step-*7/progress.json", "data/training.tokens"]
)
def test_damage_is_found_and_worked_around(stopped, victim):
    (folder, expected), events = stopped, []
    flip_a_byte(next(folder.state.glob(victim)))
    resume(folder.path, progress=events.append)
    assert (Note("Going on from step 6.") in events) == victim.startswith("step")
    assert weights_file(folder.path) == expected


def test_with_every_checkpoint_damaged_the_message_says_so(stopped):
    for path in stopped[0].state.glob("step-*/*.safetensors"):
        flip_a_byte(path)
    with pytest.raises(UserError, match=r"Every checkpoint .* is damaged"):
        resume(stopped[0].path)


def test_a_full_disk_leaves_the_last_checkpoint_whole(stopped, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint.os, "fsync", full)
        with pytest.raises(UserError, match=r"No space left.*--resume"):
            resume(stopped[0].path)
    assert weights_file(resume(stopped[0].path).folder) == stopped[1]


def test_a_loss_that_turns_nan_stops_the_run_and_is_never_saved(book, quick, tmp_path):
    changes = {"optimizer": "sgd", "rate": 1e12, "embedding_rate": 1e12}
    with pytest.raises(UserError, match=r"NaN or infinite at step .* lower rates"):
        quick(book, changes=changes, checkpoint_seconds=0)
    saved = [load_file(path) for path in tmp_path.glob("m/checkpoint/step-*/*.safetensors")]
    assert saved
    assert all(torch.isfinite(tensor).all() for tensors in saved for tensor in tensors.values())


def test_a_second_run_into_the_same_folder_is_refused(cli, stopped, book, tmp_path):
    unfinished = cli("train", book, "--out", stopped[0].path, "--steps", 1)
    finished = cli("train", book, "--out", tmp_path / "whole", "--steps", 1)
    assert (unfinished.status, finished.status) == (2, 2)
    assert "--resume" in unfinished.err
    assert "--overwrite" in finished.err
    assert weights_file(tmp_path / "whole") == stopped[1]
    assert cli("train", book, "--out", tmp_path / "whole", "--steps", 1, "--overwrite").status == 0
    assert weights_file(tmp_path / "whole") != stopped[1]


def test_a_users_own_files_in_the_folder_are_never_touched(book, quick, tmp_path):
    (mine := tmp_path / "m/checkpoint/mine.pt").parent.mkdir(parents=True)
    mine.write_text("precious", encoding="utf-8")
    with pytest.raises(UserError, match="in the way"):
        quick(book, overwrite=True)
    assert mine.read_text(encoding="utf-8") == "precious"


def test_a_folder_in_use_refuses_a_second_process(stopped):
    command = [sys.executable, "-m", "glassformer", "train", "--resume", stopped[0].path]
    with stopped[0].locked():
        result = subprocess.run(command, capture_output=True, text=True, encoding="utf-8")
    assert result.returncode == 2
    assert "Another process is training" in result.stderr
