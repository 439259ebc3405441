"""Sampling and the beam's tree, in the terminal and for the page."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from glassformer.explanation.beam_tree import BeamTree, Branch
from glassformer.explanation.choosing import SETTINGS, Choosing, Setting
from glassformer.explanation.records import Trace
from glassformer.explanation.story.narration import Story
from glassformer.explanation.story.sentences import percent
from glassformer.render.explain import screen
from glassformer.render.explain.packing import pack
from glassformer.render.wrap import wrap

N_BRIEF_SETTINGS, N_TOKENS = 4, 4
MAX_INDENT = 12  # levels of the tree

Path = tuple[int, ...]


def choosing_data(trace: Trace) -> dict[str, Any] | None:
    """Every logit with all its bits, since top-p depends on the whole tail."""
    if (found := trace.choosing) is None:
        return None
    logits = pack(np.sort(found.logits)[::-1], exact=True)
    usual = found.usual and found.usual._asdict()
    return {"place": found.place, "names": found.names, "logits": logits, "usual": usual}


def show_choosing(trace: Trace, story: Story, full: bool) -> None:
    if trace.choosing is None:
        return
    screen.heading(story.labels["choosing"])
    screen.paragraph(story.passages["choosing"])
    _show_settings(trace.choosing, story.labels, full)
    if trace.beam:
        screen.paragraph(story.passages["beam"])
        screen.caption([story.labels["beam_marks" if full else "beam_finished"]])
        _show_tree(trace.beam, trace.example.inputs.names[0], full)


def _show_settings(choosing: Choosing, labels: Mapping[str, str], full: bool) -> None:
    def named(setting: Setting) -> str:
        dials = zip(Setting._fields, setting, Setting(), strict=True)
        turned = [f"{labels[dial]} {value:g}" for dial, value, off in dials if value != off]
        return labels["comma"].join(turned) or labels["as_it_is"]

    def row(name: str, setting: Setting) -> list[str]:
        n_kept, chances = choosing.outcome(setting)
        return [name, *(percent(x) if x else "0" for x in chances[:N_TOKENS]), f"{n_kept:,}"]

    rows = [["", *choosing.names[:N_TOKENS], labels["n_kept"]]]
    rows += [row(named(x), x) for x in SETTINGS[: None if full else N_BRIEF_SETTINGS]]
    usual = choosing.usual if full else None
    screen.table([*rows, row(labels["usual_setting"], usual)] if usual else rows, header=True)
    if usual:
        screen.caption([labels["usual_setting"] + labels["colon"] + named(usual)])


def _show_tree(tree: BeamTree, start: str, full: bool) -> None:
    """The short story has only the branches that lead to a finished translation."""
    scores = {tokens: score for tokens, _, score in tree.translations}
    children: dict[Path, list[Branch]] = {}
    for path, branch in tree.branches.items():
        if full or any(tokens[: len(path)] == path for tokens in scores):
            children.setdefault(path[:-1], []).append(branch)

    def ending(branch: Branch) -> str:
        marks = [f"{branch.log_probability:.2f}"] if full else []
        if branch.tokens in scores:
            marks.append(f"✓ {scores[branch.tokens]:.3f}")
        elif branch.tokens not in children:
            marks.append("✗")
        return "  ".join(marks).replace("-", "−")

    def rows(parent: Path, margin: str) -> Iterator[tuple[str, str, str]]:
        """A run of tokens with no fork is one row: its margin, that of its next lines, its text."""
        for branch in children.get(parent, []):
            fork, below = ("└ ", "  ") if branch is children[parent][-1] else ("├ ", "│ ")
            run = [branch]
            while len(following := children.get(run[-1].tokens, [])) == 1:
                run += following
            text = f"{' '.join(x.name for x in run)}  {ending(run[-1])}"
            yield margin + fork, margin + below, text
            yield from rows(run[-1].tokens, margin + below)

    screen.line("  ", start)
    for first, rest, text in rows((), ""):
        if len(first) > 2 * MAX_INDENT:
            first, rest = ("… " + x[2 - 2 * MAX_INDENT :] for x in (first, rest))
        for index, part in enumerate(wrap(text, screen.width() - len(first) - 2)):
            screen.line("  ", (rest if index else first, "dim"), part)
