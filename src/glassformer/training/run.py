"""One run, from its stored request to its saved model."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import torch

from glassformer.config.workload import Workload
from glassformer.costing.fit import train_step_flops
from glassformer.costing.hardware import peak_flops
from glassformer.errors import UserError
from glassformer.model.devices import (
    default_fp32,
    device_type,
    is_emulated,
    limited_threads,
    own_random_state,
)
from glassformer.model.lora import count_weights
from glassformer.model.nf4 import nf4_tensors
from glassformer.phrases import Phrase
from glassformer.step.batch import Batch
from glassformer.step.learner import Learner
from glassformer.store.adapted import adapter_record, without_adapters
from glassformer.store.bundle import Bundle
from glassformer.store.folder import save_folder
from glassformer.text.account import describe_left_out
from glassformer.training.batches import Buckets
from glassformer.training.clock import Clock
from glassformer.training.events import Listener, Note, Planned
from glassformer.training.examples import too_long
from glassformer.training.folder import RunFolder
from glassformer.training.heap import returning_large_tensors
from glassformer.training.interrupts import Signals
from glassformer.training.loop import Limits, Loop, Progress
from glassformer.training.origin import Origin
from glassformer.training.prepare import RunPlan, prepare, read_plan
from glassformer.training.processes import Processes, join_processes
from glassformer.training.recipe import Recipe
from glassformer.training.reference import PreferenceTrainer
from glassformer.training.request import Request
from glassformer.training.samples import samples_before, seconds_for_samples
from glassformer.training.shown import Sample
from glassformer.training.snapshots import Snapshots, publish_snapshots, remove_snapshots
from glassformer.training.start import end_point, ready_to_write, starting_point, stored_base
from glassformer.training.tasks import task_of
from glassformer.training.token_store import TokenStore
from glassformer.training.tokenizing import open_companions
from glassformer.training.trainer import Trainer


@dataclass(frozen=True)
class Outcome:
    bundle: Bundle  # with the best weights, on the CPU; after QLoRA, in NF4 on the run's device
    recipe: Recipe
    progress: Progress
    held_out: list[Batch]
    ended_early: str | None  # the reason
    earlier_seconds: float  # spent before the run was resumed
    before: list[Sample]  # of the model that was fine-tuned
    data_digest: str

    def plain_bundle(self) -> Bundle:
        """As `load` gives it on the CPU."""
        return replace(self.bundle, model=without_adapters(self.bundle.model.cpu()))


@default_fp32()
def run(
    origin: Origin,
    folder: RunFolder,
    started: float,
    signals: Signals,
    listen: Listener,
    is_prepared: bool = False,
) -> Outcome | None:
    """Train, and save the model. Only the leading process has an outcome."""
    request = origin.request
    clock = Clock(started, request.seconds)
    with (
        join_processes(request.device) as processes,
        own_random_state(processes.device),
        limited_threads(),
        ExitStack() as modes,
    ):
        if processes.leads and not is_prepared:
            prepare(origin, folder, processes, clock, listen)
        folder.state = folder.path / processes.follow(folder.state.name)  # the others wait here
        plan = read_plan(folder)
        if plan.ending == "steps":
            clock.seconds = None
        if plan.recipe.workload.quantize and processes.device.type == "cpu":
            modes.enter_context(returning_large_tensors())
        loop, before = _set_up(origin, plan, folder, processes, clock, listen)
        loop.restore()
        if request.is_fine_tuning and not loop.progress.validations:
            loop.validate()  # the score to improve on
        loop.run(signals)
        weights = loop.trainer.best_weights(folder.path) | nf4_tensors(loop.trainer.learner.model)
        if not processes.leads:
            return None
        progress, held_out = loop.progress, loop.trainer.validation
        recipe = replace(loop.trainer.recipe, schedule=progress.schedule)
        del loop  # its model may be narrowed, sharded or adapted, so a plain one gets the weights
        is_sharded = processes.shards(recipe.parallelism)
        end = end_point(origin, recipe, is_sharded, weights)
        del weights
    companions = open_companions(origin, task_of(recipe.kind), TokenStore(folder.data))
    bundle = Bundle(end.model, *companions, end.edit)
    base = stored_base(origin, recipe)
    remove_snapshots(folder)
    save_folder(bundle, folder.path, adapter_record(base) if base else None)
    publish_snapshots(folder)
    bundle.model = ready_to_write(end.model, recipe, folder.path if is_sharded else None)
    if recipe.workload.quantize:
        bundle.model.to(processes.device)
    reason = _why_early(request, plan, progress, clock)
    earlier, digest = started - clock.started, plan.data_digest[:8]
    return Outcome(bundle, recipe, progress, held_out, reason, earlier, before, digest)


def _set_up(
    origin: Origin,
    plan: RunPlan,
    folder: RunFolder,
    processes: Processes,
    clock: Clock,
    listen: Listener,
) -> tuple[Loop, list[Sample]]:
    workload = replace(plan.recipe.workload, device=device_type(processes.device))
    recipe, token_store = replace(plan.recipe, workload=workload), TokenStore(folder.data)
    for text in _notes_on_speed(workload, processes.device, clock):
        listen(Note(text))
    began = clock.elapsed
    start = starting_point(origin, recipe, processes.shards(recipe.parallelism), processes.device)
    n_parameters = count_weights(start.model)
    task, before = task_of(recipe.kind), []
    tokenizer, generation = open_companions(origin, task, token_store)
    if recipe.base and processes.leads and not processes.shards(recipe.parallelism):
        if nf4_tensors(start.model):  # they are on the device already
            start.model.to(processes.device)
        base = Bundle(start.model, tokenizer, generation)
        before = samples_before(base, recipe, token_store, origin.request.seconds)
    make_trainer = PreferenceTrainer if task.has_reference else Trainer
    trainer = make_trainer(start, tokenizer, recipe, token_store, processes)
    for text in _notes_on_changes(trainer.learner):
        listen(Note(text))
    batches = trainer.batches
    if isinstance(batches, Buckets):
        for text in _notes_on_examples(batches, recipe.feed.seq):
            listen(Note(text))
    epochs = recipe.schedule.steps / batches.steps_per_epoch
    n_learned = sum(x.numel() for x in trainer.learner.model.parameters() if x.requires_grad)
    is_timed = clock.seconds is not None
    listen(Planned(recipe, n_parameters, epochs, processes.size, is_timed, n_learned))
    limits = _limits(origin.request, plan, n_parameters, processes, clock.elapsed - began)
    snapshots = None
    if origin.request.snapshots:
        _require_whole(trainer)
        if processes.leads:
            snapshots = Snapshots(folder, origin.request.snapshots, workload.lora_scale)
            listen(Note(snapshots.describe(trainer.weights())))
    copy_model = partial(_copy_model, origin, trainer, folder)
    return Loop(trainer, folder, clock, limits, listen, copy_model, snapshots), before


def _copy_model(origin: Origin, trainer: Trainer, folder: RunFolder) -> Bundle:
    """Made anew around the weights, since the one that learns is narrowed and has faster parts."""
    _require_whole(trainer)
    recipe, weights = trainer.recipe, trainer.weights() | nf4_tensors(trainer.learner.model)
    with own_random_state(trainer.processes.device):
        end = end_point(origin, recipe, False, weights)
    model = without_adapters(ready_to_write(end.model, recipe, None))
    companions = open_companions(origin, task_of(recipe.kind), TokenStore(folder.data))
    return Bundle(model, *companions, end.edit)


def _require_whole(trainer: Trainer) -> None:
    if trainer.processes.shards(trainer.recipe.parallelism):
        raise UserError(
            "Under FSDP no process holds the whole model, so there is no snapshot or copy of "
            "it. Use --set parallelism=ddp."
        )


def _notes_on_speed(workload: Workload, device: torch.device, clock: Clock) -> Iterator[str]:
    if is_emulated(workload.precision, device):
        yield Phrase(
            "This run uses {kind}, which this {device} computes very slowly.",
            kind=workload.precision.removesuffix("-mixed"),
            device=workload.device,
        )
    if clock.seconds and clock.elapsed > clock.seconds / 2:
        yield Phrase(
            "Getting ready took {seconds:.0f} s. Give more --minutes to train well.",
            seconds=clock.elapsed,
        )


def _notes_on_examples(batches: Buckets, seq: int) -> Iterator[str]:
    if batches.n_left_out:
        yield describe_left_out(too_long(seq), batches.n_left_out)
    if batches.n_validated < batches.n_held_out:
        yield Phrase(
            "Validation scores the first {n:,} of its {total:,} examples. To score all, --set "
            "validation_tokens={tokens}.",
            n=batches.n_validated,
            total=batches.n_held_out,
            tokens=batches.n_held_out_tokens,
        )


def _notes_on_changes(learner: Learner) -> Iterator[str]:
    if learner.departures:
        yield Phrase(
            "The model is changed, and its own code runs: {departures}.",
            departures=learner.departures,
        )
    if reason := learner.objective.needs_logits:
        yield Phrase(
            "The loss calls the model's own forward pass and holds all logits, since {reason}.",
            reason=reason,
        )
    if skipped := learner.adapted.left_alone:
        yield Phrase(
            "Linear layers that get no adapter, being changed, shared or frozen: {n:,}, such "
            "as {example}.",
            n=len(skipped),
            example=skipped[0],
        )


def _limits(
    request: Request, plan: RunPlan, n_parameters: int, processes: Processes, opening: float
) -> Limits:
    recipe, share_of_peak = plan.recipe, None
    workload = recipe.workload
    if (
        not recipe.change  # or no formula gives its FLOPs
        and processes.device.type == "cuda"
        and (peak := peak_flops(torch.cuda.get_device_name(processes.device), workload.precision))
    ):
        plain = replace(workload, recompute=False, optimizer="sgd", accumulation=1)
        flops_per_token = train_step_flops(recipe.model, plain) / (workload.batch * workload.seq)
        share_of_peak = flops_per_token / (peak * processes.size)
    closing = 0.2 + 3.5e-8 * n_parameters + 0.01 * (request.seconds or 0)
    if recipe.base and request.seconds:
        # The end loads the model and asks it again, as the opening did: slowly, on a busy machine.
        measured = min(opening, 0.25 * request.seconds)
        closing = max(closing + seconds_for_samples(request.seconds), measured)
    may_overfit = plan.ending != "any"
    return Limits(plan.most_steps, closing, request.checkpoint_seconds, share_of_peak, may_overfit)


def _why_early(request: Request, plan: RunPlan, progress: Progress, clock: Clock) -> str | None:
    if plan.ending != "any":
        return None
    if progress.is_overfitting:
        return Phrase(
            "the validation loss had begun to rise, as the model learned the data by heart"
        )
    if request.seconds and clock.elapsed < 0.85 * request.seconds:
        if progress.step >= 0.95 * plan.most_steps:
            return Phrase(
                "this much data has no more to teach. More data would help; more time would not"
            )
        return Phrase("its last steps and its final validation took less time than was set aside")
    return None
