"""Two mistakes that raise no error: a module that nothing calls, and a decoder that looks ahead."""

from collections.abc import Container
from contextlib import ExitStack

import torch
from torch import nn

from glassformer.edits.apply import blaming
from glassformer.edits.departures import Departures
from glassformer.edits.formulas import largest_gap, size_of
from glassformer.model.devices import own_random_state
from glassformer.model.transformer import Transformer
from glassformer.phrases import Phrase

_LENGTH = 16  # tokens


def never_called(
    model: Transformer, changed: Departures, called: Container[nn.Module]
) -> list[str]:
    """Added modules of which no part ran, as when `block.attn` is set for `block.attention`."""
    return [
        path
        for path, parts in _added(model, changed).items()
        if parts and not any(part in called for part in parts)
    ]


@torch.no_grad()
def notes_on_mistakes(model: Transformer, changed: Departures) -> list[str]:
    """From short passes in the model's present mode, over two texts that begin alike."""
    config, device = model.config, next(model.parameters()).device
    length = min(config.context, _LENGTH)
    half, n_ids = length // 2, config.smallest_vocab_size
    ids = (torch.arange(length, device=device)[None] * 31 + 7) % n_ids
    other = torch.cat([ids[:, :half], (ids[:, half:] + 1) % n_ids], dim=1)
    called: set[nn.Module] = set()

    def first_logits(tokens: torch.Tensor) -> torch.Tensor:
        with own_random_state(device):  # each pass draws the same noise
            return model(tokens, source=ids if config.has_encoder else None)[:, :half].cpu()

    with ExitStack() as hooks, blaming():
        for parts in _added(model, changed).values():
            for part in parts:
                hooks.enter_context(part.register_forward_pre_hook(lambda m, _: called.add(m)))
        logits, again, differing = map(first_logits, (ids, ids, other))
    notes: list[str] = [
        Phrase(
            "{path} was added, but nothing calls it. If it should replace a module, give it that "
            "module's name, which print(model) shows.",
            path=path,
        )
        for path in never_called(model, changed, called)[:1]
    ]
    rounding = 1e-4 if logits.itemsize >= 4 else 0.03
    is_repeatable = half and torch.equal(logits, again)
    if is_repeatable and largest_gap(logits, differing) > rounding * size_of(logits):
        notes.append(
            Phrase(
                "This model looks ahead: its logits at a position depend on later tokens. It can "
                "read the answers, so its loss may be too good. Check that each core uses its "
                "mask, and that nothing else mixes later positions into earlier ones."
            )
        )
    return notes


def _added(model: Transformer, changed: Departures) -> dict[str, list[nn.Module]]:
    """The parts of each added module that can be called and watched. A list only holds things."""
    return {
        each.path: [
            part
            for part in model.get_submodule(each.path).modules()
            if not isinstance(part, torch.jit.ScriptModule)
            and type(part).forward is not nn.Module.forward
        ]
        for each in changed
        if each.kind == "added"
    }
