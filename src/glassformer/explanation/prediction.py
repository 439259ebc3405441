"""What the model would say next: from each layer's vectors, with a cache, and in a beam."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from glassformer.decode.beam import Search
from glassformer.decode.rules import Rules
from glassformer.decode.translate import Choices, Translator
from glassformer.edits.formulas import largest_gap, size_of
from glassformer.edits.watching import Call, watching
from glassformer.explanation.beam_tree import BeamTree, grow_tree
from glassformer.explanation.checks.ties import following_choices, keeping_choices
from glassformer.explanation.checks.verdicts import CHAIN_TOLERANCE, is_rounding
from glassformer.explanation.example import ExampleMaker, search_state
from glassformer.explanation.outline import deepened, depths_of
from glassformer.explanation.recording import Calls, first_tensor, measuring, recording, weights_in
from glassformer.explanation.records import Decoding, Example, Guesses
from glassformer.explanation.vocabulary import END
from glassformer.model import ExplicitAttention, KVCache, Transformer
from glassformer.model.cache import AttentionCache, StateCache
from glassformer.model.devices import own_random_state
from glassformer.model.rope_scaling import speeds_change
from glassformer.step.batch import Batch

N_GUESSES = 5
LENS_ROWS = 128  # at once. More are no quicker, and each has a logit for the whole vocabulary
MAX_BEAM, MAX_BEAM_STEPS = 8, 32  # so that the tree can be read, and is quick to grow


def likeliest(probabilities: Tensor) -> Guesses:
    best = probabilities.topk(min(N_GUESSES, probabilities.shape[-1]))
    return Guesses(best.indices.cpu().numpy(), best.values.cpu().numpy())


def stream_paths(model: Transformer, stack: str) -> list[str]:
    """The modules whose outputs are the residual stream: the embedding, then each block."""
    blocks = (f"{stack}.blocks.{layer}" for layer in range(depths_of(model)[stack]))
    return [f"{stack}.embedding", *blocks]


@torch.no_grad()
def logit_lens(model: Transformer, calls: Calls) -> Guesses | None:
    """Hand each layer's vectors straight to what follows the last block.

    None for a model in which even the last layer's vectors do not give its logits that way.
    """
    finish, device = model.stack.finish, next(model.parameters()).device
    finished, layers = [], []
    for path in stream_paths(model, model.config.main_stack):
        once = calls.get(path, [])
        if len(once) != 1 or (x := first_tensor(once[0].output.value)) is None:
            return None
        finished.append(finish(x.to(device, copy=True)))
    # Reading the head's matrix takes longer than a few rows do, so layers go through it together.
    for batch in torch.cat(finished).split(max(1, LENS_ROWS // finished[0].shape[1])):
        early = model.head(batch)
        layers += [likeliest(logits.softmax(dim=-1)) for logits in early]
    logits = calls[""][0].output.value
    guesses = Guesses(*map(np.stack, zip(*layers, strict=True)))
    return guesses if _agree(logits, early[-1:]) else None


@torch.no_grad()
def decode_once(
    model: Transformer, batch: Batch, logits: Tensor, is_stock: bool
) -> Decoding | None:
    """Cache the input, read its likeliest next token, and compare with reading it all again."""
    config, cache = model.config, KVCache(deepened(model))
    length = batch.ids.shape[1]
    # A whole translation is followed only by its end, so a translator goes back one token.
    ids = batch.ids[:, : min(max(1, length - config.has_encoder), config.context - 1)]
    if not ids.numel():
        return None
    read = _reader(model, batch, logits, is_stock)
    with keeping_choices(model) as choices:
        token = read(ids, cache).argmax(dim=-1)
        with _counting(model, is_stock) as cached, recording(model, is_stock, ".core") as calls:
            following = read(token, cache)
    with following_choices(choices), _counting(model, is_stock) as uncached:
        again = read(torch.cat([ids, token], dim=1), None)

    layers = [i for i in range(depths_of(model)["decoder"]) if not config.has_linear_attention(i)]
    attention = _attention(calls, layers, ids.shape[1] + 1)
    lengths = torch.tensor(ids.shape[1]), torch.tensor(ids.shape[1] + 1)
    return Decoding(
        n_cached=ids.shape[1],
        token=int(token),
        following=int(following.argmax()),
        attention=np.array([*attention.values()], np.float32),
        layers=list(attention),
        cache_shapes=_cache_shapes(cache),
        cache_bytes=sum(tensor.nbytes for tensor in cache.tensors),
        state_bytes=_own_bytes(cache, StateCache),
        latent_bytes=_own_bytes(cache, AttentionCache) if config.latent else 0,
        unpacked_bytes=_unpacked_bytes(cache),
        rereads=any(speeds_change(scaling, *lengths) for scaling in cache.scalings),
        flops=cached(),
        uncached_flops=uncached(),
        difference=largest_gap(again, following),
        agrees=_agree(again, following),
    )


@torch.no_grad()
def search_once(model: Transformer, example: Example, maker: ExampleMaker) -> BeamTree:
    """What `translate` does. A model with no vocabulary stops at the target's length."""
    assert example.source
    bundle, name = maker.bundle, maker.name_text
    search, limit = Search(Rules((END,))), len(example.labels.ids)
    if bundle:
        search, limit = Translator(bundle, Choices(), note=lambda message: None).search, maker.limit
    if not 1 < search.beam <= MAX_BEAM:
        search = replace(search, beam=Search.beam)
    decode = bundle.tokenizer.decode if bundle else lambda ids: " ".join(name(ids))
    with own_random_state(next(model.parameters()).device):
        state = search_state(model, example.source.ids, maker.is_stock)
        start = example.inputs.ids[0]
        return grow_tree(state, start, min(limit, MAX_BEAM_STEPS), search, name, decode)


