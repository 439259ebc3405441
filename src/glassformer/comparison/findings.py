"""Runs -> what differs, which differences outlast the seeds' noise, and how the score scales."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from statistics import fmean, stdev
from typing import Any, NamedTuple, TypeVar

from glassformer.comparison.runs import Missing, Run
from glassformer.comparison.statistics import Estimate, PowerLaw, difference, mean_of, power_law

CONFIDENCE = 0.95
_SIZES = {"d_model", "d_ff", "n_layers", "n_heads", "n_kv_heads", "head_dim", "n_encoder_layers"}
_SIZES |= {"encoder_d_ff", "encoder_heads", "experts.count", "experts.d_ff"}
_LEAST_SIZES, _LEAST_SPAN = 3, 1.5  # for a scaling law: its points, and the last over the first

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False)
class Group:
    """Runs that differ in nothing but the seed."""

    settings: dict[str, Any]  # in which it differs from other groups
    runs: tuple[Run, ...]

    @property
    def by_seed(self) -> dict[int, float]:
        """One score each, since a run that is repeated says nothing new about the spread."""
        seeds = _grouped(self.runs, lambda run: run.recipe.feed.seed)
        return {same[0].recipe.feed.seed: fmean(run.score for run in same) for same in seeds}

    @property
    def scores(self) -> list[float]:
        return list(self.by_seed.values())

    @property
    def mean(self) -> float:
        return fmean(self.scores)

    @property
    def spread(self) -> float | None:
        """The standard deviation over the seeds."""
        return stdev(self.scores) if len(self.scores) > 1 else None

    @property
    def parameters(self) -> int:
        return self.runs[0].summary.parameters

    @property
    def scored_on(self) -> str | None:
        return self.runs[0].summary.scored_on

    @property
    def has_win_rate(self) -> bool:
        return self.runs[0].summary.win_rate is not None


class Contrast(NamedTuple):
    best: Group
    other: Group
    gap: Estimate | None = None  # by which the other is worse; unknown if either has one seed
    paired_gap: Estimate | None = None  # the same, seed for seed, if both have the same seeds


class Scaling(NamedTuple):
    groups: list[Group]  # from the smallest
    law: PowerLaw
    foretold: float  # the largest one's score, by the line through the others
    also_differs: list[str]  # besides the size


@dataclass(frozen=True)
class Findings:
    runs: Sequence[Run]
    missing: Sequence[Missing] = ()

    @cached_property
    def differences(self) -> list[dict[str, Any]]:
        """For each run, its values of the settings in which the runs differ."""
        settings = [run.settings() for run in self.runs]
        keys = differing(settings)
        if any(each["data"] is None for each in settings):  # an earlier release did not say
            keys = [key for key in keys if key != "data"]
        # These follow from other settings, so they are listed only where those are the same.
        for key, causes in ("tokenizer", {"vocab_size", "from", "data"}), ("ends", {"steps"}):
            keys = [each for each in keys if each != key or causes.isdisjoint(keys)]
        found = [{key: each.get(key) for key in keys} for each in settings]
        names = {edit: edit.rpartition("#")[0] for each in found if (edit := each.get("edit"))}
        if names and len(set(names.values())) == len(names):  # they need no digest
            return [each | {"edit": names.get(each["edit"])} for each in found]
        return found

    @cached_property
    def groups(self) -> list[Group]:
        settings = (_without(each, {"seed"}) for each in self.differences)
        alike = _grouped(
            zip(settings, self.runs, strict=True),
            lambda pair: (json.dumps(pair[0]), pair[1].summary.scored_on),
        )
        return [Group(pairs[0][0], tuple(run for _, run in pairs)) for pairs in alike]

    @cached_property
    def rankings(self) -> list[list[Group]]:
        """Groups that were scored on the same data, best first. If that is unknown, as given."""
        return [
            sorted(groups, key=lambda group: group.mean, reverse=groups[0].has_win_rate)
            if groups[0].scored_on
            else groups
            for groups in _grouped(self.groups, lambda group: (group.scored_on, group.has_win_rate))
        ]

    @cached_property
    def contrasts(self) -> list[Contrast]:
        """The best is picked after the fact, so all pairs share the chance of a false alarm."""
        found = []
        for best, *others in (ranking for ranking in self.rankings if ranking[0].scored_on):
            n_pairs = len(others) * (len(others) + 1) // 2
            found += [_contrast(best, other, 1 - (1 - CONFIDENCE) / n_pairs) for other in others]
        return found

    @cached_property
    def confounded(self) -> list[str]:
        """The settings that never change alone, so that no difference can be put down to one."""
        pairs = combinations((group.settings for group in self.groups), 2)
        alone = {keys[0] for keys in map(differing, pairs) if len(keys) == 1}
        return [key for key in self.groups[0].settings if key not in alone]

    @cached_property
    def scalings(self) -> list[Scaling]:
        """One for each series of sizes. Failing that, one for sizes that differ in more."""
        found: list[Scaling] = []
        for groups in self.rankings:
            if groups[0].scored_on and not groups[0].has_win_rate:
                series = _grouped(groups, lambda x: json.dumps(_without(x.settings, _SIZES)))
                found += [*filter(None, map(_scaling, series))] or filter(None, [_scaling(groups)])
        return found


def _contrast(best: Group, other: Group, confidence: float) -> Contrast:
    if best.spread is None or other.spread is None:
        return Contrast(best, other)
    high, low = (best, other) if best.has_win_rate else (other, best)
    paired = None
    if high.by_seed.keys() == low.by_seed.keys():  # a seed's luck is then in both, and cancels
        paired = mean_of([x - low.by_seed[seed] for seed, x in high.by_seed.items()], confidence)
    return Contrast(best, other, difference(high.scores, low.scores, confidence), paired)


def _scaling(groups: Sequence[Group]) -> Scaling | None:
    keys = differing(group.settings for group in groups)
    groups = sorted(groups, key=lambda group: group.parameters)
    sizes = [group.parameters for group in groups]
    is_series = len(set(sizes)) == len(sizes) >= _LEAST_SIZES and not _SIZES.isdisjoint(keys)
    if not is_series or sizes[-1] < _LEAST_SPAN * sizes[0] or min(x.mean for x in groups) <= 0:
        return None
    points = [(group.parameters, group.mean) for group in groups]
    foretold = power_law(points[:-1], CONFIDENCE).at(sizes[-1])
    others = [key for key in keys if key not in _SIZES]
    return Scaling(groups, power_law(points, CONFIDENCE), foretold, others)


def differing(settings: Iterable[Mapping[str, Any]]) -> list[str]:
    first, *others = settings
    keys = dict.fromkeys(key for each in (first, *others) for key in each)
    return [key for key in keys if any(each.get(key) != first.get(key) for each in others)]


def _without(settings: Mapping[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}


def _grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
