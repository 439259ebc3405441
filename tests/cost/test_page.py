"""The page in a real browser, on a desktop and on a phone."""

from functools import cache

import pytest
from explain.conftest import playwright, show, tab  # noqa: F401

from glassformer.api.cost import cost

SCREENS = {"desktop": (1280, 720), "phone": (390, 664)}
JOBS = {
    "training": {"gpu": "4090", "batch": 2, "lora": 16, "precision": "bf16"},
    "serving": {"gpu": "4090", "serve": True, "users": 32},
    "any GPU": {"precision": "bf16", "lora": 16, "tokens": "1B"},
}
BOXES = "selector => [...document.querySelectorAll(selector)].map(e => e.getBoundingClientRect())"


@cache
def html_of(job, lang):
    return cost("llama-3.1-8b", lang=lang, **JOBS[job]).html()


@pytest.fixture
def opened(show):  # noqa: F811
    def open_on(screen, job, lang):
        page, (width, height) = show(html_of(job, lang)), SCREENS[screen]
        page.set_viewport_size({"width": width, "height": height})
        return page

    return open_on


@pytest.mark.parametrize("job", ["training", "serving"])
@pytest.mark.parametrize(("lang", "said"), [("en", "It does not fit"), ("zh", "装不下")])
def test_the_answer_is_on_the_first_screen(opened, job, lang, said):
    for screen, (width, height) in SCREENS.items():
        page = opened(screen, job, lang)
        assert page.inner_text(".verdict").startswith(said)
        assert "25.8 GB" in page.inner_text(".verdict")
        assert page.inner_text(".command").startswith(
            "glassformer cost llama-3.1-8b --gpu RTX-4090"
        )
        for selector in (".verdict", ".pairs", ".command"):
            box = page.evaluate(BOXES, selector)[0]
            assert 0 < box["top"] < box["bottom"] <= height and box["right"] <= width


@pytest.mark.parametrize(("job", "lang"), [("any GPU", "en"), ("any GPU", "zh"), ("serving", "en")])
def test_a_phone_shows_every_column_and_readable_charts(opened, job, lang):
    page, (width, _) = opened("phone", job, lang), SCREENS["phone"]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert all(box["right"] <= width for box in page.evaluate(BOXES, "th, td"))
    labels = page.evaluate(BOXES, ".plot text")
    assert len(labels) > 20
    assert all(box["height"] >= 12 and 0 <= box["left"] < box["right"] <= width for box in labels)


def test_a_chart_marks_the_job_and_where_it_crosses_the_limit(opened):
    page = opened("desktop", "training", "en")
    longest = cost("llama-3.1-8b", **JOBS["training"]).plan.fits[0].largest_context
    chart = page.locator("figure", has_text="against context")
    assert f"fits up to {longest:,}" in chart.text_content()
    plot, limit, job, crossing = (
        chart.locator(selector).first.bounding_box()
        for selector in (".plot > svg", "line.limit", "circle", "line.edge")
    )
    assert job["y"] + job["height"] / 2 < limit["y"] + limit["height"] / 2  # above it, if barely
    assert plot["x"] + plot["width"] / 4 < crossing["x"] < job["x"]
