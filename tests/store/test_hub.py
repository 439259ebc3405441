"""The Hub's real client, against a stand-in server on loopback."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file
from twins import make_twin, save_twin

from glassformer import UserError, load, train
from glassformer.store.locate import locate
from glassformer.store.notes import _warn_once

OLD, NEW = "a" * 40, "b" * 40
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture(scope="module")
def commits(tmp_path_factory):
    """Two versions of one sharded model. Either's config can be filled with the other's weights."""
    root = tmp_path_factory.mktemp("commits")
    for commit, eps in ((OLD, 1e-5), (NEW, 1e-3)):
        twin = make_twin("llama", rms_norm_eps=eps)
        twin.model.norm.weight.data.fill_(eps)
        folder = save_twin(twin, root / commit, shard_size="50KB")
        (folder / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")
    return root


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        name, _, place = self.path[1:].partition("/resolve/")
        revision, _, filename = place.partition("/")
        commit = hub.main if revision == "main" or hub.history == "ignored" else revision
        file, headers = hub.commits / commit / filename, {"X-Repo-Commit": commit}
        if name == "us/adapter":
            name, file = "us/tiny", hub.commits / "adapter" / filename
        hub.asked.append(filename)
        if hub.n_failures[self.command, filename]:
            hub.n_failures[self.command, filename] -= 1
            return self.answer(503, {})
        if name != "us/tiny":
            code = "GatedRepo" if name == "us/gated" else "RepoNotFound"
            return self.answer(401, {"X-Error-Code": code})
        if commit != hub.main and hub.history == "lost":
            return self.answer(404, {} if hub.is_mirror else {"X-Error-Code": "RevisionNotFound"})
        if not file.is_file():
            headers["X-Error-Code"] = "EntryNotFound"
            return self.answer(404, {} if hub.is_mirror else headers)
        content = file.read_bytes()
        return self.answer(200, headers | {"ETag": hashlib.sha1(content).hexdigest()}, content)

    def do_GET(self):
        self.do_HEAD()

    def answer(self, status, headers, content=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(commits, tmp_path, monkeypatch):
    """Serves us/tiny, and has the list of the files that were asked for."""
    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.commits, server.main, server.history, server.is_mirror = commits, OLD, "kept", False
    server.asked, server.n_failures, server.waits = [], Counter(), []
    server.address = f"http://127.0.0.1:{server.server_port}"
    template = server.address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", server.address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(time, "sleep", server.waits.append)  # between the client's retries
    _warn_once.cache_clear()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    disconnect(server)


def disconnect(server):
    server.shutdown()
    server.server_close()


def versions(bundle):
    """Of the config, and of the weights."""
    return bundle.model.config.norm_eps, round(bundle.model.decoder.norm.weight[0].item(), 6)


def test_a_config_alone_downloads_no_weights(hub):
    assert locate("us/tiny").config().d_model == 32
    assert set(filter(None, hub.asked)) == {"config.json"}


def test_an_adapter_finds_its_base_at_its_revision_and_opens_again_offline(hub, commits):
    settings = {"peft_type": "LORA", "base_model_name_or_path": "us/tiny", "revision": NEW, "r": 1}
    layer = "base_model.model.model.layers.0.self_attn.q_proj"
    pair = {
        f"{layer}.lora_A.weight": torch.ones(1, 32),
        f"{layer}.lora_B.weight": torch.ones(32, 1),
    }
    (folder := commits / "adapter").mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    save_file(pair, folder / "adapter_model.safetensors")
    first = load("us/adapter")
    disconnect(hub)
    for bundle in (first, load("us/adapter")):
        assert versions(bundle) == (1e-3, 1e-3)
        assert bundle.tokenizer.chat_template == TEMPLATE
        assert bundle.model.decoder.blocks[0].attention.q.weight.mean().item() == pytest.approx(
            8, abs=0.1
        )


def test_a_mirrors_bare_404_means_that_a_file_is_absent(hub):
    hub.is_mirror = True
    assert load("us/tiny").model.config.d_model == 32


def test_a_cached_model_asks_nothing(hub):
    load("us/tiny")
    hub.asked.clear()
    assert load("us/tiny").model.config.d_model == 32
    assert not hub.asked


def test_a_503_on_every_file_is_retried(hub):
    hub.n_failures.update({("HEAD", file.name): 2 for file in (hub.commits / OLD).iterdir()})
    assert load("us/tiny").tokenizer.chat_template == TEMPLATE
    assert hub.n_failures["HEAD", "chat_template.jinja"] == 0


@pytest.mark.parametrize(
    "name", ["chat_template.jinja", "generation_config.json", "tokenizer.json", "config.json"]
)
@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_a_lasting_503_is_an_error_and_is_not_remembered(hub, method, name):
    hub.n_failures[method, name] = 1000
    with pytest.raises(UserError, match=f"its {name} is not in the cache.*503"):
        load("us/tiny")
    hub.n_failures.clear()
    assert load("us/tiny").tokenizer.chat_template == TEMPLATE


def test_a_template_that_failed_to_arrive_is_not_dropped_once_the_network_is_gone(hub):
    hub.n_failures["HEAD", "chat_template.jinja"] = 1000
    with pytest.raises(UserError):
        load("us/tiny")
    disconnect(hub)
    with pytest.raises(UserError, match="not in the cache"):
        load("us/tiny")


@pytest.mark.parametrize(
    ("history", "is_mirror", "eps"),
    [("kept", False, 1e-5), ("lost", False, 1e-3), ("lost", True, 1e-3), ("ignored", True, 1e-3)],
)
def test_a_cached_config_never_meets_another_commits_weights(hub, history, is_mirror, eps):
    locate("us/tiny").config()
    hub.main, hub.history, hub.is_mirror = NEW, history, is_mirror
    assert versions(load("us/tiny", "cpu")) == (eps, eps)


def test_fine_tuning_takes_its_config_from_the_commit_of_its_weights(hub, tmp_path):
    locate("us/tiny").config()
    hub.main, hub.history = NEW, "lost"
    (book := tmp_path / "book.txt").write_bytes(b"The cat sat on the mat. " * 100)
    run = train(book, out=tmp_path / "m", base="us/tiny", steps=1, device="cpu", progress=False)
    assert run.recipe.model.norm_eps == 1e-3


@pytest.mark.parametrize("loss", ["network", "offline mode", "commit"])
def test_a_model_cached_from_a_mirror_opens_at_once_without_it(hub, loss, monkeypatch, caplog):
    hub.is_mirror = True
    load("us/tiny")
    hub.asked.clear()
    if loss == "network":
        disconnect(hub)
    elif loss == "offline mode":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        hub.main, hub.history = NEW, "lost"
    bundle = load("us/tiny", "cpu")
    assert (versions(bundle), bundle.tokenizer.chat_template) == ((1e-5, 1e-5), TEMPLATE)
    assert "without a tokenizer_config.json" in caplog.text
    assert not hub.waits
    assert bool(hub.asked) == (loss == "commit")


@pytest.mark.parametrize(
    ("variable", "below"), [("HUGGINGFACE_HUB_CACHE", ""), ("HF_HUB_CACHE", ""), ("HF_HOME", "hub")]
)
def test_the_clients_variables_say_where_the_cache_is(hub, variable, below, tmp_path):
    locate("us/tiny").config()
    shutil.move(tmp_path / "cache", tmp_path / "moved" / below)
    hub.asked.clear()
    env = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGG"))}
    env |= {variable: str(tmp_path / "moved"), "HF_ENDPOINT": hub.address, "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "glassformer", "cost", "us/tiny", "--seq", "8", "--json"]
    done = subprocess.run(command, env=env, capture_output=True)
    assert (done.returncode, hub.asked) == (0, []), done.stderr


def test_the_cost_of_a_file_or_a_preset_does_not_import_the_client(commits):
    program = (
        "import sys, glassformer\n"
        "glassformer.cost('tiny-gpt', seq=8), glassformer.cost(sys.argv[1], seq=8)\n"
        "assert 'huggingface_hub' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, commits / OLD / "config.json"], check=True)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("us/gated", "gated.*hf auth login"),
        ("us/absent", "no such"),
        ("us/a--b", "no such"),
        ("tiny-gtp", "'tiny-gpt'"),
    ],
)
def test_a_gated_or_unknown_name(hub, name, cause):
    with pytest.raises(UserError, match=cause):
        load(name)


def test_a_mistyped_folder_gets_the_nearest_one(hub, tmp_path, monkeypatch):
    (tmp_path / "poems").mkdir()
    (tmp_path / "poems/config.json").write_bytes(b"{}")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="Did you mean 'poems'"):
        load("peoms")


def test_no_network(hub):
    locate("us/tiny").config()
    disconnect(hub)
    for name, lacking in [("us/tiny", "model.safetensors"), ("us/other", "config.json")]:
        with pytest.raises(UserError, match=f"{lacking} is not in the cache.*connection"):
            load(name)
    assert not hub.waits
