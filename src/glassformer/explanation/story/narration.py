"""Trace -> words. This picks the sentences, and wording/ holds them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from glassformer.explanation.records import Decoding, Step, Trace
from glassformer.explanation.story.facts import step_facts
from glassformer.explanation.story.passage import Narrated, Passage
from glassformer.explanation.story.sentences import fill, wording
from glassformer.language import Language

MAX_NAMED = 3  # of the modules or steps in one sentence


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


class Facts(NamedTuple):
    """What there is to say of a trace, in any language."""

    steps: Mapping[str, Mapping[str, Any]]
    passages: list[Passage]


def facts_of(trace: Trace) -> Facts:
    return Facts({step.name: step_facts(trace, step) for step in trace.steps}, [*_passages(trace)])


def narrate(
    trace: Trace, language: Language, brief: bool = False, known: Facts | None = None
) -> Story:
    """A `brief` story keeps only the gist of each piece of wording: what comes before its ¶."""
    words, kept, known = wording(language), 1 if brief else None, known or facts_of(trace)
    if trace.config.encoder_only:
        words = words | {key: words[key] | own for key, own in words["encoder_only"].items()}

    def say(pieces: list[str], facts: Mapping[str, Any]) -> str:
        parts = (part.strip() for piece in pieces for part in piece.split("¶")[:kept])
        text = words["labels"]["separator"].join(filter(None, parts))
        return fill(text, **facts) if "{" in text else text

    def listed(items: Sequence[str]) -> str:
        named = words["labels"]["comma"].join(items[:MAX_NAMED])
        more = {"named": named, "n": len(items) - MAX_NAMED}
        return say([words["labels"]["and_more"]], more) if len(items) > MAX_NAMED else named

    def tell(step: Step) -> tuple[Told, str]:
        entry = words["own"][step.origin] if step.origin else words["steps"][step.topic]
        entry, facts = entry | entry.get(step.variant, {}), known.steps[step.name]
        asides = [words["asides"][key] for key in _asides(trace, step)]
        verdict = [words["verdicts"][key]] if (key := _verdict(trace, step)) else []
        text = say([entry["text"], *asides], facts)
        return Told(say([entry["title"]], facts), text), say(verdict, facts)

    told = {step.name: tell(step) for step in trace.steps}
    passages = {
        name: say([words["passages"][key] for key in keys], facts)
        for name, keys, facts in known.passages
    }
    if "check" not in trace.left_out:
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
    if unseen := _without_routing(trace):
        notes.append(say([words["notes"]["no_routing"]], {"places": listed(unseen)}))
    if trace.uncut:
        passages["summary"] = say([words["passages"]["cut_down"], passages["summary"]], {})
    return Story(
        {name: words_of_step for name, (words_of_step, _) in told.items()},
        {name: verdict for name, (_, verdict) in told.items() if verdict},
        passages,
        notes,
        words["labels"],
    )


def _asides(trace: Trace, step: Step) -> Iterator[str]:
    # A change, such as ALiBi, may well bring in the positions that the config leaves out.
    untrue = {"no_positions"} if trace.departures else set()
    if "rotary" in step.asides and not trace.departures and not trace.layers_with("rotate"):
        untrue.add("rotary")  # every layer passes it by
    yield from (key for key in step.asides if key not in untrue)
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
    """The attention modules that show no weights, although their kind has some."""
    kinds = {"encoder": ["attention"], "decoder": ["attention"]}
    if trace.config.has_encoder:
        kinds["decoder"].append("cross")
    paths = (
        f"{stack}.blocks.{layer}.{kind}"
        for stack, depth in trace.depths.items()
        for layer in range(depth)
        for kind in kinds[stack]
        if (stack, kind) != ("decoder", "attention") or not trace.config.has_linear_attention(layer)
    )
    return [path for path in paths if f"{path}.core.weights" not in trace.values]


def _without_routing(trace: Trace) -> list[str]:
    stack, shown = trace.config.main_stack, trace.routing()
    layers = filter(trace.config.has_experts, range(trace.depths[stack]))
    return [f"{stack}.blocks.{layer}.ffn" for layer in layers if layer not in shown]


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
        "n": check.n_recomputed,
        "n_failures": len(check.failures),
        "first": [*check.failures, "head"][0],
    }


def _passages(trace: Trace) -> Iterator[Passage]:
    config, example, names = trace.config, trace.example, trace.token_names
    for name in ("encoder_weights", "decoder_weights", "cross_weights"):
        yield name, [name, "sinks"] if config.sinks else [name], {}
    yield "lens", ["lens"], {}
    unusual = [name for name in ("experts", "linear_attention") if getattr(config, name)]
    yield "sums", ["sums", *(f"sums_{name}" for name in unusual)], {}
    layers = range(trace.depths[config.main_stack])
    if n_linear := sum(map(config.has_linear_attention, layers)):
        yield "linear_layers", ["linear_layers"], {"n": n_linear, "layers": len(layers)}
    size = trace.traced._asdict() | {"D": config.d_model, "H": config.n_heads}
    size |= {"layers": len(layers), "encoder_layers": trace.depths.get("encoder")}
    yield "summary", ["summary_translator" if config.has_encoder else "summary"], size
    yield "parameters", ["parameters"], size

    ids, probabilities = (part[example.place] for part in trace.guesses)
    guess = {"token": example.inputs.names[example.place], "best": names[ids[0]]}
    odds = {"probability": probabilities[0], "even": 1 / config.vocab_size}
    is_unmasked = config.encoder_only and not example.masks
    yield "prediction", ["prediction_unmasked" if is_unmasked else "prediction"], guess | odds

    for chapter in vars(trace).values():
        if isinstance(chapter, Narrated):
            yield from chapter.passages(trace)
    if trace.routing():
        yield from _routing_passages(trace)
    if trace.decoding:
        yield _decoding_passage(trace, trace.decoding)
    if training := trace.training:
        before, after = training.loss_before, training.loss_after
        facts = {"loss": before, "V": config.vocab_size, "even": math.log(config.vocab_size)}
        yield "targets", ["targets"], facts
        weight = trace.routing() and config.value_of("experts.balancing_weight")
        yield "gradient", ["gradient", "balancing"] if weight else ["gradient"], {"weight": weight}
        yield from ((name, [name], vars(training.tuning)) for name in ("flow", "adam"))
        outcome = "loss_fell" if after < before else "loss_did_not_fall"
        yield "outcome", [outcome], {"before": before, "after": after}


def _routing_passages(trace: Trace) -> Iterator[Passage]:
    routings = list(trace.routing().values())
    (n, K), X = routings[0].chosen.shape, len(routings[0].loads)
    held = sum(step.parameters for step in trace.steps if step.operation == "experts")
    yield "experts", ["experts"], {"K": K, "X": X, "held": held, "used": held * K // X}
    busiest = max(int(routing.loads.max()) for routing in routings)
    yield "loads", ["loads"], {"even": n * K / X, "busiest": busiest, "n": n}


def _decoding_passage(trace: Trace, decoding: Decoding) -> Passage:
    """What is said of the cache follows what it really holds."""
    shapes, names = decoding.cache_shapes, trace.token_names
    facts = vars(decoding) | {"token": names[decoding.token], "next": names[decoding.following]}
    facts |= {kind: " × ".join(map(str, shape)) for kind, shape in shapes.items()}
    if not decoding.agrees:
        return "decoding", ["decoding_differs"], facts
    if decoding.rereads:
        return "decoding", ["decoding", "cache_reread", "decoding_result"], facts
    work = "cache_of_keys" if shapes.keys() == {"keys"} else "cache_of_others"
    kinds = [f"cache_of_{kind}" for kind in ("latent", "state") if kind in shapes]
    if "state" in shapes and len(shapes) > 1:
        kinds.append("cache_grows_elsewhere")
    return "decoding", ["decoding", work, "decoding_result", *kinds], facts
