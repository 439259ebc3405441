"""Model states: the weights, their gradients and what the optimizer keeps, on one device."""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from glassformer.config.adapters import require_targets
from glassformer.config.quantized import MIN_8BIT_SIZE, adamw_8bit_bytes, nf4_bytes
from glassformer.costing.formula import sizes_of
from glassformer.costing.job import Job
from glassformer.costing.parts import Part, entry_parts, exit_parts, layers_in, parts_of_block
from glassformer.costing.walk.allocations import Allocation, Category, Spec, Stage
from glassformer.costing.walk.ops import BF16, FP32, NF4
from glassformer.graph.wiring import Layer, layers_of

Events = list[tuple[Allocation, int]]  # with how many of each are made, or if negative, freed

_DEEPSPEED_BUCKET = 5 * 10**8  # values: its default reduce_bucket_size


class Weight(NamedTuple):
    spec: Spec  # its rows are its first axis
    trained: bool
    by_muon: bool
    copies: int = 1  # on our own stack, each of a mixture's experts has one


def _weights_of(job: Job, part: Part, in_block: bool) -> list[Weight]:
    workload, is_adapter = job.workload, part.component == "adapters"
    # PEFT's adapters and some routers stay in fp32, whatever the model's type.
    is_router = part.path == "ffn.router.logits" and job.idiom.fp32_router
    stays_wide = job.stack == "transformers" and (is_adapter or is_router)
    narrow = workload.precision == "bf16" and not stays_wide
    widths = [BF16 if narrow else FP32] * len(part.shapes)
    # Its T5, the one family with a relative bias, never quantizes the last feed-forward layer.
    is_spared = job.stack == "transformers" and job.config.relative_bias and part.path == "ffn.down"
    # transformers holds all of a layer's experts in one tensor, which bitsandbytes leaves alone.
    is_per_expert = part.component == "experts" and job.stack == "glassformer"
    shapes = [shape[1:] if is_per_expert else shape for shape in part.shapes]
    if workload.quantize and in_block and (part.rows or is_per_expert) and not is_spared:
        if job.stack == "transformers" and workload.is_mixed:  # bitsandbytes narrows its bias
            widths = [BF16] * len(widths)
        widths[0] = NF4
    return [
        Weight(
            Spec(shape[0], "·".join(shape[1:]) or "1", width),
            trained=is_adapter or not (workload.lora_rank or part.path == "unused_embedding"),
            by_muon=workload.optimizer == "muon" and part.is_hidden and len(shape) == 2,
            copies=job.config.value_of("experts.count") if is_per_expert else 1,
        )
        for shape, width in zip(shapes, widths, strict=True)
    ]


