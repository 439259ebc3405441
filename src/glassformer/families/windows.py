"""Which layers have a sliding window: `layer_types`, or without it each family's own pattern."""

from collections.abc import Callable

from glassformer.config.fields import Size
from glassformer.config.model import ModelConfig
from glassformer.families.settings import Custom, Values
from glassformer.families.source import Source, unsupported

FULL, SLIDING = "full_attention", "sliding_attention"


def sliding_layers(
    source: Source, n_layers: int, usually_slides: Callable[[int], bool]
) -> tuple[int, ...]:
    usual = [SLIDING if usually_slides(layer) else FULL for layer in range(n_layers)]
    kinds = source.get("layer_types", tuple[str, ...], usual)
    if len(kinds) != n_layers or not set(kinds) <= {FULL, SLIDING}:
        rule = f"It needs {n_layers} entries, each {FULL} or {SLIDING}."
        raise unsupported("layer_types", kinds, rule)
    return tuple(layer for layer, kind in enumerate(kinds) if kind == SLIDING)


def write_windows(config: ModelConfig) -> Values:
    kinds = [SLIDING if config.window_of(layer) else FULL for layer in range(config.n_layers)]
    return {"sliding_window": config.window, "layer_types": kinds}


def alternating_windows(default: int, period: int, period_key: str = "") -> Custom:
    """Unless `layer_types` says otherwise, the last layer of each period sees everything."""

    def read(source: Source, ours: Values) -> Values:
        every = source.get(period_key, Size, period)
        layers = sliding_layers(source, ours["n_layers"], lambda layer: (layer + 1) % every > 0)
        return {
            "window": source.get("sliding_window", Size | None, default),
            "window_layers": layers,
        }

    return Custom(read, write_windows)
