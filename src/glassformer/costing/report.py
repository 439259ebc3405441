"""Everything that `cost` found, as the terminal, the page and the JSON all show it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from glassformer.costing.advice import Advice
from glassformer.costing.architecture import Architecture
from glassformer.costing.commands import ModelArguments, cost_command, train_command
from glassformer.costing.figures import Totals, predict
from glassformer.costing.formula import Sizes
from glassformer.costing.hardware import GPU, UTILIZATION
from glassformer.costing.inference import WEIGHT_BITS, decode_formula, kv_cache
from glassformer.costing.job import Job
from glassformer.costing.plan import CapacityPlan, Fit
from glassformer.costing.timeline import Timeline, timeline_of

Figures = Mapping[str, int]  # under the JSON's keys, such as "memory.peak_bytes"
KEYS = (
    *("parameters", "flops.forward", "flops.train_step", "memory.weights_bytes"),
    *("memory.gradients_bytes", "memory.optimizer_bytes", "memory.saved_activation_bytes"),
    *("memory.peak_bytes", "memory.kv_cache_bytes"),
)
_SMALL_PEAK = 50_000_000  # below this, a step's many tiny tensors are worth more than 1%


class Comparison(NamedTuple):
    """One job's figures, beside those of them that were measured."""

    job: Job
    measured: Figures
    on_meta: bool = False
    reduced: Mapping[str, int | str] = {}  # what was changed, so that the machine could run it
    traced: Figures | None = None  # in place of the formulas'
    varies: bool = False  # shapes depend on values, so that no two steps need be alike

    @property
    def predicted(self) -> Figures:
        return predict(self.job) if self.traced is None else self.traced

    def rows(self) -> list[tuple[str, int, int, bool]]:
        """Each key, its predicted and measured values, and whether they agree as promised."""
        predicted, measured = self.predicted, self.measured
        both = [(key, predicted[key], measured[key]) for key in KEYS if key in measured]
        return [(key, a, b, abs(a - b) <= self._slack(key)) for key, a, b in both]

    def _slack(self, key: str) -> float:
        if self.varies and key.endswith(("forward", "step", "activation_bytes", "peak_bytes")):
            return 0.05 * self.measured[key]
        is_ours, on_cpu = self.job.stack == "glassformer", self.job.workload.device == "cpu"
        inexact = ("peak",) if is_ours and on_cpu else ("peak", "saved", "weights")
        if not any(word in key for word in inexact):
            return 0
        share = 0.03 if not on_cpu else 0.01 if is_ours else 0.02
        return share * max(self.measured[key], _SMALL_PEAK)


