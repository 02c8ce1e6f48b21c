"""HTML for notebooks. All text is escaped, and the colours work on light and dark themes alike."""

from html import escape
from typing import Any

_CODE = "font-family:var(--jp-code-font-family,monospace);white-space:pre-wrap;text-align:left"
_CELL = "padding:2px 12px 2px 0;text-align:left;vertical-align:top;background:none"
_PLAIN = "tex2jax_ignore mathjax_ignore"  # or a $ in the user's code would start a formula


def report(
    kind: str, summary: str, rows: list[tuple[str, str, str, str]], details: str, hint: str, severe: bool
) -> str:
    colour = "#D55E00" if severe else "#E69F00"
    lines = "".join(
        f'<tr style="background:none"><td style="{_CELL};white-space:nowrap"><b>{escape(ranks)}</b></td>'
        f'<td style="{_CELL}">{escape(doing)}</td><td style="{_CELL}">{escape(location)}</td>'
        f'<td style="{_CELL}">{_code(source)}</td></tr>'
        for ranks, doing, location, source in rows
    )
    return (
        f'<div class="{_PLAIN}" style="border-left:4px solid {colour};background:{colour}18;padding:8px 12px">'
        f'<div><b style="color:{colour}">{escape(kind)}</b> &nbsp;<b>{escape(summary)}</b></div>'
        f'<table style="margin:6px 0;table-layout:auto;font-size:inherit">{lines}</table>'
        f'{_code(details)}<div style="margin-top:6px;white-space:pre-wrap">{escape(hint)}</div></div>'
    )


def values_by_rank(values: dict[int, Any], footnote: str) -> str:
    texts = {rank: _repr(value) for rank, value in values.items() if value is not None}
    rows = "".join(
        f'<tr><td style="{_CELL};white-space:nowrap"><b>rank {rank}</b></td>'
        f'<td style="{_CELL}">{_code(text if len(text) < 2000 else text[:2000] + " ...")}</td></tr>'
        for rank, text in texts.items()
    )
    return f'<div class="{_PLAIN}"><table style="margin:0;table-layout:auto">{rows}</table>{note(footnote)}</div>'


def note(text: str) -> str:
    return f'<div class="{_PLAIN}" style="opacity:0.75;white-space:pre-wrap">{escape(text)}</div>'


def _repr(value: Any) -> str:
    try:
        return repr(value)
    except Exception:
        return object.__repr__(value)


def _code(text: str) -> str:
    return f'<div style="{_CODE}">{escape(text)}</div>' if text else ""
