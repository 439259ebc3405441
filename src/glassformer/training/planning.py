"""Make a recipe: the sizing rules, bent to the user's overrides and to the machine's memory."""

import math
from dataclasses import dataclass, replace
from typing import Any

from glassformer.config.fields import convert
from glassformer.config.model import ModelConfig
from glassformer.config.workload import Workload
from glassformer.costing.fit import train_step_flops
from glassformer.errors import UserError
from glassformer.text.bpe import MIN_VOCAB_SIZE
from glassformer.training import sizing
from glassformer.training.machine import Machine
from glassformer.training.recipe import Feed, Overrides, Recipe
from glassformer.training.schedule import Schedule
from glassformer.training.sizing import MAX_SEQ
from glassformer.training.tasks.task import Bounds, Extent, Task
from glassformer.training.token_store import TokenStore

N_CURVE_POINTS = 10
_MOMENT = 5e10  # FLOPs: a third of a second, on a laptop
_SECONDS_WORTH_COMPILING = 240


def require_settable(
    overrides: Overrides, task: Task, is_fine_tuning: bool, is_built: bool
) -> None:
    """Refuse what this data or this model leaves no choice in."""
    noises = "dropout", "attention_dropout", "input_noise", "token_splitting"
    for name in noises if task.has_reference else ("dpo_beta",):
        if overrides.value_of(name):
            raise UserError(f"Training on {task.kind} has no {name}. Leave it out.")
    changes = overrides.of(ModelConfig)
    if is_built and changes:
        raise UserError(
            "The model that was passed in has its own {name}. Leave it out.", name=min(changes)
        )
    if is_fine_tuning and (fixed := sorted(changes.keys() - {"dropout", "attention_dropout"})):
        raise UserError("The weights of --from decide {name}, so it cannot be set.", name=fixed[0])
    if "lora_rank" in overrides and not is_fine_tuning:
        raise UserError("--lora adapts a trained model. Name one with --from.")
    if convert("vocab_size", changes.get("vocab_size", MIN_VOCAB_SIZE), int) < MIN_VOCAB_SIZE:
        raise UserError(
            "vocab_size must be at least {limit}, to hold every byte.", limit=MIN_VOCAB_SIZE
        )
    depth = convert("n_encoder_layers", changes.get("n_encoder_layers"), int | None)
    if depth is not None and bool(depth) != task.has_encoder:
        raise _other_stacks()


def _other_stacks() -> UserError:
    return UserError("Pairs need n_encoder_layers of 1 or more, and plain text needs 0.")


