"""What `cost` returns: a report that displays itself, in a terminal, a notebook or a page."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from glassformer.costing.report import Report
from glassformer.costing.serving.report import ServingReport
from glassformer.costing.traced import TracedReport
from glassformer.language import Language
from glassformer.render.cost.wording import Wording


@dataclass(frozen=True, repr=False, kw_only=True)
class _Displayed:
    lang: Language = "en"
    working: bool = False

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"notes": self._notes(Wording(self.lang))}  # type: ignore[misc]

    def _notes(self: Any, say: Wording) -> list[Any]:
        from glassformer.render.cost.document import caveats

        return caveats(self, say)

    def html(self: Any) -> str:
        from glassformer.render.cost.page import page

        return page(self, self.lang)

    def save_html(self, path: str | Path) -> Path:
        """Write the page. The only file that it replaces is an earlier report."""
        from glassformer.api.pages import write_page
        from glassformer.render.cost.page import SIGNATURE

        return write_page(path, self.html(), SIGNATURE)

    def _repr_html_(self: Any) -> str:
        from glassformer.render.cost.page import fragment

        return fragment(self, self.lang)

    def __repr__(self: Any) -> str:
        from glassformer.render.cost.terminal import as_text

        return as_text(self, self.lang, self.working).plain


@dataclass(frozen=True, repr=False)
class Cost(_Displayed, Report):
    """By the formulas."""


@dataclass(frozen=True, repr=False)
class TracedCost(_Displayed, TracedReport):
    def _notes(self, say: Wording) -> list[Any]:
        from glassformer.render.cost.traced import changes

        return [*changes(self, say).blocks, *super()._notes(say)]


@dataclass(frozen=True, repr=False)
class ServingCost(_Displayed, ServingReport):
    """With `serve`."""
