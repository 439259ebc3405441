"""The end of a run: its score, a sample of what it writes, and the records that it leaves."""

import json
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property, partial
from hashlib import sha256
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glassformer.errors import UserError
from glassformer.language import speaking
from glassformer.phrases import LANGUAGE, Joined, Language, Phrase, localize, plain, recalled
from glassformer.render.curve import loss_curve
from glassformer.render.training import describe_samples
from glassformer.store.files import replacing
from glassformer.training.folder import RunFolder, read_settings, write_record
from glassformer.training.logs import metrics_lines
from glassformer.training.recipe import Recipe
from glassformer.training.shown import Sample
from glassformer.training.summary import Summary

if TYPE_CHECKING:
    from glassformer.edits.apply import Edit
    from glassformer.step.batch import Batch
    from glassformer.store.bundle import Bundle
    from glassformer.text.tokenizer import Tokenizer
    from glassformer.training.run import Outcome


@dataclass(frozen=True)
class Trained(Summary):
    folder: Path = field(kw_only=True)
    recipe: Recipe = field(kw_only=True)
    was_finished: bool = field(kw_only=True, default=False)  # before the call to `resume`
    lang: Language = field(kw_only=True, default_factory=LANGUAGE.get, compare=False)
    _open: "Callable[[], Bundle]" = field(kw_only=True, compare=False)

    @cached_property
    def bundle(self) -> "Bundle":
        """The trained model, on the CPU. Unlike the folder, it needs no edit to be used."""
        return self._open()

    def to_dict(self) -> dict[str, Any]:
        values = {x.name: getattr(self, x.name) for x in fields(self)}
        del values["_open"], values["lang"]
        values["samples"] = list(map(asdict, self.samples))
        return plain(values | {"folder": str(self.folder), "recipe": asdict(self.recipe)})

    def report(self) -> str:
        with speaking(self.lang):
            sample = describe_samples(self.samples) if self.samples else localize(self.sample)
            lines = map(localize, self._account())
            return "\n".join([*lines, "", sample.strip("\n"), "", localize(self._where())])

    def _account(self) -> Iterator[str]:
        if self.was_finished:
            yield Phrase("This run had already finished.")
        what = Phrase("{n:,} parameters", n=self.parameters)
        if rank := self.recipe.workload.lora_rank:
            what = Phrase("a rank-{rank} adapter on {n:,} parameters", rank=rank, n=self.parameters)
        yield Phrase(
            "Trained {what} for {n:,} {n:step|steps} in {seconds:,.1f} s.",
            what=what,
            n=self.steps,
            seconds=self.seconds,
        )
        if self.ended_early:
            yield Phrase("It ended early: {reason}.", reason=recalled(self.ended_early))
        yield from self._scores()
        if self.expert_loads:
            layers = self.expert_loads.values()
            yield Phrase(
                "Each expert got from {least:.1%} to {most:.1%} of its layer's visits, where "
                "{even:.1%} is even.",
                least=min(map(min, layers)),
                most=max(map(max, layers)),
                even=1 / max(map(len, layers)),
            )
        if self.best_step == 0:
            yield Phrase(
                "No step beat the starting model, so its weights were kept and nothing is "
                "learned. Try more data, or a lower rate than {rate:g} with --set rate=.",
                rate=self.recipe.tuning.rate,
            )
        elif self.best_step != self.steps:
            yield Phrase(
                "The weights are those of step {step:,}, which scored best.", step=self.best_step
            )

    def _where(self) -> str:
        where = Phrase(
            "The model is in {folder}, with its loss.svg and metrics.jsonl. To repeat the run, "
            "train with --recipe {recipe}.",
            folder=self.folder,
            recipe=self.folder / "recipe.json",
        )
        if (change := self.recipe.change) and change.edit:
            again = Phrase(
                "To do that, or to open the folder, give {edit} again.", edit=change.edit
            )
            return Joined(" ", [where, again])
        return where

    def _scores(self) -> Iterator[str]:
        loss, first = self.validation_loss, self.starting_loss
        if self.win_rate is None:
            now = Phrase(
                "Validation loss: {loss:.3f} nats a token, or {per_byte:.4f} a byte.",
                loss=loss,
                per_byte=self.nats_per_byte,
            )
            before = Phrase("It was {first:.3f} a token before.", first=first) if first else ""
            yield Joined(" ", [now, before])
            return
        yield Phrase(
            "Validation loss of DPO: {loss:.3f}. It was {first:.3f} before.", loss=loss, first=first
        )
        yield Phrase(
            "Win rate: the chosen answer is likelier than the rejected one in {now:.0%} of "
            "the held-out records. It was {before:.0%} before.",
            now=self.win_rate,
            before=self.starting_win_rate,
        )
        yield Phrase(
            "Reward accuracy: training has favoured the chosen answer over the rejected one "
            "in {accuracy:.0%} of them. Chance is 50%.",
            accuracy=self.reward_accuracy,
        )
        yield Phrase(
            "Loss on the chosen answers: {now:.4f} nats a byte. It was {before:.4f} before.",
            now=self.nats_per_byte,
            before=self.starting_nats_per_byte,
        )

    def __repr__(self) -> str:
        return self.report()

    def _repr_html_(self) -> str:
        curve = RunFolder(self.folder).curve_file.read_text(encoding="utf-8")
        with speaking(self.lang):  # the file itself is always in English
            curve = re.sub(r"[^<>]+(?=</text>)", lambda label: localize(recalled(label[0])), curve)
        return f'<pre style="white-space: pre-wrap">{escape(self.report())}</pre>{curve}'


