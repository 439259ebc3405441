"""All that comes before the first step: read the data, plan, train a tokenizer, and tokenize."""

import json
import re
import shutil
import zlib
from collections import Counter
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import tokenizers
import torch

from glassformer.config.fields import normalize
from glassformer.config.model import ModelConfig
from glassformer.config.workload import Workload
from glassformer.errors import UserError
from glassformer.store.load import load_companions, locate_trained
from glassformer.store.locate import read_config
from glassformer.store.tensors import open_weights
from glassformer.text.bpe import MIN_VOCAB_SIZE, train_tokenizer, wrap_backend
from glassformer.text.chat import for_training
from glassformer.text.tokenizer import Tokenizer
from glassformer.training import sizing
from glassformer.training.batches import require_scored
from glassformer.training.checkpoint import checksums
from glassformer.training.clock import Clock
from glassformer.training.corpus import Corpus
from glassformer.training.earlier import has_changed
from glassformer.training.events import Listener, Note
from glassformer.training.folder import RunFolder, read_settings, write_record
from glassformer.training.machine import measure_machine
from glassformer.training.material import Material, read_material, report
from glassformer.training.planning import Planner
from glassformer.training.recipe import Recipe, Wishes
from glassformer.training.request import Request
from glassformer.training.shelf import Shelf
from glassformer.training.source_lengths import record_source_lengths, with_source_lengths
from glassformer.training.team import Team

_TOKENIZER = "tokenizer.json"
_READING = 2  # raise this whenever the same files give another digest


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    most_steps: int
    data_digest: str
    shelf_checksums: str
    reading: int = 1  # the version of the rules by which the files were read for the digest

    def __post_init__(self) -> None:
        normalize(self)


def prepare(
    request: Request, folder: RunFolder, team: Team, clock: Clock, listen: Listener
) -> None:
    """Leave a plan and tokenized data in the folder, or check those that a stopped run left."""
    stored = read_plan(folder) if folder.plan_file.exists() else None
    recipe = stored.recipe if stored else read_recipe(request.recipe)
    given, tokenizer = named_model(request, recipe)
    has_encoder, shelf = given.has_encoder if given else None, Shelf(folder.data)
    is_intact = stored and stored.shelf_checksums == json.dumps(checksums(folder.data))
    if stored and is_intact and stored.reading < _READING:
        _check_earlier_run(request, stored, folder, listen)
        return
    material = read_material(request, has_encoder, tokenizer, folder.state, listen)
    digest = material.digest + _fingerprint(request.base)
    if stored and stored.data_digest != digest:
        if stored.reading < _READING:
            raise UserError(
                f"The tokens in {folder.data} are damaged, and the files do not read as they did "
                "when the run began. Restore that folder, or start afresh with --overwrite."
            )
        raise _changed(request, folder)
    if is_intact:
        return
    if recipe:
        require_kind(recipe, material.kind)
        _shelve(request, material, tokenizer, recipe.model, recipe.feed.data_share, shelf, listen)
        most_steps = stored.most_steps if stored else recipe.schedule.steps
    else:
        planner = make_planner(request, material, given, team.device, team.size, clock)
        config = planner.shape()
        share = planner.data_share(config)
        if share < 1:
            listen(Note(describe_share(share)))
        config = _shelve(request, material, tokenizer, config, share, shelf, listen)
        recipe, most_steps = planner.recipe(config, shelf, share)
    recipe, shelved = replace(recipe, base=request.base), json.dumps(checksums(folder.data))
    write_record(
        folder.plan_file, {"plan": asdict(Plan(recipe, most_steps, digest, shelved, _READING))}
    )


def named_model(
    request: Request, recipe: Recipe | None
) -> tuple[ModelConfig | None, Tokenizer | None]:
    """The shape that the user or the recipe names, and the tokenizer of a base model."""
    if recipe and bool(recipe.base) != bool(request.base):
        remedy = f"Add --from {recipe.base}" if recipe.base else "Leave out --from"
        raise UserError(f"The recipe is{' not' * (not recipe.base)} for fine-tuning. {remedy}.")
    # This comes first, since it settles which commit of a Hub model the config comes from.
    tokenizer = _base_companions(request.base)[0] if request.base else None
    named = request.base or request.shape
    return recipe.model if recipe else read_config(named) if named else None, tokenizer


def require_kind(recipe: Recipe, kind: str) -> None:
    if recipe.kind != kind:
        raise UserError(f"The recipe is for {recipe.kind}, and the data is {kind}.")


def describe_share(share: float) -> str:
    return f"The run cannot read all of the data, so it uses {100 * share:.2g}%."


def read_plan(folder: RunFolder) -> Plan:
    return read_settings(Plan, folder.plan_file, "plan")


def read_recipe(path: str | None) -> Recipe | None:
    return read_settings(Recipe, Path(path), "recipe") if path else None


