"""A recipe at work: one step, one validation, and the tensors that a checkpoint holds."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from glassformer.edits.apply import blaming
from glassformer.errors import UserError
from glassformer.model.devices import seed_device
from glassformer.phrases import Phrase
from glassformer.step.batch import Batch
from glassformer.step.learner import Learner
from glassformer.step.shards import whole
from glassformer.store.layout import named_tensors, saved_buffers
from glassformer.text.tokenizer import Tokenizer
from glassformer.training.augment import Augmenter
from glassformer.training.clock import Clock
from glassformer.training.events import Listener, Validated
from glassformer.training.flops import step_flops
from glassformer.training.likelihood import scored_bytes
from glassformer.training.processes import Processes
from glassformer.training.recipe import Recipe
from glassformer.training.spill import spilled
from glassformer.training.start import Start
from glassformer.training.tasks import task_of
from glassformer.training.token_store import TokenStore

_N_TYPICAL = 16  # batches, whose mean lengths stand for those of all


class Trainer:
    def __init__(
        self,
        start: Start,
        tokenizer: Tokenizer,
        recipe: Recipe,
        token_store: TokenStore,
        processes: Processes,
    ) -> None:
        self.recipe, self.processes, self._task = recipe, processes, task_of(recipe.kind)
        self._tokenizer = tokenizer
        self.open_data(token_store)
        self._augment = Augmenter(recipe, tokenizer)
        parallelism = recipe.parallelism if processes.size > 1 else None
        self.learner = Learner(
            start.model,
            recipe.workload,
            recipe.tuning,
            processes.device,
            parallelism,
            self._task.objective(recipe),
            start.new,
        )
        # A sharded model cannot be run for a count, so one whose source is edited gets none.
        is_countable = not (self.learner.departures and processes.shards(recipe.parallelism))
        typical = [self.batches.batch(step) for step in range(_N_TYPICAL)]
        self.flops = step_flops(self.learner, typical) if is_countable else None
        if recipe.compile:
            self.learner.compile()
        self.validation = list(self.batches.validation())
        self.n_validation_tokens = sum(batch.ids.numel() for batch in self.validation)
        self._slots = list(self.learner.optimizer.slots)
        self._new = start.new
        self._shapes = {name: tensor.shape for name, tensor in self._untrained().items()}
        self.best: dict[str, Tensor] = {}

    def open_data(self, token_store: TokenStore) -> None:
        self.batches = self._task.batches(token_store, self.recipe.feed, self._tokenizer)

    def close_data(self) -> None:
        """Unmap the token files, without which Windows would not move them."""
        del self.batches

    def get_ready(self, n_steps: int, clock: Clock, listen: Listener) -> int:
        """Do what must come before the first of these steps. Returns how many can be taken."""
        return n_steps

    def _batch(self, step: int) -> Batch:
        return self.batches.batch(step)

    def step(self, step: int, rate: float) -> tuple[float, int]:
        """Returns the loss for each scored token, and how many tokens the step read."""
        feed = self.recipe.feed
        seed_device(self.processes.device, hash((feed.seed, step)))
        batch = self._augment(self._batch(step), rate)
        if self.processes.rank:  # every process drops out differently
            seed_device(self.processes.device, hash((feed.seed, step, self.processes.rank)))
        n_scored = max(1, self.learner.objective.count(batch)) / self.processes.size
        with self._explaining_errors():
            loss = self.learner.step(self._micro_batches(batch), rate, n_scored)
        self._require_same_buffers()
        return self.processes.total(loss) / self.processes.size, batch.ids.numel()

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        with (
            blaming(Phrase("The changed model failed"))
            if self.learner.departures
            else nullcontext()
        ):
            try:
                yield
            except (torch.OutOfMemoryError, MemoryError) as error:
                more = 2 * self.recipe.workload.accumulation
                raise UserError(
                    "{device} ran out of memory. Free some and resume, or train again with --set "
                    "accumulation={more} or --recompute.",
                    device=self.processes.device,
                    more=more,
                ) from error

    def _untrained(self) -> dict[str, Tensor]:
        """A changed model's buffers, which a step may move, and a user's frozen parameters."""
        model = self.learner.model
        if not self.learner.departures or self.processes.shards(self.recipe.parallelism):
            return {}
        own = {name: p for name, p in model.named_parameters() if p in self._new}
        frozen = {name: parameter for name, parameter in own.items() if not parameter.requires_grad}
        return {name: x.detach() for name, x in (saved_buffers(model) | frozen).items()}

    def _require_same_buffers(self) -> None:
        for name, tensor in self._untrained().items():
            if self._shapes.get(name) != tensor.shape:
                raise UserError(
                    f"Training changes the shape of the buffer {name}, so it could not be read "
                    "back. Give it one shape, or if it is a cache, make it with persistent=False."
                )

    def _micro_batches(self, batch: Batch) -> list[Batch]:
        """This process's share, in parts that each fit into memory."""
        mine, workload = self.processes.share(batch), self.recipe.workload
        width = max(mine.ids[0].numel(), 0 if mine.source is None else mine.source.shape[1])
        n_parts = math.ceil(len(mine.ids) / max(1, workload.batch * workload.seq // width))
        return mine.split(math.ceil(len(mine.ids) / n_parts))

    @torch.no_grad()
    def validate(self, step: int) -> Validated:
        self.learner.objective.eval()
        parts = [part for batch in self.validation for part in self._micro_batches(batch)]
        with self._explaining_errors():
            losses = [self.learner.loss(part) for part in parts]
        nats = self.processes.total(torch.stack(losses).sum())
        self.learner.objective.train()
        self.learner.share_buffers()
        n_scored = sum(map(self.learner.objective.count, self.validation))
        return Validated(step, nats / max(1, n_scored), nats / max(1, self._n_validation_bytes))

    def take_expert_loads(self) -> dict[str, list[float]] | None:
        """Since the last call, as the mean over the processes."""
        loads, processes = self.learner.objective.balancer.take_loads(), self.processes
        for path, shares in loads.items():
            mine = torch.tensor([shares], dtype=torch.float32, device=processes.device)
            loads[path] = processes.joined(mine, processes.size).mean(dim=0).tolist()
        return loads or None

    @cached_property
    def _n_validation_bytes(self) -> int:
        return scored_bytes(self.validation, self._tokenizer)

    def weights(self) -> dict[str, Tensor]:
        """The model's tensors that training moves. They are the live ones, not copies."""
        return {slot.name: slot.master for slot in self._slots} | self._untrained()

    def remember_best(self) -> None:
        self.best = {name: x.to("cpu", copy=True) for name, x in self.weights().items()}

    def state(self) -> dict[str, Tensor]:
        """All that changes during a run. The tensors are the live ones, not copies."""
        tensors = {f"best/{name}": tensor for name, tensor in self.best.items()}
        if self.learner.loss_scale:
            tensors["loss_scale"] = self.learner.loss_scale.state
        tensors |= {f"untrained/{name}": tensor for name, tensor in self._untrained().items()}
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

        Under FSDP they may be more than a machine's memory. So they wait in a file within
        `folder`, and only the leader has them.
        """
        if not self.processes.shards(self.recipe.parallelism):
            return self.best
        if self.processes.leads:
            return spilled(self._gathered(), folder)
        for _ in self._gathered():  # every process must give its rows
            pass
        return {}

    def _gathered(self) -> Iterator[tuple[str, Tensor]]:
        """The adapters, or else all of the model's tensors."""
        rest = {} if self.recipe.workload.lora_rank else named_tensors(self.learner.model)
        for name, tensor in (rest | self.best).items():
            yield name, whole(tensor.detach().to(self.processes.device))
