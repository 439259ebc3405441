import json
import random

import pytest

from glassformer import train

WORDS = "the cat dog sat on under a mat log and then ran 猫 狗 café".split()  # noqa: SIM905
TINY = {"d_model": 16, "n_layers": 1, "precision": "fp32"}


def sentences(count, seed=0):
    dice = random.Random(seed)
    return [" ".join(dice.choices(WORDS, k=dice.randint(2, 7))) for _ in range(count)]


@pytest.fixture
def book(tmp_path):
    path = tmp_path / "book.txt"
    path.write_text(".\n".join(sentences(600)), encoding="utf-8")
    return path


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "pairs.tsv"
    path.write_text(
        "".join(f"{line}\t{line.upper()}\n" for line in sentences(300)), encoding="utf-8"
    )
    return path


@pytest.fixture
def preferences(tmp_path):
    path = tmp_path / "preferences.jsonl"
    records = [
        {"prompt": f"say {n}", "chosen": "yes " * (1 + n % 4), "rejected": "NO" * (1 + n % 3)}
        for n in range(40)
    ]
    path.write_text("\n".join(map(json.dumps, records)), encoding="utf-8")
    return path


@pytest.fixture
def no_samples(monkeypatch):
    """For tests of many runs that never look at what the models write."""
    monkeypatch.setattr("glassformer.api.trained._samples", lambda outcome, seconds: ([], ""))


@pytest.fixture
def quick(tmp_path):
    """`train` with a tiny model, into a named folder."""

    def call(*files, name="m", steps=12, progress=False, changes=(), **options):
        changes = TINY | dict(changes)
        return train(
            files,
            out=tmp_path / name,
            steps=steps,
            progress=progress,
            changes=changes,
            device="cpu",
            **options,
        )

    return call
