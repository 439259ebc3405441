"""Everything that decides what a training step costs."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from glassformer.config.fields import Size, convert
from glassformer.config.model import ModelConfig
from glassformer.config.workload import Workload
from glassformer.costing.walk.idioms import IDIOMS, Idiom
from glassformer.errors import UserError

SoftwareStack = Literal["glassformer", "transformers"]
Sharding = Literal["ddp", "zero1", "zero2", "zero3"]
AdamKernel = Literal["for-loop", "foreach", "fused"]


@dataclass(frozen=True)
class Job:
    config: ModelConfig
    workload: Workload
    stack: SoftwareStack = "glassformer"
    gpus: Size = 1
    sharding: Sharding = "ddp"
    adam_kernel: AdamKernel | None = None  # unset, the stack's default for the device
    has_bf16: bool = True  # in hardware, which no GPU before Ampere has

    # These come from a Hugging Face config.
    family: str | None = None  # its model_type
    activation_name: str | None = None  # transformers writes some functions in several ways
    unused_embedding: bool = False  # its model holds a table that nothing is tied to or reads
    left_out: tuple[str, ...] = ()  # parts of the published model that are not counted
    ignored: tuple[str, ...] = ()  # keys that transformers does not read for this family
    has_own_code: bool = False  # which may read them
    is_trainable: bool = True  # `train` takes this model

    def __post_init__(self) -> None:
        if str(self.sharding).lower() == "fsdp":  # as PyTorch and `train` call it
            object.__setattr__(self, "sharding", "zero3")
        for name, kind in _CHOICES:
            object.__setattr__(self, name, convert(name, getattr(self, name), kind))
        if self.zero_stage and self.is_quantized:
            raise UserError(
                "There is no formula for NF4 weights or 8-bit moments when they are sharded, and "
                "`train` does not shard them. Use --sharding ddp."
            )
        if self.is_deepspeed and self.workload.is_mixed:
            # Its mixed precision is 16-bit weights with an fp32 master copy, and no autocast.
            object.__setattr__(self, "workload", replace(self.workload, precision="bf16"))
        if self.stack == "glassformer" and self.adam_kernel not in (None, "fused"):
            raise UserError(
                "glassformer's AdamW is always fused. For another kind, add --stack transformers."
            )
        if self.stack == "transformers" and self.workload.optimizer == "muon":
            raise UserError("There is no formula for Muon under transformers. Use adamw or sgd.")

    @property
    def idiom(self) -> Idiom:
        return IDIOMS.get(self.family if self.stack == "transformers" else None, Idiom())

    @property
    def adam(self) -> AdamKernel:
        if self.stack == "glassformer":
            return "fused"
        return self.adam_kernel or ("foreach" if self.workload.device == "cuda" else "for-loop")

    @property
    def zero_stage(self) -> int:
        """1 shards the optimizer's state, 2 the gradients too, and 3 the weights as well."""
        return 0 if self.gpus == 1 or self.sharding == "ddp" else int(self.sharding[-1])

    @property
    def is_quantized(self) -> bool:
        return bool(self.workload.quantize) or self.workload.optimizer == "adamw-8bit"

    @property
    def is_fsdp(self) -> bool:
        return self.stack == "glassformer" and self.zero_stage == 3

    @property
    def is_deepspeed(self) -> bool:
        return self.stack == "transformers" and self.zero_stage > 0

    @property
    def is_hypothetical(self) -> bool:
        """Our trainer has no ZeRO 1 or 2, and shards only fp32 weights."""
        is_narrow = self.workload.precision == "bf16"
        lacking = self.zero_stage in (1, 2) or (self.zero_stage == 3 and is_narrow)
        return self.stack == "glassformer" and lacking

    @property
    def obstacle(self) -> Literal["model", "stack", "sharding"] | None:
        """Why `glassformer train` cannot run it, if it cannot."""
        if not self.is_trainable:
            return "model"
        if self.stack == "transformers":
            return "stack"
        return "sharding" if self.is_hypothetical else None

    @property
    def is_explicit(self) -> bool:
        return self.idiom.explicit_only or self.workload.attention == "explicit"

    @property
    def caveats(self) -> tuple[str, ...]:
        """Keys for what the figures leave out, and for what no real run has confirmed."""
        has_measured_states = self.stack == "glassformer" and not self.is_hypothetical
        holds = {
            "own_code" if self.has_own_code else "ignored": bool(self.ignored),
            "explicit_only": self.is_explicit and self.workload.attention == "fused",
            "hypothetical": self.is_hypothetical,
            "deepspeed": self.is_deepspeed,
            "sharded_peak" if has_measured_states else "sharded": self.gpus > 1,
            "mps": self.workload.device == "mps",
            "cuda_unconfirmed" if self._is_unconfirmed else "cuda": True,  # the plan assumes it
        }
        return (*self.left_out, *(key for key in holds if holds[key]))

    @property
    def _is_unconfirmed(self) -> bool:
        """No GPU has run a step of this kind."""
        config, workload = self.config, self.workload
        is_new = self.is_quantized or workload.precision == "fp16-mixed"
        if is_new or config.experts or config.relative_bias:
            return True
        if self.stack == "transformers":
            return bool(self.idiom.explicit_only or workload.lora_rank)
        has_recipes = config.norm == "rmsnorm" or config.is_gated or workload.lora_rank
        is_later = config.latent or config.linear_attention or config.needs_explicit_attention
        return bool(is_later or (config.is_lean and has_recipes))

    def but(self, **changes: Any) -> "Job":
        """The same job with some of its workload changed."""
        return replace(self, workload=replace(self.workload, **changes))


_CHOICES = (
    ("stack", SoftwareStack),
    ("sharding", Sharding),
    ("gpus", Size),
    ("adam_kernel", AdamKernel | None),
)
