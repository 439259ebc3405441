"""What `cost --serve` found: whether it fits, how far it could go, and how fast."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from glassformer.costing.commands import ModelArguments, serving_command
from glassformer.costing.hardware import GPU, GPUS, USUAL_GPU, UTILIZATION, allocator_allowance
from glassformer.costing.serving.deployment import Deployment
from glassformer.costing.serving.weights import Weights

# The share of the bandwidth that decoding reaches: of a published peak, and of a measured rate.
# On a CPU our engine reads as fast as the sum that measures it.
EFFICIENCY, MEASURED_EFFICIENCY = 0.7, {"cpu": 1.0, "cuda": 0.85, "mps": 0.85}
ENGINE_UTILIZATION = 0.85  # on a CPU, of the measured rate of products
# The formats that each kind of device can run, from the widest.
_NARROWER = {
    "cuda": ("fp16", "int8", "awq"),
    "mps": ("fp16", "q8_0", "q4_k_m"),
    "cpu": ("int8", "int4"),
}


class Answers(NamedTuple):
    """For one kind of GPU. A speed is None where the GPU's is not known, or nothing is decoded."""

    fits: bool
    max_users: int  # at the context that was asked about
    max_context: int  # for the users that were asked about
    min_gpus: int | None
    tokens_per_second: float | None  # for one user alone
    total_tokens_per_second: float | None  # for all the users together
    first_token_seconds: float | None


@dataclass(frozen=True, repr=False)
class ServingReport:
    name: str
    arguments: ModelArguments
    deployment: Deployment
    gpu: GPU | None = None
    efficiency: float = EFFICIENCY
    utilization: float = UTILIZATION

    @property
    def parameters(self) -> int:
        return self.deployment.weights.model.parameters

    @property
    def weight_bytes(self) -> int:
        """On all the GPUs together."""
        return self.deployment.gpus * self.deployment.bytes_on_each()["weights"]

    @property
    def kv_cache_bytes(self) -> int:
        """For all the users, on all the GPUs together."""
        return self.deployment.gpus * self.deployment.bytes_on_each()["cache"]

    @property
    def target(self) -> GPU:
        return self.gpu or USUAL_GPU

    @property
    def needed_bytes(self) -> int:
        """On each GPU, with the allowances."""
        return self.target.needed_for(self.deployment.peak)

    @property
    def fits(self) -> bool | None:
        return self.deployment.fits(self.gpu) if self.gpu else None

    @cached_property
    def answers(self) -> Answers | None:
        return self.answers_for(self.gpu) if self.gpu else None

    def rates(self, gpu: GPU) -> tuple[float | None, float | None]:
        """The bytes and the FLOPs that it is taken to reach in a second."""
        flops = gpu.peak_flops("fp32" if self.deployment.weights.name == "fp32" else "fp16")
        bandwidth = gpu.bandwidth and gpu.bandwidth * 1e9 * self.efficiency
        return bandwidth, flops and flops * self.utilization

    def answers_for(self, gpu: GPU) -> Answers:
        given, (bandwidth, flops) = self.deployment, self.rates(gpu)
        fewest = way.gpus if (way := given.on_fewest(gpu)) else None
        alone = together = first = None
        if bandwidth and given.outline.caches:
            alone, together = (
                users / given.decoding(users).seconds(gpu, bandwidth, flops)
                for users in (1, given.users)
            )
        if bandwidth and flops:
            first = given.reading().seconds(gpu, bandwidth, flops)
            if alone and given.outline.n_encoder_layers:
                first += 1 / alone
        most = given.largest("users", gpu), given.largest("seq", gpu)
        return Answers(given.fits(gpu), *most, fewest, alone, together, first)

    @cached_property
    def advice(self) -> list[Deployment]:
        """The least change that fits the fewest GPUs, and then the GPUs that need no change."""
        given, gpu = self.deployment, self.gpu
        if not gpu or given.fits(gpu):
            return []
        fitted = [way for each in self._ever_leaner(gpu) if (way := each.on_fewest(gpu))]
        fitted = [replace(way, gpus=max(way.gpus, given.gpus)) for way in fitted]
        if fitted:
            unchanged = given.on_fewest(gpu)
            ways = [min(fitted, key=lambda way: way.gpus), *([unchanged] if unchanged else [])]
            return list(dict.fromkeys(ways))
        *_, leanest = self._ever_leaner(gpu)
        ways = [leanest.at(axis, leanest.largest(axis, gpu)) for axis in ("users", "seq")]
        return [way for way in ways if way.users and way.seq][:1]

    def _ever_leaner(self, gpu: GPU) -> Iterator[Deployment]:
        """Each step costs a little more accuracy: 16 bits, then 8, and then 4."""
        yield (way := self.deployment)
        for name in _NARROWER[gpu.device]:
            name = "bf16" if name == "fp16" and gpu.has_bf16 else name
            weights = Weights(way.weights.model, name, gpu.device == "cpu")
            if sum(weights.sizes) < 0.9 * sum(way.weights.sizes):
                yield (way := replace(way, weights=weights))
            if name in ("int8", "q8_0") and gpu.device != "cpu":
                yield (way := replace(way, cache_bits=8))

    def command(self, way: Deployment) -> str:
        return serving_command(self.arguments, way, self.target)

    @property
    def other_gpus(self) -> list[GPU]:
        return [gpu for gpu in GPUS if gpu != self.gpu and self.deployment.fits(gpu)]

    @property
    def caveats(self) -> tuple[str, ...]:
        given, model = self.deployment, self.deployment.weights.model
        holds = {
            "our_engine": self.target.device == "cpu",
            "assumed_type": given.weights.is_assumed,
            "gguf": bool(given.weights.header_bytes),
            "long": given.seq > (model.context or given.seq),
            "no_text": not model.caches,
            "even_routing": bool(model.n_experts),
            "copied_heads": any(cache.heads < given.gpus for cache in given.outline.caches),
            "served": self.target.device != "cpu",
        }
        return (*model.caveats, *(key for key in holds if holds[key]))

    def to_dict(self) -> dict[str, Any]:
        given, answers = self.deployment, self.answers._asdict() if self.answers else {}
        serving = {
            "format": given.weights.name,
            **{key: getattr(given, key) for key in ("users", "seq", "cache_bits", "gpus")},
            "weight_bytes": self.weight_bytes,
            "kv_cache_bytes": self.kv_cache_bytes,
            "each_gpu": {f"{kind}_bytes": size for kind, size in given.bytes_on_each().items()},
            "allocator_bytes": allocator_allowance(given.peak),
            "context_bytes": self.target.context_bytes,
            "needed_bytes": self.needed_bytes,
            "efficiency": self.efficiency,
            "utilization": self.utilization,
            **answers,
            "advice": [{"command": self.command(way), "gpus": way.gpus} for way in self.advice],
            "other_gpus": [gpu.name for gpu in self.other_gpus],
        }
        return {
            "model": self.name,
            "method": given.weights.model.method,
            "parameters": self.parameters,
            **({"fits": self.fits, "gpu": self.gpu._asdict()} if self.gpu else {}),
            "serving": serving,
        }
