"""Trace -> words. This picks the sentences and measures their facts; wording/ holds the words."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from string import Formatter
from typing import Any, NamedTuple

import numpy as np

from glassformer.explanation.records import Array, Step, Trace
from glassformer.language import Language, read_wording

_NORMS = {"layernorm": "LayerNorm", "rmsnorm": "RMSNorm"}
_ACTIVATIONS = {"relu": "ReLU", "gelu": "GELU", "gelu_tanh": "GELU"}  # the rest are SiLU


class Told(NamedTuple):
    title: str
    text: str


@dataclass(frozen=True)
class Story:
    """All that is said about one trace, in one language."""

    steps: Mapping[str, Told]
    passages: Mapping[str, str]
    notes: list[str]
    labels: Mapping[str, str]


def wording(language: Language) -> dict[str, Any]:
    return read_wording(Path(__file__).with_name("wording"), language)


def narrate(trace: Trace, language: Language, brief: bool = False) -> Story:
    """A `brief` story keeps only the gist of each piece of wording: what comes before its ¶."""
    words, kept = wording(language), 1 if brief else None

    def say(pieces: list[str], facts: Mapping[str, Any]) -> str:
        parts = (part.strip() for piece in pieces for part in piece.split("¶")[:kept])
        return _fill(words["labels"]["separator"].join(filter(None, parts)), **facts)

    def tell(step: Step) -> Told:
        entry, facts = words["steps"][step.topic], _facts(trace, step)
        asides = [words["asides"][key] for key in _asides(trace, step)]
        return Told(say([entry["title"]], facts), say([entry["text"], *asides], facts))

    passages = {name: say([words["passages"][key]], facts) for name, key, facts in _passages(trace)}
    if trace.uncut:
        passages["summary"] = say([words["passages"]["cut_down"], passages["summary"]], {})
    return Story(
        {step.name: tell(step) for step in trace.steps},
        passages,
        [say([words["notes"][note.key]], note.facts) for note in trace.notes],
        words["labels"],
    )


def figure(value: float) -> str:
    """Three significant digits, with no exponent for everyday sizes."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else f"{100 * share:.2g}%"


class _Filler(Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if "|" in format_spec:
            return f"{value:,} {format_spec.split('|')[value != 1]}"
        own = {"#": figure, "%": percent}.get(format_spec)
        return own(value) if own else format(value, format_spec)


_fill = _Filler().format


def _asides(trace: Trace, step: Step) -> Iterator[str]:
    yield from step.asides
    if step.topic == "scaled" and f"{step.stack}.embedding.positions" in trace.values:
        yield "against_positions"


def _facts(trace: Trace, step: Step) -> dict[str, Any]:
    config, inputs = trace.config, [trace[name] for name in step.inputs.values()]
    facts = {
        "D": config.d_model,
        "root_D": math.sqrt(config.d_model),
        "H": config.n_heads,
        "G": config.kv_heads,
        "group": config.n_heads // config.kv_heads,
        "E": config.d_head,
        "F": config.d_ff,
        "V": (step.stack == "encoder" and config.source_vocab_size) or config.vocab_size,
        "n": step.shape[1],
        "which": step.name.rpartition(".")[2][0].upper(),  # Q, K or V, in a step of their heads
        "norm": _NORMS[config.norm],
        "activation": _ACTIVATIONS.get(config.activation, "SiLU"),
    }
    for more in step.asides.values():
        facts |= more
    if step.operation == "activation":
        facts["negative"] = float((inputs[0] < 0).mean())
    if step.operation != "ids" and step.part in ("embedding", "add"):
        lengths = map(_mean_length, [trace[step.name], *inputs])
        facts |= dict(zip(("length", "input_length", "other_length"), lengths, strict=False))
    if step.topic == "placed":
        facts["ratio"] = _ratio(*inputs)
    positions = trace.values.get(f"{step.stack}.embedding.positions")
    if step.topic == "scaled" and positions is not None:
        facts["position_length"] = _mean_length(positions)
        facts["ratio_before"] = _ratio(inputs[0], positions)
        facts["ratio_after"] = _ratio(trace[step.name], positions)
    return facts


def _mean_length(vectors: Array) -> float:
    return float(np.linalg.norm(vectors, axis=-1).mean())


def _ratio(vectors: Array, others: Array) -> float:
    return _mean_length(vectors) / _mean_length(others) if others.any() else math.inf


def _passages(trace: Trace) -> Iterator[tuple[str, str, Mapping[str, Any]]]:
    """Each passage's name, the key of its wording, and its facts."""
    config, check, names = trace.config, trace.check, trace.token_names
    for name in ("encoder_weights", "decoder_weights", "cross_weights", "lens"):
        yield name, name, {}
    size = trace.traced._asdict() | {"D": config.d_model, "H": config.n_heads}
    size |= {"layers": config.n_layers, "encoder_layers": config.n_encoder_layers}
    yield "summary", "summary_translator" if config.has_encoder else "summary_decoder", size
    yield "parameters", "parameters", size

    guess = {"last": trace.example.inputs.names[-1], "best": names[trace.guesses.ids[-1, 0]]}
    odds = {"probability": trace.guesses.probabilities[-1, 0], "even": 1 / config.vocab_size}
    yield "prediction", "prediction", guess | odds

    gaps = {"largest": check.largest_difference, "chain": check.chain_difference}
    gaps["size"] = check.sizes[max(check.differences, key=check.differences.__getitem__)]
    steps = {"n": len(check.differences), "first": [*check.failures, "head"][0]}
    yield "check", "check_passed" if check.passed else "check_failed", gaps | steps

    if decoding := trace.decoding:
        tokens = {"token": names[decoding.token], "following": names[decoding.following]}
        work = {"flops": decoding.flops, "uncached": decoding.uncached_flops}
        read = {"n": decoding.n_cached, "difference": decoding.difference}
        yield "decoding", "decoding", tokens | work | read
    if training := trace.training:
        before, after = training.loss_before, training.loss_after
        facts = {"loss": before, "V": config.vocab_size, "even": math.log(config.vocab_size)}
        yield "targets", "targets", facts
        yield from ((name, name, vars(training.tuning)) for name in ("gradient", "flow", "adam"))
        outcome = "loss_fell" if after < before else "loss_did_not_fall"
        yield "outcome", outcome, {"before": before, "after": after}
