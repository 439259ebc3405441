"""What a model wrote, for a notebook."""

from collections.abc import Sequence
from html import escape

from glassformer.language import speaking
from glassformer.phrases import Language, say

MAX_ROWS = 50

_AS_WRITTEN = "white-space: pre-wrap; text-align: left; vertical-align: top"


def continuations_html(texts: Sequence[tuple[str, str]], lang: Language = "en") -> str:
    """Each prompt in bold, and then what followed it."""
    paragraphs = [
        f'<p style="{_AS_WRITTEN}"><b>{escape(prompt)}</b>{escape(text)}</p>'
        for prompt, text in texts[:MAX_ROWS]
    ]
    return "<hr>".join(paragraphs) + _rest(len(texts), lang)


def pairs_html(pairs: Sequence[tuple[str, str]], lang: Language = "en") -> str:
    rows = [
        "".join(f'<td style="{_AS_WRITTEN}">{escape(cell)}</td>' for cell in pair)
        for pair in pairs[:MAX_ROWS]
    ]
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>{_rest(len(pairs), lang)}"


def _rest(count: int, lang: Language) -> str:
    with speaking(lang):
        return f"<p>{say('and {n:,} more', n=count - MAX_ROWS)}</p>" if count > MAX_ROWS else ""
