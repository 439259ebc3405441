"""Which device to compute on, and what it is good at."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch

from glassformer.config.fields import convert
from glassformer.config.workload import DeviceType, Precision, Workload
from glassformer.errors import UserError, unknown_name
from glassformer.host import allowed_threads, free_memory
from glassformer.phrases import Phrase


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or with no name, the best one present."""
    present: dict[str, Callable[[], bool]] = {
        "cuda": torch.cuda.is_available,
        "mps": torch.backends.mps.is_available,
        "cpu": lambda: True,
    }
    if name is None:
        return torch.device(next(kind for kind, is_present in present.items() if is_present()))
    kind, _, index = str(name).lower().partition(":")
    if kind not in present or (index and not index.isdecimal()):
        raise unknown_name(Phrase("device"), name, present)
    if not present[kind]() or (kind == "cuda" and int(index or 0) >= torch.cuda.device_count()):
        raise UserError("PyTorch finds no {name} device here. Use --device cpu.", name=name)
    return torch.device(str(name).lower())


def device_type(device: torch.device) -> DeviceType:
    return convert("device", device.type, DeviceType)


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_memory()


def has_fast_bf16(device: torch.device) -> bool:
    """Whether bf16 products run in hardware. Emulated, they are up to 100 times slower."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        features = torch.cpu.get_capabilities()
        return bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    return False


def is_emulated(precision: Precision, device: torch.device) -> bool:
    if precision == "fp16-mixed":
        return device.type == "cpu"
    return precision != "fp32" and not has_fast_bf16(device)


@contextmanager
def limited_threads() -> Iterator[None]:
    """Within this, PyTorch keeps to a container's share of the processors."""
    before = torch.get_num_threads()
    if (allowed := allowed_threads(before)) == before:
        yield
        return
    torch.set_num_threads(allowed)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def default_fp32() -> Iterator[None]:
    """Within this, new tensors are in fp32, though the caller's script has set another default."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def own_random_state(device: torch.device) -> AbstractContextManager[None]:
    """After this, the CPU and the device go on with the random numbers that they had before."""
    if device.type == "cpu":
        return torch.random.fork_rng([])
    return torch.random.fork_rng([device], device_type=device.type)


def seed_device(device: torch.device, seed: int) -> None:
    """Seed the CPU and this device. `torch.manual_seed` would seed every other device too."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


def quick_fp32(device: torch.device) -> AbstractContextManager[None]:
    """Within this, fp32 products on a recent AMD CPU run twice as fast, and as exactly.

    PyTorch gives them to MKL, which leaves AVX-512 unused there. Allowing bf16 sends them to
    oneDNN instead, which may take up that offer or keep to fp32. Only where it keeps to fp32 is
    the offer made.
    """
    is_exact = device.type == "cpu" and onednn_stays_exact()
    return fp32_products("bf16") if is_exact else nullcontext()


@contextmanager
def fp32_products(allowed: str) -> Iterator[None]:
    """Within this, a CPU's fp32 products may be as narrow as "bf16", or must be "ieee"."""
    setting = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, setting.fp32_precision = setting.fp32_precision, allowed
    try:
        yield
    finally:
        setting.fp32_precision = before


@cache
def onednn_stays_exact() -> bool:
    """With AMX it is known to round. Elsewhere, it is tried on a number that bf16 cannot hold."""
    if not has_fast_bf16(torch.device("cpu")) or torch.cpu.get_capabilities().get("amx_bf16"):
        return False
    value = 1 + 2**-12  # bf16, fp16 and TF32 all round it to 1, and fp32 adds it up exactly
    with fp32_products("bf16"), torch.autocast("cpu", enabled=False):
        for shape in ((256, 256), (4, 64, 64)):  # a layer's product, and attention's batch of them
            matrix = torch.full(shape, value, dtype=torch.float32, device="cpu")
            ones = torch.ones_like(matrix)
            products = torch.stack([matrix @ ones, ones @ matrix.mT])
            if (products != shape[-1] * value).any():
                return False
    return True


def narrow_dtype(precision: Precision) -> torch.dtype:
    """Of the products, in any precision but fp32."""
    return torch.float16 if precision == "fp16-mixed" else torch.bfloat16


def autocast(workload: Workload) -> torch.autocast:
    dtype = narrow_dtype(workload.precision)
    return torch.autocast(workload.device, dtype, enabled=workload.is_mixed)


def compute_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The type in which a linear layer would answer an input of `dtype`."""
    is_cast = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_cast else dtype
