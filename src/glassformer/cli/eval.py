"""glassformer eval"""

from pathlib import Path
from typing import Annotated

import typer

from glassformer.cli import options
from glassformer.decode.defaults import BATCH


def command(
    model: options.Model,
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE]...", help="Text, conversations or preference records."),
    ] = None,
    pairs: options.PairsFile = None,
    source: options.SourceFile = None,
    target: options.TargetFile = None,
    generate: Annotated[
        bool,
        typer.Option("--generate", help="Also write each answer, for exact match and chrF."),
    ] = False,
    answers: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Save the answers here, as JSON Lines. Implies --generate."
        ),
    ] = None,
    batch: Annotated[int, typer.Option(help="How many answers are written together.")] = BATCH,
    beam: Annotated[int | None, typer.Option(help="The beam width, for pairs.")] = None,
    max_tokens: Annotated[
        int | None, typer.Option(help="The longest answer or translation.")
    ] = None,
    split: options.Split = None,
    prefix: Annotated[
        str | None, typer.Option(help="Goes before each source, as it does in translate.")
    ] = None,
    columns: options.Columns = None,
    field: options.Field = None,
    encoding: options.Encoding = None,
    edit: options.Edit = None,
    device: options.Device = None,
    lang: options.Lang = "en",
    json: options.Json = False,
) -> None:
    """Score a model: nats a byte on text and answers, or BLEU and chrF on pairs."""
    given = options.all_but(locals(), "json")

    from glassformer.api.evaluate import evaluate

    given["files"] = files or ()
    scores = evaluate(**given)
    if json:
        options.print_json(scores.to_dict())
    else:
        print(scores)
