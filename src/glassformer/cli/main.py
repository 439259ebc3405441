"""The `glassformer` command."""

import gc
import io
import os
import sys
from contextvars import copy_context
from importlib import import_module
from typing import Annotated

import typer

from glassformer import __version__
from glassformer.cli.process import collect_garbage_rarely, keep_freed_memory, limit_threads
from glassformer.errors import UserError

# Each is the function `command` of the module with its name.
COMMANDS = (
    "demo",
    "explain",
    "heads",
    "cost",
    "train",
    "compare",
    "eval",
    "generate",
    "translate",
    "chat",
    "export",
    "serve",
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"glassformer {__version__}")
        raise typer.Exit


def _top_level(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Explain, cost, train and run transformers."""


def build_app(arguments: list[str]) -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_top_level)
    # Only the command that was asked for is imported, which keeps every start quick.
    asked = [name for name in arguments[:1] if name in COMMANDS]
    for name in asked or (() if arguments[:1] == ["--version"] else COMMANDS):
        app.command(name)(import_module(f"glassformer.cli.{name}").command)
    return app


def run(arguments: list[str]) -> int:
    """Run one command line, and return its exit status."""
    return copy_context().run(_run, arguments)  # so that its --lang ends with it


def _run(arguments: list[str]) -> int:
    try:
        build_app(arguments)(arguments, prog_name="glassformer")
    except SystemExit as stop:
        return int(stop.code or 0)
    except (UserError, OSError) as error:
        from glassformer.render.terminal import show_error

        show_error(error)
        return 2
    return 0


def main() -> None:
    collect_garbage_rarely()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a pipe on Windows could not take Chinese
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    limit_threads()
    if sys.argv[1:2] in (["train"], ["eval"], ["demo"], ["explain"]):
        keep_freed_memory()
    status = run(sys.argv[1:])
    if "torch" in sys.modules:
        # Every file is closed by now, and taking torch apart would add a third of a second.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    gc.freeze()  # or Python searches all that it has loaded for garbage, just before it ends
    sys.exit(status)
