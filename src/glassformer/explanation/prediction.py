"""What the model would say next: from each layer's vectors, and with a cache."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from glassformer.edits.watching import Call, watching
from glassformer.explanation.records import Decoding, Guesses
from glassformer.model import ExplicitAttention, KVCache, Transformer
from glassformer.step.batch import Batch

N_GUESSES = 5


def likeliest(probabilities: Tensor) -> Guesses:
    best = probabilities.topk(min(N_GUESSES, probabilities.shape[-1]))
    return Guesses(best.indices.cpu().numpy(), best.values.cpu().numpy())


@torch.no_grad()
def logit_lens(model: Transformer, streams: Iterable[Tensor]) -> Guesses:
    """Hand each layer's vectors (1, T, D) straight to the end of the model."""
    finish = model.decoder.norm or nn.Identity()
    layers = [likeliest(model.head(finish(x[0])).softmax(dim=-1)) for x in streams]
    return Guesses(*map(np.stack, zip(*layers, strict=True)))


@torch.no_grad()
def decode_once(model: Transformer, batch: Batch) -> Decoding | None:
    """Cache the input, read its likeliest next token, and compare with reading it all again."""
    config, cache = model.config, KVCache(model.config)
    length = batch.ids.shape[1]
    # A whole translation is followed only by its end, so a translator goes back one token.
    ids = batch.ids[:, : min(max(1, length - config.has_encoder), config.context - 1)]
    if not ids.numel():
        return None
    model.use_attention("explicit")
    memory = None if batch.source is None else model.encode(batch.source)
    token = model.head(model.decode(ids, memory, cache=cache)[:, -1:]).argmax(dim=-1)

    weights = [f"decoder.blocks.{layer}.attention.core.weights" for layer in range(config.n_layers)]
    products = [
        path
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear | ExplicitAttention)
    ]
    with watching(model, products + weights) as cached:
        logits = model.head(model.decode(token, memory, cache=cache))
    with watching(model, products) as uncached:
        again = model.head(model.decode(torch.cat([ids, token], dim=1), memory)[:, -1:])

    attention = np.zeros((config.n_layers, cache.length), np.float32)
    for row, path in zip(attention, weights, strict=True):
        seen = cached.pop(path).output[0, :, 0].mean(dim=0).cpu()
        row[-len(seen) :] = seen.numpy()  # a window has forgotten the earliest positions
    held = [layer.keys for layer in cache.own + cache.cross if layer.keys is not None]
    return Decoding(
        n_cached=ids.shape[1],
        token=int(token),
        following=int(logits.argmax()),
        attention=attention,
        cache_shape=tuple(held[0].shape),
        cache_bytes=2 * sum(keys.nbytes for keys in held),
        flops=_flops(cached),
        uncached_flops=_flops(uncached),
        difference=float((logits - again).abs().max()),
    )


def _flops(calls: Mapping[str, Call]) -> int:
    """Counted from the calls that were really made, two for each multiply-add."""
    total = 0
    for (x, *others), output in calls.values():
        # A linear layer sums over its input's width. Attention makes two products over the keys.
        terms = 2 * others[0].shape[-2] if others else x.shape[-1]
        total += 2 * output.numel() * terms
    return total
