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
from glassformer.training.checkpoint import checksums
from glassformer.training.clock import Clock
from glassformer.training.events import Listener, Note
from glassformer.training.examples import Examples
from glassformer.training.folder import RunFolder, read_settings, write_record
from glassformer.training.machine import measure_machine
from glassformer.training.material import Material, read_material
from glassformer.training.planning import Planner
from glassformer.training.recipe import Recipe, Wishes
from glassformer.training.request import Request
from glassformer.training.shelf import Shelf
from glassformer.training.source_lengths import record_source_lengths, with_source_lengths
from glassformer.training.team import Team

_TOKENIZER = "tokenizer.json"


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    most_steps: int
    data_digest: str
    shelf_checksums: str

    def __post_init__(self) -> None:
        normalize(self)


def prepare(
    request: Request, folder: RunFolder, team: Team, clock: Clock, listen: Listener
) -> None:
    """Leave a plan and tokenized data in the folder, or check those that a stopped run left."""
    stored = read_plan(folder) if folder.plan_file.exists() else None
    recipe = stored.recipe if stored else read_recipe(request.recipe)
    if recipe and bool(recipe.base) != bool(request.base):
        remedy = f"Add --from {recipe.base}" if recipe.base else "Leave out --from"
        raise UserError(f"The recipe is{' not' * (not recipe.base)} for fine-tuning. {remedy}.")
    wishes = Wishes(json.loads(request.changes))
    if request.base:
        locate_trained(request.base)  # settles which commit of a Hub model the config comes from
    named = request.base or request.shape
    given = recipe.model if recipe else read_config(named) if named else None
    material = read_material(request, given.has_encoder if given else None, folder.state, listen)
    digest = material.digest + _fingerprint(request.base)
    if stored and stored.data_digest != digest:
        raise UserError(
            f"The data{' or the base model' * bool(request.base)} has changed since the run in "
            f"{folder.path} began. Put the old files back, or start afresh with --overwrite."
        )
    if stored and stored.shelf_checksums == json.dumps(checksums(folder.data)):
        return
    shelf = Shelf(folder.data)
    if recipe:
        if recipe.kind != material.kind:
            raise UserError(f"The recipe is for {recipe.kind}, and the data is {material.kind}.")
        _shelve(request, material, recipe.model, recipe.feed.data_share, shelf)
        most_steps = stored.most_steps if stored else recipe.schedule.steps
    else:
        planner = _planner(request, material, given, wishes, team, clock)
        config = planner.shape()
        share = planner.data_share(config)
        if share < 1:
            listen(Note(f"The run cannot read all of the data, so it uses {100 * share:.2g}%."))
        config = _shelve(request, material, config, share, shelf)
        recipe, most_steps = planner.recipe(config, shelf, share)
    plan = Plan(
        replace(recipe, base=request.base), most_steps, digest, json.dumps(checksums(folder.data))
    )
    write_record(folder.plan_file, {"plan": asdict(plan)})


def read_plan(folder: RunFolder) -> Plan:
    return read_settings(Plan, folder.plan_file, "plan")


def read_recipe(path: str | None) -> Recipe | None:
    return read_settings(Recipe, Path(path), "recipe") if path else None


def open_companions(request: Request, kind: str, shelf: Shelf) -> tuple[Tokenizer, dict[str, Any]]:
    """The run's tokenizer, and the decoding defaults that come with a base model."""
    if request.base:
        location = locate_trained(request.base)
        tokenizer, generation = load_companions(location, location.config())
    else:
        backend = tokenizers.Tokenizer.from_file(str(shelf.folder / _TOKENIZER))
        tokenizer, generation = wrap_backend(backend), {}
    tokenizer = with_source_lengths(tokenizer, shelf.folder, kind == "pairs" and not request.base)
    return for_training(tokenizer) if kind == "conversations" else tokenizer, generation


def _fingerprint(base: str | None) -> str:
    """Of the first values of each tensor, which any further training would have changed."""
    files = open_weights(locate_trained(base)) if base else {}
    starts = (files[name].take(name).flatten()[:256].float().numpy() for name in sorted(files))
    return f"{zlib.crc32(b''.join(start.tobytes() for start in starts)):08x}"


def _planner(
    request: Request,
    material: Material,
    given: ModelConfig | None,
    wishes: Wishes,
    team: Team,
    clock: Clock,
) -> Planner:
    precision = wishes.applied_to(Workload()).precision if "precision" in wishes else None
    machine = measure_machine(team.device, team.size, precision, timed=clock.seconds is not None)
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


def _shelve(
    request: Request, material: Material, config: ModelConfig, share: float, shelf: Shelf
) -> ModelConfig:
    """Tokenize the data. Returns the config with the size of the vocabulary that came out."""
    shutil.rmtree(shelf.folder, ignore_errors=True)
    shelf.folder.mkdir()
    if not request.base:
        # The sample does not depend on the vocabulary's size, which may come out smaller than
        # was asked: a recipe then still gives the same tokenizer.
        sample = material.sample(round(min(2**25, max(2**21, share * material.n_bytes / 4))))
        size = max(MIN_VOCAB_SIZE, config.vocab_size)
        backend = train_tokenizer(sample, size, end_sources=material.kind == "pairs").backend
        (shelf.folder / _TOKENIZER).write_text(backend.to_str(), encoding="utf-8")
        size = backend.get_vocab_size()
        config = replace(
            config, vocab_size=size, source_vocab_size=config.source_vocab_size and size
        )
    tokenizer, _ = open_companions(request, material.kind, shelf)
    material.encode(tokenizer, shelf, share)
    if isinstance(material, Examples) and not request.data.files:
        record_source_lengths(material.pairs(), tokenizer, shelf.folder)
    return config
