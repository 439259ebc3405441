"""A preview of training data, on the terminal and in a notebook."""

from collections import Counter
from collections.abc import Iterator
from html import escape

from rich.text import Text

from glassformer.phrases import localize, say
from glassformer.render.terminal import printable, results
from glassformer.text.account import Account
from glassformer.training.shown import Example, Survey

OPEN, CLOSE = "⟦", "⟧"  # around scored text, so that it shows without colour too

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
    for number, example in enumerate(survey.examples, 1):
        yield f"── {_in_words(survey.kind, number)[0]} ──\n", "heading"
        yield from _example(example)
        yield "\n\n", "plain"
    yield _in_words(survey.kind, survey.n_examples)[1], "heading"
    if survey.examples:
        yield say(" The model reads all that is shown, and learns to write ⟦this⟧."), "plain"
    lines = Account(survey.notes, Counter(survey.left_out)).lines()
    if not survey.left_out:
        lines.append(say("Nothing is left out."))
    yield "".join(f"\n{localize(line)}" for line in lines), "plain"


def _in_words(kind: str, n: int) -> tuple[str, str]:
    """The title of example `n`, and the sentence that says that `n` are kept."""
    return {
        "text": (say("Document {n}", n=n), say("{n:,} {n:document|documents} kept.", n=n)),
        "pairs": (say("Pair {n}", n=n), say("{n:,} {n:pair|pairs} kept.", n=n)),
        "conversations": (
            say("Conversation {n}", n=n),
            say("{n:,} {n:conversation|conversations} kept.", n=n),
        ),
        "preferences": (
            say("Preference record {n}", n=n),
            say("{n:,} preference {n:record|records} kept.", n=n),
        ),
    }[kind]


def _example(example: Example) -> Iterator[tuple[str, str]]:
    done = 0
    for start, end in example.spans:
        yield from _shortened(example.text[done:start], "plain")
        yield from _shortened(OPEN + example.text[start:end] + CLOSE, "scored")
        done = end
    yield from _shortened(example.text[done:].rstrip("\n"), "plain")
    if not example.is_whole:
        yield say("\n[The document goes on.]"), "aside"
    for answer in example.rejected:
        yield say("\nRejected: "), "aside"
        yield from _shortened(answer, "plain")


def _shortened(text: str, role: str) -> Iterator[tuple[str, str]]:
    if len(text) <= _MAX_STRETCH + 100:
        yield text, role
        return
    yield text[: _MAX_STRETCH // 2], role
    yield say(" [… {n:,} more characters …] ", n=len(text) - _MAX_STRETCH), "aside"
    yield text[-_MAX_STRETCH // 2 :], role
