"""Results as HTML tables, for a notebook."""

from collections.abc import Iterable, Sequence
from html import escape


def html_table(
    title: str, rows: Iterable[Sequence[str]], header: Sequence[str] = (), notes: Iterable[str] = ()
) -> str:
    """Make a table between a title and notes. Each row begins with its label. All is escaped."""
    head = "".join(f"<th>{escape(name)}</th>" for name in header)
    body = "".join(_html_row(row, is_text=not header) for row in rows)
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    below = "".join(f"<p>{escape(note)}</p>" for note in notes)
    return f"<div><p><b>{escape(title)}</b></p>{table}{below}</div>"


def _html_row(row: Sequence[str], is_text: bool) -> str:
    label, *cells = map(escape, row)
    side = "left" if is_text else "right"
    values = "".join(f'<td style="text-align: {side}">{cell}</td>' for cell in cells)
    return f'<tr><th style="text-align: left; white-space: pre">{label}</th>{values}</tr>'
