"""A comparison as tables and sentences, for any medium."""

import re
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from statistics import fmean
from string import ascii_uppercase
from typing import Any

from glassformer.comparison.findings import Contrast, Findings, Group, Scaling, differing
from glassformer.comparison.statistics import Estimate
from glassformer.phrases import Joined, Phrase, say
from glassformer.render.document.blocks import Block, Line, Row, Table
from glassformer.render.terminal import printable
from glassformer.training.recipe import spell, spell_settings

_MOST_IN_A_NAME = 3  # settings. A group that differs in more goes by its folder
_MOST_SIDE_BY_SIDE = 4  # groups


def names_of(findings: Findings) -> dict[Group, str]:
    groups = findings.groups
    if len(groups) == 1 and len(groups[0].runs) > 1 and not findings.missing:
        return {groups[0]: say("all runs")}
    names = [spell_settings(group.settings) for group in groups]
    if not 0 < len(groups[0].settings) <= _MOST_IN_A_NAME or len(set(names)) < len(names):
        folders = list(map(_folder_of, groups))
        is_clear = len({folder.name for folder in folders}) == len(folders)
        names = [folder.name if is_clear else str(folder) for folder in folders]
    return dict(zip(groups, (" ".join(printable(name).split()) for name in names), strict=True))


def _folder_of(group: Group) -> Path:
    """Its first run's, marked if it stands for more than that run."""
    folder, n_more = group.runs[0].folder.absolute(), len(group.runs) - 1
    names = {re.sub(r"\bseed=\d+", "seed=*", run.folder.absolute().name) for run in group.runs}
    if not n_more:
        return folder
    return folder.parent / (names.pop() if len(names) == 1 else f"{folder.name} +{n_more}")


def score_name(findings: Findings) -> str:
    kinds = (say("win rate") if x.has_win_rate else say("nats a byte") for x in findings.groups)
    return " / ".join(dict.fromkeys(kinds))


def in_short(number: float) -> str:
    """As 1.25M."""
    power = sum(number >= 999.5 * 1000**power for power in range(7))
    return f"{number / 1000**power:.3g}{' kMGTPEZ'[power]}".strip()


def summary(findings: Findings) -> list[Block]:
    """The table, and what it shows."""
    names = names_of(findings)
    blocks: list[Block] = [_scores(findings, names)]
    first = findings.groups[0]
    if first.settings and names[first] != spell_settings(first.settings):
        blocks += _differences(findings.groups, names)
    return [*blocks, *conclusions(findings)]


def conclusions(findings: Findings) -> Iterator[Line | str]:
    names = names_of(findings)
    if len(findings.rankings) > 1:
        yield Line(say("These runs cannot all be ranked against one another."), "bad")
    if len({group.scored_on for group in findings.groups} - {None}) > 1:
        yield say(
            "They were scored on different held-out data, and only those with the same letter "
            "compare. Either their files differ, or a short run scored only a part "
            "(validation_tokens). To rank them, run `glassformer eval` with each, on one file "
            "that none was trained on."
        )
    if len(findings.groups) > 1 and any(not group.scored_on for group in findings.groups):
        yield say(
            "A folder of an earlier release does not say what it was scored on (?), so it is not "
            "ranked. Its score compares only if the files and validation_tokens were the same."
        )
    for ranking in findings.rankings:
        yield from _verdict([x for x in findings.contrasts if x.best is ranking[0]], names)
    if any(group.spread is not None for group in findings.groups):
        yield say("± is the standard deviation over the seeds.")
    if any(contrast.gap for contrast in findings.contrasts):
        yield say(
            "The range of a difference is Welch's 95% interval, which few seeds and many "
            "comparisons widen. If it includes zero, the difference counts as within the spread, "
            "though it may still be real."
        )
    series = (x.groups for x in findings.scalings if not x.also_differs)
    explained = {key for groups in series for key in differing(x.settings for x in groups)}
    if confounded := [key for key in findings.confounded if key not in explained]:
        yield say(
            "These never change alone, so a difference cannot be put down to any one of them: "
            "{keys}. `train --vary` changes only what is named.",
            keys=Joined(", ", confounded),
        )
    if "optimizer" in findings.groups[0].settings and "rate" not in findings.groups[0].settings:
        yield say("The optimizers share one rate and weight_decay. See that those suit each.")
    for scaling in findings.scalings:
        yield from _scaling(scaling, names)
    for folder, step in findings.missing:
        if step is None:
            yield say("{name} has not finished, and is left out.", name=folder.name)
        else:
            yield say(
                "{name} diverged at step {step:,}, and has no score.", name=folder.name, step=step
            )


def each_run(findings: Findings) -> Table:
    heading = say("Folder"), "seed", say("Steps"), say("Best step"), score_name(findings)
    rows = [Row(heading, tone="heading")]
    for run in findings.runs:
        counts = (f"{n:,}" for n in (run.summary.steps, run.summary.best_step))
        name = printable(str(run.folder))
        rows.append(Row((name, str(run.recipe.feed.seed), *counts, f"{run.score:.4f}")))
    return rows


