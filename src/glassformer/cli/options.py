"""Arguments and options that several commands share."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from glassformer.errors import UserError
from glassformer.language import as_language
from glassformer.phrases import LANGUAGE


def _choose_language(name: str) -> str:
    LANGUAGE.set(as_language(name))
    return LANGUAGE.get()


Model = Annotated[
    str,
    typer.Argument(help="A preset, a config file, a model folder or a Hub name.", metavar="MODEL"),
]
Changes = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change one setting. May be repeated."),
]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or mps. By default, the best one present.")
]
Edit = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="A Python file whose edit(model) changes the model."),
]
Encoding = Annotated[
    str | None, typer.Option(help="The files' encoding, if the detected one is wrong.")
]
PairsFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Pairs or conversations, as a table or as records."),
]
SourceFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Sources, one a line.")]
TargetFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Targets, line for line with --source.")
]
Columns = Annotated[
    str | None, typer.Option(help="The source and target columns of --pairs, as 2,1 or de,en.")
]
Split = Annotated[
    str | None,
    typer.Option(
        metavar="sentence|line",
        help="Translate each sentence alone, or each line whole. By default, as in training.",
    ),
]
Field = Annotated[
    str | None, typer.Option(help="The field or column of the records that holds the text.")
]
# It sets the language for the rest of the command, so a command need not pass it on.
Lang = Annotated[
    str,
    typer.Option(
        metavar="en|zh", callback=_choose_language, is_eager=True, help="English or Chinese (中文)."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


def all_but(options: Mapping[str, Any], *own: str) -> dict[str, Any]:
    """What a command passes on to its function: its first `locals()`, less those that it keeps."""
    return {name: value for name, value in options.items() if name not in own}


def parse_changes(pairs: list[str] | None) -> dict[str, Any]:
    """["n_layers=4", "norm=LayerNorm"] -> {"n_layers": 4, "norm": "LayerNorm"}."""
    changes = {}
    for pair in pairs or []:
        key, equals, text = map(str.strip, pair.partition("="))
        if not equals:
            raise UserError(
                "--set takes KEY=VALUE, as in --set n_layers=4, not {pair!r}.", pair=pair
            )
        try:
            changes[key] = json.loads(text)
        except (ValueError, RecursionError):
            changes[key] = text
    return changes


def print_json(record: Mapping[str, Any]) -> None:
    print(json.dumps(record, indent=2, allow_nan=False))
