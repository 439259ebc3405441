"""glassformer translate"""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from glassformer.cli import decoding
from glassformer.cli.options import Device, Edit, Encoding, Json, Lang, Model, Split, print_json
from glassformer.decode.defaults import BEAM
from glassformer.errors import UserError
from glassformer.phrases import Phrase
from glassformer.render.terminal import show_note
from glassformer.text.files import JSON_SUFFIXES, TABLE_SUFFIXES, has_suffix


def command(
    model: Model,
    file: Annotated[
        Path | None, typer.Argument(help="One text on each line. By default, standard input.")
    ] = None,
    beam: Annotated[
        int | None, typer.Option(help=f"Hypotheses kept; 1 is greedy. The model's own, or {BEAM}.")
    ] = None,
    n_best: Annotated[
        int, typer.Option(help="Write this many translations on each line, between tabs.")
    ] = 1,
    length_penalty: Annotated[
        float | None, typer.Option(help="Higher favours longer output. The model's own, or 1.")
    ] = None,
    max_tokens: decoding.MaxTokens = None,
    batch: Annotated[int | None, typer.Option(help="How many sentences run together.")] = None,
    split: Split = None,
    prefix: Annotated[
        str | None, typer.Option(help='Goes before each text: "translate English to German:".')
    ] = None,
    edit: Edit = None,
    quantize: decoding.Quantize = None,
    encoding: Encoding = None,
    device: Device = None,
    lang: Lang = "en",
    as_json: Json = False,
) -> None:
    """Translate a file, a pipe or typed lines: one line out for each line in."""
    if file:
        _check_file(file)

    from glassformer.decode.engines import load_to_decode
    from glassformer.decode.translate import Choices, Translator

    choices = Choices(beam, n_best, length_penalty, max_tokens, batch, quantize, split, prefix)
    translator = Translator(load_to_decode(model, device, quantize, edit), choices, show_note)
    if not file and sys.stdin.isatty():
        show_note(Phrase("Type a line to translate. Ctrl-D ends."))
    results = map(translator.translate, decoding.read_line_groups(file, encoding))
    if as_json:
        lines = [line for group in results for line in group]
        candidates = [[candidate._asdict() for candidate in line] for line in lines]
        print_json({"translations": [line[0].text for line in lines], "candidates": candidates})
    else:
        write = decoding.text_writer()
        for group in results:
            for line in group:
                write("\t".join(candidate.text.replace("\t", " ") for candidate in line) + "\n")
    translator.report_totals()


def _check_file(file: Path) -> None:
    if str(file) != "-" and not os.path.exists(file):  # noqa: PTH110 (it takes any name)
        raise UserError(
            "There is no file {file!r:.200}. To translate a sentence, leave FILE out and type it, "
            "or pipe it in.",
            file=str(file),
        )
    if has_suffix(file, TABLE_SUFFIXES + JSON_SUFFIXES):
        show_note(
            Phrase(
                "Each line of {file} is translated whole, with any other columns, quotes or "
                "header. To score pairs, use `eval --pairs`.",
                file=file,
            )
        )
