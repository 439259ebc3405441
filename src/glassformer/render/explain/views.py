"""The page's views. Each is a script in assets/views, with a style sheet if it needs one."""

from collections.abc import Callable
from typing import Any, NamedTuple

from glassformer.explanation.records import Trace
from glassformer.render.explain.backward_data import backward_data
from glassformer.render.explain.choosing import beam_data, choosing_data
from glassformer.render.explain.growth import growth_data
from glassformer.render.explain.heads import heads_data
from glassformer.render.explain.intervention import intervention_data
from glassformer.render.explain.packing import Packer
from glassformer.render.explain.tokenizing import tokenizing_data


class View(NamedTuple):
    name: str  # of its files, and of its part of the page's data
    data: Callable[[Trace, Packer], Any] | None = None  # a result of None hides the view


# A script names its chapter. Within a chapter, the tabs stand in this order.
VIEWS = (
    View("tokenizing", tokenizing_data),
    View("forward"),
    View("experts"),
    View("attention"),
    View("maps", heads_data),
    View("prediction"),
    View("intervention", intervention_data),
    View("lens"),
    View("choosing", choosing_data),
    View("beam", beam_data),
    View("decoding"),
    View("backward", backward_data),
    View("training"),
    View("growth", growth_data),
    View("check"),
    View("parameters"),
)
