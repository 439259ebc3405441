"""Measure `glassformer serve`, as a process of its own.

python benchmarks/server.py page [MODEL]     from a key or a click to the drawn page
python benchmarks/server.py memory [MODEL]   over a thousand requests of every kind
python benchmarks/server.py speed [MODEL]    beside `generate`, and llama-server if on PATH
"""

import argparse
import re
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import openai
import psutil
from harness import GLASSFORMER, row, table

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
NAMES = ["Mary", "Anna", "Tom", "Paul", "Kate", "Sam", "Jane", "Mark", "Lisa", "Bob"]
TEXT = "When {} and John went to the big store, John gave a drink to"  # 15 tokens for GPT-2
N_TOKENS = 128
# Seconds from the action until nothing is out of date, and the browser has painted.
TIMED = """async (action) => {
  const started = performance.now();
  ACTION;
  const isStale = () => document.querySelector('[aria-busy=true], [role=status]');
  while (isStale()) await new Promise((done) => setTimeout(done, 2));
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  if (document.querySelector('[role=alert]')) throw Error(document.body.innerText);
  return (performance.now() - started) / 1000;
}"""


@contextmanager
def running(command):
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def serving(model):
    with running([*GLASSFORMER, "serve", model, "--port", 0]) as process:
        yield (
            re.search(r"http://[\d.:]+", process.stdout.readline())[0],
            psutil.Process(process.pid),
        )


def client_of(url):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key="any", max_retries=0, http_client=direct)


def page(model, rounds):
    from playwright.sync_api import sync_playwright

    with serving(model) as (url, process), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        tab = browser.new_page()
        tab.set_default_timeout(120_000)
        tab.goto(url)

        def timed(action):
            return tab.evaluate(TIMED.replace("ACTION", action))

        def click(name):
            return timed(f"document.getElementById('{name}').click()")

        def new_text(n):
            tab.fill("#live-text", TEXT.format(NAMES[n % len(NAMES)]))
            return click("live-run")

        def report(name, seconds):
            row(name, *(f"{x:.2f}" for x in (seconds[0], statistics.median(seconds), max(seconds))))

        table("Action", "First, s", "Median, s", "Slowest, s")
        report("A new text", [new_text(n) for n in range(rounds)])
        tokens = tab.evaluate("data.tokens.T.length")
        click("live-heads")
        switch = "headActions[0].act({{topic: 'decoder_weights', layer: 0, head: {}}})"
        report("A head off or on", [timed(switch.format(n // 2 % 2)) for n in range(rounds)])
        report("The next token", [click("live-add-0") for _ in range(rounds)])
        sizes = [f"change({{batch: {2 ** (n % 10 + 1)}}})" for n in range(rounds)]
        report("The cost tab", [click("view-cost"), *map(timed, sizes)])
        for view in tab.evaluate("shownViews().filter((x) => x.isAwaited).map((x) => x.name)"):
            report(f"Opening {view}", [click(f"view-{view}")])
        print(f"The text has {tokens} tokens. The server holds {megabytes(process)} MB.")


def megabytes(process):
    return round(process.memory_info().rss / 1e6)


def memory(model, rounds):
    def ask(n):
        settings = {"model": "any", "max_tokens": 4, "seed": n}
        text = TEXT.format(NAMES[n % len(NAMES)] + " x" * (n % 7))
        match n % 5:
            case 0:
                client.completions.create(prompt=text, echo=True, logprobs=5, **settings)
            case 1:
                list(client.completions.create(prompt=text, n=2, stream=True, **settings))
            case 2:
                messages = [{"role": "user", "content": text}]
                client.chat.completions.create(messages=messages, logprobs=True, **settings)
            case 3:  # hangs up
                endless = settings | {"max_tokens": 10_000, "extra_body": {"ignore_eos": True}}
                with client.completions.create(prompt=text, stream=True, **endless) as chunks:
                    next(chunks)
            case 4 if n % 50 == 4:
                client.post(f"{url}/page/trace", body={"text": text}, cast_to=object)
            case 4:
                with suppress(openai.BadRequestError):
                    client.completions.create(prompt=text, presence_penalty=1, **settings)

    with serving(model) as (url, process), ThreadPoolExecutor(20) as clients:
        client = client_of(url)
        table("Requests, twenty at a time", "Resident, MB", "Threads")
        row(0, megabytes(process), process.num_threads())
        for done in range(100, 100 * rounds + 1, 100):
            list(clients.map(ask, range(done - 100, done)))
            row(done, megabytes(process), process.num_threads())


def speed(model, rounds):
    import glassformer

    def report(name, write):
        seconds = []
        for _ in range(rounds + 1):  # the first warms up
            started = time.perf_counter()
            assert write() == N_TOKENS
            seconds.append(time.perf_counter() - started)
        row(name, f"{N_TOKENS / statistics.median(seconds[1:]):.1f}")

    def report_server(name, url):
        client = client_of(url)
        asked = {"model": "any", "prompt": text, "extra_body": {"ignore_eos": True}, **settings}
        streamed = asked | {"stream": True, "stream_options": {"include_usage": True}}
        create = client.completions.create
        report(name, lambda: create(**asked).usage.completion_tokens)
        report(f"{name}, streamed", lambda: [*create(**streamed)][-1].usage.completion_tokens)

    text, settings = TEXT.format("Mary"), {"max_tokens": N_TOKENS, "temperature": 0}
    table(f"{N_TOKENS} tokens in fp32, the prompt included", "Tokens/s")
    with serving(model) as (url, _):
        report_server("glassformer serve", url)
    bundle = glassformer.load(model)
    report(
        "generate",
        lambda: len(glassformer.generate(bundle, text, ignore_eos=True, **settings).token_ids),
    )
    if not shutil.which("llama-server"):
        return
    with tempfile.TemporaryDirectory() as folder:
        glassformer.export(bundle, to="gguf", out=(file := Path(folder, "m.gguf")), precision="f32")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        options = ["--host", "127.0.0.1", "--port", port, "--no-cache-prompt", "--log-disable"]
        with running(["llama-server", "-m", file, *options]) as process:
            client = client_of(url := f"http://127.0.0.1:{port}")
            while process.poll() is None:
                with suppress(openai.APIError):
                    client.completions.create(model="any", prompt="a", max_tokens=1)
                    break
                time.sleep(0.2)
            report_server("llama-server", url)


warnings.filterwarnings("ignore", "deprecated")
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("what", choices=["page", "memory", "speed"])
parser.add_argument("model", nargs="?", default="openai-community/gpt2")
parser.add_argument("--rounds", type=int, default=10)
given = parser.parse_args()
{"page": page, "memory": memory, "speed": speed}[given.what](given.model, given.rounds)
