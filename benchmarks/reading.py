"""Time the readers of users' files, at two sizes, and their refusal of files past the limits.

    python benchmarks/reading.py TEXT PAIRS.tsv [--megabytes 20]

The two files are repeated up to the size asked for, and to ten times that.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from harness import row, table

from glassformer.errors import UserError
from glassformer.text.corpus import read_corpus
from glassformer.text.files import read_text
from glassformer.text.pairs import read_pairs


def stream_corpus(path):
    for _ in read_corpus([path]):
        pass


def seconds_to(read, path, unit, megabytes, opening=b"", closing=b""):
    data = unit.encode()
    with path.open("wb") as file:
        file.writelines([opening, *[data] * max(1, round(megabytes * 1e6 / len(data))), closing])
    started, outcome = time.perf_counter(), ""
    try:
        read(path)
    except UserError:
        outcome = ", refused"
    seconds = time.perf_counter() - started
    path.unlink()
    return f"{seconds:.2f} s{outcome}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("--megabytes", type=int, default=20)
    arguments = parser.parse_args()
    text, sizes = read_text(arguments.text), (arguments.megabytes, 10 * arguments.megabytes)
    records = [json.dumps({"text": text[at : at + 2000]}) for at in range(0, len(text), 2000)]
    rows = [text[at : at + 2000].replace('"', '""') for at in range(0, len(text), 2000)]
    cases = [
        ("Plain text", stream_corpus, "a.txt", text),
        ("One line with no space", stream_corpus, "a.txt", "x" * 10_000),
        ("JSON Lines, 2 kB a record", stream_corpus, "a.jsonl", "\n".join(records) + "\n"),
        ("One JSON list", stream_corpus, "a.json", ",".join(records) + ",", b"[", b"{}]"),
        ("CSV as text", stream_corpus, "a.csv", "".join(f'1,"{x}"\n' for x in rows), b"id,text\n"),
        ("JSON nested without end", stream_corpus, "a.json", "[" * 10_000),
        ("Pairs in TSV", read_pairs, "a.tsv", read_text(arguments.pairs)),
    ]
    table("File", *(f"{size:,} MB" for size in sizes))
    with tempfile.TemporaryDirectory() as folder:
        for title, read, name, unit, *ends in cases:
            row(title, *(seconds_to(read, Path(folder, name), unit, size, *ends) for size in sizes))


if __name__ == "__main__":
    main()
