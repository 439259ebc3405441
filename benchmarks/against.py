"""Time this checkout beside another one, taking turns, to see that nothing has become slower.

    python benchmarks/against.py OTHER/src TEXT [MODEL]

MODEL is a larger model to decode with. Each figure is the median of five whole processes.
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path

from harness import GLASSFORMER, row, table, timed

HERE = Path(__file__).parents[1] / "src"
SHAPE = ["--set", "d_model=128", "--set", "n_layers=3", "--set", "dropout=0.1", "--batch", 16]


def jobs(folder, text, model):
    """For each: what it is, its command line, and the key of its JSON, or None for its seconds."""
    small, speed = folder / "m", "decode_tokens_per_second"
    write = ["The", "--ignore-eos", "--temperature", 0, "--json", "--max-tokens"]
    for steps in (1, 100):
        train = ["train", text, "--out", folder / "x", "--overwrite", "--steps", steps, *SHAPE]
        yield f"`train --steps {steps}`, s", train, None
    yield "`eval`, s", ["eval", small, folder / "part.txt"], None
    yield "`generate`, small, tokens a second", ["generate", small, *write, 2000], speed
    if model:
        yield "`generate`, large, tokens a second", ["generate", model, *write, 64], speed
        yield "`generate`, large, one token, s", ["generate", model, *write, 1], None
    yield "`explain`, s", ["explain"], None
    yield "`cost`, s", ["cost", "llama-3.1-8b"], None


def run(source, arguments, key=None):
    seconds, output = timed(
        [*GLASSFORMER, *arguments], env=os.environ | {"PYTHONPATH": str(source)}
    )
    return json.loads(output)[key] if key else seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("model", nargs="?")
    options = parser.parse_args()
    sources = (options.other, HERE)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "part.txt").write_text(options.text.read_text("utf-8")[:200_000], "utf-8")
        run(options.other, ["train", options.text, "--out", folder / "m", "--steps", 20, *SHAPE])
        for source in sources:
            kernels = [*GLASSFORMER[:2], "glassformer.decode.fast.kernels"]
            timed(kernels, env=os.environ | {"PYTHONPATH": str(source)})
        table("Job", "The other", "This one")
        for title, arguments, key in jobs(folder, options.text, options.model):
            turns = [[run(source, arguments, key) for source in sources] for _ in range(5)]
            row(title, *(f"{statistics.median(each):,.2f}" for each in zip(*turns, strict=True)))
