"""The working behind a figure: each formula, and the same with its numbers put in."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Literal, NamedTuple

from glassformer.costing.figures import Totals
from glassformer.costing.formula import SYMBOL, Sizes
from glassformer.costing.inference import decode_formula
from glassformer.costing.parts import Component
from glassformer.costing.report import Report
from glassformer.costing.timeline import Tally
from glassformer.costing.walk.allocations import Category


class Equation(NamedTuple):
    label: str  # the modules that it is about, if any
    formula: str
    numbers: str
    value: int

    def __str__(self) -> str:
        numbers = f" = {self.numbers}" if self.numbers != self.formula else ""
        label = f"{self.label}: " if self.label else ""
        return f"{label}{self.formula}{numbers} = {self.value:,}"


def equation(sizes: Sizes, formula: str, count: int = 1, label: str = "") -> Equation:
    shown = formula if count == 1 else f"{count} × {f'({formula})' if '+' in formula else formula}"
    return Equation(label, shown, sizes.filled_in(shown), count * sizes[formula])


def of_component(
    totals: Totals, component: Component, what: Literal["parameters", "flops"]
) -> list[Equation]:
    """Parts with the same formula share a line."""
    counts: Counter[str] = Counter()
    paths: dict[str, dict[str, None]] = defaultdict(dict)
    for part, count in totals.parts:
        if part.component == component and (formula := getattr(part, what)) != "0":
            counts[formula] += count
            paths[formula][part.path] = None
    return [equation(totals.sizes, f, count, ", ".join(paths[f])) for f, count in counts.items()]


def of_tensors(sizes: Sizes, tally: Tally, kinds: Iterable[Category]) -> list[Equation]:
    """How many tensors × the bytes of a value · their shape, the largest first."""
    counts: Counter[str] = Counter()
    for (kind, spec), count in tally.items():
        if kind in kinds and spec.width:
            counts[f"{spec.width}·{spec.formula}"] += count
    equations = (equation(sizes, formula, count) for formula, count in counts.items() if count)
    return sorted(equations, key=lambda each: -each.value)


def symbols_in(equations: Iterable[Equation], sizes: Sizes) -> dict[str, int]:
    used = {symbol for each in equations for symbol in re.findall(SYMBOL, each.formula)}
    return {symbol: value for symbol, value in sizes.items() if symbol in used}


def of_flops(report: Report) -> dict[str, Equation]:
    """The figures that follow from the forward pass."""
    sizes, other = report.sizes, report.other_flops()

    def given(formula: str, value: int) -> Equation:
        return Equation("", formula, sizes.filled_in(formula), value)

    prompt = f"{report.totals.served_flops} − {sizes[report.totals.head.flops]}·(T − 1)/T"
    return {
        "train_step": given("A·(Wf + Wb + Wr) + Wo", report.timeline.flops),
        "recomputed": given("A·Wr", other["recomputed"]),
        "six_nd": given("6·N·A·B·T", other["six_nd"]),
        "palm": given("(6·N + 12·L·H·E·T)·A·B·T", other["palm"]),
        "prompt": given(prompt, other["prompt"]),
        "decode_token": given(decode_formula(report.job), other["decode_token"]),
    }
