"""Common GPUs, and what a process needs on one beside its tensors."""

import re
from typing import NamedTuple

from glassformer.config.workload import DeviceType
from glassformer.errors import UserError
from glassformer.phrases import Joined

GB, GIB, MIB = 10**9, 2**30, 2**20

# Allowances, not predictions. The first covers the CUDA context, its kernels and cuBLAS's
# workspace; the second is for the gaps between blocks that PyTorch's allocator has reserved.
CONTEXT_BYTES = 1 * GB
ALLOCATOR_PERCENT = 10
UTILIZATION = 0.4  # the share of its peak FLOP/s that a device is taken to reach
HERE = "here"  # the name of this machine, which is measured


class GPU(NamedTuple):
    name: str
    bytes: int
    fp32_tflops: float | None = None  # without TF32, which PyTorch leaves off
    bf16_tflops: float | None = None  # dense, accumulating in fp32
    bandwidth: float | None = None  # of its memory, in GB/s
    source: str = ""  # of the FLOP rates
    link: float = 31  # to another GPU, in GB/s each way. This much is PCIe 4's
    has_bf16: bool = True  # and a flash kernel for attention. Both came with Ampere
    fp16_tflops: float | None = None  # unset, as bf16
    device: DeviceType = "cuda"  # as PyTorch calls AMD's cards too

    def peak_flops(self, precision: str) -> float | None:
        rate = self.fp32_tflops if precision == "fp32" else self.bf16_tflops
        if precision.startswith("fp16"):
            rate = self.fp16_tflops or rate
        return rate and rate * 1e12

    @property
    def context_bytes(self) -> int:
        return CONTEXT_BYTES if self.device == "cuda" else 0

    @property
    def tensor_budget(self) -> int:
        """The largest peak that leaves room for both allowances."""
        return max(0, (self.bytes - self.context_bytes) * 100 // (100 + ALLOCATOR_PERCENT))

    def needed_for(self, tensor_bytes: int) -> int:
        return tensor_bytes + allocator_allowance(tensor_bytes) + self.context_bytes


# The rates come from these tables on GitHub. docs/cost-formulas.md lists every source.
_BEKMAN, _LIGHTNING = "stas00/ml-engineering", "Lightning-AI/pytorch-lightning"
_NANOCHAT, _EXO, _LEVANTER = "karpathy/nanochat", "exo-explore/exo", "stanford-crfm/levanter"

# Memory is nvidia-smi's total, as users' public logs show it. ECC takes a part of some cards'.
# Where a card has several forms, this is the SXM one.
GPUS = (
    GPU("RTX-3060", 12_288 * MIB, 13, 26, 360, _EXO),
    GPU("T4", 15_360 * MIB, 8.1, None, 320, _LIGHTNING, has_bf16=False, fp16_tflops=65),
    GPU("RTX-4080", 16_376 * MIB, 48.7, 97.5, 716.8, _EXO),
    GPU("V100-16GB", 16_384 * MIB, 15.7, None, 900, _LIGHTNING, has_bf16=False, fp16_tflops=125),
    GPU("A10G", 23_028 * MIB, 35, 70, 600, "AWS's data sheet, at second hand"),
    GPU("L4", 23_034 * MIB, 30.3, 121, 300, _LIGHTNING),
    GPU("RTX-3090", 24_576 * MIB, 35.6, 71, 936.2, f"{_LIGHTNING}, {_NANOCHAT}"),
    GPU("RTX-4090", 24_564 * MIB, 82.6, 165.2, 1008, f"{_LIGHTNING}, {_NANOCHAT}"),
    GPU("RTX-5090", 32_607 * MIB, 104, 209.5, 1792, f"Linux Format (May 2025), {_NANOCHAT}"),
    GPU("V100-32GB", 32_768 * MIB, 15.7, None, 900, _LIGHTNING, has_bf16=False, fp16_tflops=125),
    GPU("A100-40GB", 40_960 * MIB, 19.5, 312, 1555, _BEKMAN, link=300),
    GPU("L40S", 46_068 * MIB, 91.6, 362, 864, _BEKMAN),
    GPU("RTX-A6000", 49_140 * MIB, 38.7, 154.8, 768, f"{_LIGHTNING}, {_LEVANTER}"),
    GPU("A100-80GB", 81_920 * MIB, 19.5, 312, 2039, _BEKMAN, link=300),
    GPU("H100", 81_559 * MIB, 67, 989, 3350, _BEKMAN, link=450),
    GPU("H200", 143_771 * MIB, 67, 989, 4800, _BEKMAN, link=450),
    GPU("B200", 183_359 * MIB, 80, 2250, 8000, _BEKMAN, link=900),
    GPU("MI300X", 192 * GIB, 163.4, 1300, 5300, _BEKMAN, link=448),
)
# These can be named, but no table lists them. Their memory is the size as sold.
_OTHER_GPUS = (
    GPU("RTX-3060-Ti", 8 * GIB, 16.2, 32.4, 448, _EXO),
    GPU("RTX-3070", 8 * GIB, 20.3, 40.6, 448, _EXO),
    GPU("RTX-3070-Ti", 8 * GIB, 21.8, 43.6, 608.3, _EXO),
    GPU("RTX-3080", 10 * GIB, 29.8, 59.6, 760.3, _EXO),
    GPU("RTX-3080-Ti", 12 * GIB, 34.1, 68.2, 912.4, _EXO),
    GPU("RTX-3090-Ti", 24 * GIB, 40, 80, 1008, _EXO),
    GPU("RTX-4060", 8 * GIB, bandwidth=272),
    GPU("RTX-4060-Ti-8GB", 8 * GIB, 22, 44, 288, _EXO),
    GPU("RTX-4060-Ti-16GB", 16 * GIB, 22, 44, 288, _EXO),
    GPU("RTX-4070", 12 * GIB, 29, 58, 504, _EXO),
    GPU("RTX-4070-Super", 12 * GIB, bandwidth=504),
    GPU("RTX-4070-Ti", 12 * GIB, 39.4, 78.9, 504, _EXO),
    GPU("RTX-4070-Ti-Super", 16 * GIB, bandwidth=672),
    GPU("RTX-4080-Super", 16 * GIB, 52, 104, 736, _EXO),
    GPU("RTX-5060-Ti-8GB", 8 * GIB, bandwidth=448),
    GPU("RTX-5060-Ti-16GB", 16 * GIB, bandwidth=448),
    GPU("RTX-5070", 12 * GIB, bandwidth=672),
    GPU("RTX-5070-Ti", 16 * GIB, bandwidth=896),
    GPU("RTX-5080", 16 * GIB, bandwidth=960),
)
USUAL_GPU = next(gpu for gpu in GPUS if gpu.name == "RTX-4090")
_ALIASES = {
    "a100": "a10080",
    "a10080pcie": "a10080",
    "a100pcie80": "a10080",
    "a100pcie40": "a10040",
    "h200141": "h200",
    "v100": "v10016",
}
# Apple's chips: the least memory that each is sold with in GiB, its GB/s, and its TFLOP/s.
_APPLE: dict[str, tuple[int, float, float | None]] = {
    "M1": (8, 68.25, 2.29),
    "M1-Pro": (16, 200, 5.3),
    "M1-Max": (32, 400, 10.6),
    "M1-Ultra": (64, 800, 21.2),
    "M2": (8, 100, 3.55),
    "M2-Pro": (16, 200, 5.68),
    "M2-Max": (32, 400, 13.49),
    "M2-Ultra": (64, 800, 26.98),
    "M3": (8, 100, 3.55),
    "M3-Pro": (18, 150, 4.97),
    "M3-Max": (36, 400, 14.2),
    "M3-Ultra": (96, 800, 2 * 14.2),
    "M4": (16, 120, 4.26),
    "M4-Pro": (24, 273, 5.72),
    "M4-Max": (36, 546, 18.03),
    "M5": (16, 153, None),
    "M5-Pro": (24, 307, None),
    "M5-Max": (36, 614, None),
}


def find_gpu(name: str) -> GPU:
    """A card, a Mac, or a size. A card sold as "24 GB" has 24 GiB, so both mean that."""
    if size := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?(g|gb|gib)", name.strip().lower()):
        if not (gibibytes := float(size[1])):
            raise UserError("A GPU's size must be more than zero, as in --gpu 24GB.")
        return GPU(f"{size[1]} GiB", int(gibibytes * GIB))
    if gpu := _named(name) or _mac(name):
        return gpu
    if several := re.fullmatch(r"(\d{1,4}) ?[x×*] ?(.+)", name.strip(), re.IGNORECASE):
        one = find_gpu(several[2]).name.replace(" ", "")
        raise UserError("--gpu names one card. Use --gpu {one} --gpus {n}.", one=one, n=several[1])
    number = re.search(r"\d{4}", name)
    alike = [gpu for gpu in (*GPUS, *_OTHER_GPUS) if number and number[0] in gpu.name]
    raise UserError(
        "Unknown GPU {name!r:.80}. Give its memory, as in --gpu 24GB, which is taken to have "
        "bf16; a Mac, as in --gpu M3-Max-64GB; --gpu {here}, which measures this machine; or one "
        "of: {names}.",
        name=name,
        here=HERE,
        names=Joined(", ", (gpu.name for gpu in alike or GPUS)),
    )


def peak_flops(device_name: str, precision: str) -> float | None:
    """For a name that CUDA gives, such as "NVIDIA H100 80GB HBM3". None if it is not known."""
    gpu = _named(device_name)
    return gpu.peak_flops(precision) if gpu else None


def allocator_allowance(tensor_bytes: int) -> int:
    return tensor_bytes * ALLOCATOR_PERCENT // 100


def _named(name: str) -> GPU | None:
    """Its size may follow. Any other word, such as "Laptop" or "NVL", makes it another GPU."""
    key = _ALIASES.get(_key(name), _key(name))
    for gpu in (*GPUS, *_OTHER_GPUS):
        sold_as = -(-gpu.bytes // (8 * GIB)) * 8 if gpu.bytes > 12 * GIB else gpu.bytes // GIB
        if key in (_key(gpu.name), f"{_key(gpu.name)}{sold_as}"):
            return gpu
    return None


def _key(name: str) -> str:
    """A name's letters and digits, without maker, form or unit: "a10080" for A100-SXM4-80GB."""
    unit = r"(?<=\d)(?<!a10) ?gb?\b"  # the G of A10G is none
    noise = rf"nvidia|geforce|tesla|amd|instinct|rtx|sxm\d?\b|hbm\w*|{unit}|[^a-z0-9]"
    return re.sub(noise, "", name.lower())


def _mac(name: str) -> GPU | None:
    """Its bytes are the share of the unified memory that macOS lets the GPU have."""
    words = re.sub(r"apple|mac(book[\s_-]*(pro|air))?|mini|studio|[\s_,-]", "", name.lower())
    found = re.fullmatch(r"(m\d)(pro|max|ultra)?(?:([1-9]\d{0,3})(?:g|gb|gib))?", words)
    if not found or (chip := "-".join(filter(None, found.groups()[:2])).title()) not in _APPLE:
        return None
    least, bandwidth, tflops = _APPLE[chip]
    size = int(found[3] or least)
    usable = size * GIB * 2 // 3 if size <= 32 else size * GIB * 3 // 4
    return GPU(f"{chip}-{size}GB", usable, tflops, tflops, bandwidth, _EXO, device="mps")
