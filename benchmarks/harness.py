"""What the benchmarks share: whole processes, timed, and a table of the results."""

import json
import os
import subprocess
import sys
import time

GLASSFORMER = [sys.executable, "-m", "glassformer"]

# Greedy text and random weights repeat themselves, which would flatter guessing ahead.
os.environ["GLASSFORMER_NO_GUESSING"] = "1"


def timed(command, **options):
    """Seconds from start to exit, and what was printed."""
    started = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    seconds = time.perf_counter() - started
    if done.returncode:
        sys.exit(
            f"{' '.join(map(str, command))} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}"
        )
    return seconds, done.stdout


def glassformer(*arguments):
    seconds, output = timed([*GLASSFORMER, *arguments, "--json"])
    return seconds, json.loads(output)


def table(*headings):
    row(*headings)
    row(*["---"] * len(headings))


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
