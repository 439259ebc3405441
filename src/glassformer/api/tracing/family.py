"""A Hugging Face model that the formulas do not describe, as transformers builds and runs it."""

import traceback
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import nn

from glassformer.api.tracing.job import Traced
from glassformer.api.tracing.their_cache import caches_of
from glassformer.api.tracing.their_changes import with_changes
from glassformer.api.tracing.their_parts import TheirParts
from glassformer.api.tracing.their_trace import TheirTrace
from glassformer.config.fields import MAX_SIZE
from glassformer.config.model import ModelConfig
from glassformer.config.workload import Workload
from glassformer.costing.architecture import too_few_positions
from glassformer.costing.job import Job, SoftwareStack
from glassformer.costing.serving.record import ServedModel
from glassformer.costing.states import for_states
from glassformer.costing.traced_pass import (
    HeldTensor,
    TracedPass,
    TracedStates,
    least_bytes,
    whole_step,
)
from glassformer.errors import UserError
from glassformer.families.describe import left_out
from glassformer.phrases import Phrase
from glassformer.verify.dataless import needs_values
from glassformer.verify.harnesses import TransformersHarness
from glassformer.verify.their_model import text_config, their_model
from glassformer.verify.trace import one_pass, undisturbed


class TracedFamily:
    """It takes the place of an `Architecture`. Of its `config`, only the main sizes are true.

    `refusal` is why the formulas' reader would not take a family that it knows. If transformers
    fails too, that is the better message.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        changes: Mapping[str, Any],
        is_trainable: bool = False,
        refusal: UserError | None = None,
    ) -> None:
        self.values, self._is_trainable = with_changes(values, changes), is_trainable
        self._refusal = refusal
        with undisturbed(), torch.device("meta"):
            self._model = their_model(self.values, Workload())
        self._parts, self._text = TheirParts(self._model), text_config(self._model.config)
        self._weights = tuple(self._parts.weights())
        self._layers = [self._parts.layer_of(weight.name) for weight in self._weights]
        self._states: dict[Job, TracedStates] = {}
        self._traces: dict[Workload, TheirTrace] = {}  # each serves passes of any size
        self._passes: dict[tuple[Workload, bool], TracedPass] = {}
        self.config = self._outline()
        self._is_explicit = (  # whatever it is asked for
            self._text._attn_implementation == "eager"
            and self._parts.parameters_by_component["attention"] > 0
        )

    def job(self, workload: Workload, stack: SoftwareStack, **setup: Any) -> Job:
        parts = self._parts.parameters_by_component
        notes = {
            "explicit_only": self._is_explicit and workload.attention == "fused",
            "traced_code": self.values.get("auto_map"),
            "traced_experts": parts["experts"],
            "traced_recurrent": parts["recurrent"],
        }
        return Job(
            self.config,
            self._as_run(workload),
            stack,
            family=self.values["model_type"],
            left_out=(*left_out(self.values, workload), *(key for key in notes if notes[key])),
            is_trainable=self._is_trainable,
            **setup,
        )

    def stretched(self, length: int) -> "TracedFamily":
        tokens = self._model.get_input_embeddings()
        tables = (
            x for x in self._model.modules() if isinstance(x, nn.Embedding) and x is not tokens
        )
        if any(0 <= len(table.weight) - self.config.context <= 2 for table in tables):  # learned
            raise too_few_positions(length, self.config.context)
        longer = copy(self)
        longer.config = self.config.replace(context=length)
        return longer

    def describe(self) -> dict[str, Any]:
        by_component = self._parts.parameters_by_component
        idle = by_component["experts"] * (1 - self._parts.active_share)
        return {
            "source": f"{type(self._model).__name__}, transformers {version('transformers')}",
            "parameters_by_component": by_component,
            "parameters_by_layer": self._parts.parameters_by_layer(),
            "idle_parameters": round(idle),
        }

    def trace(self, job: Job, reads_prompt: bool = True) -> Traced:
        """Jobs that differ in their optimizer or their devices alone share one pass."""
        one_pass(workload := self._as_run(job.workload))  # which refuses one that is too large
        workload = replace(workload, optimizer="sgd", accumulation=min(2, workload.accumulation))
        key, counted = (workload, job.has_bf16), {"parameters": sum(self._parts.sizes.values())}
        if key in self._passes and not reads_prompt:
            figures, levels = whole_step(job, self._passes[key])
            return Traced(counted | figures, levels)
        kind = replace(workload, batch=1, seq=1, source_seq=None, accumulation=1)
        trace = self._traces.pop(kind, None) or TheirTrace(self.values, kind)
        try:
            self._passes[key] = trace.trace_pass(workload, job.has_bf16)
            prompt, flops = trace.trace_prompt(workload) if reads_prompt else ({}, {})
        except UserError as error:
            return Traced(counted, obstacle=str(error).rstrip("."))
        except Exception as error:  # their code may fail in any way
            return Traced(counted, obstacle=self._obstacle(error))
        if not reads_prompt:  # which would have left the model unfit for training
            self._traces[kind] = trace
        figures, levels = whole_step(job, self._passes[key])
        by_component = TheirParts(trace.model).flops_by_component(flops) if flops else {}
        return Traced(counted | figures | prompt, levels, by_component)

    def least_bytes(self, job: Job) -> int:
        if (key := for_states(job)) not in self._states:
            self._states[key] = TracedStates(key, self._held(key.workload))
        return least_bytes(job, self._states[key], self._parts.widens_logits)

    def cut_down(self, cuts: Mapping[str, int], job: Job, device: torch.device) -> "TracedFamily":
        return TracedFamily(self.values, {k: cuts[k] for k in cuts if k in vars(job.config)})

    def harness(self, job: Job, device: torch.device) -> TransformersHarness:
        return TransformersHarness(self.values, job.workload, device, job.adam_kernel)

    def served_model(self) -> ServedModel:
        n_heads = self._size("num_attention_heads")
        try:
            caches = tuple(caches_of(self.values, n_heads))
        except Exception as error:
            raise UserError(
                f"This model's cache could not be traced ({self._obstacle(error)}), so --serve has "
                "no answer. Without --serve you get its parameters."
            ) from error
        notes = [key for key in left_out(self.values) if key in ("vision", "audio", "extra_heads")]
        notes += ["traced_code"] if self.values.get("auto_map") else []
        return ServedModel(
            self._weights,
            caches,
            self.config.d_model,
            n_heads,
            None if self.config.context == MAX_SIZE else self.config.context,
            self._parts.active_share,
            self.values,
            ("traced_cache", *notes),
            "trace",
        )

    def _held(self, workload: Workload) -> list[HeldTensor]:
        """The weights without their adapters and scales, which only a trace would find."""
        width, held = 2 if workload.precision == "bf16" else 4, []
        for weight, layer in zip(self._weights, self._layers, strict=True):
            rows = weight.shape[0] if weight.shape else 1
            is_packed = workload.quantize and weight.role == "linear"
            size = (weight.size // rows // 2, 1) if is_packed else (weight.size // rows, width)
            held.append(HeldTensor(layer, rows, *size, trained=not workload.lora_rank))
        return held

    def _as_run(self, workload: Workload) -> Workload:
        return replace(workload, attention="explicit") if self._is_explicit else workload

    def _obstacle(self, error: Exception) -> str:
        if self._refusal and not needs_values(error):
            raise self._refusal from error
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if "transformers" in Path(frame.filename).parts]
        own = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        cause = Phrase("it reads values") if needs_values(error) else own
        if not theirs:
            return cause
        line, file = theirs[-1].lineno, Path(theirs[-1].filename).name
        return Phrase("{cause}, at line {line} of {file}", cause=cause, line=line, file=file)

    def _size(self, *names: str, default: int = 1) -> int:
        sizes = (getattr(self._text, name, None) for name in names)
        return next((x for x in sizes if isinstance(x, int) and 0 < x <= MAX_SIZE), default)

    def _outline(self) -> ModelConfig:
        has_encoder = self._text.is_encoder_decoder
        return ModelConfig(
            vocab_size=self._size("vocab_size"),
            d_model=self._size("hidden_size"),
            n_layers=self._size("decoder_layers", "num_decoder_layers", "num_hidden_layers"),
            n_encoder_layers=self._size("encoder_layers", "num_layers") if has_encoder else 0,
            context=self._size("max_position_embeddings", "max_seq_len", default=MAX_SIZE),
            n_heads=1,
            d_ff=1,
            positions="none",
        )
