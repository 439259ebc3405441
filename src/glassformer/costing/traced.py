"""What `cost` found by tracing a model that the formulas do not describe."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from glassformer.costing.advice import Peaks
from glassformer.costing.job import Job
from glassformer.costing.plan import CapacityPlan
from glassformer.costing.report import KEYS, BaseReport, Figures, nested

Level = tuple[str, str, Counter[str]]  # a phase, a module, and the bytes alive by category


@dataclass(frozen=True, repr=False, kw_only=True)
class TracedReport(BaseReport):
    """A figure that could not be traced is absent from `figures`, and null in the JSON."""

    # Of a changed model: a module's path, how it is changed, and a detail.
    departures: Sequence[tuple[str, str, str]] = ()
    source: str | None = None  # of another family: its class, and the version of transformers
    figures: Figures
    gpu_figures: Figures  # of the plan's job
    idle_parameters: int = 0  # of the experts that a token does not visit
    parameters_by_component: Mapping[str, int] = field(compare=False)
    parameters_by_layer: Mapping[str, int] = field(compare=False)
    flops_by_component: Mapping[str, int] = field(compare=False)
    levels: Sequence[Level] = field(compare=False)
    gpu_at_peak: Mapping[str, int] = field(compare=False)  # the plan's bytes, by category
    peak_of: Callable[[Job], int | None] = field(compare=False)  # traces another job
    least_of: Callable[[Job], int] = field(compare=False)  # a lower bound, without a trace
    obstacle: str | None  # where tensors without data would not do

    @property
    def parameters(self) -> int:
        return self.figures["parameters"]

    @property
    def peak_bytes(self) -> int | None:
        return self.figures.get("memory.peak_bytes")

    @property
    def at_peak(self) -> Level:
        return max(self.levels, key=lambda level: level[2].total())

    @cached_property
    def plan(self) -> CapacityPlan | None:
        """It takes a trace of its own, so there is one only if a GPU or a time was asked about."""
        if not (self.gpu or self.tokens) or "memory.peak_bytes" not in self.gpu_figures:
            return None
        asked, peaks = (self.gpu, self.tokens, self.utilization), Peaks(self.least_of, self.peak_of)
        return CapacityPlan(self.job, *asked, traced=self.gpu_figures, peaks=peaks)

    @property
    def fits(self) -> bool | None:
        """On the GPU that was named. With no trace, the model states may still rule it out."""
        if self.gpu and self.plan:
            return self.plan.fits_target
        is_too_large = self.gpu and self.least_of(self.job) > self.gpu.tensor_budget
        return False if is_too_large else None

    def to_dict(self) -> dict[str, Any]:
        record = nested(dict.fromkeys(KEYS) | dict(self.figures))
        if self.levels:
            phase, module, alive = self.at_peak
            record["flops"]["forward_by_component"] = dict(self.flops_by_component)
            record["memory"] |= {
                "peak_at": {"phase": phase, "module": module},
                "at_peak_bytes": dict(+alive),
            }
        record |= {
            "parameters_by_component": dict(self.parameters_by_component),
            "parameters_by_layer": dict(self.parameters_by_layer),
            "departures": [{"module": path, "kind": kind} for path, kind, _ in self.departures],
        }
        if self.source:
            active = self.parameters - self.idle_parameters
            record |= {"traced_from": self.source, "active_parameters": active}
        return self._record("trace", record, self.plan, self.fits)
