import json
import math
import random
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from glassformer import UserError, compare
from glassformer.comparison.statistics import critical_t, difference
from glassformer.training.folder import RunFolder

RELEASED = Path(__file__).parents[1] / "formats" / "1" / "language-model"


@pytest.fixture
def run(tmp_path):
    """Makes a run's records, with this score and these settings of the model."""

    def make(score, seed=0, scored_on="a", parameters=1000, name=None, tuning=(), **model):
        record = json.loads((RELEASED / "recipe.json").read_text(encoding="utf-8"))
        record["recipe"]["model"] |= model
        record["recipe"]["tuning"] |= tuning
        record["recipe"]["feed"]["seed"] = seed
        record["summary"] |= {"nats_per_byte": score, "scored_on": scored_on}
        record["summary"]["parameters"] = parameters
        (folder := tmp_path / (name or f"run{len([*tmp_path.iterdir()]):02}")).mkdir()
        (folder / "recipe.json").write_text(json.dumps(record), encoding="utf-8")
        shutil.copy(RELEASED / "metrics.jsonl", folder)
        return folder

    return make


def test_critical_values_are_those_of_the_tables():
    known = {(1, 0.95): 12.706, (2, 0.95): 4.303, (4, 0.95): 2.776, (3, 0.99): 5.841}
    for (freedom, confidence), value in (known | {(30, 0.95): 2.042}).items():
        assert critical_t(freedom, confidence) == pytest.approx(value, abs=2e-3)


def test_three_seeds_of_equals_raise_few_false_alarms():
    dice = random.Random(0)
    pairs = ([[dice.gauss(0, sd) for _ in range(3)] for sd in (1, 2)] for _ in range(200))
    assert 2 <= sum(difference(a, b, 0.95).is_clear for a, b in pairs) <= 16


def test_a_difference_is_judged_against_the_spread(run, cli, tmp_path):
    scores = {"pre": (1.50, 1.52, 1.54), "post": (1.51, 1.55, 1.53), "both": (1.70, 1.72, 1.74)}
    for placement, each in scores.items():
        for seed, score in enumerate(each):
            run(score, seed, norm_placement=placement)
    record = json.loads(cli("compare", tmp_path, "--json").out)
    assert record["runs"][4]["differs"] == {"norm_placement": "post", "seed": 1}
    assert record["runs"][4]["nats_per_byte"] == 1.55
    assert [x["within_spread"] for x in record["groups"]] == [None, True, False]
    # With equal spreads Welch's test has 4 degrees of freedom, and three pairs share the 5%.
    assert record["groups"][1]["margin"] == pytest.approx(3.961 * 0.02 * math.sqrt(2 / 3), 1e-3)
    assert "No clear winner" in cli("compare", tmp_path).out
    assert "分不出胜负" in cli("compare", tmp_path, "--lang", "zh").out


def test_a_small_gap_that_every_seed_repeats_is_told(run, tmp_path):
    for seed, luck, gap in (0, 1.5, 0.010), (1, 1.6, 0.011), (2, 1.7, 0.012):
        run(luck, seed, name=f"pre{seed}", norm_placement="pre")
        run(luck + gap, seed, name=f"post{2 - seed}", norm_placement="post")
    found = compare(tmp_path)
    post = found.to_dict()["groups"][1]
    assert post["within_spread"]
    assert post["paired_margin"] == pytest.approx(4.303 * 0.001 / math.sqrt(3), 1e-3)
    assert "steady (0.0085 to 0.0135" in " ".join(repr(found).split())
    run(1.6, 3, norm_placement="post")
    assert "steady" not in repr(compare(tmp_path))


def test_a_group_is_not_named_as_one_run_nor_as_all_when_some_are_missing(run, tmp_path):
    seeds = [run(1.5 + seed / 10, seed, name=f"rate=1,seed={seed}") for seed in (0, 1)]
    assert "all runs" in repr(compare(seeds))
    assert "Welch" not in repr(compare(seeds))
    RunFolder(tmp_path).write_members({x.name: None for x in seeds} | {"rate=9,seed=0": 5})
    told = repr(compare(tmp_path.glob("*")))  # as a shell's * does, with runs.json
    assert "rate=1,seed=* " in told
    assert "rate=9,seed=0 diverged" in told


def test_one_seed_cannot_tell_and_a_confound_is_named(run):
    twice = run(1.5), run(1.5001)
    found = compare(*twice, run(1.9, norm_placement="post", tuning={"rate": 0.5}))
    assert found.confounded == ["norm_placement", "rate"]
    assert "one seed cannot tell" in " ".join(repr(found).split())


def test_a_power_law_is_recovered(run, tmp_path):
    for width in 16, 32, 64, 128:
        run(9 * (width**2) ** -0.2, d_model=width, parameters=width**2)
    (law,) = compare(tmp_path).to_dict()["scaling_laws"]
    assert (law["factor"], law["exponent"], law["margin"]) == pytest.approx((9, 0.2, 0), abs=1e-9)
    assert law["foretold_for_largest"] == pytest.approx(9 * 128**-0.4)
    assert "fitted power law" in compare(tmp_path)._repr_html_()


def test_runs_on_other_or_unknown_held_out_data_are_not_ranked(run):
    for other in run(0.1, scored_on="b"), RELEASED:
        found = compare(run(1.5), other)
        assert not (found.contrasts or found.to_dict()["comparable"])
        assert "cannot all be ranked" in repr(found)
    assert found.runs[1].spent.tokens == 200 * 8 * 64


def test_a_name_stays_text_and_only_a_comparison_is_replaced(run, tmp_path):
    found = compare(run(1.5, name="a&lt;b[red]"), run(1.6, scored_on="b"))
    assert "a&lt;b[red]" in repr(found)
    page = found.save_html(tmp_path / "page.html").read_text(encoding="utf-8")
    assert "a&amp;lt;b[red]" in page
    assert "a&lt;b" not in page
    assert (
        "a&lt;b[red]" in ElementTree.parse(found.save_svg(tmp_path / "x.svg")).getroot().itertext()
    )
    with pytest.raises(UserError, match="not written by this command"):
        found.save_html(tmp_path / "x.svg")
    with pytest.raises(UserError, match="A float is no run"):
        compare(1.5)
    with pytest.raises(UserError, match=r"no recipe\.json"):
        compare(RELEASED.parent / "stopped-pairs" / "checkpoint")