@dataclass(frozen=True, repr=False)
class BaseReport:
    """What was asked, whether the formulas answer it or a trace does."""

    name: str
    job: Job
    gpu: GPU | None = None
    tokens: int | None = None
    utilization: float = UTILIZATION
    caveats: tuple[str, ...] = ()  # keys of the wording's notes
    comparisons: tuple[Comparison, ...] = ()
    arguments: ModelArguments = field(default=ModelArguments(), kw_only=True)

    @property
    def parameters(self) -> int:
        raise NotImplementedError

    @property
    def agrees(self) -> bool | None:
        """Whether every measured figure is as predicted. None if nothing was measured."""
        verdicts = [agrees for each in self.comparisons for *_, agrees in each.rows()]
        return all(verdicts) if verdicts else None

    @property
    def cache_type(self) -> str:
        return self.job.workload.precision.removesuffix("-mixed")

    def commands(self, advice: Advice, gpu: GPU) -> tuple[str, str | None]:
        """The `cost` command for the advice, and the `train` command if there is one."""
        train = None if "long" in self.caveats else train_command(self.arguments, advice.job)
        return cost_command(self.arguments, advice.job, gpu), train

    def weights_by_bits(self) -> dict[int, int]:
        return {bits: -(-self.parameters * bits // 8) for bits in WEIGHT_BITS}

    def _record(
        self, method: str, record: dict[str, Any], plan: CapacityPlan | None, fits: bool | None
    ) -> dict[str, Any]:
        job, by_bits = self.job, self.weights_by_bits().items()
        setup = {"stack": job.stack, "gpus": job.gpus, "sharding": job.sharding, "adam": job.adam}
        record["memory"]["weights_by_bits_bytes"] = {str(bits): size for bits, size in by_bits}
        record["memory"]["kv_cache_type"] = self.cache_type
        return {
            "model": self.name,
            "family": job.family,
            "method": method,
            "workload": vars(job.workload) | setup,
            **record,
            **({"fits": fits} if self.gpu else {}),
            "plan": plan and self._plan_record(plan),
            **(self._verification() if self.comparisons else {}),
        }

    def _plan_record(self, plan: CapacityPlan) -> dict[str, Any]:
        sizes = ("tensor_bytes", "allocator_bytes", "context_bytes", "needed_bytes")
        return {key: getattr(plan, key) for key in (*sizes, "tokens", "flops", "utilization")} | {
            "gpus": [_fit_record(fit) for fit in plan.fits],
            "other_gpus": [gpu.name for gpu in plan.other_gpus],
            "obstacle": plan.job.obstacle,
            "change_for": plan.target.name,
            "change": plan.change and self._advice_record(plan.change, plan.target),
            "on_more_gpus": plan.scaled and self._advice_record(plan.scaled, plan.target),
        }

    def _advice_record(self, advice: Advice, gpu: GPU) -> dict[str, Any]:
        command, train = self.commands(advice, gpu)
        return {
            "flags": list(advice.flags),
            "command": command,
            "train_command": train,
            "gpus": advice.job.gpus,
            "peak_bytes": advice.peak,
            "obstacle": advice.job.obstacle,
        }

    def _verification(self) -> dict[str, Any]:
        """A figure that could not be measured on the job as given is null."""
        first, *smaller = self.comparisons
        device = "meta" if first.on_meta else self.job.workload.device
        record = {
            "measured": nested(dict.fromkeys(KEYS) | dict(first.measured)),
            "measured_on": device if first.measured else None,
            "agrees": self.agrees,
        }
        for each in smaller:
            both = {"predicted": nested(each.predicted), "measured": nested(each.measured)}
            record["reduced"] = {"changes": dict(each.reduced), **both}
        return record


@dataclass(frozen=True, repr=False)
class Report(BaseReport):
    # For advice on another stack.
    architecture: Architecture | None = field(default=None, compare=False)

    @cached_property
    def totals(self) -> Totals:
        return Totals(self.job)

    @cached_property
    def figures(self) -> Figures:
        return predict(self.job)

    @cached_property
    def sizes(self) -> Sizes:
        """The model's symbols, and some for the results that the working builds on."""
        totals, timeline, passes = self.totals, self.timeline, self.job.workload.accumulation
        forward, again = totals.flops.total(), timeline.repeated_flops // passes
        update = timeline.spans[-1].stage.flops
        backward = (timeline.flops - update) // passes - forward - again
        config = self.job.config
        n_attentions = config.n_layers * (1 + config.has_encoder) + config.n_encoder_layers
        sizes = Sizes(totals.sizes, L=n_attentions, A=passes)
        sizes.update(N=totals.active, Nt=totals.total, Wf=forward, Wb=backward, Wr=again, Wo=update)
        return sizes

    @cached_property
    def plan(self) -> CapacityPlan:
        return CapacityPlan(self.job, self.gpu, self.tokens, self.utilization, self.architecture)

    @property
    def timeline(self) -> Timeline:
        return timeline_of(self.job)

    @property
    def parameters(self) -> int:
        return self.totals.total

    @property
    def peak_bytes(self) -> int:
        return self.timeline.peak

    @property
    def fits(self) -> bool | None:
        """On the GPU that was named, if one was."""
        return self.plan.fits_target if self.gpu else None

    def other_flops(self) -> dict[str, int]:
        job, totals, workload = self.job, self.totals, self.job.workload
        head = totals.sizes[totals.head.flops]
        return {
            "recomputed": self.timeline.repeated_flops,
            # Reading a prompt needs logits at its last position alone.
            "prompt": totals.served_flops - head // workload.seq * (workload.seq - 1),
            "decode_token": totals.sizes[decode_formula(job)],
            # Rules of thumb: Kaplan et al. (2020), and with attention, Chowdhery et al. (2022).
            "six_nd": self.sizes["6·N"] * workload.step_tokens,
            "palm": self.sizes["6·N + 12·L·H·E·T"] * workload.step_tokens,
        }

    def to_dict(self) -> dict[str, Any]:
        job, totals, timeline = self.job, self.totals, self.timeline
        record, span = nested(self.figures), timeline.spans[timeline.peak_index]
        record["flops"] |= self.other_flops() | {"forward_by_component": dict(+totals.flops)}
        record["memory"] |= {
            "peak_at": {"phase": span.phase, "module": timeline.peak_module},
            "at_peak_bytes": dict(+timeline.bytes_by_kind(timeline.alive_at_peak())),
            "saved_by_kind_bytes": dict(timeline.bytes_by_kind(timeline.saved())),
            "kv_cache_by_layer_bytes": [layer.bytes for layer in kv_cache(job)],
        }
        record |= {
            "active_parameters": totals.active,
            "adapter_parameters": totals.adapters,
            "parameters_by_component": dict(+totals.parameters),
            "parameters_by_layer": totals.by_layer,
        }
        return self._record("formula", record, self.plan, self.fits)


def _fit_record(fit: Fit) -> dict[str, Any]:
    answers = fit._asdict()
    return answers.pop("gpu")._asdict() | answers


def nested(figures: Mapping[str, int | None]) -> dict[str, Any]:
    """{"flops.forward": 1} -> {"flops": {"forward": 1}}."""
    record: dict[str, Any] = {}
    for key, value in figures.items():
        group, _, name = key.rpartition(".")
        (record.setdefault(group, {}) if group else record)[name] = value
    return record
