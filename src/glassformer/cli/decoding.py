"""What generate, translate and chat share: their options, and text in and out."""

import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import Annotated, TextIO, cast

import typer

from glassformer.decode.defaults import TEMPERATURE
from glassformer.errors import UserError
from glassformer.phrases import Phrase
from glassformer.render.terminal import printable, show_note
from glassformer.text.files import decode_stream, group_lines, read_chunks

STDIN = Phrase("standard input")

MaxTokens = Annotated[int | None, typer.Option(help="The most new tokens to write.")]
Temperature = Annotated[
    float | None,
    typer.Option(help=f"0 is greedy; higher is wilder. The model's own, or {TEMPERATURE}."),
]
TopK = Annotated[int | None, typer.Option(help="Draw from this many likeliest tokens; 0 is all.")]
TopP = Annotated[
    float | None, typer.Option(help="Draw from the likeliest tokens that sum to this probability.")
]
MinP = Annotated[
    float | None, typer.Option(help="Drop tokens less likely than this share of the likeliest.")
]
RepetitionPenalty = Annotated[
    float | None, typer.Option(help="Above 1, tokens already in the text become less likely.")
]
Stop = Annotated[list[str] | None, typer.Option(help="End before this text. May be repeated.")]
Seed = Annotated[int | None, typer.Option(help="The same seed gives the same text.")]
Logprobs = Annotated[
    int | None,
    typer.Option(metavar="N", help="In JSON, each token's log-probability, and the N likeliest."),
]
Batch = Annotated[int, typer.Option(help="How many prompts run together.")]
Quantize = Annotated[
    str | None,
    typer.Option(
        help="On a CPU. int8 is faster and nearly the same; int4 is fastest, and less exact."
    ),
]


def stop_strings(typed: list[str] | None) -> list[str]:
    r"""A shell hands "\n" over as two characters, so it also stands for a line end."""
    texts = typed or []
    return [*texts, *(text.replace("\\n", "\n") for text in texts if "\\n" in text)]


def read_line_groups(file: Path | None, encoding: str | None = None) -> Iterator[list[str]]:
    """The lines of a file, or else of standard input, as soon as they are there."""
    source: Path | TextIO
    if file and str(file) != "-":
        source, name, chunks = file, str(file), read_chunks(file, encoding, show_note)
    elif sys.stdin.isatty():
        return _typed_lines()
    else:
        source, name = sys.stdin, STDIN
        chunks = decode_stream(cast(BufferedReader, sys.stdin.buffer), name, encoding, show_note)
    groups = group_lines(chunks, name)
    if not any(_is_same_file(source, output) for output in (sys.stdout, sys.stderr)):
        return groups
    # All is read before anything is written, or the command would go on to read its own output.
    if not (whole := list(groups)):
        raise UserError(
            "The output goes to the file that is read ({name}), which is empty: a shell empties "
            "the file after > before the command starts. Write to another file.",
            name=name,
        )
    return iter(whole)


def read_lines(file: Path | None, encoding: str | None) -> list[str]:
    return [line for group in read_line_groups(file, encoding) for line in group]


def require_json(logprobs: int | None, writes_json: bool) -> None:
    if logprobs is not None and not writes_json:
        raise UserError("--logprobs adds to the JSON output. Give --json too.")


def _is_same_file(source: Path | TextIO, output: TextIO) -> bool:
    try:
        read = source.stat() if isinstance(source, Path) else os.fstat(source.fileno())
        return stat.S_ISREG(read.st_mode) and os.path.samestat(read, os.fstat(output.fileno()))
    except OSError:  # a stream in memory, or a file whose reader says what is wrong with it
        return False


def text_writer() -> Callable[[str], None]:
    """Writes at once. A terminal gets control codes spelled out, and a file the text as it is."""
    out, is_terminal = sys.stdout, sys.stdout.isatty()

    def write(text: str) -> None:
        out.write(printable(text) if is_terminal else text)
        out.flush()

    return write


def _typed_lines() -> Iterator[list[str]]:
    prompt = "> " if sys.stdout.isatty() else ""  # in a file, it would land among the results
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` arrow keys and a history)
    try:
        while True:
            yield [input(prompt)]
    except (EOFError, KeyboardInterrupt):
        print(file=sys.stderr)
