"""A step's value as tables to draw: one, or one for each head or each of a token's experts."""

from typing import NamedTuple

from glassformer.explanation.records import Array, Example, Step, Trace

# For each axis that tables are stacked along: the label that names one of them.
_CAPTIONS = {"H": "head_n", "G": "shared_head_n", "Hk": "head_n", "Hv": "head_n", "Nk": "choice_n"}


class Panels(NamedTuple):
    axes: tuple[str, ...]
    values: Array  # with no batch axis
    caption: str | None = None  # the key of one table's label, if there are several


def panels_of(trace: Trace, step: Step, values: Array | None = None) -> Panels:
    """Of the step's own value, or of other `values` of its shape."""
    axes, values = step.axes[1:], (trace[step.name] if values is None else values)[0]
    if axes[1:] == ("1", "1"):  # one number for each head
        return Panels(axes[:1], values[:, 0, 0])
    if axes[0] == "1":  # one table for all the heads
        return Panels(axes[1:], values[0])
    if len(axes) == 3 and axes[1] == "Nk":
        axes, values = (axes[1], axes[0], axes[2]), values.swapaxes(0, 1)
    return Panels(axes, values, _CAPTIONS[axes[0]] if len(axes) == 3 else None)


def group_size(trace: Trace, step: Step) -> int:
    """How many heads read each of a step's tables. The reader chooses among those heads."""
    config = trace.config
    readers = {"G": config.n_heads, "Hk": config.value_of("linear_attention.value_heads")}
    return readers.get(step.axes[1], step.shape[1]) // step.shape[1]


def cross_rows(example: Example) -> list[str]:
    """The rows of cross-attention. In each, the decoder reads one token to write the next."""
    pairs = zip(example.inputs.names, example.labels.names, strict=False)
    return [f"{read} → {written}" for read, written in pairs]
