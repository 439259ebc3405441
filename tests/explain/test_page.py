"""The page, in a real Chromium."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from homework import EDITS

from glassformer.api.explain import explain
from glassformer.config.presets import PRESETS
from glassformer.render.explain import packing

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
HOSTILE = "</script><img src=x onerror=\"document.title='broken'\"> <!-- ${x} $style &amp;"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs Chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page. The test fails if that logs anything, or asks for anything else."""
    page, path, trouble = browser.new_page(), tmp_path / "page.html", []
    page.set_default_timeout(20_000)
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error.stack))
    page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))

    def open_page(html):
        path.write_text(html, encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert not trouble


def tour(page, known=()):
    """Draws one step of each topic that is not `known`, and every other view. Returns the text."""
    return page.evaluate(
        """(known) => {
        const fresh = data.steps.filter((step) => step.variant || !known.includes(step.topic));
        const firsts = new Map(fresh.map((step) => [step.topic + step.module, step.index]));
        const others = stops().flatMap((stop, index) => (stop.step ? [] : index));
        const start = stops().findIndex((stop) => stop.view === 'forward');
        return [...[...firsts.values()].map((index) => start + index), ...others].map((stop) => {
            goToStop(stop);
            const overflows = document.documentElement.scrollWidth > innerWidth;
            return document.body.innerText + (overflows ? " overflows" : "");
        }).join(" ");
    }""",
        list(known),
    )


def point_at(page, row, column, figure=0):
    """Moves the pointer to a cell of a figure, and returns its tooltip."""
    canvas = page.locator("canvas").nth(figure)
    canvas.scroll_into_view_if_needed()
    box = canvas.bounding_box()
    point = page.evaluate(
        """([wanted, box, figure]) => {
            const canvas = document.querySelectorAll("canvas")[figure];
            for (let y = 0; y < box.height; y += 8) for (let x = 0; x < box.width; x += 8) {
                const [clientX, clientY] = [box.x + x, box.y + y];
                canvas.dispatchEvent(new PointerEvent("pointermove", { clientX, clientY }));
                const tip = document.getElementById("tip");
                if (!tip.hidden && tip.textContent.startsWith(wanted)) return [clientX, clientY];
            }
        }""",
        [f"[{row}, {column}]", box, figure],
    )
    page.mouse.move(point[0] + 2, point[1] + 2)
    page.mouse.down()
    tip = page.inner_text("#tip")
    page.mouse.up()
    return tip


def numbers(text):
    return [float(x) for x in re.findall(r"-?\d+\.\d+(?:e[-+]\d+)?", text.replace("−", "-"))]


@pytest.mark.parametrize(
    ("model", "language", "width"), [("walkthrough", "en", 1280), ("tiny-llama", "zh", 360)]
)
def test_every_view_draws_and_hostile_text_stays_text(show, model, language, width):
    page = show(explain(model, HOSTILE, HOSTILE, lang=language).html())
    page.set_viewport_size({"width": width, "height": 720})
    assert not re.search("undefined|NaN|null|overflows|object Object", tour(page))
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
def test_every_view_of_a_changed_model_draws(show, edits):
    config = PRESETS["walkthrough"]
    trace = explain(config, edit=lambda model: [EDITS[name](model) for name in edits])
    page = show(trace.html())
    text = tour(page)
    assert not re.search("undefined|NaN|null|overflows|object Object", text)
    assert "This model is changed" in text
    assert ("The formulas and the model agree" in text) == trace.check.passed


@pytest.mark.parametrize(
    ("name", "language", "width"), [("hybrid", "zh", 390), ("masked", "en", 1280)]
)
def test_every_view_of_the_later_mechanisms_draws(
    show, request, walkthrough, name, language, width
):
    page = show(replace(request.getfixturevalue(name), lang=language).html())
    page.set_viewport_size({"width": width, "height": 720})
    text = tour(page, known=[step.topic for step in walkthrough.steps])
    assert not re.search("undefined|NaN|null|overflows|object Object", text)
    assert name == "hybrid" or not re.search("next token|Decoder|Cached", text)


def test_the_experts_view_and_a_parallel_blocks_diagram(show, hybrid):
    page, (chosen, shares, _) = show(hybrid.html()), hybrid.routing()[1]
    page.evaluate("goTo('forward', { step: 'decoder.blocks.1.attention.q' })")
    boxes = [page.get_by_label(name).bounding_box() for name in ("Latent attention", "Router")]
    assert boxes[0]["y"] == boxes[1]["y"] and boxes[0]["x"] + boxes[0]["width"] < boxes[1]["x"]
    page.click("#view-experts")
    page.keyboard.press("]")
    tip = point_at(page, "three", chosen[2, 1], figure=1)
    assert numbers(tip) == pytest.approx([shares[2, 1]], rel=1e-3)


def test_keys_and_clicks_move_through_the_model(show, walkthrough):
    page = show(walkthrough.html())
    page.keyboard.press("ArrowRight")
    assert page.inner_text("h2") == "Token embeddings"
    page.click("#next")
    page.click("#previous")
    assert page.url.endswith("#encoder.embedding.tokens")
    page.get_by_label("Cross-attention").click()
    page.keyboard.press("]")
    page.reload()
    assert page.inner_text("article code") == "decoder.blocks.1.cross.q"
    page.click("#language-zh")
    assert page.inner_text("h2") == "查询 Q：来自解码器"
    page.keyboard.press("4")
    assert page.inner_text("h2") == "Logit 透镜"
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.click("#theme")
    assert page.evaluate(background) != light


def test_a_cell_shows_its_value_and_the_row_and_column_that_made_it(show, walkthrough):
    page, name = show(walkthrough.html()), "decoder.blocks.1.cross"
    page.evaluate(f"location.hash = '{name}.core.scores'")
    page.click("#head-2")
    score = walkthrough[f"{name}.core.scores"][0, 2, 1, 4]
    assert numbers(point_at(page, "das", "asleep")) == pytest.approx([score], rel=1e-3)
    query, key = walkthrough[f"{name}.q_heads"][0, 2, 1], walkthrough[f"{name}.k_heads"][0, 2, 4]
    expected = [*np.stack([query, key], axis=1).flat, query @ key, query @ key, score]
    shown = numbers(" ".join(page.locator(".sum").all_inner_texts()))
    assert shown == pytest.approx(expected, rel=1e-3)


def test_attention_by_layer_and_head_and_a_saved_picture(show, walkthrough):
    page = show(walkthrough.html())
    page.click("#view-attention_view")
    mean = walkthrough.alignment()[1, 2]
    assert numbers(point_at(page, "Kätzchen", "cat")) == pytest.approx([mean], rel=1e-3)
    for control in ("#topic-encoder_weights", "#layer-1", "#thumbnail-3"):
        page.click(control)
    weight = walkthrough.attention("encoder_weights")[1, 3, 2, 0]
    assert numbers(point_at(page, "cat", "the")) == pytest.approx([weight], rel=1e-3)
    with page.expect_download() as download:
        page.locator(".save").first.click()
    picture = download.value.path().read_bytes()
    assert picture.startswith(b"\x89PNG")
    assert len(picture) > 20_000  # a blank one is far smaller


def test_a_large_trace_is_cropped_with_labels_and_its_values_hold(show, monkeypatch):
    monkeypatch.setattr(packing, "MAX_VALUES", 90_000)
    monkeypatch.setattr(packing, "MAX_EXACT_VALUES", 0)
    trace = explain("tiny-llama", " ".join(f"w{n}" for n in range(70)))
    page = show(trace.html())
    assert not re.search("undefined|NaN", tour(page))
    page.evaluate("goTo('forward', { step: 'decoder.blocks.1.attention.v' })")
    assert re.search(r"showing \d+ × 16 of 70 × 32", page.inner_text("figcaption"))
    value = trace["decoder.blocks.1.attention.v"][0, 3, 5]
    assert numbers(point_at(page, "w3", 5)) == pytest.approx([value], rel=6e-3)
    assert "the other 48" in page.locator(".sum").last.inner_text()


def test_a_notebook_gets_the_same_page_in_a_frame(show, walkthrough):
    frame = show(f"<meta charset=utf-8>{walkthrough._repr_html_()}").frame_locator("iframe")
    frame.locator("#next").click()
    assert frame.locator("h2").inner_text() == "Token embeddings"


def test_a_drag_outlasts_redrawing(show, walkthrough):
    page = show(walkthrough.html())
    box = page.locator("#slider").bounding_box()
    page.mouse.move(box["x"] + 8, box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"], steps=3)
    page.mouse.up()
    assert "#decoder" in page.evaluate("location.hash")
    page.go_back()
    assert page.inner_text("article code") == "encoder.embedding.ids"
