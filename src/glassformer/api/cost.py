"""`cost`: parameters, FLOPs and memory, from formulas or a trace, and checked on request."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from inspect import unwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from glassformer.api.cost_results import Cost, ServingCost, TracedCost
from glassformer.api.costed_model import CostedModel
from glassformer.api.serving_cost import (
    deployment_of,
    efficiency_of,
    refuse_idle_options,
    served_model_of,
)
from glassformer.config.fields import convert
from glassformer.config.model import ModelConfig
from glassformer.config.workload import Workload
from glassformer.costing.architecture import Architecture
from glassformer.costing.hardware import GPU, HERE, UTILIZATION, find_gpu
from glassformer.costing.job import Job, SoftwareStack
from glassformer.costing.plan import on_gpu
from glassformer.costing.report import BaseReport
from glassformer.costing.serving.report import ENGINE_UTILIZATION
from glassformer.errors import UserError
from glassformer.families.describe import is_in_nf4
from glassformer.language import as_language, in_language

if TYPE_CHECKING:
    from glassformer.api.costed_model import Described
    from glassformer.api.tracing.family import TracedFamily
    from glassformer.api.tracing.job import Subject
    from glassformer.edits.apply import Edit
    from glassformer.model.transformer import Transformer
    from glassformer.store.bundle import Bundle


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
    utilization: float | None = None,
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
    refuse_idle_options(serve, locals(), unwrap(cost).__kwdefaults__)
    shown: dict[str, Any] = {"lang": as_language(lang), "working": working}
    if utilization is not None and not 0.001 <= utilization <= 1:
        raise UserError(
            "utilization is a share of the peak, as in 0.4, not {utilization}.",
            utilization=utilization,
        )
    _refuse_options_among(changes or {})
    costed = CostedModel.of(model, changes or {}, edit)
    chosen = convert("stack", stack, SoftwareStack | None)
    card = _card(gpu, device)
    if card and card.device == "mps" and gpus != 1:
        raise UserError("A Mac has one GPU. Leave out --gpus, or name a Mac with more memory.")
    if serve and device and not (card and card.device == device.partition(":")[0]):
        raise UserError("--serve takes its device from --gpu. For this machine, add --gpu here.")
    given = costed.described(chosen)
    if serve:
        served = served_model_of(costed, given)
        way = deployment_of(served, card, users, seq, source_seq, quantize, cache_bits, gpus)
        usual = ENGINE_UTILIZATION if card and card.device == "cpu" else UTILIZATION
        shares = efficiency_of(card, efficiency), utilization or usual
        return ServingCost(costed.name, costed.arguments, way, card, *shares, **shown)

    chosen = chosen or costed.usual_stack(given, adam_kernel)
    built = costed.under(chosen, given)
    if lora and quantize is None and sharding == "ddp" and is_in_nf4(given.values or {}):
        quantize = "nf4"
    context = built.config.context
    step: dict[str, Any] = {
        "batch": batch,
        "seq": min(context, USUAL_SEQ) if seq is None else seq,
        "source_seq": source_seq if built.config.has_encoder else None,
        "accumulation": accumulation,
        "precision": precision,
        "optimizer": optimizer,
        "attention": attention,
        "recompute": recompute,
        "device": (device or (card.device if card else "cpu")).partition(":")[0],
        "lora_rank": lora,
        "lora_alpha": lora_alpha,
        "lora_targets": lora_targets,
        "quantize": quantize,
    }
    workload = Workload(**step)
    longest = max(workload.seq, workload.source_seq or 0)
    built = built.stretched(longest) if longest > context else built
    setup = {"gpus": gpus, "sharding": sharding, "adam_kernel": adam_kernel}
    job = built.job(workload, chosen, has_bf16=not card or card.has_bf16, **setup)
    is_forced = stack is None and chosen == "transformers" and not job.is_trainable
    caveats = {"other_stack": is_forced, "long": longest > context}
    notes = tuple(key for key, holds in caveats.items() if holds)
    share = utilization or UTILIZATION
    asked = BaseReport(
        costed.name, job, card, _count_of(tokens), share, notes, arguments=costed.arguments
    )
    verify_on = (device or workload.device) if verify else None
    return _training_cost(costed, given, built, asked, verify_on, **shown)


def _training_cost(
    costed: CostedModel,
    given: "Described",
    built: "Described",
    asked: BaseReport,
    verify_on: str | None,
    **shown: Any,
) -> Cost | TracedCost:
    """`built` is the `given` model as the job's stack builds it."""
    job = asked.job
    if costed.held or costed.is_edited or _blocks_are_changed(job, bool(verify_on)):
        from glassformer.api.tracing.edit import TracedEdit

        if changed := costed.changed(job.config):
            return _traced_cost(TracedEdit(changed), asked, verify_on, **shown)
        if changed.config != (costed.held or job).config:  # the edit gave it another config
            given = built = Architecture.of(changed.config)
            job = replace(job, config=changed.config)
    if not (isinstance(built, Architecture) and isinstance(given, Architecture)):
        return _traced_cost(cast("TracedFamily", built), asked, verify_on, **shown)
    found: dict[str, Any] = {"job": job, "caveats": asked.caveats + job.caveats}
    if verify_on:
        from glassformer.api.verification import compare

        found["comparisons"] = compare(built, job, verify_on)
    return Cost(**vars(asked) | found, architecture=given, **shown)


def _traced_cost(
    subject: "Subject", asked: BaseReport, verify_on: str | None, **shown: Any
) -> TracedCost:
    from glassformer.api.tracing.job import trace_job

    gpu_job = on_gpu(asked.job, asked.gpu) if asked.gpu or asked.tokens else None
    found = trace_job(subject, asked.job, gpu_job, verify_on)
    found["caveats"] = asked.caveats + _traced_caveats(asked.job, gpu_job)
    return TracedCost(**vars(asked) | found, **shown)


def _card(gpu: str | None, device: str | None) -> GPU | None:
    if gpu and gpu.strip().lower() == HERE:
        from glassformer.api.this_machine import measure_here

        return measure_here(device)
    return find_gpu(gpu) if gpu else None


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
