"""What is being costed: a config, and where there is one, the config.json that it came from."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from glassformer.config.model import ModelConfig
from glassformer.config.workload import Workload
from glassformer.costing.job import Job, SoftwareStack
from glassformer.costing.walk.idioms import IDIOMS
from glassformer.errors import UserError
from glassformer.families.describe import changed, in_their_words, left_out, read_for_cost
from glassformer.families.family import Reading


class Architecture(NamedTuple):
    config: ModelConfig
    values: Mapping[str, Any] | None = None
    reading: Reading | None = None  # of those values

    @classmethod
    def of(cls, config: ModelConfig | Mapping[str, Any]) -> "Architecture":
        if isinstance(config, ModelConfig):
            return cls(config)
        reading = read_for_cost(config)
        return cls(reading.config, config, reading)

    @property
    def family(self) -> str | None:
        return self.reading.family.model_type if self.reading else None

    @property
    def runnable(self) -> bool:
        """Our own trainer has the same shapes."""
        return not (self.reading and self.reading.unused_embedding)

    @property
    def is_walked(self) -> bool:
        """The formulas follow transformers' code for it. Otherwise that code must be traced."""
        return self.family in IDIOMS

    @property
    def is_trainable(self) -> bool:
        """Our own trainer has the same shapes, and also all that changes no cost."""
        if self.values and self.reading:
            is_quantized = "quantization" in left_out(self.values)
            return self.runnable and not (self.reading.obstacles or is_quantized)
        return True

    def job(self, workload: Workload, stack: SoftwareStack, **setup: Any) -> Job:
        """`setup` is the rest of a `Job`: gpus, sharding, adam_kernel and has_bf16."""
        config = self.config
        if stack == "glassformer":  # `verify` builds this model, which costs the same
            config = config.without_unbuilt()
        if self.values and self.reading:
            setup |= {
                "family": self.family,
                "activation_name": self.reading.activation_name,
                "unused_embedding": self.reading.unused_embedding,
                "left_out": left_out(self.values, workload),
                "ignored": self.reading.ignored,
                "has_own_code": bool(self.values.get("auto_map")),
            }
        return Job(config, workload, stack, is_trainable=self.is_trainable, **setup)

    def on_other_stack(self, job: Job) -> Job | None:
        """The nearest job under the stack that `job` is not for, if that has this model."""
        is_theirs, workload = job.stack == "transformers", job.workload
        try:
            architecture = self.for_glassformer() if is_theirs else self.for_transformers()
            if job.config.context > architecture.config.context:
                architecture = architecture.stretched(job.config.context)
        except UserError:
            return None
        if not (is_theirs or architecture.is_walked):
            return None
        if workload.optimizer == "muon":
            workload = replace(workload, optimizer="adamw")
        return architecture.job(
            workload,
            "glassformer" if is_theirs else "transformers",
            gpus=job.gpus,
            sharding=job.sharding,
            adam_kernel=job.adam_kernel and "fused",
            has_bf16=job.has_bf16,
        )

    def with_changes(self, changes: Mapping[str, Any]) -> "Architecture":
        """A change that its family has no key for leaves a config of our own."""
        if not changes:
            return self
        if self.values is None:
            return Architecture.of(self.config.replace(**changes))
        values, rest = changed(self.values, changes)
        architecture = Architecture.of(values)
        if rest and not architecture.runnable:
            raise UserError(
                f"A {architecture.family} config has no setting {next(iter(rest))!r:.80}. "
                "Use a key of its config.json, or a size such as n_layers or d_model."
            )
        return Architecture.of(architecture.config.replace(**rest)) if rest else architecture

    def for_glassformer(self) -> "Architecture":
        if self.runnable:
            return self
        raise UserError(
            f"glassformer cannot train this {self.family} model. Use --stack transformers."
        )

    def for_transformers(self) -> "Architecture":
        return self if self.values else Architecture.of(in_their_words(self.config))

    def stretched(self, length: int) -> "Architecture":
        """With a context of at least `length`, which no weight depends on."""
        config = self.config
        if config.positions == "learned" or (self.values and config.positions != "rotary"):
            raise too_few_positions(length, config.context)
        return self._replace(config=config.replace(context=length))


def too_few_positions(length: int, context: int) -> UserError:
    return UserError(
        f"--seq is {length:,}, but this model has positions for {context:,} tokens. "
        f"Shorten it, or cost a longer model with --set context={length}."
    )
