"""The data of `glassformer demo`, which needs no download."""

import random
from calendar import month_name
from collections.abc import Iterator
from datetime import date, timedelta
from pathlib import Path

from glassformer.errors import UserError

PROMPTS = ("The return statement", "If the object is")
DATES = ("July 20, 1969", "the 9th of November 1989", "Saturday, 1 Jan 2000")
_ENDINGS = {1: "st", 2: "nd", 3: "rd", 21: "st", 22: "nd", 23: "rd", 31: "st"}


def python_manual() -> str:
    """The help texts that every Python ships with: about half a megabyte of English."""
    from pydoc_data.topics import topics

    return "\n\n".join(dict.fromkeys(topics.values()))


def date_pairs(count: int) -> Iterator[tuple[str, str]]:
    """Dates as people write them, each with its ISO form."""
    dice = random.Random(0)
    for _ in range(count):
        day = date(1900, 1, 1) + timedelta(days=dice.randrange(200 * 365))
        month = month_name[day.month][: dice.choice([3, None])]
        ending = _ENDINGS.get(day.day, "th")
        forms = (
            f"{month} {day.day}, {day.year}",
            f"the {day.day}{ending} of {month} {day.year}",
            f"{day:%A}, {day.day} {month} {day.year}",
        )
        if (written := dice.choice(forms)) not in DATES:
            yield written, day.isoformat()


def write_data(folder: Path) -> tuple[Path, Path]:
    """The demo's text and its pairs, as the files that a user would bring."""
    text, pairs = folder / "python-manual.txt", folder / "dates.tsv"
    if folder.exists() and any(folder.iterdir()) and not text.exists():
        raise UserError(
            "{folder} holds files that are not the demo's. Use another --out.", folder=folder
        )
    folder.mkdir(parents=True, exist_ok=True)
    text.write_text(python_manual(), encoding="utf-8")
    rows = [("written", "iso"), *date_pairs(20_000)]
    pairs.write_text("".join(f"{source}\t{target}\n" for source, target in rows), encoding="utf-8")
    return text, pairs
