"""Why decoding's speed varies: it follows the memory's, which follows where the two cores lie.

    python benchmarks/memory_speed.py [MODEL] [--seconds 60]

In one process, over and over: some fp32 tokens, a plain read of as many bytes, and the time that a
value takes from one core to the other. Cores that share a cache also share their path to memory,
and the host of a virtual machine moves them as it likes.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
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
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def play(threads):
    ball = np.ctypeslib.as_ctypes(np.zeros(16, np.int64))
    other = threads.submit(rally.ctypes, ball, 1)
    rally.ctypes(ball, 0)
    other.result()


def read(threads, numbers):
    other = threads.submit(np.max, numbers[0])
    numbers[1].max()
    other.result()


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
    n_weights = sum(x.numel() for x in bundle.model.parameters())
    numbers, end = np.ones((2, n_weights // 2), np.int32), time.monotonic() + options.seconds
    with ThreadPoolExecutor(1) as threads:
        while time.monotonic() < end:
            speed = N_TOKENS / seconds(decode, engine.start(1))
            nanoseconds = 1e9 * min(seconds(play, threads) for _ in range(3)) / N_PASSES
            gigabytes = (
                numbers.nbytes / 1e9 / min(seconds(read, threads, numbers) for _ in range(2))
            )
            samples.append((nanoseconds, gigabytes, speed))
            time.sleep(0.1)  # idle cores are the ones that the host moves
    table("The cores", "Samples", "Core to core, ns", "Reading, GB/s", "Tokens a second")
    for name, is_near in (("Share a cache", True), ("Lie apart", False)):
        if own := [sample for sample in samples if (sample[0] < NEAR) == is_near]:
            row(name, len(own), *(f"{statistics.median(x):.0f}" for x in zip(*own, strict=True)))
    _, gigabytes, speeds = zip(*samples, strict=True)
    print(f"\nReading and decoding correlate at {statistics.correlation(gigabytes, speeds):.2f}.")
