"""The prediction before an ablation, beside the one after it."""

from typing import Any

from glassformer.explanation.records import Trace
from glassformer.explanation.story.narration import Story
from glassformer.explanation.story.sentences import percent
from glassformer.render.explain import screen


def show_intervention(trace: Trace, story: Story) -> None:
    if not (intervention := trace.intervention):
        return
    labels = story.labels
    screen.heading(labels["intervention"])
    screen.paragraph(story.passages["intervention"])
    rows = [["", labels["before_ablation"], "", labels["after_ablation"]]]
    for token, *shares in intervention.shifts[intervention.place]:
        before, after = (f"{percent(share):>6}" for share in shares)
        rows.append([trace.token_names[token], before, "→", after])
    screen.table(rows, header=True)


def intervention_data(trace: Trace) -> dict[str, Any] | None:
    if not (intervention := trace.intervention):
        return None
    return {
        "replaced": intervention.to_dict(trace)["replaced"],
        "place": intervention.place,
        "shifts": [
            [[token, float(f"{a:.4g}"), float(f"{b:.4g}")] for token, a, b in row]
            for row in intervention.shifts
        ],
    }
