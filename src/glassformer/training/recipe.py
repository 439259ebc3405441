"""Every choice behind a run. The same data and the same recipe give the same model."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Annotated, Any

from glassformer.config.fields import Range, Share, Size, convert, normalize
from glassformer.config.model import ModelConfig
from glassformer.config.optimizer import OptimizerConfig
from glassformer.config.workload import Parallelism, Workload
from glassformer.errors import UserError, unknown_name
from glassformer.phrases import Phrase
from glassformer.training.schedule import Schedule


@dataclass(frozen=True)
class Feed:
    """How the data becomes batches."""

    batch: Size  # sequences in a step, over all processes; for examples, on average
    seq: Size  # the longest sequence
    seed: Annotated[int, Range(0, 2**32 - 1)] = 0
    data_share: Share = 1.0  # of a corpus that is too large to get through, the part that is used
    input_noise: Share = 0.0  # the share of a decoder's input that is swapped for other tokens
    token_splitting: Share = 0.0  # the share of tokens that are split back into their two halves
    validate_every: Annotated[int, Range(1)] = 100  # steps
    validation_tokens: Annotated[int, Range(1)] = 2**16  # the most that one validation scores

    def __post_init__(self) -> None:
        normalize(self)


@dataclass(frozen=True)
class Change:
    """How to know a user's own model again. A recipe holds no code, so it cannot make one."""

    edit: str | None  # as it was given
    departures: str  # in words
    digest: str | None  # of the edit's code
    structure: str
    logits: tuple[float, ...]

    def __post_init__(self) -> None:
        normalize(self)


@dataclass(frozen=True)
class Recipe:
    kind: str  # of data, which names the task
    model: ModelConfig
    feed: Feed
    workload: Workload  # of one forward pass, which may be a part of a step
    tuning: OptimizerConfig
    schedule: Schedule
    parallelism: Parallelism = "ddp"  # if there are several processes
    compile: bool = False
    base: str | None = None  # the model that is fine-tuned
    change: Change | None = None
    dpo_beta: Annotated[float, Range(1e-4, 100)] = 0.1  # higher keeps it nearer to its start

    def __post_init__(self) -> None:
        normalize(self)
        if self.parallelism == "fsdp" and self.workload.precision == "bf16":
            raise UserError("FSDP shards fp32 weights. Use --set precision=bf16-mixed or fp32.")
        is_quantized = self.workload.quantize or self.workload.optimizer == "adamw-8bit"
        if self.parallelism == "fsdp" and is_quantized:
            raise UserError(
                "FSDP cannot shard NF4 weights or 8-bit moments. Use --set parallelism=ddp."
            )

    def require_kind(self, kind: str) -> None:
        if self.kind != kind:
            raise UserError(f"The recipe is for {self.kind}, and the data is {kind}.")

    def settings(self) -> dict[str, Any]:
        """By the names that --set takes, and the run's length."""
        found: dict[str, Any] = {}
        for part in self.model, self.feed, self.workload, self.tuning, self.schedule, self:
            found |= {k: x for k, x in asdict(part).items() if k in _OWNERS[type(part)]}
        return _flattened(found) | {"steps": self.schedule.steps, "ends": self.schedule.ends}

    def changed(self, overrides: "Overrides", steps: int | None = None) -> "Recipe":
        """Exactly these settings change, but a `seq` that filled the context still fills it."""
        config = self.model.replace(**overrides.of(ModelConfig))
        feed = overrides.applied_to(self.feed)
        if "seq" not in overrides:
            fills = feed.seq == self.model.context
            feed = replace(feed, seq=config.context if fills else min(feed.seq, config.context))
        if feed.seq > config.context:
            raise UserError(
                "seq is {seq}, and the context only {context}. Set context too.",
                seq=feed.seq,
                context=config.context,
            )
        workload = overrides.applied_to(self.workload)
        rows = self.workload.batch * self.workload.accumulation * feed.batch / self.feed.batch
        schedule = replace(self.schedule, ends=((0, steps),)) if steps else self.schedule
        return replace(
            self,
            model=config,
            feed=feed,
            workload=replace(workload, batch=math.ceil(rows / workload.accumulation), seq=feed.seq),
            tuning=overrides.applied_to(self.tuning),
            schedule=overrides.applied_to(schedule),
            **overrides.of(Recipe),
        )


def spell(value: Any) -> str:
    """As --set takes it."""
    if value is None or isinstance(value, str):
        return value or "none"
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def spell_settings(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={spell(value)}" for key, value in settings.items())


def _flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A record's fields go by names such as "experts.count"."""
    flat: dict[str, Any] = {}
    for key, x in values.items():
        flat |= _flattened(x, f"{prefix}{key}.") if isinstance(x, dict) else {prefix + key: x}
    return flat


def _names(kind: Any, *hidden: str) -> set[str]:
    return {field.name for field in fields(kind)} - set(hidden)


_OWNERS = {
    ModelConfig: _names(ModelConfig),
    Feed: _names(Feed),
    Workload: _names(Workload, "batch", "seq", "source_seq", "device"),
    OptimizerConfig: _names(OptimizerConfig),
    Schedule: _names(Schedule, "ends"),
    Recipe: {"parallelism", "compile", "dpo_beta"},
}

# Settings of TRL and PEFT. The nearest spelling among ours often means something else.
_KNOWN_ELSEWHERE = {
    "learning_rate": Phrase("Use --set rate=."),
    "lr": Phrase("Use --set rate=."),
    "beta": Phrase("DPO's is dpo_beta, and Adam's are beta1 and beta2."),
    "r": Phrase("Use --lora."),
    "target_modules": Phrase("Use --lora-targets."),
    "lora_dropout": Phrase("Adapters have no dropout here. Leave it out."),
    "num_train_epochs": Phrase("Use --epochs."),
    "max_steps": Phrase("Use --steps."),
    "max_length": Phrase("Use --seq."),
    "max_grad_norm": Phrase("Use --set clip=."),
    "warmup_ratio": Phrase("Use --set warmup=, which counts steps."),
    "gradient_checkpointing": Phrase("Use --recompute."),
    "gradient_accumulation_steps": Phrase(
        "Give the whole step as --batch, which is split to fit memory."
    ),
}


class Overrides:
    """The user's own choices, each of which overrides an automatic one."""

    def __init__(self, changes: Mapping[str, Any]) -> None:
        self._changes = {key.lower().replace("-", "_"): value for key, value in changes.items()}
        known = sorted(set().union(*_OWNERS.values()))
        for key in self._changes:
            if key in _KNOWN_ELSEWHERE:
                raise UserError(
                    "There is no setting {key!r}. {remedy}", key=key, remedy=_KNOWN_ELSEWHERE[key]
                )
            if key not in known and key.partition(".")[0] not in _OWNERS[ModelConfig]:
                raise unknown_name(Phrase("setting"), key, known)

    def __contains__(self, key: str) -> bool:
        return key in self._changes

    @property
    def parallelism(self) -> Parallelism | None:
        return convert("parallelism", self._changes.get("parallelism"), Parallelism | None)

    @property
    def seq(self) -> int | None:
        return convert("seq", self._changes.get("seq"), Size | None)

    def value_of(self, key: str) -> Any:
        return self._changes.get(key)

    def of(self, kind: type) -> dict[str, Any]:
        changes = self._changes.items()
        return {key: value for key, value in changes if key.partition(".")[0] in _OWNERS[kind]}

    def applied_to(self, settings: Any) -> Any:
        return replace(settings, **self.of(type(settings)))
