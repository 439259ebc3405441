"""A real model with random weights, ready to step: our own, or transformers'."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from glassformer.config.model import ModelConfig
from glassformer.config.optimizer import OptimizerConfig
from glassformer.config.workload import Workload
from glassformer.model.cache import KVCache
from glassformer.model.devices import autocast
from glassformer.model.nf4 import bitsandbytes
from glassformer.model.transformer import Transformer
from glassformer.step.batch import Batch
from glassformer.step.learner import Learner
from glassformer.verify.their_adapters import with_their_adapters
from glassformer.verify.their_model import (
    cache_layers,
    cached_tensors,
    their_model,
    transformers_offline,
)


class Harness(Protocol):
    model: nn.Module
    batch: list[Tensor]

    def step(self) -> None: ...

    def optimizer_state(self) -> Iterator[Tensor]: ...

    def forward(self) -> None:
        """One forward pass, with logits at every position."""

    def read_prompt(self) -> Iterator[Tensor]:
        """The same with a cache, whose keys and values it yields."""


class OwnHarness:
    """A model that is handed in is trained. `new` names the parameters that a user has added."""

    def __init__(
        self,
        model: ModelConfig | Transformer,
        workload: Workload,
        device: torch.device,
        new: Collection[str] = (),
        kernels: bool = True,
    ) -> None:
        with device:
            self.model: Any = Transformer(model) if isinstance(model, ModelConfig) else model
            config = self.model.config
            added = [x for name, x in self.model.named_parameters() if name in new]
            tuning = OptimizerConfig(rate=1e-5, muon_rate=1e-5)
            self.learner = Learner(self.model, workload, tuning, new=added, kernels=kernels)
            if self.learner.loss_scale:  # too small to overflow, which would repeat the step
                self.learner.loss_scale.state[0] = 1
            self.batches = [_random_batch(config, workload) for _ in range(workload.accumulation)]
        self.batch = [part for batch in self.batches for part in batch if part is not None]

    def step(self) -> None:
        self.learner.step(self.batches)

    def optimizer_state(self) -> Iterator[Tensor]:
        if in_8bit := self.learner.optimizer.in_8bit:
            yield from in_8bit.levels
        for slot in self.learner.optimizer.slots:
            yield from slot.moments
            if slot.master.dtype != slot.parameter.dtype:
                yield slot.master

    def forward(self, **options: Any) -> None:
        ids, _, source, *_ = self.batches[0]
        self.model(ids, **options, **({} if source is None else {"source": source}))

    def read_prompt(self) -> Iterator[Tensor]:
        config = self.model.config
        if config.encoder_only:  # which has no cache
            self.forward()
            return
        n_layers = max(config.n_layers, len(self.model.stack.blocks))  # an edit may add some
        self.forward(cache=(cache := KVCache(config.with_depth(n_layers))))
        yield from cache.tensors


def _random_batch(config: ModelConfig, workload: Workload) -> Batch:
    ids, labels = (torch.randint(config.vocab_size, (workload.batch, workload.seq)) for _ in "xy")
    if not config.has_encoder:
        return Batch(ids, labels)
    shape = workload.batch, workload.source_seq or workload.seq
    source = torch.randint(config.source_vocab_size or config.vocab_size, shape)
    return Batch(ids, labels, source, torch.ones(shape, dtype=torch.bool))


class TransformersHarness:
    def __init__(
        self,
        model: Mapping[str, Any] | nn.Module,
        workload: Workload,
        device: torch.device,
        adam_kernel: str | None = None,
    ) -> None:
        self.workload = workload
        with device:
            built: Any = (
                model if isinstance(model, nn.Module) else their_trained_model(model, workload)
            )
            self.model = built
            vocab_size = self.model.config.get_text_config().vocab_size
            lengths = [workload.seq]
            if self.model.config.is_encoder_decoder:
                lengths.append(workload.source_seq or workload.seq)
            self.batches = [
                [torch.randint(vocab_size, (workload.batch, length)) for length in lengths]
                for _ in range(workload.accumulation)
            ]
        self.batch = [part for batch in self.batches for part in batch]
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        kernels = {"for-loop": {"foreach": False}, "foreach": {"foreach": True}}
        options: Any = kernels.get(adam_kernel, {"fused": True}) if adam_kernel else {}
        kind = torch.optim.SGD if workload.optimizer == "sgd" else torch.optim.AdamW
        if workload.optimizer == "adamw-8bit":
            kind, options = bitsandbytes().optim.AdamW8bit, {}
        self.optimizer = kind(trained, lr=1e-5, **options)

    def step(self) -> None:
        for batch in self.batches:
            self.run_pass(batch)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def run_pass(self, batch: list[Tensor]) -> None:
        with autocast(self.workload):  # scaling an fp16 loss would take no memory
            loss = self.model(input_ids=batch[-1], labels=batch[0], use_cache=False).loss
        loss.backward()

    def optimizer_state(self) -> Iterator[Tensor]:
        for state in self.optimizer.state.values():
            yield from (tensor for name, tensor in state.items() if name != "step")

    def forward(self, use_cache: bool = False) -> Any:
        target, *source = self.batches[0]
        inputs = {"decoder_input_ids": target} if source else {}
        return self.model(input_ids=self.batches[0][-1], use_cache=use_cache, **inputs)

    def read_prompt(self) -> Iterator[Tensor]:
        for layer in cache_layers(self.forward(use_cache=True)):
            yield from (tensor for _, tensor in cached_tensors(layer))


def their_trained_model(values: Mapping[str, Any], workload: Workload) -> nn.Module:
    """With what other libraries add for this workload."""
    model = their_model(values, workload)
    with transformers_offline():
        rank = workload.lora_rank
        return (with_their_adapters(model, rank, workload) if rank else model).train()
