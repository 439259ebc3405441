"""A model of the size that people chat with, beside another checkout and builds of llama.cpp.

    python benchmarks/large_model.py TEXT_FILE [MODEL] [--other OTHER/src] [--peer NAME=BIN]...

MODEL defaults to Llama 3.2 1B's blocks with random bf16 weights. BIN holds llama-bench and
llama-quantize. Every figure is of a whole process, the median of several, taken in turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import product
from pathlib import Path

import psutil
from decoding import with_random_weights
from harness import GLASSFORMER, row, table, timed

import glassformer

N_READ, N_WRITTEN = 512, 64
RIVALS = {"int8": ["Q8_0"], "int4": ["Q4_0", "Q4_K_M"]}


def ours(model, prompt, source, *flags):
    """Tokens a second written and read, seconds to the first token, and the most resident GB."""
    env = os.environ | {"PYTHONPATH": str(source)}

    def run(text, n, is_watched=False):
        line = [*GLASSFORMER, "generate", model, text, "--max-tokens", n, "--device", "cpu"]
        line += ["--temperature", 0, "--ignore-eos", "--json", *flags]
        started, peak = time.perf_counter(), 0
        with psutil.Popen(list(map(str, line)), stdout=subprocess.PIPE, env=env) as process:
            # Sampled, since the system's own figure starts from the parent's.
            while is_watched and process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    peak = max(peak, process.memory_info().rss)
                time.sleep(0.1)
            record = json.load(process.stdout)
        return record, time.perf_counter() - started, peak / 1e9

    def measure():
        (written, _, peak), (read, *_) = run("Hello", N_WRITTEN, True), run(prompt, 1)
        speeds = written["decode_tokens_per_second"], read["prompt_tokens_per_second"]
        return *speeds, run("Hello", 1)[1], peak

    timed([*GLASSFORMER[:2], "glassformer.decode.fast.kernels"], env=env)
    return measure, run("Hello", 1)[1]


def theirs(programs, file, flags):
    def measure():
        line = [programs / "llama-bench", "-m", file, "-p", N_READ, "-n", N_WRITTEN, "-r", 1]
        read, written = json.loads(timed([*line, *flags, "-t", os.cpu_count(), "-o", "json"])[1])
        return written["avg_ts"], read["avg_ts"]

    return measure


def main(options, folder):
    model = options.model or with_random_weights("random-1b", folder / "hf")
    tokenizer = glassformer.load(model, "cpu").tokenizer
    prompt = tokenizer.decode(tokenizer.encode(options.text.read_text("utf-8-sig"))[:N_READ])
    here = Path(__file__).parents[1] / "src"
    programs = {"glassformer": ours(model, prompt, here)}
    if options.other:
        programs["the other checkout"] = ours(model, prompt, options.other)
    for format, kinds in RIVALS.items():  # rivals run one after the other
        programs[f"glassformer {format}"] = ours(model, prompt, here, "--quantize", format)
        for (name, place), kind in product((peer.split("=") for peer in options.peer), kinds):
            if not (whole := folder / "f16.gguf").exists():
                glassformer.export(model, "gguf", whole, "f16")
            flags = ["-rtr", 1] if name.startswith("ik") else []  # it then repacks the weights
            file = folder / f"{name}-{kind}.gguf"
            if not file.exists():
                timed([Path(place) / "llama-quantize", whole, file, kind])
            programs[f"{name} {kind}"] = theirs(Path(place), file, flags), None
    turns = [[measure() for measure, _ in programs.values()] for _ in range(options.rounds)]
    bare = statistics.median(timed([sys.executable, "-c", "import torch"])[0] for _ in range(5))
    print(f"`import torch` alone takes {bare:.2f} s.\n")
    table("Program", "Decode", "Prompt", "First token, s", "Resident GB", "On a first start, s")
    for (name, (_, first)), *runs in zip(programs.items(), *turns, strict=True):
        figures = [*map(statistics.median, zip(*runs, strict=True)), *([first] if first else [])]
        cells = [f"{x:.3g}" for x in figures] + [""] * (5 - len(figures))
        speeds = [run[0] for run in runs]
        row(name, f"{cells[0]} ({min(speeds):.3g} to {max(speeds):.3g})", *cells[1:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--other", type=Path)
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=BIN")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--exports", type=Path, help="a folder that keeps them for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(options, options.exports or Path(temporary))
