"""A preview of training data, on the terminal and in a notebook."""

from collections import Counter
from collections.abc import Iterator
from html import escape

from rich.text import Text

from glassformer.render.terminal import printable, results
from glassformer.text.account import Account
from glassformer.training.shown import Example, Survey

OPEN, CLOSE = "⟦", "⟧"  # around scored text, so that it shows without colour too

_NOUNS = {
    "text": "document",
    "pairs": "pair",
    "conversations": "conversation",
    "preferences": "preference record",
}
_STYLES = {"scored": "green", "heading": "bold", "aside": "dim", "plain": ""}
_TAGS = {"scored": "mark", "heading": "b", "aside": "i", "plain": "span"}
_MAX_STRETCH = 600  # characters


def show_preview(survey: Survey) -> None:
    parts = [(printable(text), _STYLES[role]) for text, role in _parts(survey)]
    results.print(Text.assemble(*parts), soft_wrap=True)


def preview_text(survey: Survey) -> str:
    return "".join(printable(text) for text, _ in _parts(survey))


def preview_html(survey: Survey) -> str:
    parts = (f"<{_TAGS[role]}>{escape(text)}</{_TAGS[role]}>" for text, role in _parts(survey))
    return f'<pre style="white-space: pre-wrap">{"".join(parts)}</pre>'


def _parts(survey: Survey) -> Iterator[tuple[str, str]]:
    """Each stretch of text, with its role. The account comes last, where it stays in sight."""
    noun = _NOUNS[survey.kind]
    for number, example in enumerate(survey.examples, 1):
        yield f"── {noun.capitalize()} {number} ──\n", "heading"
        yield from _example(example)
        yield "\n\n", "plain"
    yield f"{survey.n_examples:,} {noun}{'' if survey.n_examples == 1 else 's'} kept.", "heading"
    if survey.examples:
        yield f" The model reads all that is shown, and learns to write {OPEN}this{CLOSE}.", "plain"
    lines = Account(survey.notes, Counter(survey.left_out)).lines()
    if not survey.left_out:
        lines.append("Nothing is left out.")
    yield "".join(f"\n{line}" for line in lines), "plain"


def _example(example: Example) -> Iterator[tuple[str, str]]:
    done = 0
    for start, end in example.spans:
        yield from _shortened(example.text[done:start], "plain")
        yield from _shortened(OPEN + example.text[start:end] + CLOSE, "scored")
        done = end
    yield from _shortened(example.text[done:].rstrip("\n"), "plain")
    if not example.is_whole:
        yield "\n[The document goes on.]", "aside"
    for answer in example.rejected:
        yield "\nRejected: ", "aside"
        yield from _shortened(answer, "plain")


def _shortened(text: str, role: str) -> Iterator[tuple[str, str]]:
    if len(text) <= _MAX_STRETCH + 100:
        yield text, role
        return
    yield text[: _MAX_STRETCH // 2], role
    yield f" [… {len(text) - _MAX_STRETCH:,} more characters …] ", "aside"
    yield text[-_MAX_STRETCH // 2 :], role
