import gc
import json
import os
import pickle
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from glassformer import ModelConfig, Transformer
from glassformer.cli import options
from glassformer.cli.main import run
from glassformer.store.bundle import Bundle
from glassformer.store.folder import save_folder
from glassformer.text.bpe import train_tokenizer

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=15,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],
)
# Making a failing model smaller takes minutes. Ask for it with --hypothesis-profile=shrinking.
settings.register_profile("shrinking", settings.get_profile("seeded"), phases=list(Phase))
settings.load_profile("seeded")
torch.backends.mps.is_available = lambda: False  # on a Mac too, they compare tensors on the CPU
os.fsync = lambda file: None  # no test cuts the power, and waiting for the disk is slow
torch.set_num_threads(1)  # the models are tiny, and the tests run in parallel


def pytest_collection_finish():
    """Otherwise each full collection goes through all that torch and transformers have loaded."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared():
    """The folder of real corpora and configs, which belong to others and are not in the project."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs real corpora and configs in ../shared")
    return folder


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """An untrained decoder of bytes, with a chat template that writes thoughts and tool calls."""
    template = (Path(__file__).parent / "cases" / "thinking.jinja").read_text(encoding="utf-8")
    tokenizer = train_tokenizer([], 257)
    tokenizer.backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    torch.manual_seed(0)  # it is made before any test's own seed is set
    model = Transformer(ModelConfig(259, 16, 1, 2, 16, context=512))
    folder = tmp_path_factory.mktemp("chat") / "model"
    folder.mkdir()
    save_folder(Bundle(model, replace(tokenizer, chat_template=template), {}), folder)
    return folder


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command line in this process. What `--json` prints is a result's `to_dict()`."""

    def dumps(record, **style):
        assert b"glassformer.phrases" not in pickle.dumps(record), "it needs plain strings"
        return json.dumps(record, **style)

    monkeypatch.setattr(options, "json", SimpleNamespace(loads=json.loads, dumps=dumps))

    def call(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return call
