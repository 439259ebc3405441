"""Why decoding's speed varies: it follows the memory's, which follows where the two cores lie.

    python benchmarks/memory_speed.py [MODEL] [--seconds 60]

In one process, over and over: some fp32 tokens, a plain sum over as many bytes, and the time that a
value takes from one core to the other. Cores that share a cache also share their path to memory,
and the host of a virtual machine moves them as it likes.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import torch
from harness import row, table

import glassformer
from glassformer.decode.engines import open_engine
from glassformer.decode.fast import native
from glassformer.decode.fast.kernels.language import atomic_add, atomic_read

N_PASSES, N_TOKENS = 20_000, 12
NEAR = 120  # nanoseconds, within which only a shared cache answers


@numba.cfunc("void(CPointer(int64), int64)")
def rally(ball, player):
    for turn in range(player, N_PASSES, 2):
        while atomic_read(ball) != turn:
            pass
        atomic_add(ball, 1)


def seconds(work, *arguments):
    time.sleep(0.03)  # the last job's threads spin for a while
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def play():
    ball = np.ctypeslib.as_ctypes(np.zeros(16, np.int64))
    with ThreadPoolExecutor(2) as players:
        list(players.map(rally.ctypes, [ball] * 2, (0, 1)))


def decode(state):
    for token in range(N_TOKENS):
        state.feed([[token]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()
    native.load()
    bundle = glassformer.load(options.model, "cpu")
    engine, samples = open_engine(bundle), []
    numbers = torch.from_numpy(np.ones(sum(x.numel() for x in bundle.model.parameters()), "f4"))
    end = time.monotonic() + options.seconds
    while time.monotonic() < end:
        speed = N_TOKENS / seconds(decode, engine.start(1))
        gigabytes = 3 * numbers.nbytes / 1e9 / seconds(lambda: [numbers.sum() for _ in range(3)])
        samples.append((1e9 * seconds(play) / N_PASSES, gigabytes, speed))
    table("The cores", "Samples", "Core to core, ns", "A sum, GB/s", "Tokens a second")
    for name, is_near in (("Share a cache", True), ("Lie apart", False)):
        if own := [sample for sample in samples if (sample[0] < NEAR) == is_near]:
            row(name, len(own), *(f"{statistics.median(x):.0f}" for x in zip(*own, strict=True)))
    _, gigabytes, speeds = zip(*samples, strict=True)
    print(
        f"\nThe sum and the decoding correlate at {statistics.correlation(gigabytes, speeds):.2f}."
    )