def conclude(
    outcome: "Outcome", folder: RunFolder, started: float, run_seconds: float | None
) -> Trained:
    from glassformer.model.lora import count_weights

    progress, first = outcome.progress, outcome.progress.validations[0]
    samples, sample = _samples(outcome, run_seconds)
    summary = Summary(
        steps=progress.step,
        parameters=count_weights(outcome.bundle.model),
        seconds=round(outcome.earlier_seconds + time.monotonic() - started, 2),
        validation_loss=progress.best.validation_loss,
        nats_per_byte=progress.best.nats_per_byte,
        best_step=progress.best.step,
        sample=sample,
        starting_loss=first.validation_loss if first.step == 0 else None,
        ended_early=outcome.ended_early,
        samples=tuple(samples),
        win_rate=progress.best.win_rate,
        starting_win_rate=first.win_rate,
        reward_accuracy=progress.best.reward_accuracy,
        expert_loads=progress.best.expert_loads,
        starting_nats_per_byte=first.nats_per_byte if first.step == 0 else None,
        trained_on=outcome.data_digest,
        scored_on=_digest_of_scored(outcome.held_out, outcome.bundle.tokenizer),
    )
    title = Phrase("Loss, in nats a token")
    if summary.win_rate is not None:
        title = Phrase("Loss of DPO, for each record")
    for path, text in {
        folder.metrics_file: metrics_lines([*progress.steps, *progress.validations]),
        folder.curve_file: loss_curve(progress.steps, progress.validations, title),
    }.items():
        with replacing(path) as draft:
            draft.write_text(text, encoding="utf-8")
    record = {"recipe": asdict(outcome.recipe), "summary": asdict(summary)}
    write_record(folder.recipe_file, record, editable=True)
    folder.clear_state()
    itself = outcome.plain_bundle
    return Trained(**asdict(summary), folder=folder.path, recipe=outcome.recipe, _open=itself)


def _digest_of_scored(held_out: "Sequence[Batch]", tokenizer: "Tokenizer") -> str:
    """Of how often each character is scored or translated, in whatever tokens and order."""
    from glassformer.step.batch import IGNORE

    ids = [batch.labels[batch.labels != IGNORE] for batch in held_out]
    ids += [batch.source[batch.source_real] for batch in held_out if batch.source is not None]
    counts = Counter("".join(tokenizer.decode(each.tolist()) for each in ids))
    return sha256(json.dumps(sorted(counts.items())).encode()).hexdigest()[:8]


def recall(folder: RunFolder, edit: "Edit | str | Path | None" = None) -> Trained:
    summary = read_settings(Summary, folder.recipe_file, "summary")
    recipe = read_settings(Recipe, folder.recipe_file, "recipe")
    reopen = partial(_reopen, folder.path, edit)
    return Trained(
        **asdict(summary), folder=folder.path, recipe=recipe, was_finished=True, _open=reopen
    )


def _reopen(folder: Path, edit: "Edit | str | Path | None") -> "Bundle":
    from glassformer.store.load import load

    return load(folder, "cpu", edit=edit)


def _samples(outcome: "Outcome", run_seconds: float | None) -> tuple[list[Sample], str]:
    """The model is saved by now, and a user's that cannot write must not leave its run open."""
    from glassformer.training.samples import write_samples

    try:
        samples = write_samples(outcome.bundle, outcome.recipe, outcome.held_out, run_seconds)
    except UserError as error:
        return [], Phrase("There is no sample. {error}", error=error)
    before = {sample.prompt: sample.after for sample in outcome.before}
    samples = [replace(sample, before=before.get(sample.prompt)) for sample in samples]
    with speaking("en"):  # since it is saved
        return samples, describe_samples(samples)
