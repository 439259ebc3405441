"""Functions of float32, free of branches and library calls, so that loops vectorize."""

import math

from numpy import float32, int32, rint

from glassformer.decode.fast.kernels.language import (
    Pointer,
    float_from_bits,
    kernel,
    larger,
    reduction,
)
from glassformer.decode.fast.kernels.tiles import largest_of

ZERO, HALF, ONE = float32(0), float32(0.5), float32(1)
NO_SINK = float32(-1e30)

_EXP_SERIES = tuple(float32(1 / math.factorial(n)) for n in reversed(range(8)))
_EXP_LIMIT = float32(60)  # beyond it lie only overflow and slow subnormal numbers
_LN2_HIGH = float32(355 / 512)  # short, so that its multiples are exact
_LN2_LOW = float32(math.log(2) - 355 / 512)
# Abramowitz and Stegun's formula 7.1.26 for erfc, which is within 1.5e-7.
_ERFC_SERIES = tuple(
    map(float32, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592))
)
_ERFC_SLOPE = float32(0.3275911 / math.sqrt(2))
_TANH_SERIES = tuple(map(float32, (62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1)))  # in x²


@kernel
def clamp(x: float32, low: float32, high: float32) -> float32:
    return -larger(-high, -larger(low, x))


@kernel
def exp(x: float32) -> float32:
    """2ⁿ · eʳ, where n is whole and r is small enough for a short series."""
    x = clamp(x, -_EXP_LIMIT, _EXP_LIMIT)
    n = rint(x * float32(1 / math.log(2)))
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    return _polynomial(_EXP_SERIES, r) * float_from_bits((int32(n) + 127) << 23)


@kernel
def sigmoid(x: float32) -> float32:
    return ONE / (ONE + exp(-x))


@kernel
def tanh(x: float32) -> float32:
    """Near zero the subtraction would lose its digits, so a series serves there."""
    near, far = x * _polynomial(_TANH_SERIES, x * x), sigmoid(x + x) * float32(2) - ONE
    return near if abs(x) < float32(0.25) else far


@kernel
def silu(x: float32) -> float32:
    return x / (ONE + exp(-x))


@kernel
def gelu(x: float32) -> float32:
    t = ONE / (ONE + _ERFC_SLOPE * abs(x))
    tail = HALF * t * _polynomial(_ERFC_SERIES, t) * exp(-HALF * x * x)  # P(N(0, 1) > |x|)
    return larger(ZERO, x) - abs(x) * tail


@kernel
def gelu_tanh(x: float32) -> float32:
    """(1 + tanh u) / 2 is the logistic function of 2u."""
    u = float32(math.sqrt(2 / math.pi)) * (x + float32(0.044715) * x * x * x)
    return x / (ONE + exp(-u - u))


@kernel
def scale(out: Pointer, x: Pointer, factor: float32, n: int) -> None:
    for i in range(n):
        out[i] = x[i] * factor


@reduction
def softmax(x: Pointer, n: int, sink: float32) -> None:
    """In place. The sink is one more score, whose weight is dropped."""
    largest = larger(sink, largest_of(x, n))
    total = exp(sink - largest)
    for s in range(n):
        x[s] = exp(x[s] - largest)
        total += x[s]
    for s in range(n):
        x[s] /= total


@kernel
def _polynomial(coefficients: tuple[float32, ...], x: float32) -> float32:
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total
