"""The words are true of the model shown, and the terminal shows them as they are."""

import json
import math
import re
from dataclasses import replace
from itertools import product
from string import Formatter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from rich.cells import cell_len
from strategies import configs

from glassformer.api.explain import explain
from glassformer.config.presets import PRESETS
from glassformer.explanation.story.narration import narrate
from glassformer.explanation.story.renaming import renamed
from glassformer.explanation.story.sentences import read_chapters, wording
from glassformer.language import LANGUAGES
from glassformer.model import Transformer
from glassformer.render.explain.screen import heat_map
from glassformer.render.explain.terminal import show_layer, show_story


def leaves(table, path=()):
    for key, value in table.items():
        yield from (
            leaves(value, (*path, key)) if isinstance(value, dict) else [((*path, key), value)]
        )


def all_text(trace, language="en"):
    story = narrate(trace, language)
    return " ".join(f"{title} {text}" for title, text in story.steps.values())


def assert_the_sums_add_up(trace):
    def value(text):
        sides = {eval(side) for side in text.replace(",", "").replace("×", "*").split(" = ")}
        assert len(sides) == 1, text
        return sides.pop()

    for step in trace.steps:
        assert value(step.parameter_sum or "0") == step.parameters
        assert not step.flop_sum or value(step.flop_sum) == step.flops
        assert not step.head_flop_sum or value(step.head_flop_sum) * step.shape[1] == step.flops


def test_both_languages_say_the_same_things():
    english, chinese = (
        {
            key: {name for _, name, *_ in Formatter().parse(text) if name}
            for key, text in leaves(words)
        }
        for words in map(wording, LANGUAGES)
    )
    assert english == chinese
    for key, text in leaves(wording("zh")):
        if key[0] in (
            "encoder_only",
            "steps",
            "own",
            "asides",
            "verdicts",
            "passages",
            "notes",
            "departures",
        ):
            assert re.search("[\u4e00-\u9fff]", text), key


def test_chapters_share_tables_but_no_key(tmp_path):
    (tmp_path / "a.toml").write_text('[labels]\none = "1"')
    (tmp_path / "b.toml").write_text('[labels]\ntwo = "2"')
    assert read_chapters(tmp_path) == {"labels": {"one": "1", "two": "2"}}
    (tmp_path / "c.toml").write_text('[labels]\none = "again"')
    with pytest.raises(ValueError, match=r"c\.toml: labels\.one is defined"):
        read_chapters(tmp_path)


@given(configs(encoder_only=True))
@settings(max_examples=10)
def test_the_story_follows_the_config(config):
    trace = explain(config, "a b c d", device="cpu", chapters=())
    blocks = [config.of_block(s, i) for s in config.stacks for i in range(config.depth_of(s))]
    scoring = [block for block in blocks if config.has_encoder or not block.linear_attention]
    turning = [x for x in blocks if x.positions == "rotary" and not x.linear_attention]
    masking = [i for i in range(config.n_layers) if not config.has_linear_attention(i)]
    claims = {
        "Rotate Q (RoPE)": bool(turning),
        "RoPE brings it in": bool(turning),
        "key/value head": bool(scoring) and config.kv_heads < config.n_heads,
        "1/√E": any(block.attention_scale is None for block in scoring),
        "each row sum to 1": bool(masking or config.has_encoder) and not config.sinks,
        "weighted mean": bool(scoring) and not config.sinks,
        "next token": not config.encoder_only,
        "router": config.experts is not None,
        "latent vector": any(block.latent and not block.linear_attention for block in blocks),
        "delta rule": config.linear_attention is not None,
        "1 + γ": config.offset_gains,
        "GeGLU": config.activation.startswith("geglu"),
        "SwiGLU": config.activation == "swiglu",
        "pre-norm": config.norm_placement in ("pre", "both"),
        "post-norm": config.norm_placement == "post",
        "(RMSNorm": config.norm == "rmsnorm",
        "LayerNorm": config.norm == "layernorm",
        "used again": config.tie_embeddings,
        "also has a sliding window": any(map(config.window_of, masking)),
        "Scale by": config.scale_embeddings,
        "no position signal": config.positions == "none" and not config.relative_bias,
        "Cross-attention": config.has_encoder,
        "also slows its slowest": any(x.value_of("rope_scaling.kind") == "llama3" for x in turning),
    }
    assert_the_sums_add_up(trace)
    assert all(step.flop_sum for step in trace.steps if step.flops)
    text = all_text(trace)
    assert {claim: claim in text for claim in claims} == claims
    assert "{" not in text + all_text(trace, "zh")


def test_scaling_is_told_with_measured_lengths_even_where_it_unbalances():
    model = Transformer(PRESETS["walkthrough"])
    table = torch.nn.init.normal_(model.encoder.embedding.tokens.weight)
    ratio = table[[3, 7, 12, 5, 9]].norm(dim=1).mean().item() / 8**0.5
    text = narrate(explain(model), "en").steps["encoder.embedding.scaled"].text
    assert f"from {ratio:.2f} to {4 * ratio:.2f}" in text
    assert "balance" not in text


