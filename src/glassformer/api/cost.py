"""`cost`: parameters, FLOPs and memory, from formulas or a trace, and checked on request."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from inspect import unwrap
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from glassformer.api.cost_results import Cost, ServingCost, TracedCost
from glassformer.api.serving_cost import (
    deployment_of,
    efficiency_of,
    refuse_the_others_options,
    with_type,
)
from glassformer.config.fields import convert
from glassformer.config.model import ModelConfig
from glassformer.config.workload import Workload
from glassformer.costing.architecture import Architecture
from glassformer.costing.commands import ModelArguments
from glassformer.costing.hardware import GPU, HERE, find_gpu
from glassformer.costing.job import Job, SoftwareStack
from glassformer.costing.plan import on_gpu
from glassformer.costing.report import Comparison
from glassformer.costing.serving.from_graph import served_model
from glassformer.errors import UserError
from glassformer.families.describe import is_in_nf4, is_known
from glassformer.language import as_language, in_language
from glassformer.store.locate import Location, locate

if TYPE_CHECKING:
    from glassformer.api.tracing.family import TracedFamily
    from glassformer.api.tracing.job import Subject
    from glassformer.edits.apply import Edit
    from glassformer.model.transformer import Transformer
    from glassformer.store.bundle import Bundle

    Described = Architecture | TracedFamily

Source = ModelConfig | Mapping[str, Any]  # our config, or a Hugging Face config.json

USUAL_SEQ = 1024
_MULTIPLES = {"k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}


@in_language
def cost(
    model: "str | Path | ModelConfig | Transformer | Bundle",
    *,
    batch: int = 1,
    seq: int | None = None,
    source_seq: int | None = None,
    accumulation: int = 1,
    precision: str = "fp32",
    optimizer: str = "adamw",
    adam_kernel: str | None = None,
    attention: str = "fused",
    recompute: bool = False,
    lora: int | None = None,
    lora_alpha: float | None = None,
    lora_targets: str | Sequence[str] | None = None,
    quantize: str | None = None,
    serve: bool = False,
    users: int = 1,
    cache_bits: int | None = None,
    efficiency: float | None = None,
    stack: str | None = None,
    device: str | None = None,
    gpu: str | None = None,
    gpus: int = 1,
    sharding: str = "ddp",
    tokens: float | str | None = None,
    utilization: float = 0.4,
    verify: bool = False,
    changes: Mapping[str, Any] | None = None,
    edit: "Edit | str | Path | None" = None,
    lang: str = "en",
    working: bool = False,
) -> Cost | TracedCost | ServingCost:
    """What a model costs to train, or with `serve`, to run for some `users` at once.

    A stock model gets the formulas, which import no torch. One that `edit` changes, or that was
    changed before, is traced, and is left as it was. So is transformers' own model, for a family
    that has no formulas.

    `batch` is for each device. `seq` is by default the model's context, up to 1,024. `stack` is by
    default "glassformer", or "transformers" for a model that our trainer cannot open. `gpu` is a
    name or a size, and `tokens` a number or text such as "300B".
    """
    refuse_the_others_options(serve, locals(), unwrap(cost).__kwdefaults__)
    language = as_language(lang)
    if not 0.001 <= utilization <= 1:
        raise UserError(
            "utilization is a share of the peak, as in 0.4, not {utilization}.",
            utilization=utilization,
        )
    _refuse_options_among(changes or {})
    name, source, held, location = _read(model)
    if held and changes:
        raise UserError("changes= cannot alter a model that is built. Pass its config instead.")
    needs_edit = location is not None and bool(location.departures)
    chosen = convert("stack", stack, SoftwareStack | None)
    card = _card(gpu, device)
    if card and card.device == "mps" and gpus != 1:
        raise UserError("A Mac has one GPU. Leave out --gpus, or name a Mac with more memory.")
    if serve and device and not (card and card.device == device.partition(":")[0]):
        raise UserError("--serve takes its device from --gpu. For this machine, add --gpu here.")
    given = _described(
        source, changes or {}, needs_our_blocks=bool(edit) or chosen == "glassformer"
    )
    arguments = ModelArguments(
        name if location else "MODEL",
        changes or {},
        "FILE" if callable(edit) else str(edit or "") or None,
        bool(location and location.has_weights),
    )
    if serve:
        if not isinstance(given, Architecture):
            served = given.served_model()
        elif held or edit or needs_edit:
            served = served_model(_unchanged(held or given.config, edit, location, given))
        else:
            served = served_model(given)
        served = with_type(served, held, location)
        sizes: dict[str, Any] = {"users": users, "seq": seq, "source_seq": source_seq, "gpus": gpus}
        way = deployment_of(served, card, quantize=quantize, cache_bits=cache_bits, **sizes)
        shares = efficiency_of(card, efficiency), utilization
        return ServingCost(name, arguments, way, card, *shares, language, working)
    chosen = chosen or _usual_stack(given, bool(edit or needs_edit), adam_kernel)
    architecture = _under(chosen, given, is_edited=bool(edit or needs_edit))
    if lora and quantize is None and sharding == "ddp" and is_in_nf4(given.values or {}):
        quantize = "nf4"
    context = architecture.config.context
    workload = Workload(
        batch,
        min(context, USUAL_SEQ) if seq is None else seq,
        source_seq if architecture.config.has_encoder else None,
        accumulation,
        precision,  # type: ignore[arg-type]
        optimizer,  # type: ignore[arg-type]
        attention,  # type: ignore[arg-type]
        recompute,
        lora,
        (device or (card.device if card else "cpu")).partition(":")[0],  # type: ignore[arg-type]
        lora_alpha,
        lora_targets,  # type: ignore[arg-type]
        quantize,  # type: ignore[arg-type]
    )
    longest = max(workload.seq, workload.source_seq or 0)
    architecture = architecture.stretched(longest) if longest > context else architecture
    setup = {"gpus": gpus, "sharding": sharding, "adam_kernel": adam_kernel}
    job = architecture.job(workload, chosen, has_bf16=not card or card.has_bf16, **setup)
    is_forced = stack is None and chosen == "transformers" and not job.is_trainable
    caveats = {"other_stack": is_forced, "long": longest > context}
    notes = tuple(key for key, holds in caveats.items() if holds)
    asked = (card, _count_of(tokens), utilization)

    def traced(subject: "Subject") -> TracedCost:
        from glassformer.api.tracing.job import trace_job

        gpu_job = on_gpu(job, card) if card or tokens else None
        found = trace_job(subject, job, gpu_job, (device or workload.device) if verify else None)
        found |= {"arguments": arguments, "lang": language, "working": working}
        return TracedCost(name, job, *asked, notes + _traced_caveats(job, gpu_job), **found)

    if held or edit or needs_edit or _blocks_are_changed(job, verify):
        from glassformer.api.changed_model import find_changes
        from glassformer.api.tracing.edit import TracedEdit

        if changed := find_changes(held or job.config, edit, location, has_shapes=not changes):
            return traced(TracedEdit(changed))
        if changed.config != (held or job).config:  # the edit's own
            given = architecture = Architecture.of(changed.config)
            job = replace(job, config=changed.config)
    if not (isinstance(architecture, Architecture) and isinstance(given, Architecture)):
        return traced(cast("TracedFamily", architecture))
    comparisons: tuple[Comparison, ...] = ()
    if verify:
        from glassformer.api.verification import compare

        comparisons = compare(architecture, job, device)
    notes += job.caveats
    return Cost(
        name, job, *asked, notes, comparisons, given, language, working, arguments=arguments
    )


def _card(gpu: str | None, device: str | None) -> GPU | None:
    if gpu and gpu.strip().lower() == HERE:
        from glassformer.api.this_machine import measure_here

        return measure_here(device)
    return find_gpu(gpu) if gpu else None


def _unchanged(
    start: "ModelConfig | Transformer",
    edit: "Edit | str | Path | None",
    location: Location | None,
    architecture: Architecture,
) -> Architecture:
    """The serving formulas describe the stock blocks, so any other model is refused."""
    from glassformer.api.changed_model import find_changes

    config = start if isinstance(start, ModelConfig) else start.config
    changed = find_changes(start, edit, location, has_shapes=True)
    if changed.departures:
        raise UserError(
            f"--serve has no figures for a changed model: {changed}. "
            "Without --serve, its weights and its cache are traced."
        )
    return architecture if changed.config == config else Architecture.of(changed.config)


def _blocks_are_changed(job: Job, verify: bool) -> bool:
    """Only with torch loaded can a class have been patched, or the source be put to a test."""
    if job.stack != "glassformer" or not (verify or "torch" in sys.modules):
        return False
    from glassformer.api.changed_model import blocks_are_changed

    return blocks_are_changed(job.config, at_every_depth=verify)


def _traced_caveats(job: Job, gpu_job: Job | None) -> tuple[str, ...]:
    holds = {
        "traced": job.stack == "glassformer",
        "traced_family": job.stack == "transformers",
        "traced_cuda": gpu_job is not None or job.workload.device == "cuda",
        "traced_ddp" if job.stack == "glassformer" else "sharded": job.gpus > 1,
    }
    kept = [key for key in job.caveats if not key.startswith(("cuda", "sharded"))]
    return (*(key for key in holds if holds[key]), *kept)


def _refuse_options_among(changes: Mapping[str, Any]) -> None:
    """`train` takes these through --set, so people try that here too."""
    for key in changes:
        if key in ("batch", "seq", "accumulation", "precision", "optimizer", "attention"):
            raise UserError("--set changes the model. For the step's {key}, use --{key}.", key=key)


def _read(model: Any) -> tuple[str, Source, "Transformer | None", Location | None]:
    """Its name and its config, and the model itself or its files."""
    if isinstance(model, ModelConfig):
        return "ModelConfig", model, None, None
    if not isinstance(model, str | PathLike):
        from glassformer.api.changed_model import model_in

        held = model_in(model)
        return type(held).__name__, held.config, held, None
    location = locate(model)  # type: ignore[arg-type]
    source = location.values if location.is_hugging_face else location.config()
    return str(model), source, None, location


def _described(source: Source, changes: Mapping[str, Any], needs_our_blocks: bool) -> "Described":
    """By the formulas if they can read it, and otherwise by transformers."""
    try:
        architecture = Architecture.of(source)
    except UserError as refusal:
        if isinstance(source, ModelConfig) or "model_type" not in source:
            raise
        if needs_our_blocks:
            remedy = "Without --stack glassformer and --edit, transformers' model is traced."
            raise UserError(f"{refusal} {remedy}") from refusal
        return _traced_family(source, changes, refusal=refusal)
    return architecture.with_changes(changes)


def _under(stack: SoftwareStack, given: "Described", is_edited: bool) -> "Described":
    if not isinstance(given, Architecture):
        return given
    if stack == "glassformer":
        return given.for_glassformer()
    if is_edited:
        reason = "Leave out --stack" if given.runnable else "They cannot run this family"
        raise UserError(f"An edit changes glassformer's blocks, not transformers'. {reason}.")
    theirs = given.for_transformers()
    if theirs.is_walked:
        return theirs
    return _traced_family(theirs.values or {}, {}, is_trainable=theirs.is_trainable)


def _traced_family(
    values: Mapping[str, Any],
    changes: Mapping[str, Any],
    is_trainable: bool = False,
    refusal: UserError | None = None,
) -> "TracedFamily":
    """`refusal` is why the formulas would not read it."""
    family = f"{values['model_type']!r:.80}"
    refusal = refusal if is_known(values["model_type"]) else None
    if find_spec("transformers") is None:
        raise UserError(
            f"{refusal or f'There are no formulas for the step of a {family} model.'} "
            "With transformers, its own model is traced: pip install transformers"
        )
    from glassformer.api.tracing.family import TracedFamily

    try:
        return TracedFamily(values, changes, is_trainable, refusal)
    except UserError as error:
        raise (error if changes else refusal or error) from None


def _usual_stack(given: "Described", is_edited: bool, adam_kernel: str | None) -> SoftwareStack:
    """Ours, unless it cannot open the model, or an option of the other was given."""
    if not (isinstance(given, Architecture) and given.runnable):
        return "transformers"
    is_theirs = given.values and given.is_walked and (adam_kernel or not given.is_trainable)
    return "transformers" if is_theirs and not is_edited else "glassformer"


def _count_of(tokens: float | str | None) -> int | None:
    if tokens is None:
        return None
    text = str(tokens).strip().lower().replace(",", "")
    multiple = _MULTIPLES.get(text[-1:], 1)
    with suppress(ValueError):
        count = float(text[:-1] if multiple > 1 else text) * multiple
        if 1 <= count <= 1e24:
            return round(count)
    raise UserError(
        "tokens must be a count such as 100M, 300B or 1.5e12, not {tokens!r:.40}.", tokens=tokens
    )
