"""Follow one example through one model: forward, checked, decoded, and then trained on."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from glassformer.config.model import ModelConfig
from glassformer.config.workload import Workload
from glassformer.costing.formula import sizes_of
from glassformer.edits.apply import blaming, require_runs
from glassformer.edits.cores import edited_core, switch_cores
from glassformer.edits.departures import Departures, departures
from glassformer.edits.watching import watching
from glassformer.errors import UserError
from glassformer.explanation.capture import Captured, capture
from glassformer.explanation.chapters import CHAPTERS, Chapters
from glassformer.explanation.checks.forward import check
from glassformer.explanation.checks.verdicts import Check
from glassformer.explanation.choosing import choosing_from
from glassformer.explanation.cutting import model_size
from glassformer.explanation.example import Continued, ExampleMaker, Text, as_batch
from glassformer.explanation.interventions.ablation import Ablation, lift_ablations
from glassformer.explanation.interventions.experiment import Experiment
from glassformer.explanation.outline import Outline, departures_at_depth, depths_of, nodes_of
from glassformer.explanation.prediction import likeliest
from glassformer.explanation.recording import recording
from glassformer.explanation.records import MAX_DRAWN, Array, Example, LessonNote, Step, Trace
from glassformer.explanation.revisiting import revisit
from glassformer.explanation.steps import costs_as_measured, costs_by_formula, steps_of
from glassformer.explanation.subject import LessonModel
from glassformer.explanation.sums import written_out
from glassformer.explanation.tokens.chapter import tokenize_slowly
from glassformer.explanation.vocabulary import name_of_model
from glassformer.faster.stand_in import use_training_equals
from glassformer.graph.node import Node
from glassformer.language import Language
from glassformer.model import Transformer
from glassformer.model.attention import CORES
from glassformer.model.devices import free_bytes, own_random_state, quick_fp32
from glassformer.model.lora import LoRALinear
from glassformer.step.batch import Batch

MAX_COLUMNS = 64  # tokens of the vocabulary, each of which needs room for its name


def follow(
    subject: LessonModel,
    text: Text | Continued | None,
    target: Text | None,
    language: Language,
    wanted: Collection[str] = CHAPTERS,
    ablations: Sequence[Ablation] = (),
) -> Trace:
    """The subject's model is used up: the last thing that it does is a training step."""
    if "backward" in wanted:  # only a step that is the textbook's is held to its backward formula
        wanted = {*wanted, "check"}
    model = subject.model.eval()
    model.use_recompute(False)
    ablations = [*lift_ablations(model), *ablations]
    changed = departures(model)
    has_adapters = any(isinstance(module, LoRALinear) for module in model.modules())
    is_stock = not (changed or has_adapters or edited_core(model))
    # What a change freezes stays frozen, unless that leaves nothing to show a training step on.
    if is_stock or not any(tensor.requires_grad for tensor in model.parameters()):
        model.requires_grad_()
    if not is_stock:
        require_runs(model)
    blame = nullcontext() if is_stock else blaming("The changed model cannot be explained")
    with blame, quick_fp32(subject.device):
        maker = ExampleMaker(subject, language, is_stock)
        example = maker.make(text, target)
        trace = _follow(subject, changed, maker, example, wanted, ablations)
    if "tokenizing" in wanted and isinstance(text, str | None):  # ids need no tokenizer
        trace = replace(trace, tokenizing=tokenize_slowly(subject.bundle, example, maker.limit))
    mentioned = _mentioned(trace)
    return replace(trace, token_names=dict(zip(mentioned, maker.name_each(mentioned), strict=True)))


def _follow(
    subject: LessonModel,
    changed: Departures,
    maker: ExampleMaker,
    example: Example,
    wanted: Collection[str],
    ablations: Sequence[Ablation],
) -> Trace:
    model, config, is_stock = subject.model, subject.model.config, maker.is_stock
    batch = as_batch(example).to(subject.device)
    source_seq = len(example.source.ids) if example.source else None
    workload = Workload(seq=len(example.inputs.ids), source_seq=source_seq, attention="explicit")
    _require_room(config, workload, nodes_of(model))

    # Forward.
    if is_stock and CORES["explicit"] in map(type, model.modules()):
        switch_cores(model, "fused", changed)  # so that the check covers both cores
    experiment = Experiment(model, changed, ablations, example, maker, subject.known_logits)
    with experiment.running():
        usual = _run_as_usual(model, batch) if "check" in wanted or not is_stock else None
    goes_back = "backward" in wanted or "training" in wanted
    with torch.set_grad_enabled(goes_back or not is_stock):
        outline, captured = _run(model, changed, is_stock, workload, batch, experiment)
    logits, choices = usual or (outline.calls[""][0].output.value, {})
    _require_finite(captured, is_stock)
    costs = costs_by_formula(config, workload) if is_stock else costs_as_measured(captured)
    steps = written_out(steps_of(model, captured, costs), model, outline)
    probabilities = captured["probabilities"].value[0]
    columns = _likeliest_columns(probabilities)
    drawn = _drawn_weights(steps, model.state_dict(), columns)

    # Backward, and both checks.
    chapters = Chapters(model, batch, logits, is_stock)
    if goes_back:
        chapters.run_backward(outline, captured, free_bytes(batch.ids.device))
    verdict = check(model, outline, captured, logits, choices) if "check" in wanted else Check()
    backward = chapters.backward(verdict, columns) if "backward" in wanted else None

    # The chapters that run the model again.
    free, intervention = free_bytes(batch.ids.device), experiment.outcome(logits)
    with experiment.running():
        lens = chapters.lens(outline.calls) if "lens" in wanted else None
        decoding = chapters.decoding() if "decoding" in wanted else None
        beam = chapters.beam(example, maker) if "beam" in wanted else None
        training = chapters.training(free, subject.shares_weights) if "training" in wanted else None
    growth = revisit(subject, example, maker, ablations) if "growth" in wanted else None

    notes = [*experiment.notes(), *subject.notes(workload), *maker.notes, *chapters.notes]
    if changed and subject.cut:
        notes.insert(1, LessonNote("cut_changed"))
    return Trace(
        model=name_of_model(subject.name),
        config=config,
        depths=depths_of(model),
        departures=changed,
        example=example,
        notes=notes if is_stock else [*_unused_core(model), *notes],
        steps=steps,
        values={name: each.value.numpy() for name, each in captured.items()},
        weights=drawn,
        columns=columns,
        token_names={},
        check=verdict,
        guesses=likeliest(probabilities if is_stock else logits[0].softmax(dim=-1)),
        lens=lens,
        decoding=decoding,
        backward=backward,
        training=training,
        intervention=intervention,
        choosing=None if config.encoder_only else choosing_from(logits[0].numpy(), example, maker),
        beam=beam,
        growth=growth,
        uncut=model_size(subject.cut.whole, workload) if subject.cut else None,
        left_out=tuple(name for name in CHAPTERS if name not in wanted),
    )


