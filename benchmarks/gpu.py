"""Every check that needs an NVIDIA GPU, each in under ten minutes.

    python benchmarks/gpu.py TEXT --nanogpt CLONE [--other OTHER/src] [--only CHECK...]

The CUDA tests, `cost` against real memory, GPT-2 124M's training step beside nanoGPT's, decoding
beside transformers, a 1B model's LoRA step beside PEFT's, and whole training runs on TEXT, eager
and compiled, beside another checkout's.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

from harness import glassformer, row, table

HERE = Path(__file__).parent
LORA = "random-1b --lora 16 --batch 8 --steps 5 --device cuda"
JOBS = (
    "gpt2-small --batch 16 --precision bf16-mixed",
    "gpt2-small --batch 8 --precision bf16-mixed --stack transformers",
    "transformer-base --batch 64 --seq 128 --precision bf16-mixed --optimizer muon",
    "llama-3.1-8b --batch 2 --seq 2048 --precision bf16 --lora 16 --recompute --set n_layers=8",
)


def script(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=HERE.parent).returncode


def memory():
    table("`cost --verify --device cuda`", "Predicted, GB", "Measured, GB", "Error")
    worst = 0
    for job in JOBS:
        _, report = glassformer("cost", *job.split(), "--device", "cuda", "--verify")
        predicted, measured = (
            part["memory"]["peak_bytes"] for part in (report, report["measured"])
        )
        worst = max(worst, abs(error := predicted / measured - 1))
        row(f"`{job}`", f"{predicted / 1e9:.2f}", f"{measured / 1e9:.2f}", f"{error:+.2%}")
    return worst > 0.03


def whole_runs(text, other):
    table("`train`", "Seconds", "Parameters", "Tokens a second", "Of peak", "Nats a byte")
    large = "--model gpt2-small --batch 32 --steps 100 --set compile=true"
    sources = {"": HERE.parent / "src"} | ({", the other checkout": other} if other else {})
    for options, (name, source) in product(("--minutes 0.4", large), sources.items()):
        os.environ["PYTHONPATH"] = str(source)
        with tempfile.TemporaryDirectory() as out:
            seconds, run = glassformer("train", text, "--out", out, *options.split())
            lines = Path(out, "metrics.jsonl").read_text().splitlines()
        last = [point for point in map(json.loads, lines) if "loss" in point][-1]
        speed = f"{last['tokens_per_second']:,.0f}", f"{last['utilization'] or 0:.0%}"
        size, score = f"{run['parameters']:,}", f"{run['nats_per_byte']:.3f}"
        row(f"`{options}`{name}", f"{seconds:.1f}", size, *speed, score)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--nanogpt", type=Path, required=True)
    parser.add_argument("--other", type=Path)
    parser.add_argument("--only", nargs="+", help="the names of some of the checks")
    arguments, failed = parser.parse_args(), []
    checks = {
        "tests": lambda: script("-m", "pytest", "-q", "-m", "cuda", "--numprocesses", "4"),
        "memory": memory,
        "step": lambda: script(
            HERE / "training_step.py", arguments.nanogpt.resolve(), "--device", "cuda"
        ),
        "decoding": lambda: script(HERE / "decoding_gpu.py"),
        "lora": lambda: script(HERE / "finetune_step.py", *LORA.split()),
        "runs": lambda: whole_runs(arguments.text, arguments.other),
    }
    for name in arguments.only or checks:
        started = time.perf_counter()
        print(f"\n## {name}\n", flush=True)
        try:
            failed += [name] * bool(checks[name]())
        except SystemExit as error:
            print(error)
            failed.append(name)
        print(f"\nThat took {time.perf_counter() - started:.0f} s.", flush=True)
    sys.exit(f"Failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
