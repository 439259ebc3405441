"""A run's snapshots: a few rows in the terminal, and the data of the page's slider."""

import base64
from typing import Any

import numpy as np

from glassformer.explanation.interventions.head_maps import as_lists
from glassformer.explanation.records import Array, Trace
from glassformer.explanation.story.narration import Story
from glassformer.explanation.story.sentences import percent
from glassformer.render.explain import screen
from glassformer.render.explain.packing import rounded

N_ROWS = 6


def show_growth(trace: Trace, story: Story, full: bool) -> None:
    if not (growth := trace.growth):
        return
    labels, place, n = story.labels, trace.example.place, len(growth.steps)
    screen.heading(labels["growth"])
    screen.paragraph(story.passages["growth"])
    rows = [[labels["training_step"], labels["loss"], f"{trace.example.inputs.names[place]} →", ""]]
    for index in np.linspace(0, n - 1, n if full else min(n, N_ROWS)).round().astype(int):
        ids, shares = (x[index, place, :2] for x in growth.guesses)
        best = (f"{percent(p):>6} {trace.token_names[i]}" for i, p in zip(ids, shares, strict=True))
        loss = f"{growth.losses[index]:.3f}" if growth.losses else ""
        rows.append([f"{growth.steps[index]:,}", loss, *best])
    screen.table(rows, header=True)


def growth_data(trace: Trace) -> dict[str, Any] | None:
    if not (growth := trace.growth):
        return None
    return {
        "steps": growth.steps,
        "losses": growth.losses,
        "ids": growth.guesses.ids.tolist(),
        "probabilities": rounded(growth.guesses.probabilities),
        "labels": as_lists(growth.label_probabilities, 3),
        "mostChanged": growth.most_changed(),
        "attention": {
            kind: {layer: _as_bytes(x) for layer, x in layers.items()}
            for kind, layers in growth.attention.items()
        },
    }


def _as_bytes(weights: Array) -> dict[str, Any]:
    """Of the square roots, which keeps small weights apart."""
    content = (255 * np.sqrt(np.nan_to_num(weights).clip(0, 1))).round().astype(np.uint8).tobytes()
    return {"shape": weights.shape, "base64": base64.b64encode(content).decode()}
