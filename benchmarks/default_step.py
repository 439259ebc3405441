"""The step that `train` takes by default on a CPU, in this checkout beside another one.

    python benchmarks/default_step.py OTHER/src [JOB ...]

Each checkout has a process of its own. They take turns, so that a slow moment of the machine falls
on both, and the gain is the median over the turns.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from harness import row, table

HERE = Path(__file__).parents[1] / "src"
AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}


def decoder(vocab_size, d_model, n_layers, context, **more):
    sizes = {"vocab_size": vocab_size, "d_model": d_model, "n_layers": n_layers, "context": context}
    return sizes | {"n_heads": round(d_model / 60), "d_ff": 2 * d_model, "qk_norm": True} | more


SMALL = decoder(2048, 128, 3, 128)
TRANSLATOR = decoder(4096, 128, 3, 16, n_encoder_layers=3, n_heads=4, qk_norm=False)
BF16 = {"precision": "bf16", "attention": "explicit"}
# A model, the rows of its batch, how its step runs, and its process's variables.
JOBS = {
    "small": (SMALL, 14, BF16, {}),
    "large": (decoder(4096, 256, 6, 256), 16, BF16, {}),
    "tiny": (decoder(512, 64, 2, 64, n_heads=2), 8, BF16, {}),
    "dropout": (decoder(1536, 160, 4, 100, n_heads=2, dropout=0.1), 21, BF16, {}),
    "wide": (decoder(8192, 512, 2, 512, n_heads=8, d_ff=1536), 4, BF16, {}),
    "translator": (TRANSLATOR | {"tie_embeddings": True, "dropout": 0.1}, 128, BF16, {}),
    "fp32": (SMALL, 14, BF16 | {"precision": "fp32"}, {}),
    "avx2": (SMALL, 14, {"precision": "fp32", "attention": "fused"}, AVX2),
}


def serve(job, seconds=0.25):
    """For each line that comes in, take some steps, and answer with the time of one."""
    import torch

    from glassformer.config.model import ModelConfig
    from glassformer.config.workload import Workload
    from glassformer.model import Transformer
    from glassformer.step.batch import Batch
    from glassformer.step.learner import Learner

    try:
        from glassformer.cli.process import keep_freed_memory
        from glassformer.config.optimizer import OptimizerConfig
    except ImportError:  # as the first release has them
        from glassformer.config.optimizer import Tuning as OptimizerConfig
        from glassformer.training.machine import keep_freed_memory

    keep_freed_memory()
    torch.manual_seed(0)
    sizes, n_rows, switches, _ = JOBS[job]
    config = ModelConfig(**sizes)
    workload = Workload(n_rows, config.context, optimizer="muon", **switches)
    learner = Learner(Transformer(config), workload, OptimizerConfig(muon_rate=1e-3, clip=None))

    def step():
        ids, labels, source = torch.randint(config.vocab_size, (3, n_rows, config.context))
        sources = (source, source % 8 > 0) if config.has_encoder else ()
        started = time.perf_counter()
        learner.step([Batch(ids, labels, *sources)])
        return time.perf_counter() - started

    for _ in sys.stdin:
        times = [step()]
        while sum(times) < seconds:
            times.append(step())
        print(statistics.median(times), flush=True)


def compare(job, other, n_turns):
    def start(source):
        command = [sys.executable, "-c", f"import default_step; default_step.serve({job!r})"]
        paths = os.pathsep.join(map(str, (source, Path(__file__).parent)))
        variables = os.environ | JOBS[job][3] | {"PYTHONPATH": paths}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen(command, env=variables, text=True, **pipes)

    def turn(process):
        time.sleep(0.02)  # until the other one's threads have stopped spinning
        print(file=process.stdin, flush=True)
        return float(process.stdout.readline())

    with start(other) as theirs, start(HERE) as ours:
        turns = [(turn(theirs), turn(ours)) for _ in range(2 + n_turns)][2:]
    times = (f"{1000 * statistics.median(each):.1f}" for each in zip(*turns, strict=True))
    row(job, *times, f"{statistics.median(a / b for a, b in turns):.2f}×")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("jobs", nargs="*", default=JOBS, help=", ".join(JOBS))
    parser.add_argument("--turns", type=int, default=9)
    options = parser.parse_args()
    table("Step", "The other, ms", "This one, ms", "Speed")
    for job in options.jobs:
        compare(job, options.other, options.turns)