def _unused_core(model: Transformer) -> Iterator[LessonNote]:
    if (kernel := edited_core(model)) and CORES[kernel] not in map(type, model.modules()):
        yield LessonNote("unused_core", {"core": CORES[kernel].__name__, "kernel": kernel})


def _mentioned(trace: Trace) -> list[int]:
    """Every token that a chapter shows, and that therefore needs a name."""
    ids = [*trace.columns, *(trace.intervention.mentioned if trace.intervention else ())]
    if trace.decoding:
        ids += trace.decoding.token, trace.decoding.following
    for guesses in (trace.guesses, trace.lens, trace.growth and trace.growth.guesses):
        ids += guesses.ids.flat if guesses else ()
    return list(set(map(int, ids)))


def _run_as_usual(model: Transformer, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """The logits, and each router's choice. The next pass draws the same noise."""
    paths = [path for path, _ in model.named_modules() if path.endswith(".router.choice")]
    with torch.no_grad(), own_random_state(batch.ids.device), watching(model, paths) as calls:
        logits = model(batch.ids, source=batch.source).cpu()
    return logits, {path: call.output for path, call in calls.items()}


def _run(
    model: Transformer,
    changed: Departures,
    is_stock: bool,
    workload: Workload,
    batch: Batch,
    experiment: Experiment,
) -> tuple[Outline, dict[str, Captured]]:
    """One forward pass, with the textbook attention wherever the user has not touched the core."""
    if changed:
        changed = departures_at_depth(model)
    switch_cores(model, "explicit", changed)
    if not is_stock:
        use_training_equals(model, changed)  # it then saves what it would in a training step
    with experiment.running(is_traced=True), recording(model, is_stock) as calls:
        model(batch.ids, source=batch.source)
    outline = Outline(model, changed, workload, calls)
    ids = {"encoder": batch.source, model.config.main_stack: batch.ids}
    captured = capture(outline, {stack: x.cpu() for stack, x in ids.items() if x is not None})
    return outline, experiment.add_steps(outline, captured)


def _require_finite(captured: Mapping[str, Captured], is_stock: bool) -> None:
    """−∞ is how a mask hides a key, and how a user's code may ban a token."""
    for name, each in captured.items():
        may_hide = each.step.operation in ("mask", "replace") or not is_stock
        if not (each.value < torch.inf if may_hide else each.value.isfinite()).all():
            cause = "" if is_stock else " Or your change overflows, or divides by zero."
            raise UserError(
                f"The model's values stop being finite numbers at {name}. Its weights are "
                f"damaged, or its training diverged: use an earlier checkpoint.{cause}"
            )


def _require_room(config: ModelConfig, workload: Workload, nodes: list[Node]) -> None:
    """Few parameters can still make many values, as a great number of heads does."""
    sizes = sizes_of(config, workload)
    counts = [sizes["·".join(node.axes)] for node in nodes]
    # The trace in fp32, and the check's scratch for its largest step.
    needed, free = 4 * sum(counts) + 80 * max(counts), free_bytes(torch.device("cpu"))
    if needed > free:
        raise UserError(
            f"A trace of this text needs about {needed / 1e9:,.1f} GB, and {free / 1e9:.1f} GB is "
            "free. Give a shorter --text."
        )


def _likeliest_columns(probabilities: Tensor) -> list[int]:
    """The tokens that reach the highest probability at any position."""
    peaks = probabilities.amax(dim=0)
    return peaks.topk(min(MAX_COLUMNS, len(peaks))).indices.tolist()


def _drawn_weights(
    steps: list[Step], weights: Mapping[str, Tensor], columns: list[int]
) -> dict[str, Array]:
    drawn = {}
    for step in steps:
        for name in step.weights.values() if step.operation in ("linear", "norm") else ():
            rows = weights[name][columns if step.name == "head" else slice(MAX_DRAWN)]
            drawn[name] = rows[..., :MAX_DRAWN].cpu().numpy().copy()
    return drawn
