"""glassformer export"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from glassformer.cli.options import Edit, Json, Lang, Model, print_json


def command(
    model: Model,
    to: Annotated[
        str,
        typer.Option(
            help="hf for transformers, gguf for llama.cpp, peft for an adapter, or python for the "
            "model as one plain program."
        ),
    ],
    out: Annotated[Path, typer.Option(help="The new folder, or for gguf the new file.")],
    precision: Annotated[
        str | None,
        typer.Option(
            "--type",
            help="f32 or f16; also bf16, or for gguf q8_0. By default, as the weights are.",
        ),
    ] = None,
    edit: Edit = None,
    lang: Lang = "en",
    as_json: Json = False,
) -> None:
    """Write a model for transformers or llama.cpp, its adapter for PEFT, or one plain program."""
    from glassformer.api.export import export
    from glassformer.render.terminal import printable

    choices: dict[str, Any] = {"to": to, "precision": precision}  # which `export` checks
    result = export(model, out=out, edit=edit, **choices)
    if as_json:
        record = {name: value for name, value in asdict(result).items() if name != "lang"}
        print_json(record | {"path": str(result.path)})
    else:
        print(printable(repr(result)))