def test_a_position_is_said_to_see_itself_and_does(walkthrough):
    name = "decoder.blocks.0.attention.core"
    assert "may see itself" in narrate(walkthrough, "en").steps[f"{name}.masked"].text
    assert np.array_equal(walkthrough[f"{name}.weights"][0, 0] > 0, np.tri(4, dtype=bool))


@pytest.fixture
def shown(monkeypatch, capsys):
    """What a function prints on a terminal of 80 columns."""
    monkeypatch.setattr("glassformer.render.terminal.results.width", 80)

    def call(show, *arguments):
        show(*arguments)
        out, err = capsys.readouterr()
        assert not err
        return out

    return call


@pytest.mark.parametrize("model", ["walkthrough", "tiny-llama"])
def test_the_terminal_fits_80_columns_without_colour(shown, model):
    text = "床前明月光 and an extraordinarily_long_identifier_for_one_token, 疑是地上霜"
    trace = explain(model, text)
    ways = [(show_story, False), (show_story, True), (show_layer, 1, None), (show_layer, 0, 3)]
    for language, (show, *options) in product(LANGUAGES, ways):
        out = shown(show, trace, language, *options)
        assert max(map(cell_len, out.splitlines())) <= 80
        assert "\x1b" not in out
        assert not re.search("^ *[，。；：）]", out, re.MULTILINE)


def test_a_heat_map_keeps_the_sign_of_an_infinity(shown):
    out = shown(heat_map, np.array([[np.inf, -np.inf]]), ["row"], ["a", "b"], False)
    assert out.split()[-2:] == ["∞", "−∞"]


# The lines and characters of each story when it had no tokenizing, choosing, sums or backward pass.
@pytest.mark.parametrize(
    ("model", "language", "lines", "characters"),
    [
        ("walkthrough", "en", 189, 10_781),
        ("walkthrough", "zh", 185, 7_986),
        ("tiny-llama", "en", 177, 10_373),
        ("tiny-llama", "zh", 174, 7_775),
    ],
)
def test_the_short_story_stays_short(shown, model, language, lines, characters):
    out = shown(show_story, explain(model, lang=language), language)
    assert out.count("\n") <= lines * 4 / 3
    assert len(out) <= characters * 4 / 3


@pytest.mark.parametrize("language", LANGUAGES)
def test_the_short_story_has_every_kind_of_step_and_all_seven_points(shown, walkthrough, language):
    walkthrough = renamed(walkthrough, language)
    short, full = (shown(show_story, walkthrough, language, full) for full in (False, True))
    story = narrate(walkthrough, language, brief=True)
    for step in {step.topic: step for step in reversed(walkthrough.steps)}.values():
        title, gist = story.steps[step.name]
        assert f"▸ {title} " in short and step.formula in short and f"  {gist}\n" in short
    for label in ("passed", "training", "gradient_norms", "optimizer_gave", "parameters"):
        assert story.labels[label] in short
    for label in ("tokenizing", "cross", "choosing"):
        assert f"── {story.labels[label]}" in short
    assert "50 × 16 = 800" in short and "l + e" in short
    assert "  │ R = " in full and "  │ R = " not in short
    for label in ("alignment", "lens", "decoding"):
        assert f"── {story.labels[label]} " in full
    assert "¶" not in short + full


def test_the_short_story_of_a_decoder_has_the_lens_the_cache_and_the_tied_head(cli):
    out = " ".join(cli("explain", "tiny-gpt").out.split())
    assert all(words in out for words in ("Logit lens", "Cached decoding", "used again", "GELU"))


def test_the_sums_are_written_as_a_teacher_would(walkthrough, hybrid):
    def sums(trace, name):
        return trace.step(name).parameter_sum, trace.step(name).flop_sum

    block = "encoder.blocks.0"
    assert sums(walkthrough, f"{block}.attention.out") == (
        "16 × 16 = 256",
        "2 × 5 × 16 × 16 = 2,560",
    )
    assert sums(walkthrough, f"{block}.ffn.up")[0] == "64 × 16 + 64 = 1,088"
    assert sums(walkthrough, f"{block}.attention.core.scores") == ("", "2 × 4 × 5 × 5 × 4 = 800")
    assert_the_sums_add_up(hybrid)
    assert all(step.flop_sum for step in hybrid.steps if step.flops)
    assert sums(explain("tiny-gpt", "a b", chapters=()), "head")[0] == ""  # it is tied


def test_a_step_of_the_users_has_its_real_tensors_and_measured_flops(shown):
    def edit(model):
        layers = torch.nn.Linear(16, 3), torch.nn.Tanh(), torch.nn.Linear(3, 16, bias=False)
        model.encoder.blocks[0].ffn = torch.nn.Sequential(*layers)

    trace = explain(edit=edit, chapters=())
    step = trace.step("encoder.blocks.0.ffn")
    assert (step.parameter_sum, step.flop_sum, step.code) == ("3 × 16 + 3 + 16 × 3 = 99", "", "")
    assert "960 FLOPs (measured)" in shown(show_layer, trace, "en", 0, None)
    assert_the_sums_add_up(trace)


