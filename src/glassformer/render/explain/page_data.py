"""Trace -> the page's data."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from glassformer.explanation.records import Guesses, Step, Trace
from glassformer.explanation.story.narration import facts_of, narrate
from glassformer.explanation.story.renaming import renamed
from glassformer.language import LANGUAGES, Language
from glassformer.render.explain.backward_data import backward_data
from glassformer.render.explain.choosing import choosing_data
from glassformer.render.explain.growth import growth_data
from glassformer.render.explain.heads import heads_data
from glassformer.render.explain.intervention import intervention_data
from glassformer.render.explain.lines import adam_lines, verdict_label
from glassformer.render.explain.packing import Packer, rounded
from glassformer.render.explain.panels import cross_rows, group_size


def page_data(trace: Trace) -> dict[str, Any]:
    traces, facts = {name: renamed(trace, name) for name in LANGUAGES}, cache(facts_of)
    stories = {name: vars(narrate(own, name, known=facts(own))) for name, own in traces.items()}
    data = _data(trace)
    versions = {name: data if own is trace else _data(own) for name, own in traces.items()}
    return data | {"stories": stories, "renamed": _differing(versions)}


def _differing(versions: Mapping[Language, dict[str, Any]]) -> dict[Language, dict[str, Any]]:
    """Of each language's data, the parts that are not the same in all."""
    first, *others = versions.values()
    keys = [key for key in first if any(x is not first and x[key] != first[key] for x in others)]
    return {name: {key: data[key] for key in keys} for name, data in versions.items()}


def _data(trace: Trace) -> dict[str, Any]:
    config, example, packer = trace.config, trace.example, Packer(trace)
    columns = trace.columns[: packer.crop.channels]
    return {
        "model": trace.model,
        "text": example.text,
        "target": example.target,
        "place": example.place,
        "left_out": trace.left_out,
        "stacks": config.stacks,
        "layers": dict(trace.depths),
        "shownHeads": packer.crop.heads,
        "digits": 4 if packer.exact else 3,
        "tokens": {
            "S": trace.tokens_along("S"),
            "T": trace.tokens_along("T"),
            "Nv": [trace.token_names[token] for token in columns],
            "cross": cross_rows(example),
        },
        "columns": columns,
        "labels": example.labels._asdict(),
        "names": dict(trace.token_names),
        "steps": [_step(trace, step, packer) for step in trace.steps],
        "weights": {name: packer.weight(x) for name, x in trace.weights.items()},
        "guesses": _guesses(trace.guesses),
        "lens": trace.lens and _guesses(trace.lens),
        "routing": [
            {
                "layer": layer,
                "chosen": chosen.tolist(),
                "shares": rounded(shares),
                "loads": loads.tolist(),
            }
            for layer, (chosen, shares, loads) in trace.routing().items()
        ],
        "check": _check(trace),
        "decoding": trace.decoding
        and vars(trace.decoding) | {"attention": rounded(trace.decoding.attention)},
        "training": _training(trace),
        "parameters": [[*key, count] for key, count in trace.parameters_by_component().items()],
        "flops": [[*key, count] for key, count in trace.flops_by_component().items()],
        # None hides the view of that name.
        "tokenizing": trace.tokenizing and trace.tokenizing.to_dict(),
        "maps": heads_data(trace),
        "intervention": intervention_data(trace),
        "choosing": choosing_data(trace),
        "beam": trace.beam and trace.beam.to_dict(),
        "backward": backward_data(trace, packer),
        "growth": growth_data(trace),
    }


def _step(trace: Trace, step: Step, packer: Packer) -> dict[str, Any]:
    value = packer.value(step)
    fields = {key: field for key, field in vars(step).items() if key not in ("asides", "tensors")}
    if value["caption"]:
        fields["groupSize"] = group_size(trace, step)
    if step.operation == "scores":
        fields["scale"] = trace.config_at(step).attention_scale
    return fields | {"value": value, "verdict": trace.check.verdict_on(step.name)}


def _guesses(guesses: Guesses) -> dict[str, Any]:
    return {"ids": guesses.ids.tolist(), "probabilities": rounded(guesses.probabilities)}


def _check(trace: Trace) -> dict[str, Any]:
    check = trace.check
    return {
        "verdict": check.verdict,
        "label": verdict_label(trace),
        "nRecomputed": check.n_recomputed,
        # As text, since JSON has no infinity.
        "differences": {name: f"{gap:.3g}" for name, gap in check.differences.items()},
        "largest": f"{check.largest_difference:.1e}",
        "chain": None if check.chain_difference is None else f"{check.chain_difference:.1e}",
    }


def _training(trace: Trace) -> dict[str, Any] | None:
    if (training := trace.training) is None:
        return None
    return {
        "before": training.loss_before,
        "after": training.loss_after,
        "losses": list(trace.label_losses().items()),
        "gradients": [[*place, norm] for place, norm in trace.gradients_by_layer().items()],
        "flow": {stack: rounded(norms) for stack, norms in training.flow.items()},
        "update": training.update._asdict(),
        "adam": adam_lines(training),
    }
