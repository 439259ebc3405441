"""The one number by which a map judges the model's answer."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from glassformer.errors import UserError
from glassformer.explanation.example import Namer
from glassformer.explanation.records import Example
from glassformer.phrases import Phrase
from glassformer.step.batch import IGNORE

_ROWS_AT_ONCE = 256  # each has a logit for the whole vocabulary


class Metric(NamedTuple):
    """The log-probability of `tokens` at `places`, or one token's logit less that of `versus`."""

    places: list[int]
    tokens: list[int]
    versus: int | None = None

    def of_logits(self, logits: Tensor) -> Tensor:
        """(B, places, V) -> (B,)"""
        if self.versus is not None:
            return logits[:, 0, self.tokens[0]] - logits[:, 0, self.versus]
        return logits.log_softmax(dim=-1)[:, range(len(self.tokens)), self.tokens].sum(dim=1)

    def of_vectors(self, x: Tensor, head: nn.Module) -> Tensor:
        """(B, places, D) -> (B,). A difference needs only two rows of a plain head."""
        if self.versus is None or type(head) is not nn.Linear or head._forward_hooks:
            parts = x.split(max(1, _ROWS_AT_ONCE // x.shape[1]))
            return torch.cat([self.of_logits(head(part)) for part in parts])
        rows = [self.tokens[0], self.versus]
        both = F.linear(x[:, 0], head.weight[rows], None if head.bias is None else head.bias[rows])
        return both[:, 0] - both[:, 1]

    def in_words(self, name: Namer) -> str:
        answer = " ".join(name(self.tokens))
        if self.versus is None:
            return Phrase("the log-probability of “{answer}”", answer=answer)
        versus = name([self.versus])[0]
        return Phrase(
            "the logit of “{answer}” less that of “{versus}”", answer=answer, versus=versus
        )


def metric_of(example: Example, logits: Tensor, rival: Example | None = None) -> Metric:
    """Of the target, or with none, of the likeliest token. `rival` has another target."""
    labels = example.labels.ids
    if example.target is None:
        places = list(example.masks or [example.place % len(labels)])
        labels = logits[0].argmax(dim=-1).tolist()
    elif not (places := [place for place, label in enumerate(labels) if label != IGNORE]):
        raise UserError("The text leaves no room for the target. Give a shorter --text.")
    if rival is None:
        return Metric(places, [labels[place] for place in places])
    for place, versus in zip(range(len(labels)), rival.labels.ids, strict=False):
        if place in places and versus not in (IGNORE, labels[place]):
            return Metric([place], [labels[place]], versus)
    raise UserError("--versus has no token that differs from the answer's. Give another word.")