class States:
    """They depend on neither batch nor context, so a search for either makes them once."""

    def __init__(self, job: Job) -> None:
        self.job, self.sizes = job, sizes_of(job.config, job.workload)
        self.has_buckets = job.gpus > 1 and job.zero_stage < 2 and not job.is_deepspeed
        is_sent_at_once = job.stack == "glassformer" and job.workload.accumulation == 1
        # DeepSpeed's stage 3 also keeps a place for each gradient, between steps too.
        has_places = job.is_deepspeed and job.zero_stage == 3
        self.in_buckets = has_places or (self.has_buckets and is_sent_at_once)
        self.weights: list[Weight] = []  # in the model's order
        self.units: list[int] = []  # of each weight: a number for its block, or -1 outside them
        # By path, for each kind of block, and under None for what is outside the blocks.
        self.parts: dict[Layer | None, dict[str, list[Weight]]] = {None: {}}
        self._list_weights()
        self.counts = Counter({w: n * w.copies for w, n in Counter(self.weights).items()})
        self.resident = self._resident()

    def _list_weights(self) -> None:
        job = self.job
        for stack in job.config.stacks:
            self._add_outside(entry_parts(job.config, stack, job.unused_embedding))
            layers = layers_of(job.config, stack)
            for layer in dict.fromkeys(layers):
                parts = parts_of_block(job, layer).items()
                self.parts[layer] = {path: _weights_of(job, part, True) for path, part in parts}
            for block in map(self.all_in, layers):
                self.units += [len(self.weights)] * len(block)
                self.weights += block
            self._add_outside(exit_parts(job.config, stack))
        if targets := job.workload.lora_targets:
            blocks = (parts_of_block(job, layer).values() for layer in self.parts if layer)
            require_targets(targets, [x for block in blocks for p in block for x in layers_in(p)])

    def _add_outside(self, parts: Iterable[Part]) -> None:
        for part in parts:
            self.parts[None][part.path] = weights = _weights_of(self.job, part, False)
            self.units += [-1] * len(weights)
            self.weights += weights

    def all_in(self, layer: Layer | None) -> list[Weight]:
        return list(chain.from_iterable(self.parts[layer].values()))

    def as_used(self, spec: Spec, layer: Layer | None) -> Spec:
        """A weight as the step meets it. In mixed precision, FSDP gathers a block in bf16."""
        is_narrowed = layer and self.job.is_fsdp and self.job.workload.is_mixed
        return spec.wide(BF16) if is_narrowed else spec

    def allocation(self, kind: Category, spec: Spec, sharded_from: int = 4) -> Allocation:
        """From that ZeRO stage on, a device holds only its share."""
        if self.job.zero_stage >= sharded_from:
            spec = self._share(spec)
        return Allocation(kind, spec, self._size(spec))

    def _share(self, spec: Spec) -> Spec:
        """FSDP divides the first axis, rounding up. DeepSpeed flattens the tensor first."""
        if self.job.is_deepspeed and self.sizes[spec.rows] % self.job.gpus:
            spec = Spec(spec.formula, "1", spec.width)
        return spec._replace(rows=str(-(-self.sizes[spec.rows] // self.job.gpus)))

    def vector(self, kind: Category, n_values: int, width: int) -> Allocation:
        return self.allocation(kind, Spec(str(n_values), "1", width))

    def gradient(self, spec: Spec) -> Allocation:
        """What a finished gradient adds, which is nothing if it has a place in DDP's buckets."""
        return self.allocation("gradients", spec.wide(0) if self.in_buckets else spec, 2)

    @property
    def gradients(self) -> Events:
        return [(self.gradient(w.spec), count) for w, count in self.counts.items() if w.trained]

    @property
    def total_bytes(self) -> int:
        """As the optimizer's step begins, and so the least that a step can hold."""
        return self.resident.net + by_kind(self.gradients).total()

    def bytes_by_kind(self) -> dict[Category, int]:
        totals = by_kind(self.resident.events + self.gradients)
        kinds: tuple[Category, ...] = ("weights", "gradients", "optimizer")
        return {kind: totals[kind] for kind in kinds}

    def _resident(self) -> Stage:
        stage, job = Stage(), self.job
        for weight, count in self.counts.items():
            if weight.spec.width == NF4:
                stage.note(self.vector("weights", nf4_bytes(self.n_values(weight)), 1), count)
                continue
            stage.note(self.allocation("weights", weight.spec, sharded_from=3), count)
            if weight.trained:
                for spec in self._state_of(weight):
                    stage.note(self.allocation("optimizer", spec, 1), count)
                if self.has_buckets or self.in_buckets:
                    kind: Category = "gradients" if self.in_buckets else "copies"
                    stage.note(self.allocation(kind, weight.spec, sharded_from=2), count)
        if any(map(self.is_in_8_bits, self.counts)):  # what each byte of a moment stands for
            stage.note(self.vector("optimizer", 256, FP32), 2)
        for spec in self._buffers():
            stage.note(self.allocation("weights", spec), 1)
        if job.is_deepspeed:
            bucket = min(_DEEPSPEED_BUCKET, self.n_trained)
            stage.note(self.vector("copies", bucket, self.weights[0].spec.width), 1)
        if job.is_deepspeed and job.zero_stage == 3:
            # It has gathered what is outside the blocks, the running block and the next.
            blocks = (self.all_in(layer) for layer in self.parts if layer)
            block = max(blocks, key=lambda each: sum(self._size(w.spec) for w in each), default=[])
            for weight in self.all_in(None) + 2 * block:
                stage.note(self.allocation("copies", weight.spec), 1)
        return stage

    def _state_of(self, weight: Weight) -> list[Spec]:
        """Its moments, and any master copy."""
        job, wide = self.job, weight.spec.wide(FP32)
        keeps_master = job.stack == "glassformer" or job.is_deepspeed
        master = [wide] if keeps_master and weight.spec.width == BF16 else []
        if job.is_deepspeed and job.zero_stage < 3:
            master = [wide]  # even of fp32 weights
        if job.workload.optimizer == "adamw-8bit":
            return [Spec(str(adamw_8bit_bytes(self.n_values(weight))), "1", 1), *master]
        n_moments = 0 if job.workload.optimizer == "sgd" else 1 if weight.by_muon else 2
        return [wide if keeps_master else weight.spec] * n_moments + master

    def is_in_8_bits(self, weight: Weight) -> bool:
        is_large = self.n_values(weight) >= MIN_8BIT_SIZE
        return weight.trained and is_large and self.job.workload.optimizer == "adamw-8bit"

    def _buffers(self) -> list[Spec]:
        config, width = self.job.config, self.weights[0].spec.width
        buffers = [Spec("V", "1", width)] if config.head_bias == "fixed" else []
        if self.job.stack == "glassformer" and config.value_of("experts.choice_bias"):
            n_routers = sum(map(config.has_experts, range(config.n_layers)))
            buffers += [Spec("X", "1", width)] * n_routers
        if self.job.stack == "transformers" and config.positions == "sinusoidal_halves":
            buffers += [Spec("P", "D", width)] * 2
        return buffers

    def n_values(self, weight: Weight) -> int:
        return self.sizes[weight.spec.formula]

    @property
    def n_trained(self) -> int:
        return sum(n * self.n_values(w) for w, n in self.counts.items() if w.trained)

    def _size(self, spec: Spec) -> int:
        return self.sizes[spec.rows] * self.sizes[spec.columns] * spec.width


def states_of(job: Job) -> States:
    return _states(for_states(job))


_states = lru_cache(maxsize=32)(States)


def for_states(job: Job) -> Job:
    """One job for all those that have the same model states."""
    same = {"batch": 1, "seq": 1, "source_seq": None, "recompute": False, "attention": "fused"}
    return job.but(accumulation=min(2, job.workload.accumulation), **same)


def by_kind(events: Events) -> Counter[str]:
    totals: Counter[str] = Counter()
    for allocation, count in events:
        totals[allocation.kind] += count * allocation.size
    return totals
