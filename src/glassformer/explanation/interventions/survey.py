"""Make the maps of one model's heads, on one text."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from glassformer.edits.apply import require_runs
from glassformer.edits.cores import edited_core, switch_cores
from glassformer.edits.departures import departures
from glassformer.errors import UserError
from glassformer.explanation.example import ExampleMaker, Text, as_batch
from glassformer.explanation.interventions.ablation import Ablation, lift_ablations
from glassformer.explanation.interventions.activations import attention_weights, values_at
from glassformer.explanation.interventions.experiment import Experiment
from glassformer.explanation.interventions.head_maps import (
    TITLES,
    ByLayer,
    HeadMap,
    MapName,
    as_tables,
    mean_at_distance,
    previous_token_map,
)
from glassformer.explanation.interventions.metric import Metric, metric_of
from glassformer.explanation.interventions.spots import Spot, Spots, core_paths
from glassformer.explanation.interventions.sweep import GrowingBatch, one_by_one
from glassformer.explanation.outline import depths_of
from glassformer.explanation.records import Array, LessonNote, Tokens
from glassformer.explanation.subject import LessonModel
from glassformer.faster.stand_in import use_faster_equals
from glassformer.language import Language
from glassformer.phrases import Joined, Phrase
from glassformer.step.batch import Batch

N_REPEATED, N_TRIALS = 50, 4  # random tokens in a row, and rows


class Question(NamedTuple):
    text: Text | None
    target: Text | None
    versus: Text | None
    other: Text | None
    key: str | int | None
    query: str | int | None
    mean: bool | None


class Survey:
    def __init__(
        self,
        subject: LessonModel,
        question: Question,
        ablations: Sequence[Ablation],
        language: Language,
    ) -> None:
        self.subject, self.question = subject, question
        self.model = model = subject.model.eval()
        ablations = [*lift_ablations(model), *ablations]
        self.changed, self.main = departures(model), model.config.main_stack
        self.is_stock = not (self.changed or edited_core(model))
        if self.is_stock:
            use_faster_equals(model, self.changed)
        else:
            require_runs(model)
        self.maker = maker = ExampleMaker(subject, language, self.is_stock)
        self.example = maker.make(question.text, question.target)
        self.rival = None if question.versus is None else maker.with_target(question.versus)
        self.other = None
        if question.other is not None:
            self.other = maker.beside(self.example, question.other, same_length=True)
        self.batch = as_batch(self.example).to(subject.device)
        self.experiment = Experiment(model, self.changed, ablations, self.example, maker)
        self.gaps: list[str] = []  # notes on the heads that a map lacks

    def notes(self) -> list[LessonNote]:
        random = [LessonNote("random_weights")] if self.subject.is_random else []
        return [*self.experiment.notes(), *random, *self.maker.notes]

    def make(self, name: MapName) -> HeadMap:
        """Its values are empty if no head of this model has such a number."""
        makers = {
            "ablation": self._ablation,
            "patching": self._patching,
            "attention": self._attention,
            "previous_token": self._previous_token,
            "induction": self._induction,
        }
        return makers[name]()

    def _ablation(self) -> HeadMap:
        logits, own = self._readings[0]
        metric = metric_of(self.example, logits, self.rival)
        outputs = {spot: x.mean(dim=2, keepdim=True) for spot, x in own.items()}
        if self.question.mean:
            how = Phrase("its mean over the positions")
        else:
            how, outputs = Phrase("zeros"), {k: torch.zeros_like(x) for k, x in outputs.items()}
        baseline = _measure(metric, logits)
        description = Phrase(
            "The change in {metric}, which is {baseline:.2f}, when one head's output is set to "
            "{how}. A head with a negative number was helping.",
            metric=metric.in_words(self.maker.name_each),
            baseline=baseline,
            how=how,
        )
        values = self._changes("ablation", metric, outputs, start=0)
        return HeadMap("ablation", description, values, self.main, baseline)

    def _patching(self) -> HeadMap:
        example, other = self.example, self.other
        assert other
        ours, theirs = (x.source or x.inputs for x in (example, other))
        if ours.ids == theirs.ids:
            raise UserError("Both texts have the same tokens. Change a word of --other.")
        start = [a == b for a, b in zip(ours.ids, theirs.ids, strict=True)].index(False)
        (logits, _), (their_logits, outputs) = self._readings
        metric = metric_of(example, logits, self.rival)
        if self.rival is None and len(metric.places) == 1:
            preferred = int(their_logits[0, metric.places[0]].argmax())
            is_unasked = example.target is None and preferred not in metric.tokens
            metric = metric._replace(versus=preferred) if is_unasked else metric
        baseline = _measure(metric, logits)
        description = Phrase(
            "The change in {metric} when one head gives the output that it has on “{other}”. That "
            "metric is {baseline:.2f} on this text, and {theirs:.2f} on the other.",
            metric=metric.in_words(self.maker.name_each),
            other=other.text,
            baseline=baseline,
            theirs=_measure(metric, their_logits),
        )
        values = self._changes("patching", metric, outputs, start)
        return HeadMap("patching", description, values, self.main, baseline)

    def _attention(self) -> HeadMap:
        example, question = self.example, self.question
        assert question.key is not None
        inputs, kind = example.inputs, "cross" if example.source else self.main
        if question.query is not None:
            query = self._find(question.query, inputs, "--query")[-1]
        elif example.target is None:
            query = example.place % len(inputs.ids)
        else:  # where the answer starts
            query = next((at for at, label in enumerate(example.labels.ids) if label >= 0), -1)
        keys = self._find(question.key, read := example.source or inputs, "--key")
        if kind == "decoder" and not (keys := [at for at in keys if at <= query]):
            raise UserError("A token sees no later one. Give a --key at or before the --query.")
        rows = {
            layer: x[0, :, query][:, keys].sum(axis=1) for layer, x in self._weights[kind].items()
        }
        description = Phrase(
            "The share of attention that {query} gives to {keys}.",
            query=f"“{inputs.names[query]}” (@{query})",
            keys=Joined(", ", [f"“{read.names[at]}” (@{at})" for at in keys]),
        )
        return HeadMap("attention", description, self._tables("attention", {kind: rows}), self.main)

    def _previous_token(self) -> HeadMap:
        self._note_gaps("previous_token", {k: x for k, x in self._weights.items() if k != "cross"})
        return previous_token_map(self._weights, depths_of(self.model), self.main)

    def _induction(self) -> HeadMap:
        """Random tokens, so that only the repeat itself can tell a head where to look."""
        config, (opening, pool) = self.model.config, self.maker.plain_tokens()
        n = min(N_REPEATED, (config.context - len(opening)) // 2, len(pool))
        n = min(n, config.window or n)
        description = Phrase(
            "The model reads {n} random tokens twice. This is the share of a head's attention, on "
            "the second reading, that goes to the token which came next the first time.",
            n=n,
        )
        if n < 3:
            return HeadMap("induction", description, {}, self.main)
        rows = [[pool[i] for i in torch.randperm(len(pool))[:n].tolist()] for _ in range(N_TRIALS)]
        ids = torch.tensor([opening + 2 * row for row in rows], device=self.batch.ids.device)
        source = None if self.batch.source is None else self.batch.source.expand(N_TRIALS, -1)
        weights = self._attend(Batch(ids, ids, source))
        scores = mean_at_distance({self.main: weights[self.main]}, n - 1, len(opening) + n)
        return HeadMap("induction", description, self._tables("induction", scores), self.main)

    @cached_property
    def _cores(self) -> dict[Spot, tuple[str, int]]:
        spots = Spots(self.model, self.changed)
        return {spots.named(path): place for path, place in core_paths(self.model).items()}

    @cached_property
    def _readings(self) -> list[tuple[Tensor, dict[Spot, Tensor]]]:
        """The logits and the heads' outputs: on the text, and on the other if there is one."""
        batches = [as_batch(each) for each in (self.example, self.other) if each]
        with self.experiment.running():
            if not self.is_stock:
                return [values_at(self.model, self._cores, batch) for batch in batches]
            # A short pass is bound by reading the weights, so a second row is almost free.
            both = (x[0] if x[0] is None else torch.cat(x) for x in zip(*batches, strict=True))
            logits, outputs = values_at(self.model, self._cores, Batch._make(both))
        rows = (slice(row, row + 1) for row in range(len(batches)))
        return [(logits[row], {spot: x[row] for spot, x in outputs.items()}) for row in rows]

    @cached_property
    def _weights(self) -> ByLayer:
        return self._attend(self.batch)

    def _attend(self, batch: Batch) -> ByLayer:
        switch_cores(model := self.model, "explicit", self.changed)
        with self.experiment.running(), attention_weights(model) as weights:
            if self.is_stock:  # the logits would take a third of the time
                model.decode(
                    batch.ids, None if batch.source is None else model.encode(batch.source)
                )
            else:
                model(batch.ids, source=batch.source)
        return weights

    def _changes(
        self, name: MapName, metric: Metric, outputs: Mapping[Spot, Tensor], start: int
    ) -> dict[str, Array]:
        model, replaced = self.model, [each.spot for each in self.experiment.replacements]
        # The quick way needs attention to stay causal, and runs the head on only a few rows.
        is_quick = self.is_stock and not any(
            len(spot.token_axes) > 1 or spot.name.startswith("head") for spot in replaced
        )
        batch = GrowingBatch(model, self.batch, metric, start, may_trim=not replaced)
        rows: dict[str, dict[int, Array]] = {kind: {} for kind, _ in self._cores.values()}
        with self.experiment.running():
            for kind, layers in rows.items():
                own = {spot: x for spot, x in outputs.items() if self._cores[spot][0] == kind}
                if not own:
                    continue
                found = (
                    batch.changes(own) if is_quick else one_by_one(model, self.batch, metric, own)
                )
                for spot, row in zip(own, found.cpu().split([x.n_heads for x in own]), strict=True):
                    layers[self._cores[spot][1]] = row.numpy()
        return self._tables(name, rows)

    def _tables(self, name: MapName, rows: ByLayer) -> dict[str, Array]:
        self._note_gaps(name, rows)
        return as_tables(rows, depths_of(self.model))

    def _note_gaps(self, name: MapName, rows: ByLayer) -> None:
        absent = [
            path.removesuffix(".core")
            for path, (kind, layer) in core_paths(self.model).items()
            if kind in rows and layer not in rows[kind]
        ]
        if absent:
            self.gaps.append(
                Phrase(
                    "{title}: nothing could be measured in {modules}. Linear attention has no "
                    "weights, and a module of your own may show neither weights nor heads.",
                    title=TITLES[name],
                    modules=Joined(", ", absent),
                )
            )

    def _find(self, token: str | int, tokens: Tokens, option: str) -> list[int]:
        """A word is found with a space before it or without, and wherever it stands."""
        ids, found = tokens.ids, set[int]()
        if isinstance(token, Integral):
            found = {int(token) % len(ids)} if -len(ids) <= int(token) < len(ids) else set()
        elif isinstance(token, str):
            for run in self.maker.spellings(token, is_source=tokens is self.example.source):
                starts = (at for at in range(len(ids)) if ids[at : at + len(run)] == run)
                found |= {at + step for at in starts for step in range(len(run))}
        if not found:
            raise UserError(
                "{option} {token!r} is not in the text. Give a token or a position: {tokens}",
                option=option,
                token=token,
                tokens=" ".join(f"{name}@{at}" for at, name in enumerate(tokens.names)),
            )
        return sorted(found)


def _measure(metric: Metric, logits: Tensor) -> float:
    if not (found := metric.of_logits(logits[:, metric.places])).isfinite():
        raise UserError(
            "The answer's logit is not a finite number, so no change in it can be measured. "
            "Give another --target."
        )
    return float(found)