def open_companions(request: Request, kind: str, shelf: Shelf) -> tuple[Tokenizer, dict[str, Any]]:
    """The run's tokenizer, and the decoding defaults that come with a base model."""
    if request.base:
        tokenizer, generation = _base_companions(request.base)
    else:
        backend = tokenizers.Tokenizer.from_file(str(shelf.folder / _TOKENIZER))
        tokenizer, generation = wrap_backend(backend), {}
    tokenizer = with_source_lengths(tokenizer, shelf.folder, kind == "pairs" and not request.base)
    return for_kind(tokenizer, kind), generation


def for_kind(tokenizer: Tokenizer, kind: str) -> Tokenizer:
    return for_training(tokenizer) if kind == "conversations" else tokenizer


def _base_companions(base: str) -> tuple[Tokenizer, dict[str, Any]]:
    location = locate_trained(base)
    return load_companions(location, location.config())


def _check_earlier_run(request: Request, plan: Plan, folder: RunFolder, listen: Listener) -> None:
    fingerprint, shelf = _fingerprint(request.base), Shelf(folder.data)
    digest = plan.data_digest.removesuffix(fingerprint)
    if digest == plan.data_digest:
        raise _changed(request, folder)
    tokenizer, _ = open_companions(request, plan.recipe.kind, shelf)
    if has_changed(request, plan.recipe, digest, tokenizer, shelf, folder.state, listen):
        raise _changed(request, folder)


def _changed(request: Request, folder: RunFolder) -> UserError:
    return UserError(
        f"The data{' or the base model' * bool(request.base)} has changed since the run in "
        f"{folder.path} began. Put the old files back, or start afresh with --overwrite."
    )


def _fingerprint(base: str | None) -> str:
    """Of the first values of each tensor, which any further training would have changed."""
    files = open_weights(locate_trained(base)) if base else {}
    starts = (files[name].take(name).flatten()[:256].float().numpy() for name in sorted(files))
    return f"{zlib.crc32(b''.join(start.tobytes() for start in starts)):08x}"


def make_planner(
    request: Request,
    material: Material,
    given: ModelConfig | None,
    device: torch.device,
    n_processes: int,
    clock: Clock,
) -> Planner:
    wishes = Wishes(json.loads(request.changes))
    precision = wishes.applied_to(Workload()).precision if "precision" in wishes else None
    machine = measure_machine(device, n_processes, precision, timed=clock.seconds is not None)
    if clock.seconds and machine.flops_per_second:
        flops = machine.flops_per_second * max(0.2, clock.seconds - clock.elapsed - 1)
    else:
        flops = sizing.flops_for_steps(request.steps or 1)
    scale = sizing.Scale(material.kind, flops, material.n_bytes, _count_wide_characters(material))
    return Planner(scale, machine, wishes, request.steps, given, request.base is not None)


def _count_wide_characters(material: Material) -> int:
    """How many different characters of several bytes are common enough to deserve a token."""
    counts = Counter(re.findall(r"[^\x00-\x7f]", "".join(material.sample(2**20))))
    return sum(count >= 3 for count in counts.values())


def new_tokenizer(material: Material, config: ModelConfig, share: float) -> Tokenizer:
    # The sample does not depend on the vocabulary's size, which may come out smaller than
    # was asked: a recipe then still gives the same tokenizer.
    sample = material.sample(round(min(2**25, max(2**21, share * material.n_bytes / 4))))
    size = max(MIN_VOCAB_SIZE, config.vocab_size)
    return train_tokenizer(sample, size, end_sources=material.kind == "pairs")


def _shelve(
    request: Request,
    material: Material,
    base_tokenizer: Tokenizer | None,
    config: ModelConfig,
    share: float,
    shelf: Shelf,
    listen: Listener,
) -> ModelConfig:
    """Tokenize the data. Returns the config with the size of the vocabulary that came out."""
    shutil.rmtree(shelf.folder, ignore_errors=True)
    shelf.folder.mkdir()
    if base_tokenizer:
        tokenizer = for_kind(base_tokenizer, material.kind)
    else:
        backend = new_tokenizer(material, config, share).backend
        (shelf.folder / _TOKENIZER).write_text(backend.to_str(), encoding="utf-8")
        size = backend.get_vocab_size()
        config = replace(
            config, vocab_size=size, source_vocab_size=config.source_vocab_size and size
        )
        tokenizer, _ = open_companions(request, material.kind, shelf)
    if isinstance(material, Corpus):
        material.encode(tokenizer, shelf, share)
        return config
    report(material.encode(tokenizer, shelf, share), listen)
    require_scored(shelf)
    if material.kind == "pairs" or not request.data.files:
        record_source_lengths(material.pairs(), tokenizer, shelf.folder)
    return config
