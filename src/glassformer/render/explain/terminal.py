"""The story of a trace, chapter by chapter."""

from itertools import groupby

import numpy as np

from glassformer.errors import UserError
from glassformer.explanation.records import Guesses, LessonNote, Step, Trace, Training
from glassformer.explanation.story.narration import Story, narrate
from glassformer.explanation.story.sentences import figure, percent
from glassformer.language import Language
from glassformer.render.explain import screen
from glassformer.render.explain.backward import show_backward, show_backward_steps
from glassformer.render.explain.choosing import show_choosing
from glassformer.render.explain.forward import place_name, show_forward, sublayers
from glassformer.render.explain.growth import show_growth
from glassformer.render.explain.intervention import show_intervention
from glassformer.render.explain.lines import adam_lines, verdict_label
from glassformer.render.explain.panels import cross_rows, group_size, panels_of
from glassformer.render.explain.steps import show_in_full, show_verdict
from glassformer.render.explain.tokenizing import show_tokenizing

MAX_ROWS = 8  # of a table with one for each token
MAX_EXPERTS = 4  # of a token's, or of the busiest, in one row
MAX_QUOTED = 300  # characters of the user's text


def show_story(trace: Trace, language: Language, full: bool = False) -> None:
    """Each kind of step once, and then what follows from the forward pass.

    The short story gives each step's gist, and leaves out the chapters that say least of this kind
    of model.
    """
    story = narrate(trace, language, brief=not full)
    tells_all = full or not trace.config.has_encoder
    _introduce(trace, story)
    show_tokenizing(trace, story, full)
    show_forward(trace, story, full)
    _prediction(trace, story, MAX_ROWS if full else MAX_ROWS // 2)
    show_intervention(trace, story)
    if trace.layers_with("cross_weights") and (
        full or LessonNote("random_weights") not in trace.notes
    ):
        _attended(trace, story)
    if trace.routing():
        _experts(trace, story, full)
    if trace.lens and tells_all:
        _lens(trace, trace.lens, story)
    show_choosing(trace, story, full)
    if trace.decoding and tells_all:
        _chapter(story, "decoding")
    if "check" in story.passages:
        _chapter(story, "check")
        show_verdict(trace.check.verdict, story.labels[verdict_label(trace)], "bold")
    show_backward(trace, story, full)
    if trace.training:
        _training(trace, trace.training, story)
    show_growth(trace, story, full)
    _chapter(story, "parameters")
    if full:
        screen.paragraph(story.passages["sums"])
    counts = trace.parameters_by_component()
    screen.bars([(place_name(trace, story, *key), n, f"{n:,}") for key, n in counts.items()])
    screen.line()
    screen.paragraph(story.labels["more"], "dim")


def show_layer(trace: Trace, language: Language, layer: int, head: int | None) -> None:
    """Every step of one layer with its numbers, or if there is a `head`, of that head."""
    story, steps = narrate(trace, language), [s for s in trace.steps if s.layer == layer]
    _require_within("layer", layer, max(trace.depths.values()))
    if head is not None:
        counts = [_count_heads(trace, step) for step in steps]
        _require_within("head", head, max(counts, default=0) or trace.config.n_heads)
        steps = [step for step, count in zip(steps, counts, strict=True) if head < count]
    _introduce(trace, story)
    for stack, group in groupby(steps, lambda step: step.stack):
        screen.heading(place_name(trace, story, stack, layer))
        for sublayer in sublayers(story, group):
            for step in sublayer:
                show_in_full(trace, story, step, head)
    show_backward_steps(trace, story, steps, head)


def _require_within(name: str, chosen: int, limit: int) -> None:
    if not 0 <= chosen < limit:
        raise UserError(
            "--{name} runs from 0 to {last}, so it cannot be {n}.",
            name=name,
            last=limit - 1,
            n=chosen,
        )


def _count_heads(trace: Trace, step: Step) -> int:
    has_heads = panels_of(trace, step).caption and step.operation != "experts"
    return step.shape[1] * group_size(trace, step) if has_heads else 0


def _experts(trace: Trace, story: Story, full: bool) -> None:
    """Where the tokens went, in the first layer with experts or in all, and each layer's loads."""
    labels, names, routings = story.labels, trace.example.inputs.names, trace.routing()
    _chapter(story, "experts")
    for layer, (chosen, shares, _) in list(routings.items())[: None if full else 1]:
        captions = [labels["layer_n"].format(n=layer), labels["expert_share"]]
        if (n_chosen := chosen.shape[1]) > MAX_EXPERTS:
            captions.append(labels["cropped"].format(shown=MAX_EXPERTS, whole=n_chosen))
        screen.caption(captions)
        rows = []
        for position in _last_positions(story, list(range(len(names)))):
            visits = zip(chosen[position, :MAX_EXPERTS], shares[position], strict=False)
            rows.append([names[position], "→", *(f"{n} ({share:.2f})" for n, share in visits)])
        screen.table(rows)
    screen.paragraph(story.passages["loads"])
    rows = [["", labels["in_use"], labels["busiest"]]]
    for layer, (*_, loads) in routings.items():
        busiest = np.argsort(-loads, kind="stable")[:MAX_EXPERTS]
        listed = "  ".join(f"{n} ({loads[n]})" for n in busiest if loads[n])
        used = f"{np.count_nonzero(loads)} / {len(loads)}"
        rows.append([labels["layer_n"].format(n=layer), used, listed])
    screen.table(rows, header=True)


def _attended(trace: Trace, story: Story) -> None:
    """For each token that a translator wrote, the source tokens that it attended to most."""
    sources = trace.tokens_along("S")
    screen.heading(story.labels["alignment"])
    screen.paragraph(story.passages["cross_weights"])
    has_all = len(trace.layers_with("cross_weights")) == trace.depths["decoder"]
    screen.caption([story.labels["mean_of_all" if has_all else "mean_of_shown"]])
    rows = []
    for name, weights in zip(cross_rows(trace.example), trace.alignment(), strict=True):
        strongest = np.argsort(-weights, kind="stable")[:3]
        rows.append([name, "←", *(f"{weights[i]:4.0%} {sources[i]}" for i in strongest)])
    screen.table(rows)


def _introduce(trace: Trace, story: Story) -> None:
    example = trace.example
    screen.paragraph(f"{story.labels['title']} · {trace.model}", "bold")
    screen.paragraph(story.passages["summary"])
    texts = {"source" if example.source else "text": example.text, "target": example.target}
    for key, text in texts.items():
        if text is not None:
            quoted = text[:MAX_QUOTED] + "…" if len(text) > MAX_QUOTED else text
            screen.paragraph(story.labels[key] + story.labels["colon"] + quoted, "green")
    for note in story.notes:
        screen.paragraph(note, "italic")
    letters = dict.fromkeys(
        x for step in trace.steps for axis in step.axes for x in axis.split("·")
    )
    axes = [f"{letter} {story.labels[f'axis_{letter}']}" for letter in letters if letter != "1"]
    screen.caption([*axes, story.labels["sample"], story.labels["kept"]], indent=0)


def _chapter(story: Story, name: str) -> None:
    screen.heading(story.labels[name])
    screen.paragraph(story.passages[name])


def _last_positions(story: Story, positions: list[int], most: int = MAX_ROWS) -> list[int]:
    if len(positions) > most:
        screen.caption([story.labels["last_positions"].format(shown=most, whole=len(positions))])
    return positions[-most:]


def _guessed_positions(trace: Trace, story: Story, most: int) -> list[int]:
    """If any are masked, those alone."""
    example = trace.example
    return _last_positions(story, list(example.masks or range(len(example.inputs.ids))), most)


def _guess(trace: Trace, token: int, probability: float) -> str:
    return f"{percent(probability):>6} {trace.token_names[token]}"


def _prediction(trace: Trace, story: Story, n_rows: int) -> None:
    screen.paragraph(story.passages["prediction"])
    names, (ids, probabilities) = trace.example.inputs.names, trace.guesses
    rows = []
    for position in _guessed_positions(trace, story, n_rows):
        best = zip(ids[position, :3], probabilities[position, :3], strict=True)
        rows.append([names[position], "→", *(_guess(trace, *guess) for guess in best)])
    screen.table(rows)


def _lens(trace: Trace, lens: Guesses, story: Story) -> None:
    _chapter(story, "lens")
    labels, names, (ids, probabilities) = story.labels, trace.example.inputs.names, lens
    positions = _guessed_positions(trace, story, most=4)
    rows = [["", *(f"{names[position]} →" for position in positions)]]
    for depth in np.unique(np.linspace(0, len(ids) - 1, 13).round().astype(int)):
        place = labels["layer_n"].format(n=depth - 1) if depth else labels["embedding"]
        best = zip(ids[depth, positions, 0], probabilities[depth, positions, 0], strict=True)
        rows.append([place, *(_guess(trace, *guess) for guess in best)])
    screen.table(rows, header=True)


def _training(trace: Trace, training: Training, story: Story) -> None:
    labels, example, losses = story.labels, trace.example, trace.label_losses()
    screen.heading(labels["training"])
    screen.paragraph(story.passages["targets"])
    rows = [[labels["input"], labels["label"], "id", "p", labels["loss"]]]
    for position in _last_positions(story, list(losses)):
        pair = example.inputs.names[position], example.labels.names[position]
        loss, token = losses[position], example.labels.ids[position]
        rows.append([*pair, str(token), percent(np.exp(-loss)), f"{loss:.4f}"])
    screen.table(rows, header=True)

    screen.paragraph(story.passages["gradient"])
    screen.caption([labels["gradient_norms"]])
    norms = trace.gradients_by_layer()
    screen.bars(
        [(place_name(trace, story, *key), norm, figure(norm)) for key, norm in norms.items()]
    )

    screen.paragraph(story.passages["adam"])
    *moments, (rule, numbers, result) = adam_lines(training)
    real = f"{labels['optimizer_gave']} {training.update.optimizer_after:.7f}"
    worked = [" = ".join(filter(None, parts)) for parts in moments]
    for row in (f"w = {training.update.name}", *worked, f"{rule} = {numbers}"):
        screen.paragraph(row, "yellow", indent=2)
    screen.line((f"    = {result}", "yellow"), (f"   {real}", "dim"))
    screen.paragraph(story.passages["outcome"])
