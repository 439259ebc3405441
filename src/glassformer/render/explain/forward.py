"""The forward pass in the terminal, with each kind of step told once."""

import re
from collections.abc import Hashable, Iterable, Iterator
from itertools import groupby

from glassformer.explanation.records import Step, Trace
from glassformer.explanation.story.narration import Story
from glassformer.render.explain import screen
from glassformer.render.explain.steps import Detail, show_step

WORKED = ("tokens", "query", "scores", "up")  # the short story shows the sums of these steps alone


def show_forward(trace: Trace, story: Story, full: bool) -> None:
    """A kind of step is told once, and a layer with no new kind is left out."""

    def chapter_of(step: Step) -> tuple[str, int | str]:
        whole = "output" if step.stack == "output" else step.part
        return step.stack, whole if step.layer is None else step.layer

    def is_notable(step: Step) -> bool:
        return bool(step.origin) or step.topic == "replace" or step.name in story.verdicts

    def kind_of(step: Step) -> Hashable:
        if not is_notable(step):
            return step.topic, step.variant, *(() if step.layer is None else step.asides)
        place = re.sub(r"blocks\.\d+", "", step.name)
        return place, step.module, trace.check.verdict_on(step.name)

    are_alike = not trace.departures and _are_alike(trace)
    told: set[Hashable] = set()
    abridged: set[str] = set()
    for (stack, place), group in groupby(trace.steps, chapter_of):
        steps = list(group)
        if isinstance(place, int) and place > 0 and told.issuperset(map(kind_of, steps)):
            if stack not in abridged:
                label = "same_layers" if are_alike else "other_layers"
                screen.paragraph(story.labels[label], "italic")
            abridged.add(stack)
            continue
        screen.heading(place_name(trace, story, stack, place))
        runs = (
            run
            for sublayer in sublayers(story, steps)
            for run in groupby(sublayer, lambda step: kind_of(step) not in told)
        )
        for is_new, run in runs:
            if not is_new:
                _as_before(trace, story, list(run), full)
                continue
            for step in run:
                told.add(kind_of(step))
                if is_notable(step):
                    screen.paragraph(step.name, "cyan")
                is_drawn = step.topic.endswith("_weights") or (full and step.topic == "masked")
                detail: Detail = "full" if full else "sums" if step.topic in WORKED else "brief"
                show_step(trace, story, step, [0] if is_drawn else [], detail)


def _are_alike(trace: Trace) -> bool:
    """Whether each stack's layers all have the same formulas."""
    formulas: dict[tuple[str, int], list[str]] = {}
    for step in trace.steps:
        if step.layer is not None:
            formulas.setdefault((step.stack, step.layer), []).append(step.formula)
    return all(own == formulas[stack, 0] for (stack, _), own in formulas.items())


def _as_before(trace: Trace, story: Story, steps: list[Step], full: bool) -> None:
    titles = list(dict.fromkeys(story.steps[step.name].title for step in steps))
    listed = " · ".join(titles) if full or len(titles) < 3 else f"{titles[0]} … {titles[-1]}"
    is_first = trace.config.has_encoder and steps[0].layer == 0 and not trace.departures
    if is_first and {"query", "scores"} <= {step.topic for step in steps}:
        screen.paragraph(story.labels["own_qkv"], "dim")
    else:
        screen.paragraph(story.labels["as_before"].format(steps=listed), "dim")


def sublayers(story: Story, steps: Iterable[Step]) -> Iterator[list[Step]]:
    """A layer's steps in runs, each of which is given its heading as it is taken."""

    def sublayer_of(step: Step) -> str | None:
        found = re.search(r"blocks\.\d+\.(attention|cross|ffn)", step.name)
        return found[1] if found else None

    for name, run in groupby(steps, sublayer_of):
        if name:
            screen.subheading(story.labels[name])
        yield list(run)


def place_name(trace: Trace, story: Story, stack: str, place: int | str) -> str:
    labels = story.labels
    name = labels["layer_n"].format(n=place) if isinstance(place, int) else labels[place]
    return f"{labels[stack]} · {name}" if trace.config.has_encoder and stack != "output" else name
