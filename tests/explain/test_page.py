"""The page, opened from a file in a real browser."""

import json
import math
import re
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
from homework import EDITS
from server.conftest import served  # noqa: F401
from server.test_page import assert_guesses, next_probabilities

from glassformer.api.explain import explain
from glassformer.config.model import ModelConfig
from glassformer.config.presets import PRESETS
from glassformer.explanation.choosing import SETTINGS, Setting
from glassformer.model import Transformer
from glassformer.render.explain import packing
from glassformer.render.explain.page import page_json
from glassformer.store.bundle import Bundle
from glassformer.text.bpe import train_tokenizer

HOSTILE = "</script><img src=x onerror=\"document.title='broken'\"> <!-- ${x} $style &amp;"
BROKEN = "undefined|NaN|null|overflows|object Object"
CROSS = "decoder.blocks.1.cross"


@pytest.fixture(scope="module")
def lesson(walkthrough):
    return walkthrough.html()


@pytest.fixture(scope="module")
def long():
    """A trace of 70 tokens, and its page, which is cropped as a large model's is."""
    trace = explain("tiny-llama", " ".join(f"w{n}" for n in range(70)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "MAX_VALUES", 200_000)
        patch.setattr(packing, "MAX_EXACT_VALUES", 0)
        return trace, trace.html()


def tour(page, known=()):
    """Draws one step of each topic that is not `known`, and every other view. Returns the text."""
    return page.evaluate(
        """(known) => {
        const isPlain = (step) => !step.origin && [null, "passed"].includes(step.verdict);
        const around = (step) => [step.name, ...Object.values(step.inputs)];
        isMidGesture = true; // as if a key were held down, which spares the browser's history
        const kinds = new Map(stops().flatMap(({ view, step: name }, index) => {
            const step = stepsByName.get(name);
            const isKnown = step && !step.variant && known.includes(step.topic)
                && around(step).every((name) => isPlain(stepsByName.get(name)));
            const kind = view === "forward" ? step.topic + step.module : step?.operation;
            return isKnown ? [] : [[view + kind, index]];
        }));
        const texts = [...kinds.values()].map((stop) => {
            goToStop(stop);
            const overflows = document.documentElement.scrollWidth > innerWidth;
            return document.body.innerText + (overflows ? " overflows" : "");
        });
        endGesture();
        return texts.join(" ");
    }""",
        list(known),
    )


def topics_of(trace):
    return [step.topic for step in trace.steps]


def click(page, *selectors):
    """Quicker than the mouse, which waits for frames to be painted."""
    for selector in selectors:
        page.dispatch_event(selector, "click")


def press(page, keys):
    for key in keys.split():
        page.keyboard.press(key)


def address(page):
    return page.evaluate("location.hash.slice(1)")


def tips(page, figure=0):
    """What a figure says as the pointer passes over it, each with a point that shows it."""
    return page.evaluate(
        """(figure) => {
        const canvas = document.querySelector(`#figure-${figure} canvas`);
        canvas.scrollIntoView({ block: "nearest" });
        const [box, found, shown] = [canvas.getBoundingClientRect(), {}, showTip];
        showTip = (event, text) => text && (found[text] ??= [event.clientX + 1, event.clientY + 1]);
        for (let y = 0; y < box.height; y += 7) for (let x = 0; x < box.width; x += 7) {
            canvas.onpointermove({ clientX: box.left + x, clientY: box.top + y });
        }
        showTip = shown;
        return found;
    }""",
        figure,
    )


def point_at(page, row, column, figure=0):
    """Clicks a cell of a figure, and returns its tooltip."""
    cell = f"[{row}, {column}]"
    page.mouse.move(*next(at for tip, at in tips(page, figure).items() if tip.startswith(cell)))
    page.mouse.down()
    tip = page.inner_text("#tip")
    page.mouse.up()
    return tip


def numbers(text):
    return [float(x) for x in re.findall(r"-?\d+\.\d+(?:e[-+]\d+)?", text.replace("−", "-"))]


def in_sight(page, selector):
    """For each match, whether a click on its middle would reach it."""
    return page.locator(selector).evaluate_all(
        """(nodes) => nodes.map((node) => {
        const { x, y, width, height } = node.getBoundingClientRect();
        return node.contains(document.elementFromPoint(x + width / 2, y + height / 2));
    })"""
    )


def save(page, figure):
    """A saved picture's name, its bytes, and all that was written on it."""
    page.evaluate(
        """() => {
        const context = CanvasRenderingContext2D.prototype;
        const fillText = (window.plainFillText ??= context.fillText);
        window.written = [];
        context.fillText = function (text, ...place) {
            written.push(text);
            fillText.call(this, text, ...place);
        };
    }"""
    )
    with page.expect_download() as download:
        click(page, f"figure:has(#figure-{figure}) .save")
    written = page.evaluate("written.join('')").replace("\xa0", " ")
    return download.value.suggested_filename, download.value.path().read_bytes(), written


# Every view of every kind of model


@pytest.mark.parametrize(
    ("model", "language", "width"), [("walkthrough", "en", 1280), ("tiny-llama", "zh", 360)]
)
def test_every_view_draws_and_hostile_text_stays_text(show, model, language, width):
    page = show(explain(model, HOSTILE, HOSTILE, lang=language).html(), width=width)
    assert not re.search(BROKEN, tour(page))
    assert HOSTILE in page.inner_text("#intro")
    assert page.locator("img").count() == 0
    assert page.title().startswith(model)


@pytest.mark.parametrize(
    "edits",
    [
        ["zero core", "experts", "deleted block", "root hook", "q norm"],
        ["own core", "own residual", "last block replaced", "ids hook"],
        ["wrapped decoder"],
        ["no blocks"],
    ],
)
def test_every_view_of_a_changed_model_draws(show, walkthrough, edits):
    config = PRESETS["walkthrough"]
    trace = explain(config, edit=lambda model: [EDITS[name](model) for name in edits])
    text = tour(show(trace.html()), known=topics_of(walkthrough))
    assert not re.search(BROKEN, text)
    assert "This model is changed" in text
    assert ("The formulas and the model agree" in text) == trace.check.passed


@pytest.mark.parametrize(
    ("name", "language", "width"), [("hybrid", "zh", 390), ("masked", "en", 1280)]
)
def test_every_view_of_the_later_mechanisms_draws(
    show, request, walkthrough, name, language, width
):
    page = show(replace(request.getfixturevalue(name), lang=language).html(), width=width)
    text = tour(page, known=topics_of(walkthrough))
    assert not re.search(BROKEN, text)
    assert name == "hybrid" or not re.search("next token|Decoder|Cached", text)


def test_the_experts_view_and_a_parallel_blocks_diagram(show, hybrid):
    page, (chosen, shares, _) = (
        show(hybrid.html(), "decoder.blocks.1.attention.q"),
        hybrid.routing()[1],
    )
    nodes = (f".node[aria-label='{name}']" for name in ("Latent attention", "Router"))
    boxes = [page.locator(node).bounding_box() for node in nodes]
    assert boxes[0]["y"] == boxes[1]["y"] and boxes[0]["x"] + boxes[0]["width"] < boxes[1]["x"]
    click(page, "#view-experts")
    press(page, "]")
    tip = point_at(page, "three", chosen[2, 1], figure=1)
    assert numbers(tip) == pytest.approx([shares[2, 1]], rel=1e-3)


def test_a_large_trace_is_cropped_with_labels_and_its_values_hold(show, long):
    trace, html = long
    page = show(html)
    assert not re.search("undefined|NaN", tour(page))
    page.evaluate("location.hash = 'decoder.blocks.1.attention.v'")
    assert re.search(r"showing \d+ × 16 of 70 × 32", page.inner_text("figcaption"))
    value = trace["decoder.blocks.1.attention.v"][0, 23, 5]
    assert numbers(point_at(page, "w23", 5)) == pytest.approx([value], rel=6e-3)
    assert "the other 48" in page.inner_text(".answer")
    weights = page.evaluate("[...valuesOf(attentionSteps('decoder_weights')[1].value)]")
    whole = trace.attention("decoder_weights")[1]
    side = math.isqrt(len(weights) // len(whole))
    assert np.allclose(weights, whole[:, :side, :side].flatten(), rtol=1e-3, atol=1e-8)


def test_no_text_is_taken_for_a_tensors_place():
    data = {"text": '"base64":null', "tensor": packing.pack(np.ones(1), exact=True)}
    read = json.loads(packing.to_json(data))
    assert (read["text"], read["tensor"]["base64"]) == (data["text"], "AACAPw==")


def test_the_walkthroughs_page_is_under_a_megabyte(lesson):
    assert len(lesson.encode()) < 1e6


# Finding one's way


def test_keys_and_clicks_move_through_the_model(show, lesson):
    page = show(lesson, "forward")
    press(page, "ArrowRight")
    assert page.inner_text("h2") == "Token embeddings"
    click(page, "#next", "#previous")
    assert address(page) == "encoder.embedding.tokens"
    click(page, ".node[aria-label=Cross-attention]", "#language-zh")
    assert page.inner_text("h2") == "查询 Q：来自解码器"
    press(page, str(page.locator("nav button").all_inner_texts().index("注意力") + 1))
    assert address(page) == "attention_view?lang=zh"
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    click(page, "#theme")
    assert page.evaluate(background) != light


def test_back_and_forward_return_to_the_places_that_were_left(show, lesson):
    page = show(lesson, f"{CROSS}.core.scores")
    click(page, "#head-2", ".node[aria-label=Softmax]", "#view-attention_view", "#layer-1")
    click(page, "#language-zh")
    track = page.locator("#slider").bounding_box()
    page.mouse.move(track["x"] + 10, track["y"] + track["height"] / 2)
    page.mouse.down()
    page.mouse.move(track["x"] + track["width"] / 4, track["y"], steps=3)
    page.mouse.up()
    page.evaluate("new Promise((done) => setTimeout(done))")
    stop, n_stops = map(int, re.findall(r"\d+", page.inner_text(".progress")))
    assert stop / n_stops == pytest.approx(1 / 4, abs=0.03)  # the drag outlasted each drawing

    visited = []
    for move in (page.go_back, page.go_back, page.go_back, page.go_forward):
        move()
        visited.append(address(page).removesuffix("lang=zh")[:-1])
    scores = f"{CROSS}.core.scores?head=2"
    assert visited == [
        "attention_view?layer=1",
        "probabilities",
        scores,
        "probabilities",
    ]
    assert page.inner_text("article code") == "probabilities"


def test_the_address_holds_the_whole_view(show, lesson):
    page = show(lesson, "decoder.blocks.0.cross.core.scores")  # as the first release wrote it
    click(page, "#layer-1", "#head-2")
    point_at(page, "das → Kätzchen", "asleep")
    click(page, "#language-zh")
    seen, link = page.inner_text("#view"), address(page)
    assert link == f"{CROSS}.core.scores?head=2&cell=1,4&lang=zh"
    page.reload()
    assert (page.inner_text("#view"), address(page)) == (seen, link)


def test_a_bad_or_stale_address_opens_what_it_can_and_says_so(show, lesson):
    page = show(lesson, f"{CROSS}.core.scores?head=9&cell=1,99&lang=fr&theme=dark&__proto__=x")
    assert address(page) == f"{CROSS}.core.scores?theme=dark"
    assert "head=9, cell=1,99, lang=fr" in page.inner_text("#unmet")
    for place in ("decoder.blocks.7.cross.q", "%E0%<img>", "constructor"):
        page.evaluate("(place) => (location.hash = place)", place)
        assert place[-5:] in page.inner_text("#unmet")
        assert page.is_disabled("#previous")
    click(page, "#next")
    assert page.locator("#unmet, img").count() == 0


def test_new_data_keeps_the_readers_place_where_it_still_exists(show, lesson, masked):
    page = show(lesson, "encoder.blocks.1.attention.core.scores?head=1&cell=2,1")
    page.evaluate("show", json.loads(page_json(masked)))
    score = masked["encoder.blocks.1.attention.core.scores"][0, 1, 2, 1]
    assert numbers(page.inner_text(".answer strong")) == pytest.approx([score], rel=1e-3)
    page = show(lesson, f"{CROSS}.q")
    page.evaluate("show", json.loads(page_json(masked)))
    assert address(page) == masked.steps[0].name


def test_a_phone_always_shows_the_place_and_every_tab(show, lesson):
    page = show(lesson, f"{CROSS}.core.scores", width=390)
    assert all(in_sight(page, "nav button"))
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    assert in_sight(page, "nav, #locator b, #locator .here, .progress b") == [
        False,
        True,
        True,
        True,
    ]
    assert page.inner_text("#locator") == "Decoder › layer 1 › Cross-attention › Scores"
    click(page, "#locator")
    assert all(in_sight(page, ".node"))
    click(page, ".node[aria-label=Softmax]")
    assert page.inner_text("#locator").endswith("Probabilities")
    assert in_sight(page, "#locator, h2") == [True, True]


def test_a_notebook_gets_the_same_page_and_keeps_its_own_history(show, walkthrough):
    page = show(f"<meta charset=utf-8>{walkthrough._repr_html_()}")
    frame, entries = page.frames[1], page.evaluate("navigation.entries().length")
    click(frame, "#view-forward", "#next")
    assert frame.inner_text("h2") == "Token embeddings"
    assert (address(page), address(frame)) == ("", "")
    assert page.evaluate("navigation.entries().length") == entries


def test_the_keyboard_alone_reads_and_chooses_cells(show, lesson, walkthrough):
    page, scores = show(lesson, f"{CROSS}.core.scores"), walkthrough[f"{CROSS}.core.scores"]
    page.focus("#head-3")
    press(page, "Enter Tab Tab ArrowUp ArrowUp End")
    assert page.inner_text("#tip") == page.text_content("#spoken")
    assert page.inner_text("#tip").startswith("[das → Kätzchen, asleep]")
    assert numbers(page.inner_text("#tip")) == pytest.approx([scores[0, 3, 1, 4]], rel=1e-3)
    press(page, "ArrowLeft Enter [ ArrowLeft")
    assert address(page) == "decoder.blocks.0.cross.core.scores?head=3&cell=1,3"
    assert page.inner_text("#tip").startswith("[das → Kätzchen, cat]")

    # In each view, every figure can be read, and the brackets work if they are offered.
    views = page.evaluate(
        """() => shownViews().map(({ name }) => {
        goTo(name);
        const spoken = [...document.querySelectorAll(".plot")].map((plot) => {
            plot.blur();
            announce("");
            plot.focus();
            return document.getElementById("spoken").textContent;
        });
        const offered = document.querySelector(".keys").textContent.includes("[ ]");
        const addresses = [..."]["].map((key) => {
            const before = location.hash;
            document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
            return location.hash !== before;
        });
        return [name, spoken, offered, addresses.includes(true)];
    })"""
    )
    assert [name for name, spoken, _, _ in views if not all(spoken)] == []
    assert [name for name, _, offered, works in views if offered != works] == []
    assert {"forward", "attention_view"} <= {name for name, _, offered, _ in views if offered}


# Reading the figures


def test_a_cell_shows_its_value_and_all_the_terms_that_made_it(show, lesson, walkthrough):
    page = show(lesson, f"{CROSS}.core.scores?head=2")
    score = walkthrough[f"{CROSS}.core.scores"][0, 2, 1, 4]
    assert numbers(point_at(page, "das → Kätzchen", "asleep")) == pytest.approx([score], rel=1e-3)
    query, key = walkthrough[f"{CROSS}.q_heads"][0, 2, 1], walkthrough[f"{CROSS}.k_heads"][0, 2, 4]
    expected = [*np.stack([query, key], axis=1).flat, query @ key, query @ key, score]
    shown = numbers(" ".join(page.locator(".sum").all_inner_texts()))
    assert shown == pytest.approx(expected, rel=1e-3)

    page.evaluate(f"location.hash = '{CROSS}.q?cell=2,5'")
    row = walkthrough[walkthrough.step(f"{CROSS}.q").inputs["X"]][0, 2]
    terms = np.stack([row, walkthrough.weights[f"{CROSS}.q.weight"][5]], axis=1)
    expected = [*terms.flat, walkthrough[f"{CROSS}.q"][0, 2, 5]]
    assert numbers(page.inner_text(".terms")) == pytest.approx(expected, rel=1e-3)


def test_weights_have_named_axes_and_a_column_of_their_real_sums(show, hybrid):
    name = "decoder.blocks.1.attention.core.weights"
    page = show(hybrid.html(), name)
    assert re.search(r"↓ queries\s+→ keys\s+Σ", page.inner_text(".key"))
    sums = [numbers(tip)[0] for tip in tips(page) if "Σ" in tip]
    expected = hybrid[name][0, 0].sum(axis=-1)  # less than 1, since this model has sinks
    assert sums == pytest.approx(expected, abs=0.005) and max(sums) < 0.99


def test_cross_attention_has_the_same_rows_in_both_tabs(show, lesson):
    page = show(lesson, f"{CROSS}.core.weights?head=2")
    in_the_walk = list(tips(page))
    assert in_the_walk[0].startswith("[<start> → das, the]")
    assert "read → written" in page.inner_text(".key")
    click(page, "#view-attention_view", "#layer-1", "#head-2")
    assert list(tips(page)) == in_the_walk


def test_attention_by_layer_and_head_and_the_heads_ranked_for_a_cell(show, lesson, walkthrough):
    page = show(lesson, "attention_view")
    mean = walkthrough.alignment()[1, 2]
    assert numbers(point_at(page, "das → Kätzchen", "cat")) == pytest.approx([mean], rel=1e-3)
    click(page, "#topic-encoder_weights", "#layer-1", "#thumbnail-3")
    weights = walkthrough.attention("encoder_weights")
    assert numbers(point_at(page, "cat", "the")) == pytest.approx([weights[1, 3, 2, 0]], rel=1e-3)

    page.select_option("#key", index=4)
    by_head = weights[:, :, 2, 4]
    assert numbers(" ".join(tips(page, 1))) == pytest.approx(by_head.flatten(), rel=1e-3)
    order = [divmod(index, 4) for index in np.argsort(-by_head, axis=None)]
    ranking = tips(page, 3)
    assert [tip.split()[0] for tip in ranking] == [f"{layer}.{head}" for layer, head in order]
    page.mouse.click(*next(iter(ranking.values())))
    assert "layer {} · head {}".format(*order[0]) in page.inner_text("figcaption")
    point_at(page, "layer 0", 2, figure=1)
    assert "layer 0 · head 2" in page.inner_text("figcaption")


def test_a_saved_picture_holds_the_working_and_says_where_it_is_from(show, lesson, walkthrough):
    page = show(lesson, f"{CROSS}.core.scores?head=2&cell=1,4")
    name, picture, written = save(page, 1)
    assert name == f"{CROSS}.core.scores-how-this-number-is-made-head-2-das-kätzchen-asleep.png"
    assert picture.startswith(b"\x89PNG") and len(picture) > 20_000  # a blank one is far smaller
    assert re.search("Decoder · layer 1 · Cross-attention.*head 2", written)
    for line in page.locator(".sum").all_text_contents():
        assert line.replace("\xa0", " ") in written
    score = walkthrough[f"{CROSS}.core.scores"][0, 2, 1, 4]
    assert numbers(written)[-1] == pytest.approx(score, rel=1e-3)
    other_name, _, other_written = save(page, 0)
    assert other_name != name and "click" not in (written + other_written).lower()


@pytest.mark.parametrize("view", ["lens", "attention_view"])
def test_a_long_map_opens_on_its_last_token_and_keeps_its_labels(show, long, view):
    page = show(long[1], view, width=390)
    last, seen = page.evaluate(
        """() => {
        const plot = document.getElementById("figure-0");
        plot.scrollIntoView({ block: "center" });
        const [room, canvas] = [plot.getBoundingClientRect(), plot.querySelector("canvas")];
        const under = (x, y) => document.elementFromPoint(room.left + x, room.top + y);
        const tips = range(Math.floor(room.width / 5)).map((step) => {
            const point = { clientX: room.left + 5 * step, clientY: room.bottom - 8 };
            if (under(5 * step, room.height - 8) === canvas) canvas.onpointermove(point);
            return document.getElementById("tip").textContent;
        });
        // The labels in sight are the canvas's own, whose place has scrolled away.
        const pixels = (of) => String(of.getContext("2d").getImageData(0, 0, 25, 200).data);
        const left = under(5, room.height / 2);
        return [tips.join(), {
            scrolled: plot.scrollLeft > 0,
            rows: left !== canvas && pixels(left) === pixels(canvas),
            columns: !plot.scrollTop || under(room.width / 2, 5).matches(".pinned.top"),
        }];
    }"""
    )
    assert "w69]" in last
    assert all(seen.values()), seen


def test_the_winner_stands_out_even_among_logits_that_are_all_far_from_zero(show):
    def shift(model):  # as GPT-2's are
        model.head.bias.data -= 100

    trace = explain(PRESETS["walkthrough"], edit=shift)
    page = show(trace.html(), "head")
    winners = [trace.token_names[token] for token in trace.logits[0].argmax(axis=-1)]
    for _ in ("logits", "probabilities"):
        found = tips(page)
        assert [tip.split()[2] for tip in found if "●" in tip] == winners
        last = {tip: at for tip, at in found.items() if re.match(r"\[schläft, [^Σ●]", tip)}
        reds = page.evaluate(
            """(points) => {
            const canvas = document.querySelector("canvas");
            const [box, pen] = [canvas.getBoundingClientRect(), canvas.getContext("2d")];
            const { data: image } = pen.getImageData(0, 0, canvas.width, canvas.height);
            const at = (x, y) => image[4 * (Math.round(y) * canvas.width + Math.round(x))];
            return points.map(([x, y]) => at(x - box.left, y - box.top));
        }""",
            list(last.values()),
        )
        assert np.median(reds) > 170 and min(reds) < 100  # most are pale, and the best is dark
        assert re.search(r"#\d+ is a token's id", page.inner_text(".remarks"))
        press(page, "ArrowRight")


@pytest.fixture(scope="module")
def tokenized():
    tokenizer = train_tokenizer(["the cat that sat <b>", "猫 猫"] * 2, 300)
    bundle = Bundle(Transformer(ModelConfig(300, 8, 1, 1, 8, 32)), tokenizer)
    return explain(bundle, "the cat 猫 <b>", chapters=["tokenizing"])


def test_the_sliders_give_the_numbers_of_the_samplers_rule(show, tokenized):
    logits = 3 * np.random.default_rng(0).standard_normal(30_000, np.float32)
    logits[:2], logits[2:5], logits[5:9] = 14, 12.5, -np.inf  # ties, and tokens that are banned
    ids = np.argsort(-logits, kind="stable")[:12].tolist()
    choosing = replace(tokenized.choosing, logits=logits, ids=ids)
    page = show(replace(tokenized, choosing=choosing).html(), "choosing")
    for setting in (*SETTINGS, Setting(2, top_p=0.95), Setting(1.5, 40, 0.8), Setting(0.05, 0, 0)):
        for dial, value in setting._asdict().items():
            page.evaluate(
                """([id, value]) => {
                    const input = document.getElementById(id);
                    if (Number(input.value) === value) return;
                    input.value = value;
                    input.dispatchEvent(new Event("input"));
                }""",
                [dial, value],
            )
        n_kept, chances = choosing.outcome(setting)
        shown_kept, _, best = page.locator(".figures b").all_inner_texts()
        assert int(shown_kept.replace(",", "")) == n_kept, setting
        assert float(best[:-1]) == pytest.approx(100 * chances[0], abs=0.051)


def test_the_merges_go_one_at_a_time_from_bytes_to_ids(show, tokenized):
    page, words = show(tokenized.html(), "tokenizing", width=390), tokenized.tokenizing.words

    def pieces(index):
        return page.locator(f"#word-{index} bdi").all_inner_texts()

    assert pieces(2) == ["·", "<E7>", "<8C>", "<AB>"]
    for stage in words[0].stages():
        page.click("#merge-next")
        assert (pieces(0), pieces(1)) == (stage, words[1].start)
    page.click(f"#word-{len(words) - 1}")
    assert page.locator(".words small").all_inner_texts() == list(
        map(str, tokenized.example.inputs.ids)
    )
    page.click("#round-next")
    learned = tokenized.tokenizing.learning.rounds[0]
    assert page.locator(".words").last.locator("bdi").all_inner_texts() == [*chain(*learned.words)]
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_walkthrough_leaves_no_german_in_chinese_and_promises_no_frame(
    show, lesson, walkthrough
):
    page = show(lesson, "beam")
    assert page.locator(".translations bdi").all_inner_texts() == [
        translation.text for translation in walkthrough.beam.translations
    ]
    page.evaluate("goTo('prediction')")
    is_framed = (walkthrough.example.labels.ids == walkthrough.guesses.ids.T).any()
    assert ("orange" in page.inner_text("body")) == is_framed
    page.click("#language-zh")
    in_use = page.evaluate("JSON.stringify({ ...data, renamed: null, stories: story() })")
    assert "小猫" in in_use
    assert "Kätzchen" not in in_use and "schläft" not in in_use
    page.click("#language-en")
    assert "das Kätzchen schläft" in page.inner_text("#intro")


def test_each_worked_gradient_adds_up_to_autograds_number(show, lesson, walkthrough, hybrid):
    """The arithmetic that is shown is evaluated, for every gradient of each kind of step."""
    page = show(lesson, "backward?step=decoder.blocks.0.ffn.up&of=b_up&cell=0,3")
    shown = float(page.inner_text(".answer strong").replace("−", "-"))
    expected = walkthrough.gradient("decoder.blocks.0.ffn.up")[0, :, 3].sum()
    assert shown == pytest.approx(expected, rel=1e-3) and expected
    for trace in walkthrough, hybrid:
        worked = page.evaluate(
            """(json) => {
            takeData(JSON.parse(json));
            const steps = data.backward.order.map((name) => stepsByName.get(name));
            const kinds = new Map(steps.map((step) => [step.operation + step.axes, step]));
            return [...kinds.values()].flatMap(({ name, inputs, weights }) =>
                Object.keys({ ...inputs, ...weights }).map((of) => {
                    state.wishes.backward = { step: name, of, head: 1 };
                    settleState();
                    const line = currentView().draw(state.own).querySelector(".answer");
                    line?.querySelectorAll("b > span").forEach((note) => note.remove());
                    return [name, of, line?.textContent];
                }));
        }""",
            page_json(trace),
        )
        sums = {(name, of): text for name, of, text in worked if text and not text[0].isalpha()}
        assert len(sums) > 20
        for place, text in sums.items():
            plain = re.sub(r"√(\d+)", r"\1**0.5", text.translate(str.maketrans("−×÷[]", "-*/()")))
            working, answer = plain.replace("slope", "1").split(" = ")
            assert eval(working) == pytest.approx(float(answer), rel=0.01, abs=1e-6), place


def test_the_live_page_takes_a_text_a_token_and_a_head_and_reloads(served, tab):  # noqa: F811
    page, trouble, bundle = tab, [], served.model
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error.stack))

    def settled(expression):
        page.wait_for_selector(
            "body:not([aria-busy=true]):not(:has([role=status], [aria-busy=true]))"
        )
        return page.evaluate(expression)

    def run(text):
        page.fill("#live-text", text)
        page.press("#live-text", "Enter")

    page.goto(served.server.url)
    held = []
    page.route("**/page/trace", lambda route: held.append(route), times=1)
    with page.expect_request("**/page/trace"):
        run("An answer that comes late")
    assert page.get_attribute("body", "aria-busy") == "true"
    run(HOSTILE)
    assert settled("data.text") == page.inner_text("#intro bdi") == HOSTILE
    held[0].continue_()

    ids = bundle.tokenizer.encode_prompt(HOSTILE)
    ids.append(next_probabilities(bundle, ids).topk(2).indices[1].item())
    click(page, "#live-add-1")
    assert_guesses(settled("data.guesses"), next_probabilities(bundle, ids))
    click(page, "#live-heads")
    point_at(page, "layer 0", "1", figure=1)
    assert_guesses(settled("data.guesses"), next_probabilities(bundle, ids, off=1))

    assert "check" in settled("data.left_out")
    click(page, "#view-check")
    page.reload()
    assert settled("data.check.verdict") == "passed" and page.is_visible("#view h2.good")
    assert page.input_value("#live-text") == HOSTILE
    assert_guesses(settled("data.guesses"), next_probabilities(bundle, ids, off=1))
    click(page, "[id='live-on-0.1']")
    assert_guesses(settled("data.guesses"), next_probabilities(bundle, ids))

    click(page, "#view-cost")
    page.select_option("#cost-gpu", "RTX-3060")
    settled("0")
    assert page.is_visible(".verdict.good")
    for slider in ("#cost-batch", "#cost-seq"):
        page.press(slider, "End")
    settled("0")
    assert "RTX-3060" in page.inner_text(".verdict.bad")
    assert not trouble
