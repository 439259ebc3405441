"""Tensors as the page holds them: as much of each as a quick page has room for."""

import base64
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from glassformer.explanation.records import Array, Step, Trace
from glassformer.render.explain.panels import panels_of

MAX_VALUES = 2_800_000  # 7.5 MB, as 16-bit numbers in base64
MAX_EXACT_VALUES = 500_000  # up to here, numbers keep all 32 bits


class Crop(NamedTuple):
    tokens: int
    channels: int
    heads: int  # attention weights keep all of theirs


_CROPS = [
    *(
        Crop(128, *rest)
        for rest in [(256, 64), (128, 16), (64, 16), (64, 12), (64, 4), (32, 4), (16, 2)]
    ),
    *(Crop(tokens, *rest) for tokens in (64, 48, 32, 16) for rest in [(32, 4), (16, 2)]),
    Crop(4, 8, 1),
]


class Packer:
    """Crops and packs one trace's tensors, all alike."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        # Past 64, channels are worth their room only if they show a vector or a head whole.
        width, head = trace.config.d_model, trace.config.d_head
        crops = [crop for crop in _CROPS if not max(64, head) < crop.channels < width]
        self.crop = next((crop for crop in crops if self._count(crop) <= MAX_VALUES), crops[-1])
        self.exact = self._count(self.crop) <= MAX_EXACT_VALUES

    def value(self, step: Step, values: Array | None = None) -> dict[str, Any]:
        """A step's value, or other `values` of the same shape, such as its gradient."""
        axes, value, caption = panels_of(self._trace, step, values)
        are_ids = value.dtype.kind == "i"
        drawn = {"axes": axes, "whole": value.shape, "caption": caption, "areIds": are_ids}
        if axes[-1] == "Nv":
            value = value[:, self._trace.columns]
        shown = _corner(value, self._shown_shape(step, self.crop))
        if _is_causal(step) and not np.triu(shown, 1).any():
            lower = shown[..., np.tri(shown.shape[-2], shown.shape[-1]) > 0]
            return drawn | pack(lower, self.exact) | {"shape": shown.shape, "isTriangle": True}
        return drawn | pack(shown, self.exact or are_ids)

    def weight(self, weight: Array) -> dict[str, Any]:
        return pack(_cropped_weight(weight, self.crop), self.exact)

    def _count(self, crop: Crop) -> int:
        in_steps = sum(
            math.prod(self._shown_shape(step, crop)) // (2 if _is_causal(step) else 1)
            for step in self._trace.steps
        )
        return in_steps + sum(_cropped_weight(x, crop).size for x in self._trace.weights.values())

    def _shown_shape(self, step: Step, crop: Crop) -> list[int]:
        axes, values, caption = panels_of(self._trace, step)
        limits = [crop.tokens if axis in ("S", "T") else crop.channels for axis in axes]
        if caption:
            is_ablated = f"{step.name.removesuffix('.replaced')}.replaced" in self._trace.values
            limits[0] = len(values) if step.topic.endswith("_weights") or is_ablated else crop.heads
        return list(map(min, values.shape, limits))


def pack(x: Array, exact: bool = False) -> dict[str, Any]:
    """Little-endian floats, for `to_json`. A power of two fits 16-bit ones to their range."""
    if exact:
        return {"shape": x.shape, "scale": None, "base64": x.astype("<f4").tobytes()}
    largest = float(np.abs(x).max(initial=0))
    if not math.isfinite(largest):
        largest = float(np.abs(x[np.isfinite(x)]).max(initial=0))
    scale = 2.0 ** (max(-100, math.frexp(largest)[1]) - 15)
    return {"shape": x.shape, "scale": scale, "base64": (x / scale).astype("<f2").tobytes()}


def to_json(data: Any) -> str:
    """With each tensor in base64, and with no <, so that no text can close a page's element."""
    tensors: list[bytes] = []
    # Megabytes of base64 need no escaping, so they pass the encoder by, as a null.
    text = json.dumps(
        data, ensure_ascii=False, separators=(",", ":"), allow_nan=False, default=tensors.append
    )
    first, *rest = text.replace("<", "\\u003c").split('"base64":null')
    pieces = [first]
    for tensor, piece in zip(tensors, rest, strict=True):
        pieces += ['"base64":"', base64.b64encode(tensor).decode(), '"', piece]
    return "".join(pieces)


def rounded(x: Array) -> list[Any]:
    """Nested lists, to four significant digits."""
    return np.vectorize(lambda value: float(f"{value:.4g}"), otypes=[float])(x).tolist()


def _is_causal(step: Step) -> bool:
    """Half of such a table is zeros. Leaving them out makes room for all of a long text."""
    return step.topic == "decoder_weights"


def _cropped_weight(weight: Array, crop: Crop) -> Array:
    return _corner(weight, [crop.channels] * weight.ndim)


def _corner(x: Array, shape: Sequence[int]) -> Array:
    return x[tuple(map(slice, shape))]
