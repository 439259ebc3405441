"""Edited source shows in no type, so a tiny twin of the model is held against the formulas.

The twin has the model's switches, depth and head width, and all of its weights are random, gains
and biases too. Two more twins have one block: a long text shows a sliding window, and large values
show a clamp. None can see an edit that only acts at a greater width, length or depth.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from glassformer.config.model import ModelConfig
from glassformer.config.workload import AttentionKernel
from glassformer.edits.code import while_code_is_unchanged
from glassformer.edits.formulas import chain, compute, largest_gap, size_of
from glassformer.edits.watching import value_at, watching
from glassformer.graph.wiring import forward_pass
from glassformer.model.blank import with_repeated_blocks
from glassformer.model.devices import default_fp32, limited_threads
from glassformer.model.transformer import Transformer

MAX_DEPTH, LENGTH, LONG_LENGTH = 48, 17, 272
LARGE_GAIN = 100.0
TOLERANCE = 1e-5  # of a tensor's largest value. Positions' angles have only 32 bits.

# Held while PyTorch's random state, which all threads share, is set aside. A fork waits for it.
ONE_AT_A_TIME = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=ONE_AT_A_TIME.acquire,
        after_in_parent=ONE_AT_A_TIME.release,
        after_in_child=ONE_AT_A_TIME.release,
    )


class Findings(NamedTuple):
    """The modules that do not compute their formulas, with each of the stock attention cores."""

    explicit: tuple[str, ...] = ()
    fused: tuple[str, ...] = ()
    cores_agree: bool = True


@while_code_is_unchanged
def probe(config: ModelConfig) -> Findings:
    twins = [(tiny(config), 1.0), (tiny(config, 1), LARGE_GAIN)]
    if config.context > LENGTH:
        twins.append((_long(config), 1.0))
    found = (_probed(*twin) for twin in twins)
    return next((findings for findings in found if findings != Findings()), Findings())


@while_code_is_unchanged
def _probed(twin: ModelConfig, gain: float) -> Findings:
    """Models that differ only in size have the same twins."""
    with apart():
        return _findings(twin, gain)


def _findings(config: ModelConfig, gain: float) -> Findings:
    twin = _Twin(with_repeated_blocks(config), gain)
    explicit, fused = twin.logits("explicit"), twin.logits("fused")
    cores_agree = twin.agree(explicit, fused)
    if cores_agree and twin.agree(twin.by_formulas(), explicit):
        return Findings()
    faults = _Twin(Transformer(config), gain).faults()  # hooks need each block to be its own
    if cores_agree:
        return Findings(faults, faults)
    if twin.agree(twin.by_formulas(), fused):
        return Findings(faults, (), cores_agree)
    cores = tuple(node.name for node in twin.nodes if node.operation == "mix")
    return Findings(faults, faults or cores, cores_agree)


@contextmanager
def apart() -> Iterator[None]:
    """For a test that the caller's device, modes and random numbers do not touch, nor it them."""
    with (
        ONE_AT_A_TIME,
        limited_threads(),
        default_fp32(),
        # A default device slows each of PyTorch's calls, so it is set only to undo another.
        nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"),
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
    ):
        torch.default_generator.manual_seed(0)
        yield


def agree(expected: Tensor | None, found: Tensor | None, tolerance: float = TOLERANCE) -> bool:
    if expected is None or found is None:
        return False
    return largest_gap(expected, found) <= tolerance * size_of(expected)


