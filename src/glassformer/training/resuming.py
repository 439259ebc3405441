"""What a user types to go on with a run that was stopped."""

import os
import shlex
from pathlib import Path
from subprocess import list2cmdline

from glassformer.phrases import LANGUAGE
from glassformer.training.grid import Grid, is_function
from glassformer.training.recipe import spell
from glassformer.training.request import Request


def command_to_resume(path: Path, request: Request | None) -> str:
    """A Python call if the run needs an object or a function again, and else a command line."""
    grid = Grid.from_json(request.vary if request else None)
    if request and (request.holds or request.edit_function or grid.has_functions):
        return _python_call(path, request, grid)
    words = ["glassformer", "train", "--resume", str(path)]
    if request and request.edit_file:
        words += ["--edit", request.edit_file]
    if edits := grid.values_of("edit"):
        words += ["--vary", f"edit={','.join(map(spell, edits))}"]
    if (language := LANGUAGE.get()) != "en":
        words += ["--lang", language]
    if processes := os.environ.get("LOCAL_WORLD_SIZE"):
        words = ["torchrun", "--nproc-per-node", processes, "-m", *words]
    # Windows' cmd takes single quotes as part of a name.
    return list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _python_call(path: Path, request: Request, grid: Grid) -> str:
    arguments = [repr(str(path))]
    if request.holds:
        arguments.append(f"{request.holds}=...")
    if request.edit_in_words:
        arguments.append(f"edit={request.edit_function or repr(request.edit_file)}")
    if edits := grid.values_of("edit"):
        names = (x.strip("<>") if is_function(x) else repr(x) for x in edits)
        arguments.append(f"vary={{'edit': [{', '.join(names)}]}}")
    if (language := LANGUAGE.get()) != "en":
        arguments.append(f"lang={language!r}")
    return f"glassformer.resume({', '.join(arguments)})"
