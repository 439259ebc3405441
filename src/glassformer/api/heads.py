"""Maps of what each attention head does."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from glassformer.api.explain import Explanation, explain, seeded
from glassformer.edits.apply import Edit, blaming
from glassformer.errors import UserError, unknown_name
from glassformer.explanation.example import Text
from glassformer.explanation.interventions.ablation import Ablations, as_ablations
from glassformer.explanation.interventions.head_maps import (
    MAP_NAMES,
    TITLES,
    HeadMaps,
    MapName,
    map_name,
)
from glassformer.explanation.interventions.survey import Question, Survey
from glassformer.explanation.story.sentences import fill, wording
from glassformer.explanation.subject import AnyModel, open_subject
from glassformer.explanation.vocabulary import name_of_model
from glassformer.language import Language, as_language, in_language, speaking
from glassformer.model.devices import quick_fp32
from glassformer.phrases import Joined, Phrase
from glassformer.render.explain.heads import maps_html, maps_text

# What each argument is for, and which map cannot do without one.
_USES: dict[str, tuple[MapName, ...]] = {
    "other": ("patching",),
    "key": ("attention",),
    "query": ("attention",),
    "versus": ("ablation", "patching"),
    "mean": ("ablation",),
}
_NEEDS: dict[MapName, str] = {"patching": "other", "attention": "key"}


@dataclass(frozen=True, repr=False, eq=False)
class Heads(HeadMaps):
    """Maps that show themselves. `heads["induction"]` is a NumPy array, by layer and head."""

    lang: Language
    _explain: Callable[[], Explanation]

    def explain(self) -> Explanation:
        """Trace the same text too. That page has these maps as one of its views."""
        return replace(self._explain(), heads=self)

    def save_html(self, path: str | Path) -> Path:
        return self.explain().save_html(path)

    def __repr__(self) -> str:
        with speaking(self.lang):
            return maps_text(self)

    def _repr_html_(self) -> str:
        with speaking(self.lang):
            return maps_html(self)


@in_language
def heads(
    model: AnyModel,
    text: Text | None = None,
    target: Text | None = None,
    *,
    versus: Text | None = None,
    other: Text | None = None,
    key: str | int | None = None,
    query: str | int | None = None,
    maps: str | Iterable[str] | None = None,
    mean: bool = False,
    ablate: Ablations = (),
    lang: Language | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
    edit: Edit | str | Path | None = None,
) -> Heads:
    """Measure every head of `model`, in the `maps` that are named.

    "ablation" sets each head's output to zeros, or to its `mean`. "patching" gives it the output
    that it has on the `other` text. Both give the change in the log-probability of `target`, by
    default the likeliest token; or with `versus`, in the difference of the two answers' logits.
    "attention" is that of the token `query`, by default the last, to the token `key`; either may be
    a position. "previous_token" and "induction" are scores from 0 to 1.

    By default, `other` and `key` ask for their maps, and with neither, the other three are made.
    The rest is as for `explain`.
    """
    lang, ablations = as_language(lang), as_ablations(ablate)
    question = Question(text, target, versus, other, key, query, mean or None)
    names = _names(maps, question)
    with seeded(seed), torch.no_grad():
        subject = open_subject(model, {}, device, seed, edit)
        if subject.cut:
            raise UserError(
                "{name} is a shape with no weights, and too large to map.", name=subject.name
            )
        survey = Survey(subject, question, ablations, lang)
        with nullcontext() if survey.is_stock else blaming(), quick_fp32(subject.device):
            made = {name: survey.make(name) for name in names}
    empty = [TITLES[name] for name, each in made.items() if not each.values]
    if empty:
        survey.gaps.append(
            Phrase("No head of this model, on this text, has: {maps}.", maps=Joined("; ", empty))
        )
    if len(empty) == len(made):
        raise UserError(Joined(" ", survey.gaps))
    found = {str(name): each for name, each in made.items() if each.values}
    notes = [fill(wording(lang)["notes"][key], **facts) for key, facts in survey.notes()]
    again = partial(
        explain,
        model,
        text,
        target,
        ablate=ablations,
        lang=lang,
        device=device,
        seed=seed,
        edit=edit,
    )
    return Heads(
        name_of_model(subject.name), survey.example.text, found, notes, survey.gaps, lang, again
    )


def _names(maps: str | Iterable[str] | None, question: Question) -> list[MapName]:
    given = {name for name, value in question._asdict().items() if value is not None}
    if maps is None:
        maps = [name for name, needed in _NEEDS.items() if needed in given]
        if maps and ("mean" in given or ("versus" in given and "patching" not in maps)):
            maps.append("ablation")
        maps = maps or [name for name in MAP_NAMES if name not in _NEEDS]
    asked = list(map(map_name, [maps] if isinstance(maps, str) else maps))
    for name in asked or [""]:
        if name not in MAP_NAMES:
            raise unknown_name("map", name, MAP_NAMES)
    names = [name for name in MAP_NAMES if name in asked]
    for name in names:
        if (needed := _NEEDS.get(name, "")) and needed not in given:
            raise UserError("The map {name} needs --{option}.", name=name, option=needed)
    for option in given & _USES.keys():
        if not set(_USES[option]) & set(names):
            raise UserError(
                "--{option} is for the map {name}. Ask for that map, or leave it out.",
                option=option,
                name=_USES[option][0],
            )
    return names
