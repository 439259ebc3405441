"""A recipe at work: one step, one validation, and the tensors that a checkpoint holds."""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from glassformer.errors import UserError
from glassformer.model.devices import seed_device
from glassformer.model.lora import merge_lora
from glassformer.step.batch import Batch
from glassformer.step.learner import Learner
from glassformer.step.shards import whole
from glassformer.store.bundle import Bundle
from glassformer.store.layout import named_tensors
from glassformer.training.augment import Augmenter
from glassformer.training.batches import open_batches
from glassformer.training.events import Validated
from glassformer.training.likelihood import scored_bytes
from glassformer.training.recipe import Recipe
from glassformer.training.shelf import Shelf
from glassformer.training.spill import spilled
from glassformer.training.team import Team


class Trainer:
    def __init__(self, bundle: Bundle, recipe: Recipe, shelf: Shelf, team: Team) -> None:
        self.recipe, self.team = recipe, team
        self._tokenizer = bundle.tokenizer
        self.open_data(shelf)
        self._augment = Augmenter(recipe, bundle.tokenizer)
        parallelism = recipe.parallelism if team.size > 1 else None
        self.learner = Learner(
            bundle.model, recipe.workload, recipe.tuning, team.device, parallelism
        )
        if recipe.compile:
            self.learner.compile()
        self.validation = list(self.batches.validation())
        self.n_validation_tokens = sum(batch.ids.numel() for batch in self.validation)
        self._n_validation_bytes = scored_bytes(self.validation, bundle.tokenizer)
        self._slots = list(self.learner.optimizer.slots)
        self.best: dict[str, Tensor] = {}

    def open_data(self, shelf: Shelf) -> None:
        self.batches = open_batches(self.recipe.kind, shelf, self.recipe.feed, self._tokenizer)

    def close_data(self) -> None:
        """Unmap the token files, without which Windows would not move them."""
        del self.batches

    def step(self, step: int, rate: float) -> tuple[float, int]:
        """Returns the loss for each scored token, and how many tokens the step read."""
        feed = self.recipe.feed
        seed_device(self.team.device, hash((feed.seed, step)))
        batch = self._augment(self.batches.batch(step), rate)
        if self.team.rank:  # every process drops out differently
            seed_device(self.team.device, hash((feed.seed, step, self.team.rank)))
        n_scored = max(1, batch.n_scored) / self.team.size
        try:
            loss = self.learner.step(self._micro_batches(batch), rate, n_scored)
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise UserError(
                f"{self.team.device} ran out of memory. Free some and resume, or train again with "
                f"--set accumulation={2 * self.recipe.workload.accumulation} or --recompute."
            ) from error
        return self.team.total(loss) / self.team.size, batch.ids.numel()

    def _micro_batches(self, batch: Batch) -> list[Batch]:
        """This process's share, in parts that each fit into memory."""
        mine, workload = self.team.share(batch), self.recipe.workload
        width = max(mine.ids.shape[1], 0 if mine.source is None else mine.source.shape[1])
        n_parts = math.ceil(len(mine.ids) / max(1, workload.batch * workload.seq // width))
        return mine.split(math.ceil(len(mine.ids) / n_parts))

    @torch.no_grad()
    def validate(self, step: int) -> Validated:
        self.learner.objective.eval()
        parts = [part for batch in self.validation for part in self._micro_batches(batch)]
        nats = self.team.total(torch.stack([self.learner.loss(part) for part in parts]).sum())
        self.learner.objective.train()
        n_scored = sum(batch.n_scored for batch in self.validation)
        return Validated(step, nats / max(1, n_scored), nats / max(1, self._n_validation_bytes))

    def remember_best(self) -> None:
        self.best = {slot.name: slot.master.to("cpu", copy=True) for slot in self._slots}

    def state(self) -> dict[str, Tensor]:
        """All that changes during a run. The tensors are the live ones, not copies."""
        tensors = {f"best/{name}": tensor for name, tensor in self.best.items()}
        for slot in self._slots:
            tensors[f"weights/{slot.name}"] = slot.master
            tensors |= {f"moment{i}/{slot.name}": moment for i, moment in enumerate(slot.moments)}
        return tensors

    @torch.no_grad()
    def restored(self, step: int) -> None:
        """Call once the tensors of `state` hold what they held after this many steps."""
        self.learner.optimizer.n_steps = step
        for slot in self._slots:
            slot.publish()

    def is_finite(self) -> bool:
        peaks = [whole(slot.master.abs().max()) for slot in self._slots]
        return bool(torch.stack(peaks).isfinite().all())

    def best_weights(self, folder: Path) -> dict[str, Tensor]:
        """The trained tensors at their best, whole and on the CPU.

        Under FSDP they are all of a plain model's, and may be more than a machine's memory. So
        they wait in a file within `folder`, and only the leader has them.
        """
        if not self.team.shards(self.recipe.parallelism):
            return self.best
        if self.team.leads:
            return spilled(self._gathered(), folder)
        for _ in self._gathered():  # every process must give its rows
            pass
        return {}

    def _gathered(self) -> Iterator[tuple[str, Tensor]]:
        """A layer at a time, with its adapters merged."""
        layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in (named_tensors(self.learner.model) | self.best).items():
            layers[name.rpartition(".")[0]][name] = tensor.detach()
        adapted = set(self.learner.adapted.layers)
        for path, layer in layers.items():
            gathered = {name: whole(x.to(self.team.device)) for name, x in layer.items()}
            yield from merge_lora(gathered, {path} & adapted).items()
