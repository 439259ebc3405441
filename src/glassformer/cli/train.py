"""glassformer train"""

import re
from collections.abc import Callable
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Annotated, Any

import typer

import glassformer
from glassformer.cli import options
from glassformer.errors import UserError

_WITH_RESUME = ("resume", "edit", "vary", "device", "lang", "json")


def command(
    context: typer.Context,
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[FILE]...", help="Text, conversations or preference records: files or folders."
        ),
    ] = None,
    pairs: options.PairsFile = None,
    source: options.SourceFile = None,
    target: options.TargetFile = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The model's folder.")] = None,
    minutes: Annotated[
        float | None, typer.Option(help="How long the whole command may take. By default, 2.")
    ] = None,
    steps: Annotated[int | None, typer.Option(help="Train this many steps instead.")] = None,
    epochs: Annotated[
        float | None, typer.Option(help="Train this many passes over the data instead.")
    ] = None,
    model: Annotated[
        str | None, typer.Option("--model", metavar="MODEL", help="A shape to train from scratch.")
    ] = None,
    base: Annotated[
        str | None, typer.Option("--from", metavar="MODEL", help="A trained model to fine-tune.")
    ] = None,
    edit: options.Edit = None,
    lora: Annotated[
        int | None, typer.Option(metavar="RANK", help="Fine-tune with LoRA: learn a thin adapter.")
    ] = None,
    lora_alpha: Annotated[
        float | None,
        typer.Option(metavar="ALPHA", help="Scale the adapter by ALPHA / RANK. By default, by 1."),
    ] = None,
    lora_targets: Annotated[
        str | None,
        typer.Option(
            metavar="NAMES",
            help="The layers to adapt, such as q,v or q_proj,v_proj. By default, all.",
        ),
    ] = None,
    quantize: Annotated[
        str | None,
        typer.Option(
            metavar="nf4", help="Hold the frozen weights in 4 bits (QLoRA). Needs --lora."
        ),
    ] = None,
    batch: Annotated[int | None, typer.Option(help="Sequences in a step.")] = None,
    seq: Annotated[int | None, typer.Option(help="The most tokens in a sequence.")] = None,
    recompute: Annotated[
        bool, typer.Option("--recompute", help="Save memory by running each block twice.")
    ] = False,
    seed: Annotated[int | None, typer.Option(help="Of the weights, order and noise.")] = None,
    changes: options.Changes = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=A,B",
            help="Train once for each value of a setting, seed or edit. Twice gives a grid.",
        ),
    ] = None,
    validation: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="Validate on this, and hold nothing out. For aligned files, give it twice.",
        ),
    ] = None,
    columns: options.Columns = None,
    field: options.Field = None,
    encoding: options.Encoding = None,
    recipe: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Repeat a run, but for what --set names.")
    ] = None,
    resume: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Go on with a run that was stopped.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the model or the run in --out.")
    ] = False,
    checkpoint_seconds: Annotated[
        float | None, typer.Option(help="The time between checkpoints. By default, 60 or more.")
    ] = None,
    snapshots: Annotated[
        int | None,
        typer.Option(metavar="N", help="Keep the weights at N steps, to watch the model form."),
    ] = None,
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Also log to DIR/tensorboard.")
    ] = False,
    preview: Annotated[
        bool,
        typer.Option("--preview", help="Show what would be learned and left out. Writes nothing."),
    ] = False,
    device: options.Device = None,
    lang: options.Lang = "en",
    json: options.Json = False,
) -> None:
    """Train a model on your text, pairs or conversations, in the time that you give it."""
    given = options.all_but(locals(), "context", "vary", "resume", "preview", "json")

    from glassformer.api import train as api
    from glassformer.render.preview import show_preview
    from glassformer.render.terminal import printable, show_note
    from glassformer.training.interrupts import Interrupted

    given |= {"files": files or (), "validation": validation or ()}
    given["changes"] = options.parse_changes(changes)
    values = _parse_values(vary or [])
    try:
        if resume:
            for option in context.command.params:
                if context.params[str(option.name)] and option.name not in _WITH_RESUME:
                    raise UserError(
                        "--resume takes every setting from the run, so leave out {option}.",
                        option=option.opts[0],
                    )
            result = api.resume(resume, edit=edit, vary=values, device=device)
        elif preview and vary:
            raise UserError("--preview shows the data of one run. Leave out --vary.")
        elif preview:
            taken = given.keys() & signature(glassformer.preview).parameters
            shown = glassformer.preview(**{name: given[name] for name in taken})
            if json:
                options.print_json(shown.to_dict())
            else:
                show_preview(shown)
            return
        elif out is None:
            raise UserError("Say where the model should go, with --out DIR.")
        else:
            begin: Callable[..., Any] = partial(glassformer.vary, values) if values else api.train
            result = begin(**given)
    except Interrupted as stop:
        show_note(str(stop))
        raise typer.Exit(stop.exit_status) from None
    if result and json:
        show_note(result.report())
        options.print_json(result.to_dict())
    elif result:
        print(printable(result.report()))


def _parse_values(given: list[str]) -> dict[tuple[str, ...], list[Any]]:
    """["seed=0,1", "d_model:d_ff=32:64,64:128"] -> the values that `vary` takes."""
    from glassformer.training.grid import varied_twice

    values: dict[tuple[str, ...], list[Any]] = {}
    for each in given:
        names, equals, listed = each.replace("\N{FULLWIDTH COMMA}", ",").partition("=")
        rows = [_split(row, ":", names.count(":")) for row in _split(listed, ",", len(listed))]
        if not equals or not all(text.strip() for row in rows for text in row):
            raise UserError(
                "--vary takes KEY=A,B, as in --vary norm_placement=pre,post, not {given!r}.",
                given=each,
            )
        if (keys := tuple(names.split(":"))) in values:
            raise varied_twice(names)
        parsed = [[*map(_parse_value, keys, row)] for row in rows]
        values[keys] = parsed if len(keys) > 1 else [value for (value,) in parsed]
    return values


def _split(text: str, mark: str, most: int) -> list[str]:
    """At each mark that is outside brackets, so that a value may be a list or an object."""
    depth, cuts = 0, [-1]
    for found in re.finditer(rf"[][{{}}{mark}]", text):
        depth += (found[0] in "[{") - (found[0] in "]}")
        if found[0] == mark and not depth and len(cuts) <= most:
            cuts.append(found.start())
    return [text[start + 1 : end] for start, end in zip(cuts, [*cuts[1:], None], strict=True)]


def _parse_value(key: str, text: str) -> Any:
    if key.strip().lower() == "edit":
        return text.strip()
    value = options.parse_changes([f"value={text}"])["value"]
    return value.strip("[]") if isinstance(value, str) else value  # as in lora_targets=[q,v],[k]
