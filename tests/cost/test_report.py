"""The command, and what it shows."""

import json
import math
import re
import subprocess
import sys
from itertools import pairwise
from string import Formatter

import pytest
from cost.random_jobs import FAMILIES, their_job
from rich.cells import cell_len

from glassformer.api.cost import Cost, cost
from glassformer.render.cost import outline
from glassformer.render.cost.charts import _corners
from glassformer.render.cost.wording import Wording, in_bytes


def test_it_answers_without_importing_torch():
    script = (
        "import sys; from glassformer.cli.main import run; run(['cost', 'llama-3.1-8b']); "
        "sys.exit(bool({'torch', 'transformers', 'numpy', 'huggingface_hub'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"8,030,261,248" in done.stdout


def test_json_has_the_same_integers_predicted_and_measured(cli):
    record = json.loads(cli("cost", "tiny-transformer", "--seq", 16, "--verify", "--json").out)
    for side in record, record["measured"]:
        memory, flops = side["memory"], side["flops"]
        figures = (side["parameters"], flops["forward"], flops["train_step"])
        assert {*map(type, (*figures, memory["peak_bytes"], memory["kv_cache_bytes"]))} == {int}
    assert record["agrees"]


def test_units_are_true_and_what_is_left_out_is_said(cli):
    assert [in_bytes(n) for n in (999, 10**9, 2**30, 999_999)] == [
        *("999 B", "1.00 GB", "1.07 GB", "1.00 MB")
    ]
    shown = " ".join(
        cli("cost", "llama-3.1-8b", "--gpu", "H100", "--gpus", 2, "--details").out.split()
    )
    assert "Weights at 16 bits 16.1 GB" in shown
    for said in (
        "KV cache in fp32",
        "tensors alone",
        "Allowance for the CUDA context",
        "among several devices has not",
    ):
        assert said in shown


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--gpu 4090 --precision bf16", "has 25.8 GB (24.0 GiB). It is short by"),
        (
            "--gpu H100 --stack transformers --precision bf16",
            "foreach kernel. transformers' Trainer",
        ),
        ("--gpu H100 --stack transformers --precision bf16", "GB and fits the H100"),
        ("--gpu H100 --tokens 1B", "dense fp32 peak. Most training uses --precision bf16-mixed"),
        ("--gpu 24GB --tokens 1B", "no fp32 speed is known for the 24 GiB GPU"),
        ("--gpus 2 --sharding FSDP", "against two real processes"),
        ("--gpus 2 --sharding zero2", "trainer cannot run this"),
        ("--gpus 2 --sharding zero3 --precision bf16", "trainer cannot run this"),
        ("--gpus 2 --stack transformers", "for several devices have not been held"),
    ],
)
def test_a_plan_says_what_it_rests_on(cli, flags, said):
    assert said in " ".join(cli("cost", "llama-3.1-8b", *flags.split()).out.split())


@pytest.mark.parametrize("lang", ["en", "zh"])
def test_it_fits_eighty_columns(cli, monkeypatch, lang):
    monkeypatch.setenv("COLUMNS", "80")
    line = ("cost", "llama-3.1-8b", "--tokens", "15T", "--lora", 8, "--working", "--lang", lang)
    lines = [line for line in cli(*line).out.splitlines() if "glassformer cost " not in line]
    assert max(map(cell_len, lines)) <= 80  # a command stays in one line, to be pasted


def test_both_languages_say_the_same_things():
    def slots(lang):
        return {
            (group, key): {name for _, name, _, _ in Formatter().parse(text) if name}
            for group, texts in Wording(lang).table.items()
            for key, text in texts.items()
        }

    assert slots("en") == slots("zh")


@pytest.mark.parametrize("family", FAMILIES)
def test_the_working_is_true_arithmetic(family):
    report = Cost(family, their_job(family, 0, ranks=(4,))[0], tokens=10**12)
    sections = outline.sections(report, Wording("en"), working=True)
    tables = [block for section in sections for block in section.blocks if isinstance(block, list)]
    equations = [equation for table in tables for row in table for equation in row.equations]
    assert len(equations) > 40
    for equation in equations:
        value = eval(equation.numbers.translate(str.maketrans("·×−", "**-")))
        assert math.isclose(
            value, equation.value, rel_tol=1e-3 * ("e" in equation.numbers) + 1e-12, abs_tol=1
        )


def test_the_page_stands_alone_and_keeps_names_as_text(cli, tmp_path):
    config, page = tmp_path / "<img src=x>.json", tmp_path / "cost.html"
    config.write_text('{"model_type": "gpt2"}', encoding="utf-8")
    for _ in range(2):  # it replaces its own report
        assert cli("cost", config, "--html", page, "--lang", "zh").status == 0
    html = page.read_text("utf-8")
    assert (html.count("<figure"), html.count("<polyline")) == (3, 6)
    assert "峰值" in html
    assert not re.search("<img|<script|https?:", html)


@pytest.mark.parametrize(
    ("height", "n_corners"),
    [(lambda n: n / 8, 2), (lambda n: n**2 / 6400, 8), (lambda n: max(30, n / 10), 6)],
)
def test_a_curve_has_corners_only_where_it_bends(height, n_corners):
    sizes = [0, *_corners(lambda n: (n / 8, 100 - height(n)), 0, 800, 3)]
    assert len(sizes) - 1 == n_corners
    for low, high in pairwise(sizes):
        assert (height(low) + height(high)) / 2 == pytest.approx(height((low + high) / 2), abs=0.5)


def test_the_page_replaces_no_other_file(cli, tmp_path):
    (notes := tmp_path / "notes.html").write_text("mine", encoding="utf-8")
    assert cli("cost", "tiny-gpt", "--html", notes).status == 2
    assert notes.read_text(encoding="utf-8") == "mine"


def test_it_displays_in_a_notebook():
    report = cost("tiny-gpt")
    assert "172,288" in repr(report)
    assert "172,288" in report._repr_html_()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--batch 0", "batch must be at least 1"),
        ("--seq 129", "--set context=129"),
        ("--precision fp16", "bf16-mixed"),
        ("--gpu H10", "H100"),
        ("--gpu 0GB", "more than zero"),
        ("--gpus 0", "gpus must be at least 1"),
        ("--tokens lots", "300B"),
        ("--tokens nan", "300B"),
        ("--tokens -5", "300B"),
        ("--utilization 40", "0.4"),
        ("--utilization 1e-320", "0.4"),
        ("--set precision=bf16", "use --precision"),
        ("--lang fr", "zh"),
        ("--sharding zero4", "zero3"),
        ("--adam-kernel foreach", "--stack transformers"),
        ("--stack transformers --optimizer muon", "Muon"),
        ("--stack transformers --set qk_norm=true", "qk_norm"),
        ("--set n_layer=3", "n_layers"),
        ("--quantize nf4", "--lora"),
        ("--users 4", "Add --serve"),
        ("--serve --batch 4", "--users"),
        ("--serve --precision bf16", "--quantize bf16"),
        ("--serve --users 0", "users must be at least 1"),
        ("--serve --quantize q4km", "q4_k_m"),
        ("--serve --gpus 3", "--gpus 1, 2, 4"),
        ("--serve --cache-bits 4", "16, 8"),
        ("--serve --efficiency 70", "0.7"),
    ],
)
def test_a_mistake_gets_a_remedy(cli, flags, said):
    result = cli("cost", "tiny-gpt", *flags.split())
    assert (result.status, result.out) == (2, "")
    assert said in result.err
