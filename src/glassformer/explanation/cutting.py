"""A shape too large to explain -> a smaller one that still has each of its kinds of layer."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from glassformer.config.conflicts import LAYER_LISTS
from glassformer.config.fields import with_value
from glassformer.config.model import ModelConfig
from glassformer.config.workload import Workload
from glassformer.costing.figures import Totals
from glassformer.costing.job import Job
from glassformer.errors import UserError
from glassformer.explanation.records import LessonNote, ModelSize
from glassformer.graph.wiring import layers_of

CUT_PARAMETERS, CUT_VOCABULARY = 250_000_000, 4_096
LEAST_WIDTH = 64


class Cut(NamedTuple):
    whole: ModelConfig
    config: ModelConfig
    layers: list[int]  # those of the whole model's main stack that are kept

    def notes(self, workload: Workload) -> Iterator[LessonNote]:
        whole, config = self.whole, self.config
        facts = {"layers": total_depth(config), "all_layers": total_depth(whole)}
        facts |= model_size(whole, workload)._asdict()
        yield LessonNote("cut_model", facts | {"vocabulary": config.vocab_size})
        if self.layers != list(range(config.n_layers)):
            yield LessonNote("cut_layers", {"kept": ", ".join(map(str, self.layers))})
        if config.d_model < whole.d_model:
            widths = {"width": config.d_model, "whole": whole.d_model}
            yield LessonNote("cut_width", widths | {"factor": whole.d_model // config.d_model})


def model_size(config: ModelConfig, workload: Workload) -> ModelSize:
    totals = Totals(Job(config, workload))
    return ModelSize(totals.total, totals.flops.total())


def count_parameters(config: ModelConfig) -> int:
    return model_size(config, Workload(seq=1)).parameters


def total_depth(config: ModelConfig) -> int:
    return config.n_layers + config.n_encoder_layers


def cut_down(name: str, whole: ModelConfig, room: int) -> Cut:
    """Few blocks under a small vocabulary. If that is not enough, they get narrower too."""
    target = min(room, CUT_PARAMETERS)
    for depth in (4, 2, 1):
        cut = _shallow(whole, depth)
        if count_parameters(cut.config) <= target:
            return cut
    # One plain layer is worth its true widths, as long as it fits at all.
    config, size = cut.config, count_parameters(cut.config)
    if config.n_layers == 1 and not config.experts and size <= room:
        return cut
    while config.d_model >= 2 * LEAST_WIDTH:
        config = _halved(config)
        if count_parameters(config) <= target:
            return cut._replace(config=config)
    raise UserError(
        f"Even one layer of each kind in {name} makes {size:,} parameters, too many to explain "
        "here. Give it fewer heads, as with --set n_heads=8, or use `glassformer cost`."
    )


def _shallow(whole: ModelConfig, depth: int) -> Cut:
    """The first layer of each kind, and then the earliest others, up to `depth`."""
    kinds = layers_of(whole.replace(scale_by_layer=False), whole.main_stack)
    firsts = sorted(map(kinds.index, set(kinds)))
    others = [layer for layer in range(whole.n_layers) if layer not in firsts]
    kept = sorted(firsts + others[: max(0, depth - len(firsts))])
    values: dict[str, Any] = whole.to_dict()
    for path in LAYER_LISTS:
        if named := whole.value_of(path):
            values = with_value(values, path, [new for new, old in enumerate(kept) if old in named])
    values |= {"n_layers": len(kept), "n_encoder_layers": min(depth, whole.n_encoder_layers)}
    for name in "vocab_size", "source_vocab_size":
        values[name] = values[name] and min(values[name], CUT_VOCABULARY)
    return Cut(whole, ModelConfig.from_dict(values), kept)


def _halved(config: ModelConfig) -> ModelConfig:
    """Half the width and hidden units. The heads, the experts and so the cache stay as they are."""
    values: dict[str, Any] = config.to_dict()
    if not config.encoder_heads:  # whose width can only follow the model's
        values["head_dim"] = config.d_head
    for record, name in (
        (values, "d_model"),
        (values, "d_ff"),
        (values, "encoder_d_ff"),
        (values["experts"], "d_ff"),
    ):
        if record and record[name]:
            record[name] = max(1, record[name] // 2)
    return ModelConfig.from_dict(values)
