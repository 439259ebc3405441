"""How a training step runs. The trainer obeys it, and the cost formulas read it."""

import sys
from dataclasses import dataclass
from typing import Literal

from glassformer.config.adapters import our_targets
from glassformer.config.fields import Positive, Size, normalize
from glassformer.errors import UserError

AttentionKernel = Literal["fused", "explicit"]
DeviceType = Literal["cpu", "cuda", "mps"]
OptimizerName = Literal["adamw", "adamw-8bit", "muon", "sgd"]
# With "ddp" each process holds the whole model. With "fsdp" it holds a slice of every tensor.
Parallelism = Literal["ddp", "fsdp"]
# "bf16-mixed" is autocast over fp32 weights. "bf16" holds weights, activations and gradients in
# bf16, and leaves an fp32 copy of the weights to the optimizer. "fp16-mixed" is autocast too, with
# the loss scaled up so that small gradients survive, for GPUs that have no bf16.
Precision = Literal["fp32", "bf16-mixed", "bf16", "fp16-mixed"]
Quantization = Literal["nf4"]  # of the blocks' frozen matrices

MUON_ROUNDS = 3  # of the iteration that orthogonalizes an update


@dataclass(frozen=True)
class Workload:
    batch: Size = 1  # sequences in one forward pass, on one device
    seq: Size = 128  # tokens in each, on the decoder's side
    source_seq: Size | None = None  # on the encoder's side; unset, the same
    accumulation: Size = 1  # forward and backward passes for each optimizer step
    precision: Precision = "fp32"
    optimizer: OptimizerName = "adamw"
    attention: AttentionKernel = "fused"
    recompute: bool = False
    lora_rank: Size | None = None
    device: DeviceType = "cpu"
    lora_alpha: Positive | None = None  # an adapter is scaled by alpha / rank; unset, by 1
    lora_targets: tuple[str, ...] | None = None  # such as "q,v"; unset, every linear layer
    quantize: Quantization | None = None

    def __post_init__(self) -> None:
        if isinstance(self.lora_targets, str) and self.lora_targets.lower() != "none":
            object.__setattr__(self, "lora_targets", (self.lora_targets,))
        normalize(self)
        if self.lora_targets is not None:
            object.__setattr__(self, "lora_targets", our_targets(self.lora_targets))
        if self.lora_rank:
            return
        if self.quantize:
            raise UserError("Weights in NF4 are frozen, so --quantize needs --lora, as --lora 16.")
        if self.lora_alpha or self.lora_targets:
            flag = "--lora-alpha" if self.lora_alpha else "--lora-targets"
            raise UserError("{flag} is a setting of LoRA. Add --lora, as --lora 16.", flag=flag)

    @property
    def is_mixed(self) -> bool:
        """Whether products run under autocast."""
        return self.precision in ("bf16-mixed", "fp16-mixed")

    @property
    def runs_kernels(self) -> bool:
        """Those of `faster/kernels`. Only on Linux can they borrow PyTorch's threads."""
        return self.device == "cpu" and self.precision == "bf16" and sys.platform == "linux"

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha and self.lora_rank else 1.0

    @property
    def step_tokens(self) -> int:
        return self.batch * self.seq * self.accumulation


def loss_chunk_rows(vocab_size: int, on_cpu: bool) -> int:
    """How many positions' logits the loss holds at once.

    A CPU wants a chunk that stays in its cache, and a GPU one that keeps it busy.
    """
    return 256 * max(1, (2**12 if on_cpu else 2**19) // vocab_size)


def muon_stack_size(matrix_size: int) -> int:
    """How many matrices of one shape Muon works on at once, which bounds its scratch memory."""
    return max(1, 2**25 // matrix_size)
