"""The backward pass in the terminal: its main steps, each kind of step, or one layer's."""

import math
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import cast

import numpy as np
from rich.cells import cell_len

from glassformer.explanation.gradients import Backward, kind_of, norm
from glassformer.explanation.records import Array, Step, Trace
from glassformer.explanation.story.narration import Story
from glassformer.render.explain import screen
from glassformer.render.explain.steps import HEAD_AXES, show_values, show_verdict
from glassformer.render.terminal import printable

MAIN_KINDS = ("loss", "linear", "residual", "weights", "lookup")
MAX_NOTABLE = 4  # kinds of step that the short story shows for their verdicts


def show_backward(trace: Trace, story: Story, full: bool) -> None:
    if not (backward := trace.backward):
        return
    screen.heading(story.labels["backward"])
    screen.paragraph(story.passages["backward"])
    for step in _told_once(trace, backward, full):
        if full or _is_notable(backward, step):
            _show_in_full(backward, story, step, with_code=full)
        else:
            _show_gist(backward, story, step)
        if step.topic == "probabilities" and backward.check.verdict_on(step.name) == "passed":
            (dZ,) = backward.steps[step.name].shares.values()
            _show_label_gradient(trace, cast(Array, dZ))
    check = backward.check
    for name in check.failures:
        if name not in backward.steps:  # it is no step, or it has no gradient
            screen.paragraph(name, "cyan")
            show_verdict("failed", story.passages[f"backward verdict {name}"], indent=2)
    screen.paragraph(story.passages["backward_check"])
    show_verdict(check.verdict, story.labels[f"backward_{check.verdict}"], "bold")


def show_backward_steps(
    trace: Trace, story: Story, steps: Sequence[Step], head: int | None
) -> None:
    """These forward steps from last to first, each with the gradient that arrives at it."""
    if not (backward := trace.backward) or backward.steps.keys().isdisjoint(x.name for x in steps):
        return
    screen.heading(story.labels["backward"])
    screen.paragraph(story.passages["backward"])
    for step in reversed(steps):
        if (gradient := backward.gradients.get(step.name)) is not None:
            _show_in_full(backward, story, step, with_code=True)
            unit = _unit_of(gradient)
            captions = [story.labels["back_arrives"], story.labels["back_unit"].format(unit=unit)]
            show_values(trace, story, step, head or 0, max(step.shape), captions, gradient / unit)


def _told_once(trace: Trace, backward: Backward, full: bool) -> Iterator[Step]:
    told: set[Hashable] = set()
    n_notable = 0
    first_failure = backward.check.failures[:1]
    for step in map(trace.step, backward.steps):
        kind, rules = kind_of(trace, step), backward.steps[step.name].rules
        if is_notable := _is_notable(backward, step):
            key: Hashable = re.sub(r"\d+", "", step.name), backward.check.verdict_on(step.name)
        elif full and kind not in ("linear", "split", "add"):  # those differ only in their symbols
            key = kind, tuple(rule.formula for rule in rules)
        else:
            key = kind
        is_main = n_notable < MAX_NOTABLE if is_notable else kind in MAIN_KINDS
        if key not in told and (full or is_main or step.name in first_failure):
            told.add(key)
            n_notable += is_notable
            yield step


def _is_notable(backward: Backward, step: Step) -> bool:
    return backward.check.verdict_on(step.name) in ("failed", "not_checked")


def _show_gist(backward: Backward, story: Story, step: Step) -> None:
    """Its title with the formula beside it, if that fits."""
    title = printable(story.steps[step.name].title)
    lines = backward.steps[step.name].rules[0].formula.splitlines()
    formula = ";  ".join(lines[:2] if step.operation in ("linear", "add") else lines[-1:])
    if cell_len(title + formula) + 5 <= screen.width():
        screen.line(("◂ " + title, "bold"), ("   " + formula, "yellow"))
    else:
        screen.line(("◂ " + title, "bold"))
        screen.paragraph(formula, "yellow", indent=2)
    screen.paragraph(story.passages[f"backward {step.name}"], indent=2)


def _show_label_gradient(trace: Trace, dZ: Array) -> None:
    """One number of the first gradient, worked out."""
    scored, example = trace.label_losses(), trace.example
    t = max(scored)
    label, place = example.labels.ids[t], f"{example.inputs.names[t]}, {example.labels.names[t]}"
    working = f"({trace['probabilities'][0, t, label]:.3g} − 1) / {len(scored)}"
    result = f"{dZ[0, t, label]:.3g}".replace("-", "−", 1)
    screen.paragraph(f"dZ[{place}] = {working} = {result}", "dim", indent=2)


def _show_in_full(backward: Backward, story: Story, step: Step, with_code: bool) -> None:
    back, labels = backward.steps[step.name], story.labels
    screen.line()
    screen.paragraph(step.name, "cyan")
    screen.line(("◂ " + printable(story.steps[step.name].title), "bold"))
    screen.paragraph(story.passages[f"backward {step.name}"], indent=2)
    for rule in back.rules if with_code or len(back.rules) == 1 else ():
        forward = ";  ".join(rule.forward.splitlines())
        screen.paragraph(labels["back_forward"] + labels["colon"] + forward, "dim", indent=2)
        for line in rule.formula.splitlines():
            screen.paragraph(line, "yellow", indent=2)
        if with_code:
            screen.code(rule.code)
    if _is_notable(backward, step) and (verdict := backward.check.verdict_on(step.name)):
        show_verdict(verdict, story.passages[f"backward verdict {step.name}"], indent=2)
    norms = {labels["back_arrives"]: norm(backward.gradients[step.name])}
    symbols = {name: f"d{symbol}" for symbol, name in step.inputs.items()}
    for name, share in back.shares.items():
        if share is not None:
            norms[f"{symbols.get(name, '')} → {name}".strip()] = norm(share)
    for symbol, weight in back.weights.items():
        norms[f"d{symbol}" if symbol in step.weights else symbol] = weight.norm
    rows = [[what, labels["back_norm"].format(norm=f"{x:.3g}")] for what, x in norms.items()]
    if step.axes[1] in HEAD_AXES and step.shape[1] > 1:
        screen.caption([labels["all_heads"].format(n=step.shape[1])])
    screen.table(rows)


def _unit_of(gradient: Array) -> float:
    """The power of ten in which its largest number has one digit before the point."""
    largest = np.abs(gradient[np.isfinite(gradient)]).max(initial=0)
    return 10.0 ** math.floor(math.log10(largest)) if largest > 1e-30 else 1.0
