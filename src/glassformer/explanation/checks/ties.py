"""Where two experts score alike, two ways of working may choose differently, and both are right."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from types import ModuleType

import torch
from torch import Tensor, nn

from glassformer.explanation.checks.verdicts import STEP_TOLERANCE
from glassformer.graph.node import Node
from glassformer.model.experts import Choice

Choices = dict[nn.Module, list[Tensor]]


def settling_ties(choose: Node, chosen: Tensor) -> Node:
    """The router's formula, which follows the model's choice wherever only rounding decides."""

    def compute(library: ModuleType, scores: Tensor, *bias: Tensor) -> Tensor:
        own = choose.compute(library, scores, *bias)
        return choose.compute(library, _nudged(scores, own, chosen.cpu()), *bias)

    node = copy(choose)
    node.compute = compute  # type: ignore[method-assign, assignment]
    return node


@contextmanager
def keeping_choices(model: nn.Module) -> Iterator[Choices]:
    """What each router chooses, call by call."""
    choices: Choices = defaultdict(list)

    def keep(choice: nn.Module, _: object, chosen: Tensor) -> None:
        choices[choice].append(chosen)

    with ExitStack() as hooks:
        for choice in (module for module in model.modules() if type(module) is Choice):
            hooks.enter_context(choice.register_forward_hook(keep, prepend=True))
        yield choices


@contextmanager
def following_choices(choices: Choices) -> Iterator[None]:
    """One pass over a whole text settles its ties as the passes over its parts did."""

    def follow(choice: nn.Module, inputs: tuple[Tensor], own: Tensor) -> Tensor:
        if any(part.ndim != 3 for part in choices[choice]):  # an edit has regrouped the tokens
            return own
        earlier = torch.cat(choices[choice], dim=1)[:, -own.shape[1] :]
        return choice.forward(_nudged(inputs[0], own, earlier))

    with ExitStack() as hooks:
        for choice in choices:
            hooks.enter_context(choice.register_forward_hook(follow, prepend=True))
        yield


def _nudged(scores: Tensor, own: Tensor, chosen: Tensor) -> Tensor:
    """Each score moves toward `chosen` by no more than a step may differ from its formula."""
    if own.shape != chosen.shape:
        return scores
    ranks = torch.linspace(1, 0, chosen.shape[-1] + 1)[:-1].to(scores).expand(chosen.shape)
    favour = torch.zeros_like(scores).scatter(-1, own, -1.0).scatter(-1, chosen, ranks)
    return scores + STEP_TOLERANCE / 2 * scores.amax(dim=-1, keepdim=True) * favour
