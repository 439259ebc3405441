"""`cost`: parameters, FLOPs and memory from formulas, and on request, from a real run."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from glassformer.config.fields import convert
from glassformer.config.model import ModelConfig
from glassformer.config.workload import Workload
from glassformer.costing.hardware import find_gpu
from glassformer.costing.job import Stack
from glassformer.costing.report import Comparison, Report
from glassformer.costing.subject import Subject
from glassformer.errors import UserError
from glassformer.families.registry import find_family
from glassformer.language import Language, as_language
from glassformer.render.cost.wording import Wording
from glassformer.store.locate import locate

USUAL_SEQ = 1024
_MULTIPLES = {"k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}


@dataclass(frozen=True, repr=False)
class Cost(Report):
    """A report that displays itself."""

    lang: Language = "en"
    working: bool = False

    def to_dict(self) -> dict[str, Any]:
        from glassformer.render.cost.document import caveats

        return super().to_dict() | {"notes": caveats(self, Wording(self.lang))}

    def html(self) -> str:
        from glassformer.render.cost.page import page

        return page(self, self.lang)

    def save_html(self, path: str | Path) -> Path:
        """Write the page. The only file that it replaces is an earlier report."""
        from glassformer.api.pages import write_page
        from glassformer.render.cost.page import SIGNATURE

        return write_page(path, self.html(), SIGNATURE)

    def _repr_html_(self) -> str:
        from glassformer.render.cost.page import fragment

        return fragment(self, self.lang)

    def __repr__(self) -> str:
        from glassformer.render.cost.terminal import as_text

        return as_text(self, self.lang, self.working).plain


@dataclass(frozen=True)
class Count:
    """All that can be said of a family without formulas: what transformers' model holds."""

    name: str
    family: str
    parameters: int

    def to_dict(self) -> dict[str, Any]:
        counted = {"parameters": self.parameters}
        return {"model": self.name, "family": self.family, **counted, "measured": counted}


def cost(
    model: str | Path | ModelConfig,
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
    stack: str | None = None,
    device: str | None = None,
    gpu: str | None = None,
    gpus: int = 1,
    sharding: str = "ddp",
    tokens: float | str | None = None,
    utilization: float = 0.4,
    verify: bool = False,
    changes: Mapping[str, Any] | None = None,
    lang: str = "en",
    working: bool = False,
) -> Cost:
    """What a model costs to train and to run. Without `verify`, torch is never imported.

    `batch` is for each device. `seq` is by default the model's context, up to 1,024. `stack` is by
    default "glassformer", or "transformers" for a family that our blocks cannot run. `gpu` is a
    name or a size, and `tokens` a number or text such as "300B".
    """
    language = as_language(lang)
    if not 0.001 <= utilization <= 1:
        raise UserError(f"utilization is a share of the peak, as in 0.4, not {utilization}.")
    _refuse_options_among(changes or {})
    subject = given = _read(model).with_changes(changes or {})
    chosen = convert("stack", stack, Stack | None) or _usual_stack(subject)
    subject = subject.for_transformers() if chosen == "transformers" else subject.for_glassformer()
    context = subject.config.context
    workload = Workload(
        batch,
        min(context, USUAL_SEQ) if seq is None else seq,
        source_seq if subject.config.has_encoder else None,
        accumulation,
        precision,  # type: ignore[arg-type]
        optimizer,  # type: ignore[arg-type]
        attention,  # type: ignore[arg-type]
        recompute,
        lora,
        (device or ("cuda" if gpu else "cpu")).partition(":")[0],  # type: ignore[arg-type]
    )
    longest = max(workload.seq, workload.source_seq or 0)
    subject = subject.stretched(longest) if longest > context else subject
    card = find_gpu(gpu) if gpu else None
    setup = {"gpus": gpus, "sharding": sharding, "adam_kernel": adam_kernel}
    job = subject.job(workload, chosen, has_bf16=not card or card.has_bf16, **setup)
    caveats = {"other_stack": stack is None and chosen == "transformers", "long": longest > context}
    plan = (card, _count_of(tokens), utilization)
    comparisons: tuple[Comparison, ...] = ()
    if verify:
        from glassformer.api.verification import compare

        comparisons = compare(subject, job, device)
    name = "ModelConfig" if isinstance(model, ModelConfig) else str(model)
    notes = (*(key for key, holds in caveats.items() if holds), *job.caveats)
    return Cost(name, job, *plan, notes, comparisons, given, language, working)


def count_without_formula(
    model: str | Path, changes: Mapping[str, Any] | None = None
) -> Count | None:
    """None if the family has formulas. Otherwise transformers builds it, without weights."""
    values = locate(model).values
    if "model_type" not in values or _refusal(values) is None:
        return None
    if changes:
        family = values["model_type"]
        raise UserError(f"--set cannot change a {family!s:.80} model. Edit a copy of its config.")
    from glassformer.verify.measure import count_their_parameters

    return Count(str(model), str(values["model_type"]), count_their_parameters(values))


def _refuse_options_among(changes: Mapping[str, Any]) -> None:
    """`train` takes these through --set, so people try that here too."""
    for key in changes:
        if key in ("batch", "seq", "accumulation", "precision", "optimizer", "attention"):
            raise UserError(f"--set changes the model. For the step's {key}, use --{key}.")


def _read(model: str | Path | ModelConfig) -> Subject:
    if isinstance(model, ModelConfig):
        return Subject.of(model)
    location = locate(model)
    if not location.is_hugging_face:
        return Subject.of(location.config())
    if "model_type" in location.values and (refusal := _refusal(location.values)):
        raise UserError(f"{refusal} With transformers installed, --verify counts its parameters.")
    return Subject.of(location.values)


def _refusal(values: Mapping[str, Any]) -> UserError | None:
    try:
        find_family(values["model_type"])
    except UserError as error:
        return error
    return None


def _usual_stack(subject: Subject) -> Stack:
    return "glassformer" if subject.runnable else "transformers"


def _count_of(tokens: float | str | None) -> int | None:
    if tokens is None:
        return None
    text = str(tokens).strip().lower().replace(",", "")
    multiple = _MULTIPLES.get(text[-1:], 1)
    with suppress(ValueError):
        count = float(text[:-1] if multiple > 1 else text) * multiple
        if 1 <= count <= 1e24:
            return round(count)
    raise UserError(f"tokens must be a count such as 100M, 300B or 1.5e12, not {tokens!r:.40}.")
