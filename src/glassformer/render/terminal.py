"""The two consoles, and the rule that users' text stays text on them."""

from rich.console import Console
from rich.text import Text

from glassformer.errors import system_cause
from glassformer.phrases import Phrase, localize, say

# Markup is off, so "[red]" in a user's text is printed as it is. Style with `Text` objects.
results = Console(markup=False, emoji=False, highlight=False)
notes = Console(markup=False, emoji=False, highlight=False, stderr=True)

_CONTROL_CODES = [*range(0x09), *range(0x0B, 0x20), *range(0x7F, 0xA0)]
_SPELLED_OUT = {code: f"\\x{code:02x}" for code in _CONTROL_CODES}


def printable(text: str) -> str:
    """Spell out the control codes that a terminal would obey. Tabs and line ends stay."""
    return text.translate(_SPELLED_OUT)


def show_heading(title: str) -> None:
    results.print(Text(f"\n{localize(title)}", style="bold"))


def show_note(message: str) -> None:
    notes.print(Text(printable(localize(message))), soft_wrap=True)


def show_error(error: Exception) -> None:
    message = str(error)
    if isinstance(error, OSError) and error.filename:
        message = Phrase("{path}: {cause}.", path=error.filename, cause=system_cause(error))
    notes.print(
        Text.assemble((say("Error: "), "bold red"), printable(localize(message))), soft_wrap=True
    )
