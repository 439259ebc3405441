"""The backward pass, as the page holds it."""

from dataclasses import replace
from itertools import islice
from typing import Any

from glassformer.explanation.gradients import Backward, BackwardStep, Rule, WeightGradient
from glassformer.explanation.records import Array, Step, Trace
from glassformer.render.explain.packing import Packer, pack

MAX_SIDE = 32  # tokens or channels, for a model whose forward pass has already filled the page
MAX_WEIGHTS = 6  # of one step


def backward_data(trace: Trace, packer: Packer) -> dict[str, Any] | None:
    if not (backward := trace.backward):
        return None
    writer, check = _Writer(trace, backward, packer), backward.check
    steps = {name: writer.step(step) for name, step in backward.steps.items()}
    return {
        "steps": steps,
        "order": list(steps),
        "rules": list(writer.rules),
        "columns": backward.columns,
        "headRows": None if backward.head_rows is None else writer.own.weight(backward.head_rows),
        "verdict": check.verdict,
        "verdicts": {name: check.verdict_on(name) for name in check.names},
        # As text, since JSON has no infinity.
        "differences": {
            x: f"{check.differences[x].relative:.1e}" for x in check.names if x in check.differences
        },
    }


class _Writer:
    def __init__(self, trace: Trace, backward: Backward, packer: Packer) -> None:
        self.trace, self.backward = trace, backward
        self.rules: dict[Rule, int] = {}  # each is written once, and known by its number
        self.own = Packer(replace(trace, columns=backward.columns))
        if not packer.exact:
            tokens, channels = (min(MAX_SIDE, size) for size in packer.crop[:2])
            self.own.crop = packer.crop._replace(tokens=tokens, channels=channels)

    def step(self, back: BackwardStep) -> dict[str, Any]:
        step, weights = self.trace.step(back.name), islice(back.weights.items(), MAX_WEIGHTS)
        data: dict[str, Any] = {
            "gradient": self.own.value(step, self.backward.gradients[back.name]),
            "symbol": back.symbol,
            "rules": [self.rules.setdefault(rule, len(self.rules)) for rule in back.rules],
            "readers": back.readers,
            "shares": {name: self._share(name, x) for name, x in back.shares.items()},
            "weights": {key: self._weight(step, weight) for key, weight in weights},
            "nWeights": len(back.weights),
            "factors": {name: self._factor(x) for name, x in back.factors.items()},
        }
        if step.topic == "probabilities":  # at the labels too
            data["value"] = self.own.value(step)
        if "cos" in back.factors:
            data["nPairs"] = back.factors["cos"].shape[-1]
        return data

    def _share(self, source: str, share: Array | None) -> dict[str, Any] | bool:
        """True for all of the source's gradient, and False for a part that was not seen apart."""
        if share is None:
            return False
        if (share == self.backward.gradients[source]).all():
            return True
        return self.own.value(self.trace.step(source), share)

    def _weight(self, step: Step, weight: WeightGradient) -> dict[str, Any]:
        facts = {"name": weight.name, "whole": weight.shape, "nUses": weight.n_uses}
        if weight.tokens:
            facts["tokens"] = weight.tokens
        if weight.tokens and step.operation == "lookup":
            ids = self.trace[step.inputs["ids"]][0].tolist()
            facts["positions"] = [ids.index(token) for token in weight.tokens]
        return facts | self.own.weight(weight.corner)

    def _factor(self, factor: Array) -> dict[str, Any]:
        """RoPE's are (T, pairs). The others have a batch axis, and one number for each row."""
        crop, table = self.own.crop, factor if factor.ndim == 2 else factor[0]
        shown = table[..., : crop.tokens, : crop.channels]
        return pack(shown[: crop.heads] if shown.ndim == 3 else shown, exact=True)