def _cache_shapes(cache: KVCache) -> dict[str, tuple[int, ...]]:
    """Of each kind of tensor, in the first layer that keeps one."""
    shapes: dict[str, tuple[int, ...]] = {}
    for layer in cache.own:
        usual = ("latent", "position") if cache.config.latent else ("keys",)
        kinds = ("state",) if isinstance(layer, StateCache) else usual
        for kind, tensor in zip(kinds, layer.tensors, strict=False):
            shapes.setdefault(kind, tuple(tensor.shape))
    return shapes


def _own_bytes(cache: KVCache, kind: type[AttentionCache]) -> int:
    return sum(x.nbytes for layer in cache.own if type(layer) is kind for x in layer.tensors)


def _unpacked_bytes(cache: KVCache) -> int:
    """What every head's keys and values would take, in place of the latent vectors."""
    if not (latent := (config := cache.config).latent):
        return 0
    each = config.n_heads * (config.d_head + latent.d_value)
    return sum(each * x.length * x.keys.element_size() for x in cache.own if x.keys is not None)


def _reader(
    model: Transformer, batch: Batch, logits: Tensor, is_stock: bool
) -> Callable[[Tensor, KVCache | None], Tensor]:
    """Ids -> the last position's logits. The source is encoded once, if that gives `logits`."""
    memory = None if batch.source is None else model.encode(batch.source)
    if is_stock or _agree(logits, model.head(model.decode(batch.ids, memory))):
        return lambda ids, cache: model.head(model.decode(ids, memory, cache=cache)[:, -1:])
    return lambda ids, cache: model(ids, source=batch.source, cache=cache)[:, -1:]


def _attention(calls: Calls, layers: Sequence[int], n_positions: int) -> dict[int, list[float]]:
    """For the layers whose cores return their weights."""
    rows = {}
    for layer in layers:
        cores = calls.get(f"decoder.blocks.{layer}.attention.core")
        if cores and (weights := weights_in(cores[0].output.value)) is not None:
            seen = weights[0, :, -1, -n_positions:].mean(dim=0).nan_to_num().tolist()
            rows[layer] = [0.0] * (n_positions - len(seen)) + seen  # a window forgets the earliest
    return rows


def _agree(expected: Tensor, found: Tensor) -> bool:
    gap = largest_gap(expected.cpu(), found.cpu())
    return is_rounding(gap, size_of(expected), CHAIN_TOLERANCE)


@contextmanager
def _counting(model: Transformer, is_stock: bool) -> Iterator[Callable[[], int]]:
    """Watching each operation takes a second to set up, which most stock models can do without."""
    if is_stock and not model.config.linear_attention:
        kinds = nn.Linear | ExplicitAttention
        products = [path for path, module in model.named_modules() if isinstance(module, kinds)]
        with watching(model, products) as calls:
            yield lambda: _flops(calls)
    else:
        with measuring(model) as spent:
            yield lambda: spent().flops


def _flops(calls: Mapping[str, Call]) -> int:
    """Counted from the calls that were really made, two for each multiply-add."""
    total = 0
    for (x, *others), output in calls.values():
        if others:  # attention: each query meets every key, and each output every value
            total += 2 * (x.numel() + output.numel()) * others[0].shape[-2]
        else:
            total += 2 * output.numel() * x.shape[-1]
    return total
