"""The options with which `explain` and `heads` take ids, and replace values."""

import re
from typing import TYPE_CHECKING, Annotated

import typer

from glassformer.errors import UserError

if TYPE_CHECKING:
    from glassformer.explanation.interventions.ablation import Ablation

Ids = Annotated[str | None, typer.Option(metavar="N,N,...", help="Token ids, in place of --text.")]
TargetIds = Annotated[
    str | None, typer.Option(metavar="N,N,...", help="Token ids, in place of --target.")
]
Ablate = Annotated[
    list[str] | None,
    typer.Option(
        metavar="LAYER.HEAD",
        help="Switch a head off: 9.6, encoder.0.1 or cross.0.1. Or name a step. May be repeated.",
    ),
]
Mean = Annotated[bool, typer.Option("--mean", help="Ablate to the mean over positions, not zeros.")]
Other = Annotated[
    str | None, typer.Option(metavar="TEXT", help="Patch in the values of this other text.")
]
Positions = Annotated[
    str | None, typer.Option(metavar="N,N,...", help="Ablate only here. The last position is -1.")
]


def text_or_ids(text: str | None, ids: str | None, option: str) -> str | list[int] | None:
    if ids is not None and text is not None:
        raise UserError("{option} takes the place of a text. Give only one.", option=option)
    return text if ids is None else _numbers(ids, option)


def parse_ablations(
    names: list[str] | None,
    mean: bool = False,
    other: str | None = None,
    positions: str | None = None,
) -> list["Ablation"]:
    from glassformer.explanation.interventions.ablation import Ablation

    if not names:
        if mean or other is not None or positions is not None:
            raise UserError("--mean, --other and --positions need an --ablate to apply to.")
        return []
    chosen = None if positions is None else _numbers(positions, "--positions")
    return [Ablation(*names, to="mean" if mean else None, other=other, positions=chosen)]


def _numbers(listed: str, option: str) -> list[int]:
    parts = re.split(r"[,，\s]+", listed.strip("[], "))
    if not all(re.fullmatch(r"-?[0-9]{1,18}", part) for part in parts):
        raise UserError(
            "{option} takes whole numbers, as in 3,7,12, not {listed!r}.",
            option=option,
            listed=listed,
        )
    return [*map(int, parts)]
