"""Put finished runs side by side: what differs, what they cost, and which differences are real."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.text import Text

from glassformer.api.pages import write_page
from glassformer.api.trained import Trained
from glassformer.comparison.findings import Contrast, Findings, Group, Scaling
from glassformer.comparison.runs import Run, find_runs
from glassformer.errors import UserError
from glassformer.language import Language, speaking
from glassformer.render.compare import document, page
from glassformer.render.compare.charts import charts_of
from glassformer.render.curve import picture
from glassformer.render.document.text import block_text
from glassformer.training.request import File

_SVG_SIGNATURE = "<!-- glassformer compare -->"


@dataclass(frozen=True, repr=False)
class Comparison(Findings):
    lang: Language = "en"

    def to_dict(self) -> dict[str, Any]:
        gaps = {contrast.other: contrast for contrast in self.contrasts}
        with speaking("en"):
            notes = [x if isinstance(x, str) else x.text for x in document.conclusions(self)]
        return {
            "runs": list(map(_run, self.runs, self.differences)),
            "differs": list(self.differences[0]),
            "groups": [_group(x, gaps.get(x)) for ranking in self.rankings for x in ranking],
            "comparable": len(self.rankings) == 1 and bool(self.groups[0].scored_on),
            "confounded": self.confounded,
            "scaling_laws": list(map(_scaling, self.scalings)),
            "missing": [x._asdict() | {"folder": str(x.folder)} for x in self.missing],
            "notes": notes,
        }

    def report(self) -> str:
        return self.text().plain

    def text(self) -> Text:
        with speaking(self.lang):
            blocks = document.summary(self)
        text = Text()
        for block in blocks:
            text += block_text(block) + ("\n" if isinstance(block, list) else "")
        text.rstrip()
        return text

    def save_html(self, path: File) -> Path:
        """Write the page. The only file that it replaces is an earlier comparison."""
        with speaking(self.lang):
            return write_page(path, page.page(self), page.SIGNATURE)

    def save_svg(self, path: File) -> Path:
        """Write the page's first two plots as one picture."""
        with speaking(self.lang):
            if not (charts := charts_of(self)):
                raise UserError("These runs have no metrics.jsonl, so there is no plot.")
            return write_page(path, f"{_SVG_SIGNATURE}\n{picture(charts[:2])}", _SVG_SIGNATURE)

    def __repr__(self) -> str:
        return self.report()

    def _repr_html_(self) -> str:
        with speaking(self.lang):
            return page.fragment(self)


_Runs = File | Trained | Comparison


def compare(*runs: _Runs | Iterable[_Runs], lang: str | None = None) -> Comparison:
    """Each is what `train` or `vary` returned, or a folder that holds one run or several."""
    with speaking(lang) as language:
        found, missing = find_runs(_folders(runs))
        if not found:
            raise UserError("None of these runs has a result. Name a finished one, or resume them.")
        return Comparison(found, missing, language)


def _folders(given: _Runs | Iterable[Any]) -> list[Path]:
    if isinstance(given, Trained | Comparison):  # of comparisons, a set has a folder of its own
        return [given.folder] if hasattr(given, "folder") else [run.folder for run in given.runs]
    if isinstance(given, File):
        return [Path(given).expanduser()]
    if not isinstance(given, Iterable):
        raise UserError(
            "A {kind} is no run. Give a run's folder, or what `train` or `vary` returned.",
            kind=type(given).__name__,
        )
    return [folder for each in given for folder in _folders(each)]


def _run(run: Run, differs: dict[str, Any]) -> dict[str, Any]:
    summary, spent = run.summary, run.spent
    return {
        "folder": str(run.folder),
        "nats_per_byte": summary.nats_per_byte,
        "differs": differs,
        "win_rate": summary.win_rate,
        "scored_on": summary.scored_on,
        "parameters": summary.parameters,
        "steps": summary.steps,
        "tokens": spent.tokens,
        "flops": spent.flops,
        "training_seconds": spent.seconds,
    }


def _group(group: Group, contrast: Contrast | None) -> dict[str, Any]:
    gap, paired = (contrast.gap, contrast.paired_gap) if contrast else (None, None)
    return {
        "settings": group.settings,
        "folders": [str(run.folder) for run in group.runs],
        "seeds": len(group.scores),
        "mean": group.mean,
        "spread": group.spread,
        "behind_by": abs(group.mean - contrast.best.mean) if contrast else None,
        "margin": gap.margin if gap else None,
        "paired_margin": paired.margin if paired else None,
        "within_spread": not gap.is_clear if gap else None,
    }


def _scaling(scaling: Scaling) -> dict[str, Any]:
    return {
        "parameters": [group.parameters for group in scaling.groups],
        "factor": scaling.law.factor,
        "exponent": scaling.law.exponent.value,
        "margin": scaling.law.exponent.margin,
        "foretold_for_largest": scaling.foretold,
        "also_differs": scaling.also_differs,
    }
