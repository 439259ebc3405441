"""The training loop: it steps, validates, keeps to the clock, saves, and knows when to stop."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from glassformer.config.fields import build
from glassformer.phrases import Phrase
from glassformer.store.bundle import Bundle
from glassformer.training.checkpoint import find_checkpoint, load_checkpoint, save_checkpoint
from glassformer.training.clock import Clock
from glassformer.training.events import Listener, Note, Stepped, Validated
from glassformer.training.folder import RunFolder
from glassformer.training.interrupts import Diverged, Interrupted, Signals
from glassformer.training.schedule import Schedule
from glassformer.training.snapshots import Snapshots
from glassformer.training.token_store import TokenStore
from glassformer.training.trainer import Trainer

_N_POINTS = 400  # about how many steps the history keeps
_PATIENCE = 4  # validations in a row that are clearly worse than the best end a run


@dataclass
class Progress:
    schedule: Schedule
    step: int = 0
    seconds: float = 0.0
    steps: list[Stepped] = field(default_factory=list)
    validations: list[Validated] = field(default_factory=list)
    tokens: int | None = 0  # unknown, if an earlier release began the run
    training_seconds: float = 0.0

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Progress":
        return cls(
            build(Schedule, values["schedule"]),
            values["step"],
            values["seconds"],
            [Stepped(**point) for point in values["steps"]],
            [Validated(**point) for point in values["validations"]],
            values.get("tokens"),
            values.get("training_seconds", 0.0),
        )

    @property
    def best(self) -> Validated:
        return min(self.validations, key=lambda point: point.validation_loss)

    @property
    def is_overfitting(self) -> bool:
        latest = [point.validation_loss for point in self.validations[-_PATIENCE:]]
        return bool(latest) and min(latest) > 1.03 * self.best.validation_loss + 0.1


class Limits(NamedTuple):
    most_steps: int  # beyond these, the data has nothing more to teach
    closing_seconds: float  # to write the model and its sample
    checkpoint_seconds: float | None
    share_of_peak: float | None  # of one second of the devices' peak FLOPs, for each token
    may_overfit: bool  # and go on, since its steps must equal those of other runs


class Loop:
    def __init__(
        self,
        trainer: Trainer,
        folder: RunFolder,
        clock: Clock,
        limits: Limits,
        listen: Listener,
        copy_model: Callable[[], Bundle],
        snapshots: Snapshots | None,
    ) -> None:
        self._copy_model, self._snapshots = copy_model, snapshots
        self.trainer, self.processes, self.folder = trainer, trainer.processes, folder
        self.clock, self.limits, self.listen = clock, limits, listen
        self.progress = Progress(trainer.recipe.schedule)
        self._plan_next_save(took=0)
        self._validation_seconds: float | None = None
        self._n_steps = self._n_tokens = 0  # since this process started

    def restore(self) -> None:
        """Go back to the newest whole checkpoint, if there is one."""
        found = None
        if self.processes.leads:
            found = find_checkpoint(self.folder, lambda text: self.listen(Note(text)))
        if not (found := self.processes.follow(found)):
            return
        self.progress = Progress.from_dict(found[1])
        # A checkpoint's `rate` may be a share of the full rate, so the rates are worked out anew.
        self.progress.steps = [replace(x, **self._rates(x.step - 1)) for x in self.progress.steps]
        if self.progress.validations:
            self.trainer.remember_best()  # makes the tensors for the checkpoint to fill
        load_checkpoint(found[0], self.trainer.state(), self.processes)
        self.trainer.restored(self.progress.step)
        self.clock.started -= self.progress.seconds
        self.listen(Note(Phrase("Going on from step {step:,}.", step=self.progress.step)))

    def run(self, signals: Signals) -> None:
        progress, every = self.progress, self.trainer.recipe.feed.validate_every
        self._get_ready()
        if self._snapshots:
            self._snapshots.go_back_to(progress.step)
        if not progress.step:
            self._take_snapshot()
        self.clock.tick()
        if not self.folder.is_beside_old_run:
            signals.defer()
        while progress.step < progress.schedule.steps and not self._gives_up:
            event = self._step()
            if self.folder.is_beside_old_run:  # a step has shown that this run can go on
                signals.defer()
                self._replace_old_run()
            self._tell(event)
            self._keep_time()
            is_due = time.monotonic() >= self._next_save
            progress.schedule, is_due, caught = self.processes.follow(
                (progress.schedule, is_due, signals.caught)
            )
            is_last = progress.step == progress.schedule.steps
            if is_last or progress.step % every == 0:
                self.validate()
            self._take_snapshot()
            if (caught or is_due) and not is_last:
                self._save()
                if caught:
                    raise Interrupted(caught, self.folder.resume_command, progress.step)

    @property
    def _gives_up(self) -> bool:
        return self.progress.is_overfitting and not self.limits.may_overfit

    def _tell(self, event: Stepped | Validated) -> None:
        with event.reaching(self._copy_model) as live:
            self.listen(live)

    def _take_snapshot(self) -> None:
        progress, started = self.progress, time.monotonic()
        last = progress.step if self._gives_up else progress.schedule.steps
        if self._snapshots and self._snapshots.is_due(progress.step, last):
            self._snapshots.take(progress.step, self.trainer.weights())
            self.clock.skip(time.monotonic() - started)

    def _spent(self) -> dict[str, Any]:
        progress, flops = self.progress, self.trainer.flops
        if progress.tokens is None:
            return {}
        return {
            "tokens": progress.tokens,
            "flops": flops and flops.of(progress.step, progress.tokens),
            "training_seconds": progress.training_seconds,
        }

    def _get_ready(self) -> None:
        """A run against the clock may have time to prepare only some of its steps."""
        most = self.trainer.get_ready(self.limits.most_steps, self.clock, self.listen)
        self.limits = self.limits._replace(most_steps=most)
        if (schedule := self.progress.schedule).steps > most:
            self.progress.schedule = schedule.ending_at(most, self.progress.step)

    def _replace_old_run(self) -> None:
        if not self.trainer.is_finite():
            raise self._diverged()
        started = time.monotonic()
        self.trainer.close_data()
        self.processes.wait()
        self.folder.replace_old_run(self.processes.leads)
        self.processes.wait()
        self.trainer.open_data(TokenStore(self.folder.data))
        self.clock.skip(time.monotonic() - started)

    def _rates(self, step: int) -> dict[str, Any]:
        """The learning rates of a step, counted from zero, under the names of their settings."""
        recipe, share = self.trainer.recipe, self.progress.schedule.rate(step)
        rates = {"rate": recipe.tuning.rate, "embedding_rate": recipe.tuning.embedding_rate}
        if recipe.workload.optimizer == "muon":
            rates["muon_rate"] = recipe.tuning.muon_rate
        return {name: share * rate for name, rate in rates.items() if rate is not None}

    def _step(self) -> Stepped:
        progress, started = self.progress, time.monotonic()
        loss, n_tokens = self.trainer.step(progress.step, progress.schedule.rate(progress.step))
        progress.step += 1
        progress.training_seconds += time.monotonic() - started
        if progress.tokens is not None:
            progress.tokens += n_tokens
        if not math.isfinite(loss):
            raise self._diverged()
        self.clock.tick()
        self._n_steps, self._n_tokens = self._n_steps + 1, self._n_tokens + n_tokens
        pace, share = self.clock.seconds_per_step, self.limits.share_of_peak
        speed = self._n_tokens / self._n_steps / pace
        left = (progress.schedule.steps - progress.step) * pace
        event = Stepped(
            progress.step,
            progress.schedule.steps,
            loss,
            seconds=self.clock.elapsed,
            seconds_left=left,
            tokens_per_second=speed,
            utilization=share and share * speed,
            **self._rates(progress.step - 1),
            **self._spent(),
        )
        if progress.step % max(1, self.trainer.recipe.schedule.steps // _N_POINTS) == 0:
            progress.steps.append(event)
        return event

    def _keep_time(self) -> None:
        """Move the last step, if the pace says that it is clearly too early or too late."""
        progress = self.progress
        validation_steps = self.trainer.n_validation_tokens / (self._n_tokens / self._n_steps) / 2
        validation = self._validation_seconds or validation_steps * self.clock.seconds_per_step
        fitting = self.clock.steps_left(self.limits.closing_seconds + validation)
        planned = progress.schedule.steps - progress.step
        if fitting is None or not planned:
            return
        fitting = min(fitting, self.limits.most_steps - progress.step)
        # The first step may be far slower than the rest, as it is when it compiles.
        is_settled = self._n_steps >= (2 if min(fitting, planned) <= 8 else 8)
        is_settled |= self.clock.steps_left(closing_seconds=0) == 0
        if is_settled and abs(fitting - planned) > 0.04 * planned:
            progress.schedule = progress.schedule.ending_at(progress.step + fitting, progress.step)

    def validate(self) -> None:
        started = time.monotonic()
        event = self.trainer.validate(self.progress.step)
        event = replace(event, expert_loads=self.trainer.take_expert_loads(), **self._spent())
        self._validation_seconds = time.monotonic() - started
        if not math.isfinite(event.validation_loss):
            raise self._diverged()
        self.progress.validations.append(event)
        if self.progress.best is event:
            self.trainer.remember_best()
        self._tell(event)

    def _save(self) -> None:
        if not self.trainer.is_finite():
            raise self._diverged()
        started, progress = time.monotonic(), self.progress
        progress.seconds = self.clock.elapsed
        save_checkpoint(
            self.folder, progress.step, self.trainer.state(), asdict(progress), self.processes
        )
        took = time.monotonic() - started
        self.clock.skip(took)
        self._plan_next_save(took)

    def _plan_next_save(self, took: float) -> None:
        asked = self.limits.checkpoint_seconds
        self._next_save = time.monotonic() + (max(60, 50 * took) if asked is None else asked)

    def _diverged(self) -> Diverged:
        newest = self.folder.checkpoints[:1]
        kept = Phrase(" The checkpoint {path} is whole.", path=newest[0]) if newest else ""
        recipe = self.trainer.recipe
        names = ("rate", "muon_rate") if recipe.workload.optimizer == "muon" else ("rate",)
        lower = " ".join(f"--set {name}={getattr(recipe.tuning, name) / 4:.2g}" for name in names)
        is_fp16 = recipe.workload.precision == "fp16-mixed"
        wider = (
            Phrase(" Some models overflow in fp16: try --set precision=fp32.") if is_fp16 else ""
        )
        message = Phrase(
            "The loss or the weights became NaN or infinite at step {step:,}.{kept} Train again "
            "with lower rates, such as {lower} --overwrite.{wider}",
            step=self.progress.step,
            kept=kept,
            lower=lower,
            wider=wider,
        )
        return Diverged(message, self.progress.step)
