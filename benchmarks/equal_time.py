"""What this checkout and another one learn in the same minutes, from text too long to repeat.

    python benchmarks/equal_time.py OTHER/src TEXT [--minutes M] [--seeds N]

The last 4 kB of every 200 are set aside, and this checkout's `eval` scores both models on them.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

from harness import GLASSFORMER, glassformer, row, table, timed

SPAN, SCORED = 200_000, 4_000

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("other", type=Path)
parser.add_argument("text", type=Path)
parser.add_argument("--minutes", type=float, default=1)
parser.add_argument("--seeds", type=int, default=2)
options = parser.parse_args()
sources = {"The other": options.other, "This one": Path(__file__).parents[1] / "src"}
text = options.text.read_text("utf-8-sig")
spans = [text[start : start + SPAN] for start in range(0, len(text), SPAN)]
with tempfile.TemporaryDirectory() as name:
    seen, unseen, out = (Path(name) / file for file in ("seen.txt", "unseen.txt", "model"))
    seen.write_text("".join(span[:-SCORED] for span in spans), "utf-8")
    unseen.write_text("".join(span[-SCORED:] for span in spans), "utf-8")
    train = [*GLASSFORMER, "train", seen, "--out", out, "--overwrite", "--json"]
    table("Checkout", "Seed", "Seconds", "Parameters", "Steps", "Nats a byte")
    for seed in range(options.seeds):
        for title, source in sources.items():
            line = [*train, "--minutes", options.minutes, "--seed", seed]
            seconds, output = timed(line, env=os.environ | {"PYTHONPATH": str(source)})
            run, (_, scores) = json.loads(output), glassformer("eval", out, unseen)
            sizes = f"{run['parameters']:,}", f"{run['steps']:,}"
            row(title, seed, f"{seconds:.1f}", *sizes, f"{scores['nats_per_byte']:.4f}")
