"""`glassformer heads`"""

import re
from pathlib import Path
from typing import Annotated

import typer

from glassformer.cli import intervening
from glassformer.cli.options import Device, Edit, Json, Lang, Model, print_json


def command(
    model: Model,
    text: Annotated[str | None, typer.Option(help="What the model reads.")] = None,
    target: Annotated[
        str | None, typer.Option(help="The answer to watch. By default, the model's own.")
    ] = None,
    versus: Annotated[
        str | None, typer.Option(help="A rival answer: watch the difference of their logits.")
    ] = None,
    other: intervening.Other = None,
    key: Annotated[
        str | None,
        typer.Option(metavar="TOKEN", help="Rank heads by attention to this token, or to @N."),
    ] = None,
    query: Annotated[
        str | None,
        typer.Option(metavar="TOKEN", help="The token that attends, or @N. By default, the last."),
    ] = None,
    maps: Annotated[
        list[str] | None,
        typer.Option(
            "--map",
            metavar="NAME",
            help="ablation, patching, attention, previous-token or induction. May be repeated.",
        ),
    ] = None,
    ids: intervening.Ids = None,
    target_ids: intervening.TargetIds = None,
    mean: Annotated[
        bool, typer.Option("--mean", help="In the ablation map, use the mean, and not zeros.")
    ] = False,
    ablate: intervening.Ablate = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write explain's page, with these maps.")
    ] = None,
    seed: Annotated[int, typer.Option(help="For random tokens, and a bare shape's weights.")] = 0,
    edit: Edit = None,
    lang: Lang = "en",
    device: Device = None,
    json: Json = False,
) -> None:
    """Map the attention heads: ablation, patching, previous-token and induction scores."""
    from glassformer.api.heads import heads
    from glassformer.api.pages import page_path
    from glassformer.render.explain.heads import show_maps
    from glassformer.render.explain.page import SIGNATURE
    from glassformer.render.terminal import show_note

    if html:
        page_path(html, SIGNATURE)  # a bad name is refused before the work, not after it
    found = heads(
        model,
        intervening.text_or_ids(text, ids, "--ids"),
        intervening.text_or_ids(target, target_ids, "--target-ids"),
        versus=versus,
        other=other,
        key=_token(key),
        query=_token(query),
        maps=maps or None,
        mean=mean,
        ablate=intervening.parse_ablations(ablate),
        device=device,
        seed=seed,
        edit=edit,
    )
    if json:
        print_json(found.to_dict())
    else:
        show_maps(found)
    if html:
        show_note(f"→ {found.save_html(html)}")


def _token(given: str | None) -> str | int | None:
    return int(given[1:]) if given and re.fullmatch(r"@-?[0-9]{1,9}", given) else given
