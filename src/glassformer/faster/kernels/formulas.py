"""What each kernel does to one row. Results come first among the arguments."""

import math

from glassformer.faster.kernels.launch import kernel
from glassformer.faster.kernels.rows import Row, Stored, store


def _inverse_rms(x: Row, eps: Row) -> Row:
    return ((x * x).mean() + eps).sqrt().reciprocal()


@kernel
def rms_norm(y: Stored, x: Row, gain: Row, eps: Row) -> None:
    y.set(x * _inverse_rms(x, eps) * gain)


@kernel
def rms_norm_backward(dx: Stored, dgain: Stored, dy: Row, x: Row, gain: Row, eps: Row) -> None:
    """Stretching x changes nothing, so the part of the gradient along x is taken out."""
    scale = _inverse_rms(x, eps)
    along = (dy * gain * x).mean() * scale * scale
    store({dx: (dy * gain - x * along) * scale, dgain: dgain + dy * x * scale})


@kernel
def rotate(y: Stored, x: Stored, cos: Stored, sin: Stored, direction: Row) -> None:
    """The tables are `FastRotaryAngles`'. The gradient turns the other way."""
    (a, b), (y_a, y_b) = x.halves(), y.halves()
    c, s = cos.halves()[1], sin.halves()[1] * direction
    store({y_a: a * c - b * s, y_b: b * c + a * s})


def _sigmoid(x: Row) -> Row:
    return ((x * -1).exp() + 1).reciprocal()


@kernel
def swiglu(y: Stored, gate: Row, up: Row) -> None:
    y.set(gate * _sigmoid(gate) * up)


@kernel
def swiglu_backward(dgate: Stored, dup: Stored, dy: Row, gate: Row, up: Row) -> None:
    opening = _sigmoid(gate)
    silu = gate * opening
    store({dgate: dy * up * (opening + silu * (1 - opening)), dup: dy * silu})


@kernel
def dropout(y: Stored, x: Row, p: Row, seed: Row) -> None:
    """The gradient goes through the same, with the same seed."""
    y.set((x * (1 - p).reciprocal()).where(y.dice(seed) > p - 0.5, 0))


def _softmax(scores: Row, scale: Row) -> Row:
    powers = ((scores - scores.max()) * scale).exp()
    return powers * powers.sum().reciprocal()


@kernel
def softmax(scores: Stored, scale: Row, allowed: Row | None) -> None:
    """A query that may see nothing gets zeros."""
    if allowed is None:
        scores.set(_softmax(scores, scale))
    else:
        scores.set(_softmax(scores.where(allowed > 0, -math.inf), scale).where(allowed > 0, 0))


@kernel
def causal_softmax(scores: Stored, scale: Row) -> None:
    past, future = scores.past_and_future()
    past.set(_softmax(past, scale))
    future.set(0)


@kernel
def softmax_backward(grad: Stored, weights: Row, scale: Row) -> None:
    grad.set(weights * (grad - (weights * grad).sum()) * scale)


@kernel
def cross_entropy(logits: Stored, total: Stored, gap: Stored, label: Row, smoothing: Row) -> None:
    """A row's loss is ln `total` + `gap`, and its gradient replaces its logits.

    Both are zero under a negative label.
    """
    is_scored, top = label > -1, logits.max()
    powers = (logits - top).exp()
    denominator = powers.sum()
    floor = smoothing * logits.length().reciprocal()
    wanted = (floor + 1 - smoothing).where(logits.columns().equals(label), floor)
    total.set(denominator.where(is_scored, 1))
    gap.set((wanted * (top - logits)).where(wanted > 0, 0).sum().where(is_scored, 0))
    logits.set((powers * denominator.reciprocal() - wanted).where(is_scored, 0))


@kernel
def nesterov(gradient: Stored, velocity: Stored, momentum: Row) -> None:
    """The direction to step in replaces the gradient."""
    moved = gradient + (velocity - gradient) * momentum
    store({velocity: moved, gradient: gradient + (moved - gradient) * momentum})


@kernel
def descend(master: Stored, weight: Stored, direction: Row, kept: Row, rate: Row) -> None:
    moved = master * kept - direction * rate
    store({master: moved, weight: moved})


@kernel
def adamw(
    master: Stored, weight: Stored, mean: Stored, square: Stored, gradient: Row, *settings: Row
) -> None:
    """The corrections for the moments' start at zero are within `rate` and `eps`."""
    forget_mean, forget_square, eps, kept, rate = settings
    new_mean = mean * (1 - forget_mean) + gradient * forget_mean
    new_square = square * (1 - forget_square) + gradient * gradient * forget_square
    moved = master * kept - new_mean * rate * (new_square.sqrt() + eps).reciprocal()
    store({mean: new_mean, square: new_square, master: moved, weight: moved})
