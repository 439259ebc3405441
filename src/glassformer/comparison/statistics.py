"""Student's t, for samples as small as a few seeds or a few sizes."""

import math
from collections.abc import Sequence
from statistics import fmean, linear_regression, variance
from typing import NamedTuple

_N_SLICES = 200


class Estimate(NamedTuple):
    value: float
    margin: float  # the truth is within this of the value, with the confidence that was asked for

    @property
    def is_clear(self) -> bool:
        """Of zero."""
        return abs(self.value) > self.margin


class PowerLaw(NamedTuple):
    """y = factor · x^−exponent."""

    factor: float
    exponent: Estimate

    def at(self, x: float) -> float:
        return self.factor * x**-self.exponent.value


def critical_t(freedom: float, confidence: float) -> float:
    """|t| is below this with that chance. With t = √ν tan θ, θ has the density cos^(ν−1)."""
    log_area = math.lgamma(freedom / 2) - math.lgamma((freedom + 1) / 2) + math.log(math.pi) / 2

    def chance(angle: float) -> float:
        width = angle / _N_SLICES
        heights = (math.cos((i + 0.5) * width) ** (freedom - 1) for i in range(_N_SLICES))
        return 2 * width * sum(heights) / math.exp(log_area)

    low, high = 0.0, math.pi / 2
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if chance(middle) < confidence else (low, middle)
    return math.sqrt(freedom) * math.tan(low)


def difference(a: Sequence[float], b: Sequence[float], confidence: float) -> Estimate:
    """Of the means, by Welch's method, which lets one side be noisier. Each needs two values."""
    parts = [(variance(side) / len(side), len(side) - 1) for side in (a, b)]
    if not (total := sum(part for part, _ in parts)):
        return Estimate(fmean(a) - fmean(b), 0.0)
    freedom = 1 / sum((part / total) ** 2 / n for part, n in parts)
    return Estimate(fmean(a) - fmean(b), critical_t(freedom, confidence) * math.sqrt(total))


def mean_of(values: Sequence[float], confidence: float) -> Estimate:
    error = math.sqrt(variance(values) / len(values))
    return Estimate(fmean(values), critical_t(len(values) - 1, confidence) * error)


def power_law(points: Sequence[tuple[float, float]], confidence: float) -> PowerLaw:
    """The least-squares line through the logarithms. Two points leave no room to judge it by."""
    xs, ys = ([math.log(point[axis]) for point in points] for axis in (0, 1))
    slope, intercept = linear_regression(xs, ys)
    margin = math.inf
    if freedom := len(points) - 2:
        misses = sum((y - intercept - slope * x) ** 2 for x, y in zip(xs, ys, strict=True))
        error = math.sqrt(misses / freedom / (variance(xs) * (len(xs) - 1)))
        margin = critical_t(freedom, confidence) * error
    return PowerLaw(math.exp(intercept), Estimate(-slope, margin))
