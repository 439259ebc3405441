"""Time every command and its Python function, on an input and on one ten times its size.

    python benchmarks/commands.py TEXT PAIRS

A command is timed as a whole process. A function is timed in this one, after its imports.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from harness import GLASSFORMER, row, table, timed

import glassformer as gf
from glassformer.text.pairs import read_pairs

SHAPE = {"d_model": 128, "n_layers": 3}


def jobs(folder, text, pairs, scale):
    """For each job: what it is, its command line, and the same from Python."""
    m, t, out = folder / "m", folder / "t", folder / f"x{scale}"
    out.mkdir()
    book, table_file, lines = out / "book.txt", out / "pairs.tsv", out / "lines.txt"
    book.write_text(text[: 100_000 * scale])
    rows = list(zip(pairs.sources, pairs.targets, strict=True))[:: len(pairs) // (2000 * scale)]
    rows, few = rows[: 2000 * scale], out / "few.tsv"
    table_file.write_text("".join(f"{source}\t{target}\n" for source, target in rows))
    few.write_text("".join(f"{source}\t{target}\n" for source, target in rows[::10]))
    lines.write_text("".join(f"{source}\n" for source, _ in rows[::10]))
    small, chats = out / "small.txt", out / "chats.jsonl"
    small.write_text(text[:100_000])
    questions = [[{"role": "user", "content": source}] for source, _ in rows[::200]]
    chats.write_text("".join(json.dumps({"messages": each}) + "\n" for each in questions))
    tokens, words, layers = 200 * scale, text[: 20 * scale], 8 * scale
    yield (
        f"`train`, {scale * 100} kB, 1 step",
        ["train", book, "--out", out / "a", "--steps", 1],
        lambda: gf.train(book, out=out / "b", steps=1, progress=False),
    )
    yield (
        f"`train`, {len(rows):,} pairs, 1 step",
        ["train", "--pairs", table_file, "--out", out / "c", "--steps", 1],
        lambda: gf.train(pairs=table_file, out=out / "d", steps=1, progress=False),
    )
    yield (
        f"`eval`, {scale * 100} kB",
        ["eval", m, book],
        lambda: gf.evaluate(m, book, progress=False),
    )
    yield (
        f"`eval`, {len(rows) // 10:,} pairs",
        ["eval", t, "--pairs", few],
        lambda: gf.evaluate(t, pairs=few, progress=False),
    )
    yield (
        f"`generate`, {tokens:,} tokens",
        ["generate", m, "The", "--max-tokens", tokens, "--ignore-eos"],
        lambda: gf.generate(m, "The", max_tokens=tokens, ignore_eos=True),
    )
    yield (
        f"`translate`, {len(rows) // 10:,} lines",
        ["translate", t, lines],
        lambda: gf.translate(t, lines, note=lambda _: None),
    )
    yield (
        f"`explain --html`, {len(words)} characters",
        ["explain", m, "--text", words, "--html", out / "a.html"],
        lambda: gf.explain(m, words).save_html(out / "b.html"),
    )
    yield (
        f"`cost --html`, {layers} layers",
        ["cost", "llama-3.1-8b", "--set", f"n_layers={layers}", "--html", out / "c.html"],
        lambda: gf.cost("llama-3.1-8b", changes={"n_layers": layers}).save_html(out / "d.html"),
    )
    yield (
        f"`cost --serve`, {layers} layers",
        ["cost", "llama-3.1-8b", "--set", f"n_layers={layers}", "--serve", "--gpu", "4090"],
        lambda: gf.cost("llama-3.1-8b", changes={"n_layers": layers}, serve=True, gpu="4090"),
    )
    yield (
        f"`train --preview`, {len(rows):,} pairs",
        ["train", "--pairs", table_file, "--preview"],
        lambda: gf.preview(pairs=table_file),
    )
    seeds = list(range(2 * scale))
    yield (
        f"`train --vary`, {len(seeds)} runs of 1 step",
        [
            "train",
            small,
            "--out",
            out / "e",
            "--steps",
            1,
            "--vary",
            f"seed={','.join(map(str, seeds))}",
        ],
        lambda: gf.vary({"seed": seeds}, small, out=out / "f", steps=1, progress=False),
    )
    yield (
        f"`compare --html`, {len(seeds)} runs",
        ["compare", out / "e", "--html", out / "e.html"],
        lambda: gf.compare(out / "f").save_html(out / "f.html"),
    )
    yield (
        f"`heads`, {len(words)} characters",
        ["heads", m, "--text", words],
        lambda: gf.heads(m, words),
    )
    yield (
        f"`chat --file`, {10 * scale} conversations",
        ["chat", m, "--file", chats, "--max-tokens", 50],
        lambda: gf.chat(m, questions, max_tokens=50, note=lambda _: None),
    )
    if scale == 1:  # load_and_export.py exports larger models
        for kind in ("hf", "gguf", "python"):
            yield (
                f"`export --to {kind}`",
                ["export", m, "--to", kind, "--out", out / f"a.{kind}"],
                lambda kind=kind: gf.export(m, kind, out / f"b.{kind}"),
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="of a megabyte or more")
    parser.add_argument("pairs", type=Path, help="20,000 or more")
    arguments = parser.parse_args()
    text, pairs = arguments.text.read_text(), read_pairs(arguments.pairs)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        gf.train(arguments.text, out=folder / "m", steps=20, seq=128, changes=SHAPE, progress=False)
        gf.train(pairs=arguments.pairs, out=folder / "t", steps=200, changes=SHAPE, progress=False)
        for name in gf.__all__:
            getattr(gf, name)
        table("Job", "Command, s", "Function, s")
        for scale in (1, 10):
            for name, command, function in jobs(folder, text, pairs, scale):
                seconds, _ = timed([*GLASSFORMER, *command])
                started = time.perf_counter()
                function()
                row(name, f"{seconds:.2f}", f"{time.perf_counter() - started:.2f}")


if __name__ == "__main__":
    main()
