"""One step of the forward pass in the terminal: in brief, or with all of its numbers."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
from rich.cells import cell_len

from glassformer.explanation.checks.verdicts import Verdict
from glassformer.explanation.records import Array, Step, Trace
from glassformer.explanation.story.narration import Story
from glassformer.render.explain import screen
from glassformer.render.explain.panels import group_size, panels_of
from glassformer.render.terminal import printable

BRIEF_TOKENS, FULL_CHANNELS = 8, 16
HEAD_AXES = ("H", "G", "Hk", "Hv")
_MARKS = {"passed": ("✓", "green"), "failed": ("✗", "red"), "not_checked": ("?", "yellow")}

# Each has more than the one before: the costs as arithmetic, the code, and every token's numbers.
Detail = Literal["brief", "sums", "full", "every_token"]


def show_verdict(verdict: Verdict, text: str, style: str = "", indent: int = 0) -> None:
    mark, colour = _MARKS[verdict]
    screen.paragraph(f"{mark} {text}", f"{style} {colour}".strip(), indent)


def show_step(
    trace: Trace,
    story: Story,
    step: Step,
    heads: Sequence[int],
    detail: Detail,
    of_one_head: bool = False,
) -> None:
    """Its values are a heat map for each of `heads`, or with none, a few numbers."""
    title, text = story.steps[step.name]
    title = printable(title)
    sizes = zip(step.axes, step.shape, strict=True)
    shape = " × ".join(axis if axis == "1" else f"{axis}={size}" for axis, size in sizes)
    spare = screen.width() - cell_len(title + shape) - 2
    fits = cell_len(step.formula) + 4 <= spare and "\n" not in step.formula
    formula = f"   {printable(step.formula)}" if fits else ""
    gap = " " * max(1, spare - cell_len(formula))
    screen.line(("▸ " + title, "bold"), (formula, "yellow"), gap, (shape, "dim"))
    for row in [] if formula else step.formula.splitlines():
        screen.paragraph(row, "yellow", indent=2)
    if detail in ("full", "every_token"):
        screen.code(step.code)
    screen.paragraph(text, indent=2)
    if step.name in story.verdicts and (verdict := trace.check.verdict_on(step.name)):
        show_verdict(verdict, story.verdicts[step.name], indent=2)
    costs = _costs(story, step, detail != "brief", of_one_head)
    if len(step.axes) == 2:  # token ids
        pairs = zip(trace.tokens_along(step.axes[1]), trace[step.name][0], strict=True)
        screen.paragraph("  ".join(f"{name}={token}" for name, token in pairs), "green", indent=2)
    elif not heads:
        screen.caption([_sample(trace, step), *costs])
    max_tokens = max(step.shape) if detail == "every_token" else BRIEF_TOKENS
    for index, head in enumerate(heads):
        show_values(trace, story, step, head, max_tokens, [] if index else costs)


def show_in_full(trace: Trace, story: Story, step: Step, head: int | None) -> None:
    """With no `head`, every head's attention weights and every chosen expert, or else the first."""
    screen.line()
    screen.paragraph(step.name, "cyan")
    screen.caption([f"{symbol} ← {name}" for symbol, name in step.inputs.items()])
    every = head is None and (step.topic.endswith("_weights") or step.operation == "experts")
    heads = range(len(panels_of(trace, step).values)) if every else [head or 0]
    show_step(trace, story, step, heads, "every_token", of_one_head=head is not None)


def show_values(
    trace: Trace,
    story: Story,
    step: Step,
    head: int,
    max_tokens: int,
    costs: list[str],
    values: Array | None = None,
) -> None:
    """The step's own, or other `values` of the same shape."""
    (axes, matrix, caption), labels, captions = panels_of(trace, step, values), story.labels, []
    if caption:
        head //= group_size(trace, step)
        matrix, captions = matrix[head], [labels[caption].format(n=head)]
    if matrix.ndim == 1:
        matrix, rows = matrix[None], [""]
    else:
        rows = trace.tokens_along(axes[-2])[:max_tokens]
    if axes[-1] in ("S", "T"):
        columns = trace.tokens_along(axes[-1])[:max_tokens]
    else:
        columns = [str(channel) for channel in range(min(FULL_CHANNELS, matrix.shape[1]))]
    shown = matrix[: len(rows), : len(columns)]
    if shown.shape != matrix.shape:
        part, whole = ("{} × {}".format(*x.shape) for x in (shown, matrix))
        captions.append(labels["cropped"].format(shown=part, whole=whole))
    if captions or costs:
        screen.caption(captions + costs)
    if step.topic == "choice":
        screen.table([[name, "→", *map(str, row)] for name, row in zip(rows, shown, strict=True)])
    else:
        screen.heat_map(shown, rows, columns, share=step.operation == "softmax" and values is None)


def _sample(trace: Trace, step: Step) -> str:
    """The first numbers of the last token, in the first head. A mask shows on the first token."""
    (axes, values, caption), is_mask = panels_of(trace, step), step.operation == "mask"
    row = np.atleast_2d(values[0] if caption else values)[0 if is_mask else -1]
    if step.topic == "replace" and step.inputs:  # the numbers that are new
        new = trace[step.name][trace[step.name] != trace[step.inputs["X"]]]
        row = new if new.size else row
    if row.dtype.kind == "i":
        return _first(row, FULL_CHANNELS, str)
    spell = "{:.2g}".format if step.operation == "softmax" else screen.number
    whose = f"{trace.tokens_along(axes[-2])[0]} → " if is_mask else ""
    return whose + _first(row, 3, spell)


def _first(row: Array, n: int, spell: Callable[[float], str]) -> str:
    return f"[{' '.join(map(spell, row[:n]))}{' …' if len(row) > n else ''}]"


def _costs(story: Story, step: Step, as_sums: bool, of_one_head: bool) -> list[str]:
    """Where a step has heads, it says whether a figure is one head's or that of them all."""
    labels = story.labels

    def counted(count: int, arithmetic: str, unit: str) -> list[str]:
        return [f"{(as_sums and arithmetic) or f'{count:,}'} {labels[unit]}"] if count else []

    parameters = counted(step.parameters, step.parameter_sum, "parameter_count")
    unit = "flops" if step.flop_sum else "measured_flops"
    flops = counted(step.flops, step.flop_sum, unit)
    kept = counted(step.saved_bytes, "", "saved_short")
    own = []
    if of_one_head and step.head_flop_sum:
        own = [labels["this_head"] + labels["colon"] + f"{step.head_flop_sum} {labels[unit]}"]
        flops = []
    costs = parameters + flops + kept
    if costs and step.axes[1] in HEAD_AXES and step.shape[1] > 1:
        costs[0] = labels["all_heads"].format(n=step.shape[1]) + labels["colon"] + costs[0]
    return own + costs
