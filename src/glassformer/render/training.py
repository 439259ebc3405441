"""A run on the terminal: what it chose, how it is going, and how it ended."""

import time
from collections.abc import Iterator, Mapping, Sequence
from textwrap import indent
from types import TracebackType

from rich.cells import cell_len, set_cell_size
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from glassformer.config.model import ModelConfig
from glassformer.phrases import Joined, localize, say
from glassformer.render.terminal import notes, show_note
from glassformer.training.events import Counted, Event, Note, Planned, Preparing, Stepped, Validated
from glassformer.training.shown import Sample

_SECONDS_BETWEEN_LINES = 10  # where there is no terminal to redraw a bar on
_MOST_SHOWN = 300  # characters of a held-out prompt or answer


class ProgressDisplay:
    """A listener that redraws one bar. In a log or a notebook, it prints a line at times."""

    def __init__(self) -> None:
        self._is_live = notes.is_terminal and not notes.is_jupyter
        self._bar = Progress(
            BarColumn(bar_width=16),
            TextColumn("{task.description}", markup=False),
            console=notes,
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            disable=not self._is_live,
        )
        self._task: TaskID | None = None
        self._shown_at, self._validation = time.monotonic(), ""

    def __enter__(self) -> "ProgressDisplay":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._task is not None:
            self._bar.stop()

    def __call__(self, event: Event) -> None:
        match event:
            case Note(text):
                show_note(text)
            case Planned():
                show_note(describe_plan(event))
            case Validated():
                loss, wins = event.validation_loss, event.win_rate
                self._validation = (
                    say(" (val {loss:.3f})", loss=loss)
                    if wins is None
                    else say(" (val {loss:.3f}, win rate {wins:.0%})", loss=loss, wins=wins)
                )
            case Counted(what, done, total) if self._is_due():
                self._show(
                    say("{what}: {done:,}/{total:,}", what=what, done=done, total=total),
                    done,
                    total,
                )
            case Preparing(what, n_bytes, total) if self._is_due():
                self._show(f"{localize(what)} {n_bytes / 1e6:,.0f} MB", n_bytes, total)
            case Stepped() if self._is_due():
                self._show(self._describe_step(event), event.step, event.steps)

    def _is_due(self) -> bool:
        return time.monotonic() - self._shown_at > (
            0.2 if self._is_live else _SECONDS_BETWEEN_LINES
        )

    def _show(self, text: str, done: int, total: int | None) -> None:
        self._shown_at = time.monotonic()
        if not self._is_live:
            show_note(text)
            return
        if self._task is None:
            self._task = self._bar.add_task(text, total=total)
            self._bar.start()
        self._bar.update(self._task, description=text, completed=done, total=total, refresh=True)

    def _describe_step(self, event: Stepped) -> str:
        minutes, seconds = divmod(round(event.seconds_left), 60)
        peak = say(" ({share:.0%} of peak)", share=event.utilization) if event.utilization else ""
        parts = (
            f"{event.step:,}/{event.steps:,}",
            say("loss {loss:.3f}", loss=event.loss) + self._validation,
            say("{speed:,.0f} tokens/s", speed=event.tokens_per_second) + peak,
            say("{minutes}:{seconds:02} left", minutes=minutes, seconds=seconds),
        )
        return "  ".join(parts)


def describe_plan(plan: Planned) -> str:
    recipe = plan.recipe
    feed, workload, tuning = recipe.feed, recipe.workload, recipe.tuning
    rates = {
        "muon_rate": tuning.muon_rate if workload.optimizer == "muon" else None,
        "rate": tuning.rate,
        "embedding_rate": tuning.embedding_rate,
        "lora_rank": workload.lora_rank,
        "lora_alpha": workload.lora_alpha,
    }
    restraints = {
        "weight_decay": tuning.weight_decay,
        "dropout": recipe.model.dropout,
        "input_noise": feed.input_noise,
        "token_splitting": feed.token_splitting,
        "label_smoothing": tuning.label_smoothing,
    }
    if recipe.kind == "preferences":
        restraints |= {"dropout": 0, "dpo_beta": recipe.dpo_beta}
    how: list[str] = [workload.device, workload.precision]
    if not recipe.change:  # a changed model may bring its own attention
        core = "explicit" if recipe.model.needs_explicit_attention else workload.attention
        how.append(say("explicit attention") if core == "explicit" else say("fused attention"))
    if workload.quantize:
        how.append(say("frozen weights in {format}", format=workload.quantize))
    if workload.accumulation > 1:
        how.append(say("{n} micro-batches a step", n=workload.accumulation))
    if workload.recompute:
        how.append(say("recomputation"))
    if recipe.compile:
        how.append(say("compiled"))
    if plan.processes > 1:
        how.append(
            say(
                "{n} processes, {parallelism}",
                n=plan.processes,
                parallelism=recipe.parallelism.upper(),
            )
        )
    size = say("{n:,} parameters", n=plan.parameters)
    if workload.lora_rank:
        size = say("{size}, and {n:,} that LoRA learns", size=size, n=plan.learned_parameters)
    length = say(
        "{steps:,} ({epochs:,.2f} passes over the data)",
        steps=recipe.schedule.steps,
        epochs=plan.epochs,
    )
    if plan.is_timed:
        length = say("about {length}", length=length)
    rows = {
        say("Model:"): Joined("; ", [size, *_shape(recipe.model)]),
        say("Steps:"): Joined("; ", [length, _listed({"batch": feed.batch, "seq": feed.seq})]),
        say("Optimizer:"): Joined("; ", [workload.optimizer, _listed(rates)]),
        say("Regularizing:"): _listed(restraints) or say("none"),
        say("Running:"): Joined(", ", how),
    }
    return _labelled({label: localize(text) for label, text in rows.items()})


def describe_samples(samples: Sequence[Sample]) -> str:
    """A fine-tuned model's answers stand beside the earlier ones, and the data's own."""
    if all(sample.before is None for sample in samples):
        joint = "" if samples[0].wanted is None else "\n  → "
        return "\n".join(_ending(x.prompt) + joint + x.after for x in samples)
    blocks = []
    for sample in samples:
        prompt, wanted = _ending(sample.prompt), sample.wanted and _opening(sample.wanted)
        labels = say("Prompt:"), say("Wanted:"), say("Before:"), say("After:")
        rows = zip(labels, (prompt, wanted, sample.before, sample.after), strict=True)
        blocks.append(_labelled({label: text.strip() for label, text in rows if text is not None}))
    return "\n\n".join(blocks)


def _labelled(rows: Mapping[str, str]) -> str:
    """Each text starts in one column. A Chinese character takes two."""
    width = max(map(cell_len, rows)) + 1
    return "\n".join(
        set_cell_size(label, width) + indent(text, " " * width).lstrip()
        for label, text in rows.items()
    )


def _opening(text: str) -> str:
    return text if len(text) <= _MOST_SHOWN else text[:_MOST_SHOWN] + "…"


def _ending(text: str) -> str:
    return text if len(text) <= _MOST_SHOWN else "…" + text[-_MOST_SHOWN:]


def _shape(config: ModelConfig) -> Iterator[str]:
    names = ("vocab_size", "d_model", "n_encoder_layers", "n_layers", "n_heads", "d_ff", "context")
    yield _listed({name: getattr(config, name) for name in names})
    if experts := config.experts:
        yield say(
            "{active} of {count} experts for a token", active=experts.active, count=experts.count
        )


def _listed(settings: Mapping[str, float | None]) -> str:
    """Spelled as --set takes them."""
    return " ".join(f"{name}={value:.8g}" for name, value in settings.items() if value)
