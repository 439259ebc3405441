"""The report's sentences, which live in one file for each language, and its units."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from glassformer.language import as_language, read_wording, speaking
from glassformer.phrases import localize


class Wording:
    def __init__(self, lang: str) -> None:
        self.lang = as_language(lang)
        self.table = read_wording(Path(__file__).parent, self.lang)

    def __call__(self, key: str, /, **values: Any) -> str:
        group, _, name = key.partition(".")
        with speaking(self.lang):
            facts = {name: localize(value) for name, value in values.items()}
        return self.table[group][name].format(**facts)

    def duration(self, seconds: float) -> str:
        units = ("years", 365.25 * 86_400), ("days", 86_400), ("hours", 3600), ("minutes", 60)
        if seconds < 1:
            return self("units.milliseconds", n=_three_digits(1000 * seconds))
        unit, length = next((each for each in units if seconds >= 2 * each[1]), ("seconds", 1))
        return self(f"units.{unit}", n=_three_digits(seconds / length))


def in_bytes(count: float) -> str:
    """Decimal units: a GB is 10⁹ bytes."""
    return _prefixed(count, ("B", "kB", "MB", "GB", "TB", "PB"))


def in_gib(count: float) -> str:
    return f"{_three_digits(count / 2**30)} GiB"


def in_flops(count: float) -> str:
    return _prefixed(count, [f"{prefix}FLOP" for prefix in ("", *"kMGTPEZY")])


def _prefixed(count: float, units: Sequence[str]) -> str:
    power = sum(count >= 999.5 * 1000**power for power in range(len(units) - 1))
    return f"{_three_digits(count / 1000**power) if power else int(count)} {units[power]}"


def _three_digits(number: float) -> str:
    return f"{number:,.{2 if number < 9.995 else 1 if number < 99.95 else 0}f}"
