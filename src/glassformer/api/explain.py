"""Follow real numbers through a model, forward and backward."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from glassformer.api.pages import write_page
from glassformer.edits.apply import Edit
from glassformer.errors import UserError
from glassformer.explanation.chapters import CHAPTERS
from glassformer.explanation.example import Continued, Text
from glassformer.explanation.follow import follow
from glassformer.explanation.interventions.ablation import Ablations, as_ablations, as_fixed_edit
from glassformer.explanation.records import Trace
from glassformer.explanation.story.narration import narrate
from glassformer.explanation.subject import AnyModel, LessonModel, open_subject
from glassformer.language import Language, as_language, in_language
from glassformer.render.explain.page import SIGNATURE, framed_page, page


@dataclass(frozen=True, repr=False, eq=False)
class Explanation(Trace):
    """A trace that shows itself. `explanation[name]` is a step's value, as a NumPy array."""

    lang: Language = "en"

    def html(self) -> str:
        """The interactive page, as one file that works offline."""
        return page(self, self.lang)

    def save_html(self, path: str | Path) -> Path:
        """Write the page. The only file that it replaces is an earlier page."""
        return write_page(path, self.html(), SIGNATURE)

    def as_edit(self) -> Edit:
        """The ablations with the values that they had here, for any tool's `edit=`."""
        return as_fixed_edit(self.intervention.replaced if self.intervention else [])

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        story, example, backward = narrate(self, self.lang), self.example, self.backward
        facts = ("name", "shape", "axes", "formula", "inputs", "parameters", "flops", "saved_bytes")
        written = ("code", "parameter_sum", "flop_sum", "head_flop_sum")
        return {
            "model": self.model,
            "parameters": self.parameters,
            "flops": self.flops,
            "cut_down": self._cut_down(),
            "departures": [departure._asdict() for departure in self.departures],
            "notes": story.notes,
            "source": example.source and example.source._asdict(),
            "inputs": example.inputs._asdict(),
            "labels": example.labels._asdict(),
            "tokenizing": self.tokenizing and self.tokenizing.to_dict(),
            "steps": [
                {fact: getattr(step, fact) for fact in (*facts, *written)}
                | story.steps[step.name]._asdict()
                | ({"verdict": story.verdicts[step.name]} if step.name in story.verdicts else {})
                for step in self.steps
            ],
            "likeliest": self.named_guesses(*(x[example.place] for x in self.guesses)),
            "likeliest_at": example.place % len(example.inputs.ids),
            "choosing": self.choosing and self.choosing.to_dict(),
            "beam": self.beam and self.beam.to_dict(),
            "alignment": self.alignment().tolist() if self.layers_with("cross_weights") else None,
            "routing": [
                {"layer": layer} | {name: x.tolist() for name, x in routing._asdict().items()}
                for layer, routing in self.routing().items()
            ],
            "intervention": self.intervention and self.intervention.to_dict(self),
            "snapshots": self.growth.to_list(self) if self.growth else [],
            "check": self.check.to_dict() | {"backward": backward and backward.check.to_dict()},
            "backward": backward and backward.to_dict(),
            "training": self.training
            and {
                "loss_before": self.training.loss_before,
                "loss_after": self.training.loss_after,
                "learning_rate": self.training.tuning.rate,
                "gradient_norms": self.training.gradients,
                "adam": self.training.update._asdict(),
            },
        }

    def _cut_down(self) -> dict[str, int] | None:
        """The smaller model that the steps belong to, if one ran in place of that asked for."""
        changed = ("n_layers", "n_encoder_layers", "vocab_size", "d_model")
        shape = {name: getattr(self.config, name) for name in changed}
        return self.traced._asdict() | shape if self.uncut else None

    def __repr__(self) -> str:
        passages = narrate(self, self.lang).passages
        checks = [passages[key] for key in ("check", "backward_check") if key in passages]
        return "\n".join([f"{self.model}: {passages['summary']}", *checks])

    def _repr_html_(self) -> str:
        return framed_page(self, self.lang)


@in_language
def explain(
    model: AnyModel = "walkthrough",
    text: Text | Continued | None = None,
    target: Text | None = None,
    *,
    ablate: Ablations = (),
    lang: Language = "en",
    changes: Mapping[str, Any] | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
    edit: Edit | str | Path | None = None,
    chapters: Collection[str] = CHAPTERS,
) -> Explanation:
    """Trace `model` on `text`, check every step, and take one training step on a copy.

    `target` is what the model should write. Without one, a trained translator is shown its own
    greedy translation. An encoder alone fills in each [MASK] of the text, and `target` has the
    hidden words. A shape with no weights gets random ones from `seed`. `edit` is a
    function that changes the model, or a file that has one. It too works on the copy. With fewer
    `chapters` it is quicker, and the forward pass is always there.

    A text or a target may be a list of token ids. `ablate` takes heads to switch off, such as
    "9.6", or `Ablation`s.
    """
    lang = as_language(lang)
    if unknown := sorted(set(chapters) - set(CHAPTERS)):
        raise UserError(f"There is no chapter {unknown[0]!r}. Choose from {', '.join(CHAPTERS)}.")
    ablations = as_ablations(ablate)
    with seeded(seed):
        subject = open_subject(model, changes or {}, device, seed, edit)
        trace = follow(subject, text, target, lang, chapters, ablations)
    found = {field.name: getattr(trace, field.name) for field in fields(trace) if field.init}
    return Explanation(**found, lang=lang)


def hold(
    model: AnyModel, device: str | torch.device | None, edit: Edit | str | Path | None
) -> LessonModel:
    """The model opened once, to be given to `explain` many times."""
    with seeded(0):
        return open_subject(model, {}, device, 0, edit)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    if not 0 <= seed < 2**63:
        raise UserError(f"The seed must be between 0 and 2**63 - 1, not {seed}.")
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)  # for random weights, and any noise it draws
        yield