def test_the_code_that_is_shown_makes_the_value_that_is_shown(walkthrough):
    step = walkthrough.step("decoder.blocks.1.cross.core.scores")
    names = {symbol: torch.tensor(walkthrough[name]) for symbol, name in step.inputs.items()}
    exec(step.code, {"math": math, "torch": torch}, names)
    assert np.allclose(names["R"], walkthrough[step.name], atol=1e-5)


def test_a_head_is_given_its_own_flops(shown, walkthrough):
    out = shown(show_layer, walkthrough, "en", 0, 2).split("▸ Scores")[1].split("▸")[0]
    assert "this head: 2 × 5 × 5 × 4 = 200 FLOPs · all 4 heads: 640 bytes" in out
    assert "800" not in out


def test_chinese_never_gives_a_number_from_0_as_an_ordinal():
    for key, text in leaves(wording("zh")):
        assert not re.search(r"第 ?\{\w+\} ?个?(头|层|键值头|专家)", text), key


def test_the_walkthrough_renamed_is_the_walkthrough_of_that_language(walkthrough):
    ours = replace(renamed(walkthrough, "zh"), lang="zh")
    assert ours.to_dict() == explain(lang="zh", device="cpu").to_dict()


def test_a_shared_head_is_named_as_one(cli):
    out = cli("explain", "tiny-llama", "--head", 3, "--text", "a b").out
    assert "key/value head 1" in out.split("▸ Split K")[1].split("▸")[0]


def test_chinese_labels_keep_a_heat_map_aligned(cli):
    lines = cli("explain", "--lang", "zh").out.splitlines()
    first = next(index for index, line in enumerate(lines) if "<start> ██ 1.00" in line)
    assert "小猫" in lines[first - 1]
    assert len(set(map(cell_len, lines[first - 1 : first + 4]))) == 1


def test_a_head_opens_with_its_own_numbers(cli, walkthrough):
    out = cli("explain", "--layer", 1, "--head", 2, "--device", "cpu").out
    table = out.split("encoder.blocks.1.attention.core.weights")[1].split("head 2")[1]
    shown = [float(number) for number in re.findall(r"\d\.\d\d", table)[:25]]
    expected = walkthrough["encoder.blocks.1.attention.core.weights"][0, 2]
    assert shown == pytest.approx(expected.flatten(), abs=0.0051)


def test_markup_and_escape_codes_stay_text(cli):
    out = cli("explain", "tiny-gpt", "--text", "[red]a[/red] \x1b[2J \x9b :smile: {n}").out
    assert "[red]a[/red] \\x1b[2J \\x9b :smile: {n}" in out
    assert not set(out) & {"\x1b", "\x9b"}


def test_json(cli):
    result = cli("explain", "--json", "--lang", "ZH")
    record = json.loads(result.out)
    assert record["parameters"] == 17_426
    assert (
        record["steps"][1] | {"name": "encoder.embedding.tokens", "shape": [1, 5, 16]}
        == (record["steps"][1])
    )
    assert sum(step["flops"] for step in record["steps"]) == record["flops"] == 143_232
    assert record["cut_down"] is None
    assert record["steps"][1]["title"] == "词嵌入"
    assert record["check"]["passed"]
    assert record["steps"][1]["parameter_sum"] == "50 × 16 = 800"
    assert record["steps"][1]["code"] == "X = W[ids]"
    assert record["choosing"]["settings"][2]["n_kept"] == 3
    assert len(record["beam"]["translations"]) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", " "], "--text is empty"),
        (["--target", ""], "--target is empty"),
        (["--text", "caf\udce9"], "not valid Unicode"),
        (["--lang", "fr"], "en, zh"),
        (["--layer", 2], "from 0 to 1"),
        (["--head", -1], "from 0 to 3"),
        (["--seed", -1], "seed"),
        (["--set", "vocab_size=2"], "Raise vocab_size"),
        (["--html", "."], "is a folder"),
    ],
)
def test_mistakes_are_named(cli, arguments, message):
    result = cli("explain", *arguments)
    assert (result.status, result.out) == (2, "")
    assert message in result.err


def test_a_page_replaces_only_an_earlier_page(cli, tmp_path):
    page, essay = tmp_path / "new" / "page.html", tmp_path / "essay.html"
    essay.write_text("<p>Mine</p>", encoding="utf-8")
    assert cli("explain", "--html", essay).status == 2
    assert essay.read_text(encoding="utf-8") == "<p>Mine</p>"
    assert cli("explain", "--html", page).status == 0
    assert cli("explain", "tiny-gpt", "--html", page).status == 0
    assert "tiny-gpt" in page.read_text("utf-8")