@dataclass(frozen=True)
class Planner:
    task: Task
    scale: sizing.RunScale
    machine: Machine
    overrides: Overrides
    steps: int | None  # if the user gave them
    given: ModelConfig | None  # if the user named a model
    is_fine_tuning: bool
    is_built: bool = False  # the model is an object, so nothing in its config can change
    epochs: float | None = None  # if the user gave them

    def shape(self) -> ModelConfig:
        """The model, as far as it can be known before the data is tokenized."""
        require_settable(self.overrides, self.task, self.is_fine_tuning, self.is_built)
        changes = self.overrides.of(ModelConfig)
        if self.given and self.is_fine_tuning:
            return self.given.replace(**changes)
        if self.given and self.is_built:
            return self.given
        vocab_size = self.task.rules.vocabulary(self.scale)
        config = self.task.rules.shape(self.scale, vocab_size)
        if self.given:
            config = self.given.replace(
                vocab_size=min(vocab_size, self.given.vocab_size),
                context=min(self.given.context, MAX_SEQ),
            )
        elif "d_model" in changes:
            d_model = convert("d_model", changes["d_model"], int)
            following = {"d_ff": d_model * config.d_ff // config.d_model}
            changes = following | {"n_heads": sizing.heads(d_model)} | changes
        if "seq" in self.overrides:
            changes = {"context": self.overrides.of(Feed)["seq"]} | changes
        config = config.replace(**changes)
        if config.has_encoder != self.task.has_encoder:
            raise _other_stacks()
        return config

    def with_flops_times(self, factor: float) -> "Planner":
        return replace(self, scale=replace(self.scale, flops=factor * self.scale.flops))

    def data_share(self, config: ModelConfig) -> float:
        """Tokenizing more than the run can read would only use up its time."""
        feed = self.overrides.applied_to(Feed(1, min(config.context, MAX_SEQ)))
        if "data_share" in self.overrides or self.epochs:
            return feed.data_share
        n_tokens = self._affordable_tokens(config, min(feed.seq, 256))
        n_tokens = max(n_tokens, (self.steps or 0) * feed.batch * feed.seq)
        generous_bytes = max(2**22, 10 * n_tokens)
        return min(1.0, float(f"{generous_bytes / self.scale.n_bytes:.2g}"))

    def recipe(
        self, config: ModelConfig, token_store: TokenStore, data_share: float
    ) -> tuple[Recipe, int]:
        """The recipe, and the most steps that are worth taking however much time is left.

        Its workload is one process's whole part of a step, which is yet to be fitted to memory.
        """
        config, extent = self.fit_to_data(config, token_store)
        most_tokens = sizing.most_tokens(extent.n_tokens, self.is_fine_tuning)
        run_tokens = min(most_tokens, self._affordable_tokens(config, round(extent.mean_length)))
        if self.epochs:
            run_tokens = self.epochs * extent.n_tokens
        batch = round(self._tokens_per_step(config, run_tokens) / extent.mean_length)
        batch = self.overrides.applied_to(Feed(max(self.machine.processes, batch), 1)).batch
        step_tokens = batch * extent.mean_length
        fixed = self.steps or self._steps_of_epochs(token_store, Feed(batch, extent.seq))
        steps = fixed or math.ceil(run_tokens / step_tokens)
        course = sizing.Course(self.task.rules, steps, steps * step_tokens / extent.n_tokens)
        if not (self.is_fine_tuning or self.is_built):
            config = self._regularized(config, course, extent.n_tokens)
        workload = self._workload(batch, extent)
        if self.is_fine_tuning:
            # An adapter must also undo NF4's rounding, except in DPO, whose reference shares it.
            mends = bool(workload.quantize) and not self.task.has_reference
            lora = bool(workload.lora_rank)
            tuning = sizing.fine_tuning(course.rules, config, workload.optimizer, lora, mends)
        else:
            tuning = course.tuning(config, workload.optimizer)
        warmup = 0.05 if self.is_fine_tuning or config.norm_placement == "post" else 0.02
        token_flops = self._token_flops(config, round(extent.mean_length))
        recipe = Recipe(
            self.task.kind,
            config,
            self._feed(batch, extent, course, data_share, token_flops),
            workload,
            self.overrides.applied_to(tuning),
            self.overrides.applied_to(Schedule(((0, steps),), warmup=round(steps * warmup))),
            compile=self._repays_compiling(config, workload, steps * batch),
        )
        return self.overrides.applied_to(recipe), fixed or math.ceil(most_tokens / step_tokens)

    def _steps_of_epochs(self, token_store: TokenStore, feed: Feed) -> int | None:
        if not self.epochs:
            return None
        # Rounded first, or 1.1 passes of 10 steps would be a little over 11.
        return math.ceil(round(self.epochs * self.task.steps_per_epoch(token_store, feed), 9))

    def _tokens_per_step(self, config: ModelConfig, run_tokens: float) -> float:
        """On a GPU a small step takes as long as a large one, so a timed run takes larger ones."""
        best, machine = sizing.tokens_per_step(run_tokens), self.machine
        if not machine.flops_per_second:
            return best
        least_seconds = machine.seconds_per_layer * (config.n_layers + config.n_encoder_layers)
        filling = run_tokens * least_seconds * machine.flops_per_second / self.scale.flops
        return min(16 * best, max(best, filling))

    def _feed(
        self,
        batch: int,
        extent: Extent,
        course: sizing.Course,
        data_share: float,
        token_flops: float,
    ) -> Feed:
        step_tokens, steps = batch * extent.mean_length, course.steps
        most_scored = round(min(2**17, max(4 * extent.seq, steps * step_tokens / 6)))
        # Scoring a token costs a third of learning from one.
        validation_flops = min(most_scored, extent.n_held_out) / 3 * token_flops
        rules, is_new = course.rules, not self.is_fine_tuning
        feed = Feed(
            batch,
            extent.seq,
            data_share=data_share,
            input_noise=rules.input_noise.at(course.epochs) if is_new else 0,
            token_splitting=rules.token_splitting.at(course.epochs) if is_new else 0,
            validate_every=self._validate_every(steps, step_tokens * token_flops, validation_flops),
            validation_tokens=most_scored,
        )
        return replace(self.overrides.applied_to(feed), seq=extent.seq)

    def _validate_every(self, steps: int, step_flops: float, validation_flops: float) -> int:
        """Validation gets 2% of the time, or up to 5% where a curve would have too few points.

        A run that no clock ends may also spend a moment more on them.
        """
        spare = 0.05 * steps * step_flops + (_MOMENT if self.steps or self.epochs else 0)
        for_a_curve = steps / min(N_CURVE_POINTS, spare / validation_flops)
        usual = validation_flops / step_flops / 0.02
        return max(5, steps // 20, math.ceil(min(usual, for_a_curve)))

    def _regularized(
        self, config: ModelConfig, course: sizing.Course, n_tokens: int
    ) -> ModelConfig:
        """A named model keeps its architecture, but its dropout too follows the data."""
        choices: dict[str, Any] = {"dropout": course.rules.dropout.at(course.epochs)}
        if not self.given:
            choices["tie_embeddings"] = course.ties_embeddings(n_tokens / config.vocab_size)
        return config.replace(**{key: choices[key] for key in choices if key not in self.overrides})

    def _affordable_tokens(self, config: ModelConfig, seq: int) -> float:
        if self.steps:
            return sizing.tokens_for_steps(self.steps)
        return self.scale.flops / self._token_flops(config, seq)

    def _token_flops(self, config: ModelConfig, seq: int) -> float:
        workload = self.overrides.applied_to(Workload(1, max(1, min(seq, config.context))))
        plain = replace(workload, optimizer="sgd", accumulation=1)
        return train_step_flops(config, plain) / workload.seq

    def fit_to_data(
        self, config: ModelConfig, token_store: TokenStore
    ) -> tuple[ModelConfig, Extent]:
        """The context follows the data, unless the weights or the user have fixed it."""
        asked = self.overrides.seq
        if asked and asked > config.context:
            raise UserError(
                "--seq is {asked}, but the model's context is {context}.",
                asked=asked,
                context=config.context,
            )
        usual = config.context
        if self.is_fine_tuning or self.is_built:
            usual = min(usual, 512 if self.is_fine_tuning else MAX_SEQ)
        is_free = not (self.is_fine_tuning or self.is_built or "context" in self.overrides)
        return self.task.measure(
            config, token_store, Bounds(asked, usual, bool(self.given), is_free)
        )

    def _workload(self, batch: int, extent: Extent) -> Workload:
        machine = self.machine
        rows = math.ceil(batch * extent.mean_length / extent.seq / machine.processes)
        if not self.task.has_even_batches:
            rows += 1  # a batch by length may run a little over
        is_narrow_and_sharded = machine.precision == "bf16" and self.overrides.parallelism == "fsdp"
        workload = Workload(
            rows,
            extent.seq,
            precision="bf16-mixed" if is_narrow_and_sharded else machine.precision,
            optimizer="adamw" if self.is_fine_tuning else "muon",
            attention="explicit" if machine.prefers_explicit and extent.seq <= MAX_SEQ else "fused",
            device=machine.device,
        )
        return self.overrides.applied_to(workload)

    def _repays_compiling(self, config: ModelConfig, workload: Workload, n_rows: int) -> bool:
        """Batches by length change shape all the time, so only running text is compiled."""
        if not self.machine.can_compile or not self.task.has_even_batches:
            return False
        flops = train_step_flops(config, workload) * n_rows / workload.batch / workload.accumulation
        return flops / (self.machine.flops_per_second or 1e14) > _SECONDS_WORTH_COMPILING
