"""glassformer compare"""

from pathlib import Path
from typing import Annotated

import typer

from glassformer.cli import options
from glassformer.phrases import say


def command(
    folders: Annotated[
        list[Path],
        typer.Argument(metavar="DIR...", help="Folders that train has left, or their parent."),
    ],
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a page, with the curves.")
    ] = None,
    svg: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the main plots as a picture.")
    ] = None,
    lang: options.Lang = "en",
    json: options.Json = False,
) -> None:
    """Put runs side by side: what differs, what they cost, and which differences are real."""
    from glassformer.api.compare import compare
    from glassformer.render.terminal import results, show_note

    comparison = compare(*folders)
    for path, save in (html, comparison.save_html), (svg, comparison.save_svg):
        if path:
            show_note(say("Wrote {path}", path=save(path)))
    if json:
        options.print_json(comparison.to_dict())
    else:
        results.print(comparison.text(), soft_wrap=True)
