"""Time `explain` as a command and as a function, and weigh and open its page in Chromium.

python benchmarks/explaining.py [MODEL...]
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

from harness import GLASSFORMER, row, table, timed
from playwright.sync_api import sync_playwright

from glassformer import explain

# 64 tokens for GPT-2.
TEXT = (
    "When Mary and John went to the store, John gave a drink to Mary. The Eiffel Tower stands in "
    "the city of Paris, and the Colosseum stands in the city of Rome. It was a bright cold day in "
    "spring, and the children ran across the park toward the river, where the boats"
)
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
DRAWN = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def seconds_of(call, *arguments):
    started = time.perf_counter()
    result = call(*arguments)
    return time.perf_counter() - started, result


def open_page(browser, path):
    page = browser.new_page()
    page.goto(path.as_uri())
    page.evaluate(DRAWN)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs="*", default=["walkthrough", "openai-community/gpt2"])
timings = ("Command, s", "Function, s", "html(), s")
table("Model", "Tokens", *timings, "Page, MB", "Opens in, s", "Chain differs by")
with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
    for model in parser.parse_args().models:
        text, path = None if model == "walkthrough" else TEXT, Path(folder, "page.html")
        options = ["--text", text] if text else []
        command, _ = timed([*GLASSFORMER, "explain", model, "--html", path, *options])
        function, trace = seconds_of(explain, model, text)
        making, _ = seconds_of(trace.html)
        opening, _ = seconds_of(open_page, browser, path)
        megabytes = path.stat().st_size / 1e6
        figures = (f"{x:.2f}" for x in (command, function, making, megabytes, opening))
        row(model, len(trace.example.inputs.ids), *figures, f"{trace.check.chain_difference:.1e}")
