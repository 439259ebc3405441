"""Too little memory, odd file names, and output that lands in the input."""

import shutil
import sys
from importlib.metadata import version

import numpy as np
import pytest
import torch

import glassformer
from glassformer.cli import decoding
from glassformer.decode import engines
from glassformer.decode.eager import EagerState
from glassformer.decode.fast.engine import FastState

LATIN_1 = b"caf\xe9".decode(errors="surrogateescape")


def fail_on_cuda():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def break_engines(monkeypatch, fail):
    for state in (EagerState, FastState):
        monkeypatch.setattr(state, "feed", lambda self, tokens: fail())


@pytest.mark.parametrize(
    "allocate",
    [lambda: torch.empty(2**58), lambda: np.empty(2**58, np.float32), fail_on_cuda],
    ids=["torch", "numpy", "cuda"],
)
def test_running_out_of_memory_has_a_remedy(allocate, cli, folders, stdin, monkeypatch):
    break_engines(monkeypatch, allocate)
    for arguments, remedy in [
        (["generate", folders.writer, "a"], "--max-tokens"),
        (["generate", folders.writer, "a", "b"], "--batch"),
        (["translate", folders.translator], "--beam"),
        (["chat", folders.talker], "--max-tokens"),
    ]:
        stdin(b"a cat\n")
        result = cli(*arguments)
        assert result.status == 2 and "not enough memory" in result.err and remedy in result.err
        assert ("--device cpu" in result.err) == (allocate is fail_on_cuda)
    monkeypatch.setattr(engines, "load", lambda *arguments, edit: allocate())
    assert "not enough memory" in cli("generate", folders.writer, "a").err


def test_another_failure_is_not_blamed_on_memory(writer, monkeypatch):
    break_engines(monkeypatch, lambda: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        glassformer.generate(writer, "a")


@pytest.mark.parametrize("piped", [False, True])
def test_output_appended_to_the_input_is_not_read_again(piped, cli, folders, tmp_path, monkeypatch):
    (path := tmp_path / "lines").write_text("a cat\nthe mat\n", encoding="utf-8")
    written = []
    with path.open(encoding="utf-8") as source, path.open("a", encoding="utf-8") as output:

        def write(text):
            assert len(written) < 2, "it is reading its own output"
            written.append(text)
            print("a time", file=output, flush=True)

        monkeypatch.setattr(decoding, "text_writer", lambda: write)
        monkeypatch.setattr(sys, "stdin", source)
        monkeypatch.setattr(sys, "stdout", output)
        arguments = ["translate", folders.translator, "-" if piped else path]
        assert cli(*arguments).status == 0 and len(written) == 2

        path.write_text("", encoding="utf-8")  # as a shell leaves it after >
        result = cli(*arguments)
        assert result.status == 2 and "Write to another file" in result.err


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_a_name_that_is_not_utf8_works_or_is_refused_for_that(cli, folders, tmp_path):
    odd = shutil.copytree(folders.translator, tmp_path / LATIN_1)
    (text := odd / f"{LATIN_1}.txt").write_text("The cat sat on the mat.\n" * 40, encoding="utf-8")
    for arguments in (
        ["generate", odd, "a"],
        ["translate", odd, text],
        ["eval", odd, "--source", text, "--target", text],
        ["explain", odd],
        ["export", odd, "--to", "hf", "--out", tmp_path / "hf"],
        ["train", text, "--out", odd / "new", "--steps", 1],
    ):
        result = cli(*arguments)
        assert result.status == 2 and r"caf\xe9" in result.err and "Rename" in result.err
    assert not (odd / "new").exists()
    assert cli("translate", folders.translator, text).out.count("\n") == 40
    glassformer.train(text, out=tmp_path / "m", model="tiny-llama", steps=1, progress=False)
    assert glassformer.export(tmp_path / "m", "gguf", odd / f"{LATIN_1}.gguf").bytes


def test_the_version_is_that_of_the_installed_package(cli):
    assert cli("--version").out == f"glassformer {version('glassformer')}\n"
    assert glassformer.__version__ == version("glassformer")
