"""Common GPUs, and what a process needs on one beside its tensors."""

import re
from typing import NamedTuple

from glassformer.errors import UserError

GB, GIB, MIB = 10**9, 2**30, 2**20

# Allowances, not predictions. The first covers the CUDA context, its kernels and cuBLAS's
# workspace; the second is for the gaps between blocks that PyTorch's allocator has reserved.
CONTEXT_BYTES = 1 * GB
ALLOCATOR_PERCENT = 10


class GPU(NamedTuple):
    name: str
    bytes: int
    fp32_tflops: float | None = None  # without TF32, which PyTorch leaves off
    bf16_tflops: float | None = None  # dense, accumulating in fp32
    source: str = ""  # of the two rates
    has_bf16: bool = True  # and a flash kernel for attention. Both came with Ampere

    def peak_flops(self, precision: str) -> float | None:
        rate = self.fp32_tflops if precision == "fp32" else self.bf16_tflops
        return rate and rate * 1e12

    @property
    def tensor_budget(self) -> int:
        """The largest peak that leaves room for both allowances."""
        return max(0, (self.bytes - CONTEXT_BYTES) * 100 // (100 + ALLOCATOR_PERCENT))


# The rates come from these tables on GitHub.
_BEKMAN = "stas00/ml-engineering"  # compute/accelerator/README.md
_LIGHTNING = "Lightning-AI/pytorch-lightning"  # src/lightning/fabric/utilities/throughput.py
_NANOCHAT = "karpathy/nanochat"  # nanochat/common.py, which has bf16 alone

# Memory is nvidia-smi's total, as users' public logs show it. ECC takes a part of some cards'.
GPUS = (
    GPU("T4", 15_360 * MIB, 8.1, None, _LIGHTNING, has_bf16=False),
    GPU("V100-16GB", 16_384 * MIB, 15.7, None, _LIGHTNING, has_bf16=False),  # the SXM form
    GPU("V100-32GB", 32_768 * MIB, 15.7, None, _LIGHTNING, has_bf16=False),
    GPU("L4", 23_034 * MIB, 30.3, 121, _LIGHTNING),
    GPU("RTX-3090", 24_576 * MIB, 35.6, 71, f"{_LIGHTNING}, {_NANOCHAT}"),
    GPU("RTX-4090", 24_564 * MIB, 82.6, 165.2, f"{_LIGHTNING}, {_NANOCHAT}"),
    GPU("RTX-5090", 32_607 * MIB, 104, 209.5, f"Linux Format (May 2025), {_NANOCHAT}"),
    GPU("A100-40GB", 40_960 * MIB, 19.5, 312, _BEKMAN),
    GPU("L40S", 46_068 * MIB, 91.6, 362, _BEKMAN),
    GPU("A100-80GB", 81_920 * MIB, 19.5, 312, _BEKMAN),
    GPU("H100", 81_559 * MIB, 67, 989, _BEKMAN),  # the SXM form, as are the next two
    GPU("H200", 143_771 * MIB, 67, 989, _BEKMAN),
    GPU("B200", 183_359 * MIB, 80, 2250, _BEKMAN),
)
_ALIASES = {
    "a100": "a10080",
    "a10080pcie": "a10080",
    "a100pcie80": "a10080",
    "a100pcie40": "a10040",
    "h10080": "h100",
    "v100": "v10016",
}


def find_gpu(name: str) -> GPU:
    """One of `GPUS`, or a size. A card that is sold as "24 GB" has 24 GiB, so both mean that."""
    if size := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?(g|gb|gib)", name.strip().lower()):
        if not (gibibytes := float(size[1])):
            raise UserError("A GPU's size must be more than zero, as in --gpu 24GB.")
        return GPU(f"{gibibytes:g} GiB", int(gibibytes * GIB))
    if gpu := _named(name):
        return gpu
    raise UserError(
        f"Unknown GPU {name!r:.80}. Give its memory, as in --gpu 24GB, which is taken to "
        f"have bf16, or choose from: {', '.join(gpu.name for gpu in GPUS)}."
    )


def peak_flops(device_name: str, precision: str) -> float | None:
    """For a name that CUDA gives, such as "NVIDIA H100 80GB HBM3". None if it is not known."""
    gpu = _named(device_name)
    return gpu.peak_flops(precision) if gpu else None


def allocator_allowance(tensor_bytes: int) -> int:
    return tensor_bytes * ALLOCATOR_PERCENT // 100


def _named(name: str) -> GPU | None:
    """A word that is left over, such as "Ti" or "NVL", makes it another GPU."""
    key = _ALIASES.get(_key(name), _key(name))
    return next((gpu for gpu in GPUS if _key(gpu.name) == key), None)


def _key(name: str) -> str:
    """A name's letters and digits, without maker, form or unit: "a10080" for A100-SXM4-80GB."""
    noise = r"nvidia|geforce|tesla|rtx|sxm\d?\b|hbm\w*|(?<=\d\d) ?gb?\b|[^a-z0-9]"
    return re.sub(noise, "", name.lower())
