"""Trace -> words. This picks the sentences and measures their facts; wording/ holds the words."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Formatter
from typing import Any, NamedTuple

import numpy as np

from glassformer.explanation.records import Array, Step, Trace
from glassformer.language import Language, read_wording

MAX_NAMED = 3  # of the modules or steps in one sentence

_NORMS = {"layernorm": "LayerNorm", "rmsnorm": "RMSNorm"}
_ACTIVATIONS = {"relu": "ReLU", "gelu": "GELU", "gelu_tanh": "GELU"}  # the rest are SiLU


class Told(NamedTuple):
    title: str
    text: str


@dataclass(frozen=True)
class Story:
    """All that is said about one trace, in one language."""

    steps: Mapping[str, Told]
    verdicts: Mapping[str, str]  # on the user's own steps, and on any that differs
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

    def listed(items: Sequence[str]) -> str:
        named = words["labels"]["comma"].join(items[:MAX_NAMED])
        more = {"named": named, "n": len(items) - MAX_NAMED}
        return say([words["labels"]["and_more"]], more) if len(items) > MAX_NAMED else named

    def tell(step: Step) -> tuple[Told, str]:
        entry = words["own"][step.origin] if step.origin else words["steps"][step.topic]
        facts = _facts(trace, step)
        asides = [words["asides"][key] for key in _asides(trace, step)]
        verdict = [words["verdicts"][key]] if (key := _verdict(trace, step)) else []
        text = say([entry["text"], *asides], facts)
        return Told(say([entry["title"]], facts), text), say(verdict, facts)

    told = {step.name: tell(step) for step in trace.steps}
    passages = {name: say([words["passages"][key]], facts) for name, key, facts in _passages(trace)}
    pieces = [words["passages"][key] for key in _check_passages(trace)]
    unmatched, unused = map(listed, _not_checked(trace))
    names = {"not_checked": unmatched, "unused": unused}
    passages["check"] = say(pieces, _check_facts(trace) | names)
    notes = [say([words["notes"][note.key]], note.facts) for note in trace.notes]
    if trace.departures:
        changes: dict[str, str] = {}  # one for each module
        for path, kind, detail in trace.departures:
            facts = {"path": path or words["labels"]["model"], "detail": detail}
            changes.setdefault(path, say([words["departures"][kind]], facts))
        notes.insert(0, say([words["notes"]["changed"]], {"changes": listed([*changes.values()])}))
    if unseen := _without_weights(trace):
        passages["no_weights"] = say([words["notes"]["no_weights"]], {"places": listed(unseen)})
        notes.append(passages["no_weights"])
    if trace.uncut:
        passages["summary"] = say([words["passages"]["cut_down"], passages["summary"]], {})
    return Story(
        {name: words_of_step for name, (words_of_step, _) in told.items()},
        {name: verdict for name, (_, verdict) in told.items() if verdict},
        passages,
        notes,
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
    # A change, such as ALiBi, may well bring in the positions that the config leaves out.
    yield from (key for key in step.asides if not (trace.departures and key == "no_positions"))
    if step.topic == "scaled" and f"{step.stack}.embedding.positions" in trace.values:
        yield "against_positions"


def _verdict(trace: Trace, step: Step) -> str | None:
    """The key of what the check says of a step. A textbook step that agrees needs no word."""
    check = trace.check
    verdict, finding = check.verdict_on(step.name), check.findings.get(step.name)
    if verdict == "passed":
        return step.origin and ("agrees_twice" if step.parameters else "agrees")
    if verdict == "failed" and finding in (None, "unmatched"):
        return "no_such_step" if step.origin in ("added", "code", "hook", "pre_hook") else "differs"
    return finding


def _without_weights(trace: Trace) -> list[str]:
    """The attention modules that show no weights."""
    kinds = {"encoder": ["attention"], "decoder": ["attention"]}
    if trace.config.has_encoder:
        kinds["decoder"].append("cross")
    paths = (
        f"{stack}.blocks.{layer}.{kind}"
        for stack, depth in trace.depths.items()
        for layer in range(depth)
        for kind in kinds[stack]
    )
    return [path for path in paths if f"{path}.core.weights" not in trace.values]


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
        "module": step.module,
        "gap": trace.check.differences.get(step.name, 0.0),
        "which": step.name.rpartition(".")[2][0].upper(),  # Q, K or V, in a step of their heads
        "norm": _NORMS[config.norm],
        "activation": _ACTIVATIONS.get(config.activation, "SiLU"),
    }
    for more in step.asides.values():
        facts |= more
    if step.origin:
        return facts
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


def _not_checked(trace: Trace) -> tuple[list[str], list[str]]:
    """The steps that match no formula, and the added modules that never ran."""
    names = trace.check.not_checked
    unused = [name for name in names if trace.check.findings[name] == "unused"]
    return [name for name in names if name not in unused], unused


def _check_passages(trace: Trace) -> Iterator[str]:
    check = trace.check
    if not trace.departures and not check.not_checked:
        yield "check_passed" if check.passed else "check_failed"
        return
    if check.failures:
        yield "step_differs" if check.failures[0] in trace.values else "step_missing"
    else:
        yield "chain_differs" if check.differs else "steps_agree"
    unmatched, unused = _not_checked(trace)
    if unmatched:
        yield "some_not_checked"
    if unused:
        yield "some_unused"
    yield "no_chain" if check.chain_difference is None else "chain"
    if check.differs:
        yield "may_be_meant"
    yield "how_checked"


def _check_facts(trace: Trace) -> dict[str, Any]:
    check = trace.check
    return {
        "largest": check.largest_difference,
        "size": check.sizes[max(check.differences, key=check.differences.__getitem__)],
        "chain": math.nan if check.chain_difference is None else check.chain_difference,
        "n": len(check.differences.keys() - set(check.not_checked)),
        "n_failures": len(check.failures),
        "first": [*check.failures, "head"][0],
    }


def _passages(trace: Trace) -> Iterator[tuple[str, str, Mapping[str, Any]]]:
    """Each passage's name, the key of its wording, and its facts."""
    config, names = trace.config, trace.token_names
    for name in ("encoder_weights", "decoder_weights", "cross_weights", "lens"):
        yield name, name, {}
    size = trace.traced._asdict() | {"D": config.d_model, "H": config.n_heads}
    size |= {"layers": trace.depths["decoder"], "encoder_layers": trace.depths.get("encoder")}
    yield "summary", "summary_translator" if config.has_encoder else "summary_decoder", size
    yield "parameters", "parameters", size

    guess = {"last": trace.example.inputs.names[-1], "best": names[trace.guesses.ids[-1, 0]]}
    odds = {"probability": trace.guesses.probabilities[-1, 0], "even": 1 / config.vocab_size}
    yield "prediction", "prediction", guess | odds

    if decoding := trace.decoding:
        tokens = {"token": names[decoding.token], "following": names[decoding.following]}
        work = {"flops": decoding.flops, "uncached": decoding.uncached_flops}
        read = {"n": decoding.n_cached, "difference": decoding.difference}
        yield (
            "decoding",
            "decoding" if decoding.agrees else "decoding_differs",
            tokens | work | read,
        )
    if training := trace.training:
        before, after = training.loss_before, training.loss_after
        facts = {"loss": before, "V": config.vocab_size, "even": math.log(config.vocab_size)}
        yield "targets", "targets", facts
        yield from ((name, name, vars(training.tuning)) for name in ("gradient", "flow", "adam"))
        outcome = "loss_fell" if after < before else "loss_did_not_fall"
        yield "outcome", outcome, {"before": before, "after": after}
