"""`glassformer explain`"""

from pathlib import Path
from typing import Annotated

import typer

from glassformer.cli import intervening
from glassformer.cli.options import (
    Changes,
    Device,
    Edit,
    Json,
    Lang,
    Model,
    parse_changes,
    print_json,
)


def command(
    model: Model = "walkthrough",
    text: Annotated[
        str | None,
        typer.Option(help="What the model reads. For an encoder alone, with [MASK] in it."),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(help="What it should write. By default, a translator's own translation."),
    ] = None,
    ids: intervening.Ids = None,
    target_ids: intervening.TargetIds = None,
    ablate: intervening.Ablate = None,
    mean: intervening.Mean = False,
    other: intervening.Other = None,
    positions: intervening.Positions = None,
    lang: Lang = "en",
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the interactive page.")
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Tell the longer story.")] = False,
    layer: Annotated[int | None, typer.Option(help="Open this layer in full, from 0.")] = None,
    head: Annotated[int | None, typer.Option(help="Open this head in full, from 0.")] = None,
    seed: Annotated[int, typer.Option(help="For the random weights of a bare shape.")] = 0,
    changes: Changes = None,
    edit: Edit = None,
    device: Device = None,
    json: Json = False,
) -> None:
    """Follow real numbers through a model, forward and backward."""
    from glassformer.api.explain import explain
    from glassformer.api.pages import page_path
    from glassformer.render.explain.page import SIGNATURE
    from glassformer.render.explain.terminal import show_layer, show_story
    from glassformer.render.terminal import show_note

    if html:
        page_path(html, SIGNATURE)  # a bad name is refused before the work, not after it
    explanation = explain(
        model,
        intervening.text_or_ids(text, ids, "--ids"),
        intervening.text_or_ids(target, target_ids, "--target-ids"),
        ablate=intervening.parse_ablations(ablate, mean, other, positions),
        lang=lang,  # type: ignore[arg-type]
        changes=parse_changes(changes),
        device=device,
        seed=seed,
        edit=edit,
    )
    saved = explanation.save_html(html) if html else None
    if json:
        print_json(explanation.to_dict())
    elif layer is None and head is None:
        show_story(explanation, explanation.lang, full)
    else:
        show_layer(explanation, explanation.lang, layer or 0, head)
    if saved:
        show_note(f"→ {saved}")
    if explanation.differs:
        raise typer.Exit(1)
