"""The headline figures of a job: those that a real run can be held against."""

from collections import Counter

from glassformer.costing.formula import sizes_of
from glassformer.costing.inference import kv_cache
from glassformer.costing.job import Job
from glassformer.costing.parts import Component, Part, entry_parts, exit_parts, parts_of_block
from glassformer.costing.states import states_of
from glassformer.costing.timeline import timeline_of
from glassformer.graph.wiring import layers_of


class Totals:
    """Parameters and forward FLOPs. Blocks that are alike are counted once, and multiplied."""

    def __init__(self, job: Job) -> None:
        config = job.config
        self.sizes = sizes = sizes_of(config, job.workload)
        counts: Counter[Part] = Counter()
        self.by_layer: dict[str, int] = {}
        for stack in config.stacks:
            counts.update(entry_parts(config, stack, job.unused_embedding))
            layers, held = layers_of(config, stack), {}
            for layer, count in Counter(layers).items():
                parts = parts_of_block(job, layer).values()
                counts.update(dict.fromkeys(parts, count))
                held[layer] = sum(sizes[p.parameters] for p in parts if p.component != "adapters")
            self.by_layer |= {f"{stack}.blocks.{i}": held[layer] for i, layer in enumerate(layers)}
            counts.update(exit_parts(config, stack))
        self.parts = list(counts.items())  # each with the number of blocks that have it
        self.head = next(part for part in counts if part.path == "head")
        self.parameters: Counter[Component] = Counter()
        self.flops: Counter[Component] = Counter()
        for part, count in self.parts:
            self.parameters[part.component] += count * sizes[part.parameters]
            self.flops[part.component] += count * sizes[part.flops]
        self.adapters = self.parameters.pop("adapters", 0)  # merged away after training
        self.served_flops = self.flops.total() - self.flops["adapters"]
        self.total = self.parameters.total()
        self.active = self.total
        if experts := config.experts:
            n_idle = experts.count - experts.active
            self.active -= n_idle * (self.parameters["experts"] // experts.count)


def predict(job: Job) -> dict[str, int]:
    """Under the keys of the report's JSON."""
    totals, timeline, states = Totals(job), timeline_of(job), states_of(job).bytes_by_kind()
    return {
        "parameters": totals.total,
        "flops.forward": totals.flops.total(),
        "flops.train_step": timeline.flops,
        "memory.weights_bytes": states["weights"],
        "memory.gradients_bytes": states["gradients"],
        "memory.optimizer_bytes": states["optimizer"],
        "memory.saved_activation_bytes": timeline.bytes_by_kind(timeline.saved()).total(),
        "memory.peak_bytes": timeline.peak,
        "memory.kv_cache_bytes": sum(layer.bytes for layer in kv_cache(job)),
    }
