"""Who may ask, the queue, hang-ups, and starting and stopping."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import openai
import pytest

import glassformer
from glassformer import ModelConfig, Transformer
from glassformer.server import choices, guard, worker

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as `openai` calls /v1/completions

PATH = "/v1/completions"
ENDLESS = {"prompt": "a", "max_tokens": 100_000}


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def n_jobs(served):
    return sum(not job.is_over for job in served.server._worker._long.copy())


@pytest.fixture
def engine(served, monkeypatch):
    """One that would take minutes over ENDLESS, and notes the first prompt of each job."""
    config, prompts = served.model.model.config, []

    def engine_for(bundle, rows, *rest):
        prompts.append(bundle.tokenizer.decode(rows[0].prompt))
        return engine

    def feed(tokens):
        time.sleep(0.002)
        logits = np.eye(1, config.vocab_size, served.model.tokenizer.encode("a")[0], np.float32)
        return 100 * logits

    engine = SimpleNamespace(config=config, feed=feed, start=lambda *_: engine, prompts=prompts)
    monkeypatch.setattr(choices, "engine_for", engine_for)
    return engine


def test_twenty_clients_at_once_each_get_what_they_would_alone(served):
    together = threading.Barrier(20)

    def ask(n):
        together.wait()
        reply = served.client.completions.create(
            model="m", prompt=f"Once {n}", max_tokens=8 + n, seed=n, stream=n % 2 == 0
        )
        return "".join(chunk.choices[0].text for chunk in ([reply] if n % 2 else reply))

    with ThreadPoolExecutor(20) as clients:
        found = list(clients.map(ask, range(20)))
    alone = [
        glassformer.generate(served.model, f"Once {n}", max_tokens=8 + n, seed=n) for n in range(20)
    ]
    assert found == [each.text for each in alone] and len(set(found)) == 20


def test_another_site_is_refused(served):
    port = served.server.port
    for host in (f"localhost:{port}", "127.0.0.1:9"):
        assert served.send("/v1/models", None, {"Host": host, "Origin": f"http://{host}"})[0] == 200
    foreign = [
        *({"Host": host} for host in ("site.example", "localhost.site.example", "")),
        *({"Origin": x} for x in ("http://site.example", "null", f"http://127.0.0.1:{port + 1}")),
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"},
    ]
    for headers in foreign:
        for path, body in {"/": None, PATH: {"prompt": "a"}}.items():
            status, reply = served.send(path, body, headers)
            assert status == 403 and reply["error"]["code"].startswith("foreign")


def test_a_large_body_is_refused_before_it_has_come(served, monkeypatch):
    status, reply = served.send(PATH, "", {"Content-Length": str(10**12)})
    assert status == 413 and "8,388,608 bytes" in reply["error"]["message"]
    monkeypatch.setattr(guard, "MAX_BODY_BYTES", 100)
    assert served.send(PATH, iter([b" " * 60] * 2))[0] == 413  # with no length stated
    monkeypatch.setattr(guard, "PATIENCE_SECONDS", 0.05)
    assert served.send(PATH, "{", {"Content-Length": "50"})[0] == 408


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_stops_its_job_running_or_queued(served, engine, stream):
    running = served.begin(PATH, ENDLESS | {"prompt": "running", "stream": stream})
    eventually(lambda: engine.prompts)
    queued = served.begin(PATH, ENDLESS | {"prompt": "queued", "stream": stream})
    eventually(lambda: n_jobs(served) == 2)
    assert served.send(PATH, {"prompt": [1] * 999})[0] == 400  # which waits for neither
    queued.close()
    eventually(lambda: n_jobs(served) == 1)
    running.close()
    assert served.send(PATH, {"prompt": "next", "max_tokens": 1})[0] == 200
    assert engine.prompts == ["running", "next"]


def test_a_full_queue_refuses(served, engine, monkeypatch):
    monkeypatch.setattr(worker, "MAX_JOBS", 1)
    with served.begin(PATH, ENDLESS):
        eventually(lambda: engine.prompts)
        with pytest.raises(openai.RateLimitError, match="waiting already"):
            served.client.completions.create(model="m", prompt="a")
    eventually(lambda: not n_jobs(served))


def test_a_client_that_stops_reading_is_dropped(served, monkeypatch):
    def flood(*arguments):
        yield from ([choices.Piece(0, "a" * 2**20)] for _ in range(24))  # more than sockets hold
        while True:
            time.sleep(0.002)
            yield None

    with monkeypatch.context() as patch:
        patch.setattr(guard, "PATIENCE_SECONDS", 0.1)
        patch.setattr("glassformer.server.protocol.write", flood)
        deaf = served.begin(PATH, ENDLESS | {"stream": True})
        assert deaf.recv(12) == b"HTTP/1.1 200"
        eventually(lambda: not n_jobs(served))
    with deaf:
        assert served.send(PATH, {"prompt": "a", "max_tokens": 1})[0] == 200


def test_a_failure_reaches_its_own_client_alone(served, engine, caplog):
    feed, engine.feed = engine.feed, lambda tokens: 1 / 0
    for stream in (False, True):
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            list(served.client.completions.create(model="m", prompt="a", stream=stream))
    engine.feed = feed
    assert served.send(PATH, {"prompt": "a", "max_tokens": 1})[0] == 200
    assert "division by zero" in caplog.text


def test_ctrl_c_answers_those_who_wait_and_frees_the_port(serving, served, engine, monkeypatch):
    def interrupt(seconds):
        raise KeyboardInterrupt

    with serving(served.model) as own, own.begin(PATH, ENDLESS) as caller:
        eventually(lambda: engine.prompts)
        monkeypatch.setattr("glassformer.server.serve.time", SimpleNamespace(sleep=interrupt))
        own.server.wait()
        assert caller.recv(12) == b"HTTP/1.1 503"
        socket.create_server(("127.0.0.1", own.server.port)).close()


def test_a_port_in_use_is_a_clear_error(served, cli):
    result = cli("serve", "--port", served.server.port)
    assert result.status == 2 and "another program" in result.err and "--port" in result.err
    assert "已被其他程序占用" in cli("serve", "--port", served.server.port, "--lang", "zh").err


def test_a_model_that_cannot_write_says_why(serving, served):
    config = ModelConfig(300, 16, 1, 2, 16, 16, encoder_only=True)
    encoder = replace(served.model, model=Transformer(config))
    for model, words in [("tiny-gpt", "没有训练好的权重"), (encoder, "只有编码器")]:
        with serving(model, lang="zh") as mute:
            status, reply = mute.send(PATH, {"prompt": "a"})
            assert status == 400 and words in reply["error"]["message"] and words in mute.notes[0]
