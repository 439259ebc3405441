"""A document's blocks as a page that needs no script and no network."""

from html import escape
from pathlib import Path

from glassformer.render.document.blocks import Block, Line, Row, Table


def whole_page(title: str, body: str, lang: str, signature: str) -> str:
    return (
        f'<!doctype html>\n<html lang="{lang}">'
        f'<head><meta charset="utf-8">{signature}'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title></head>\n"
        f'<body style="margin: 0">{body}</body></html>\n'
    )


def styled(main: str) -> str:
    """Its styles reach only its own elements, so that a notebook can show it as it is."""
    style = Path(__file__).with_name("page.css").read_text("utf-8")
    return f'<div class="glassformer-cost"><style>{style}</style><main>{main}</main></div>'


def block_html(block: Block) -> str:
    if isinstance(block, str):
        return f"<p>{escape(block)}</p>"
    if isinstance(block, Line) and block.tone == "command":
        words = (f"<span>{escape(word)}</span>" for word in block.text.split(" "))
        return f"<p class=command><code>{' '.join(words)}</code></p>"
    if isinstance(block, Line):
        return f'<p class="verdict {block.tone}">{escape(block.text)}</p>'
    if len(block[0].cells) > 2:
        return _columns(block)
    return f'<div class="pairs">{"".join(map(_pair, block))}</div>'


def _columns(rows: Table) -> str:
    lines = []
    for row in rows:
        tag, (label, *cells) = "th" if row.tone == "heading" else "td", map(escape, row.cells)
        if row.equations:
            label = f"<details><summary>{label}</summary>{_equations(row)}</details>"
        line = "".join(f"<{tag}>{cell}</{tag}>" for cell in (label, *cells))
        lines.append(f'<tr class="{row.tone}">{line}</tr>')
    return f'<div class="columns"><table>{"".join(lines)}</table></div>'


def _pair(row: Row) -> str:
    cells = "".join(f"<span>{escape(cell)}</span>" for cell in row.cells)
    if row.share is not None:
        cells += f'<span class=bar><i class="{row.tone}" style="width:{row.share:.1%}"></i></span>'
    if not row.equations:
        return f'<div class="row {row.tone}">{cells}</div>'
    return f'<details><summary class="row {row.tone}">{cells}</summary>{_equations(row)}</details>'


def _equations(row: Row) -> str:
    return f"<ul>{''.join(f'<li>{escape(str(each))}</li>' for each in row.equations)}</ul>"
