"""How a training step runs. The trainer obeys it, and the cost formulas read it."""

from dataclasses import dataclass
from typing import Literal

from glassformer.config.fields import Size, normalize

AttentionKernel = Literal["fused", "explicit"]
DeviceType = Literal["cpu", "cuda", "mps"]
OptimizerName = Literal["adamw", "muon", "sgd"]
# With "ddp" each process holds the whole model. With "fsdp" it holds a slice of every tensor.
Parallelism = Literal["ddp", "fsdp"]
# "bf16-mixed" is autocast over fp32 weights. "bf16" holds weights, activations and gradients in
# bf16, and leaves an fp32 copy of the weights to the optimizer.
Precision = Literal["fp32", "bf16-mixed", "bf16"]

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

    def __post_init__(self) -> None:
        normalize(self)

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
