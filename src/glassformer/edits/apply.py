"""An edit is a plain function that changes a model in place. `--edit FILE` names one."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import torch

from glassformer.edits.digest import digest_of
from glassformer.errors import UserError
from glassformer.model.attention import CORES, MultiHeadAttention
from glassformer.model.transformer import Transformer
from glassformer.phrases import Phrase

Edit = Callable[[Transformer], object]

DOES_NOT_RUN = Phrase("The changed model does not run")
_LIBRARIES = (
    str(Path(__file__).parents[1]),
    str(Path(torch.__file__).parent),
    str(Path(traceback.__file__).parent),  # Python's own
    "<frozen",
)
_CORE_RULE = Phrase(
    ". A core is called as core(q, k, v, mask), and returns a pair: the mixed values, of shape "
    "(B, H, T, E), and the weights or None."
)


class Applied(NamedTuple):
    """Which edit a model has had."""

    digest: str  # of its code
    seed: int


def as_edit(edit: Edit | str | Path) -> Edit:
    """The function itself, or the one named `edit` in a Python file, which this runs."""
    if callable(edit) and not isinstance(edit, type | torch.nn.Module):
        return edit
    if not isinstance(edit, str | PathLike):
        raise UserError(
            "edit= takes a function that changes the model in place, or the name of a Python file. "
            "To put in a module, write: def edit(model): model.decoder.blocks[0].ffn = Mine()"
        )
    path = Path(edit).expanduser().absolute()
    if not path.is_file():
        raise UserError(
            "There is no file {edit}. --edit takes a Python file with edit(model).", edit=edit
        )
    name = f"edit_{sha256(bytes(path)).hexdigest()[:8]}"
    loader = SourceFileLoader(name, str(path))
    spec = spec_from_loader(name, loader)
    assert spec
    sys.modules[name] = module = module_from_spec(spec)  # dataclasses and pickle look for it there
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import the files beside it
    with blaming(Phrase("{edit} cannot be run", edit=edit)):
        # From the source each time: cached bytecode misses a change made within the same second.
        exec(loader.source_to_code(path.read_bytes(), path), vars(module))
    if not callable(function := getattr(module, "edit", None)):
        raise UserError(
            "{edit} has no function edit(model). Add one that changes the model.", edit=edit
        )
    return function


def apply_edit(model: Transformer, edit: Edit | str | Path, seed: int = 0) -> Applied:
    """What the edit adds follows the model's device, type and mode. Its values follow `seed`."""
    function, weight, known = as_edit(edit), next(model.parameters()), set(model.modules())
    device, dtype = weight.device, weight.dtype
    digest = digest_of(function)  # as a later load takes it: before the edit has filled any log
    with blaming(Phrase("The edit failed")), torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        returned = function(model)
    # A one-line edit may well return a part of the model, as `blocks.pop(0)` does.
    if isinstance(returned, torch.nn.Module) and returned not in known | set(model.modules()):
        raise UserError("The edit returns another model. Make it change its argument in place.")
    for module in set(model.modules()) - known:
        module.training = model.training
    model.to(device, dtype)
    return Applied(digest, seed)


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """In eval mode, after which each module has its own mode back."""
    modes = {module: module.training for module in model.modules()}
    if not any(modes.values()):  # setting them takes long, and decoding comes here for each token
        yield
        return
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@torch.no_grad()
def require_runs(model: Transformer) -> None:
    """A changed model that cannot read a few tokens is refused before any work is done."""
    config, device = model.config, next(model.parameters()).device
    ids = torch.zeros(3, min(5, config.context), dtype=torch.int64, device=device)
    with evaluating(model), blaming():
        logits = model(ids, source=ids[:, :2] if config.has_encoder else None)
    wanted = (*ids.shape, config.vocab_size)
    if not torch.is_tensor(logits) or logits.shape != wanted:
        found = tuple(logits.shape) if torch.is_tensor(logits) else type(logits).__name__
        raise UserError(
            "The changed model must give logits of shape {wanted}, not {found}.",
            wanted=wanted,
            found=found,
        )


@contextmanager
def blaming(what: str = DOES_NOT_RUN) -> Iterator[None]:
    """An error in a user's code becomes a `UserError`, which names their line if there is one."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]  # less this function's own
        theirs = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
        last = (theirs or [f for f in frames if f.filename.startswith(_LIBRARIES[0])])[-1]
        place: str = Phrase(
            " (line {line} of {file}: {code})",
            line=last.lineno,
            file=Path(last.filename).name,
            code=last.line,
        )
        place = "" if isinstance(error, SyntaxError) else place  # which says where by itself
        running = _running_modules(error)
        where = Phrase(" in {module}", module=[*running][-1]) if running else ""
        cores = (x.core for x in running.values() if isinstance(x, MultiHeadAttention))
        is_misfit = not theirs and any(type(core) not in CORES.values() for core in cores)
        cause = Phrase(
            "{kind}{where}: {error:.500}{place}",
            kind=type(error).__name__,
            where=where,
            error=error,
            place=place,
        )
        rule = _CORE_RULE if is_misfit else ""
        raise UserError("{what}: {cause}{rule}", what=what, cause=cause, rule=rule) from error


def _running_modules(error: Exception) -> dict[str, torch.nn.Module]:
    """The parts of a model that were running when it failed, by path, from the outermost in."""
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = [owner for owner in owners if isinstance(owner, torch.nn.Module)]
    model = next((x for x in modules if isinstance(x, Transformer)), None)
    paths = {module: path for path, module in model.named_modules()} if model else {}
    return {paths[module]: module for module in modules if paths.get(module)}