def _scores(findings: Findings, names: dict[Group, str]) -> Table:
    is_mixed = len(findings.rankings) > 1 or not findings.groups[0].scored_on
    heading = ["", score_name(findings), say("Seeds"), say("Parameters"), say("Tokens"), "FLOPs"]
    heading += [say("Seconds"), *([say("Held out")] if is_mixed else [])]
    rows = [Row(heading, tone="heading")]
    letters = (letter * length for length in count(1) for letter in ascii_uppercase)
    for ranking in findings.rankings:
        letter = next(letters) if ranking[0].scored_on else "?"
        for group in ranking:
            _, tokens, flops, seconds = zip(*(run.spent for run in group.runs), strict=True)
            spread = "" if group.spread is None else f" ± {group.spread:.4f}"
            cells = [names[group], f"{group.mean:.4f}{spread}", str(len(group.scores))]
            cells += [f"{group.parameters:,}", *map(_mean, (tokens, flops, seconds))]
            rows.append(Row([*cells, letter] if is_mixed else cells))
    return rows


def _mean(counts: Sequence[Any]) -> str:
    return "–" if None in counts else in_short(fmean(counts))


def _differences(groups: Sequence[Group], names: dict[Group, str]) -> list[Block]:
    if len(groups) > _MOST_SIDE_BY_SIDE:
        return [f"{names[group]}: {spell_settings(group.settings)}" for group in groups]
    rows = [Row((say("What differs"), *names.values()), tone="heading")]
    for key in groups[0].settings:
        rows.append(Row((key, *(printable(spell(group.settings[key])) for group in groups))))
    return [rows]


def _verdict(contrasts: Sequence[Contrast], names: dict[Group, str]) -> Iterator[Line | str]:
    if not contrasts:
        return
    best, gaps = names[contrasts[0].best], [contrast.gap for contrast in contrasts]
    if contrasts[0].best.mean == contrasts[0].other.mean:
        yield Line(say("No clear winner: the best scores are equal."), "total")
    elif all(gap and gap.is_clear for gap in gaps):
        yield Line(say("{best} is best, by more than the spread of the seeds.", best=best), "good")
    elif any(gap and not gap.is_clear for gap in gaps):
        yield Line(
            say(
                "No clear winner: {best} is ahead, but its lead lies within the spread of the "
                "seeds.",
                best=best,
            ),
            "total",
        )
    else:
        yield Line(
            say("{best} is ahead, but one seed cannot tell whether that is chance.", best=best),
            "total",
        )
    for _, other, gap, paired in contrasts:
        if gap:
            yield " ".join(_behind(names[other], gap, paired))
    if None in gaps:
        yield say("To measure the spread, train with --vary seed=0,1,2.")


def _behind(other: str, gap: Estimate, paired: Estimate | None) -> Iterator[str]:
    yield say(
        "{other} is behind by {gap:.4f} ({low:.4f} to {high:.4f}): {judgement}.",
        other=other,
        gap=gap.value,
        low=gap.value - gap.margin,
        high=gap.value + gap.margin,
        judgement=Phrase("beyond the spread") if gap.is_clear else Phrase("within the spread"),
    )
    if paired and paired.is_clear and not gap.is_clear:
        yield say(
            "Seed for seed, though, that gap is steady ({low:.4f} to {high:.4f}, by a paired "
            "t-interval), so it is small but probably real.",
            low=paired.value - paired.margin,
            high=paired.value + paired.margin,
        )


def _scaling(scaling: Scaling, names: dict[Group, str]) -> Iterator[str]:
    (smallest, *_, largest), (factor, exponent) = scaling.groups, scaling.law
    yield say(
        "Scaling law, from {first} to {last}: nats a byte = {factor:.3g} × parameters^{power:.3f}, "
        "with the power between {low:.3f} and {high:.3f} (95%).",
        first=names[smallest],
        last=names[largest],
        factor=factor,
        power=-exponent.value,
        low=-exponent.value - exponent.margin,
        high=-exponent.value + exponent.margin,
    )
    yield say(
        "It rests on {n} sizes, the largest {span:,.1f} times the smallest. Fitted without the "
        "largest, it foretells {foretold:.4f} for that one, which scored {score:.4f}. It holds "
        "for this data and this length of run. A loss has a floor and this law has none, so do "
        "not trust it far beyond these sizes.",
        n=len(scaling.groups),
        span=largest.parameters / smallest.parameters,
        foretold=scaling.foretold,
        score=largest.mean,
    )
    if exponent.value <= 0:
        yield say("These runs do not show that a larger model is better, so predict nothing by it.")
    elif not exponent.is_clear:
        yield say("The power is too uncertain to predict by. Add more sizes.")
    if scaling.also_differs:
        yield say(
            "More than the size changes along it: {keys}.", keys=Joined(", ", scaling.also_differs)
        )