def tiny(config: ModelConfig, depth: int = MAX_DEPTH) -> ModelConfig:
    config = config.with_depth(min(config.n_layers, depth), min(config.n_encoder_layers, depth))
    is_grouped, d_head = config.kv_heads < config.n_heads, config.d_head
    experts, latent, linear = config.experts, config.latent, config.linear_attention
    if experts:
        is_in_groups = experts.active_groups < experts.groups
        experts = replace(
            experts,
            count=4,
            active=2,
            d_ff=10,
            shared=min(experts.shared, 2),
            groups=2 if is_in_groups else 1,
            active_groups=1,
        )
    if latent:
        query_rank = latent.query_rank and 7
        latent = replace(latent, query_rank=query_rank, rank=9, d_value=5, norm_eps=0.2)
    if linear:
        linear = replace(linear, key_heads=1, value_heads=2, d_key=6, d_value=5)
    return replace(
        config,
        vocab_size=23,
        source_vocab_size=config.source_vocab_size and 19,
        d_model=12,
        d_embedding=config.d_embedding and 8,
        d_ff=20,
        encoder_d_ff=config.encoder_d_ff and 14,
        n_heads=4 if is_grouped else 2,
        n_kv_heads=2,
        encoder_heads=None,
        head_dim=d_head if d_head <= 256 or config.rope_scaling or latent else 256,
        context=LENGTH,
        window=config.window and min(config.window, LENGTH // 2),
        norm_eps=0.1,  # large, so that it matters where it stands
        experts=experts,
        latent=latent,
        linear_attention=linear,
    )


def _long(config: ModelConfig) -> ModelConfig:
    """One block with one head, since the time goes with the square of the length."""
    return replace(
        tiny(config, 1), n_heads=1, n_kv_heads=1, context=min(config.context, LONG_LENGTH)
    )


class _Twin:
    def __init__(self, model: Transformer, gain: float) -> None:
        self.model, self.weights = model.double().eval(), model.state_dict()
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.ndim > 1:
                tensor.normal_(std=tensor.shape[-1] ** -0.5)
            elif tensor.is_floating_point():
                tensor.normal_(mean=gain / 2, std=gain / 2)
        for name, tensor in self.weights.items():
            # Rounding would choose among saturated scores, and swamp a sum of vast decays.
            if ".router." in name or ".decay." in name:
                tensor /= gain**2
        self.nodes = forward_pass(model.config)[:-1]  # the model stops at the logits
        self.length = model.config.context
        self.lengths: dict[str, int] = {
            "encoder": max(1, self.length - 4),
            model.config.main_stack: self.length,
        }
        self.ids = {
            node.name: torch.randint(19, (1, self.lengths[node.stack]))
            for node in self.nodes
            if node.operation == "ids"
        }

    def agree(self, expected: Tensor | None, found: Tensor | None) -> bool:
        """An angle's rounding error grows with its position."""
        return agree(expected, found, TOLERANCE * self.length / LENGTH)

    def logits(self, kernel: AttentionKernel) -> Tensor | None:
        """None if the model's code fails, as an edit that was written for one size may."""
        self.model.use_attention(kernel)
        try:
            *source, ids = self.ids.values()
            return self.model(ids, source=source[0] if source else None)
        except Exception:
            return None

    def by_formulas(self) -> Tensor | None:
        try:
            return chain(self.nodes, self.ids, self.weights, self.lengths)
        except (KeyError, RuntimeError):  # a weight has another name or shape
            return None

    def faults(self) -> tuple[str, ...]:
        """Each step is worked out from the model's own inputs to it, so that no fault spreads."""
        self.model.use_attention("explicit")
        sites = {node.name: node.site for node in self.nodes if node.site}
        paths = {site.module for site in sites.values()} & dict(self.model.named_modules()).keys()
        with watching(self.model, paths) as calls:
            logits = self.logits("explicit")
        values = dict(self.ids)
        faults: list[str] = []
        for node in (node for node in self.nodes if node.name not in self.ids):
            try:
                expected = compute(node, values, self.weights, self.lengths.get(node.stack, 0))
                values[node.name] = found = value_at(sites[node.name], calls)
            except (KeyError, IndexError, RuntimeError):  # nothing after it can be compared
                return (*faults, node.name)
            if not self.agree(expected, found):
                faults.append(node.name)
        return (
            (*faults, "") if not self.agree(values[self.nodes[-1].name], logits) else tuple(faults)
        )
