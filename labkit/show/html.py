"""All of labkit's HTML is built from `tag`, which escapes every text. The colours suit light and dark themes alike."""

import base64
from collections.abc import Iterable
from html import escape
from typing import Any

_LONGEST_VALUE = 2000  # characters


class Html(str):
    """Markup, which `tag` leaves as it is. Any other string is text."""


def tag(name: str, *children: str | None, **attributes: str) -> Html:
    """An element, such as `tag("b", "bold", style="color:red")`. A child that is None is left out."""
    opening = "".join(f' {key}="{escape(value)}"' for key, value in attributes.items())
    content = "".join(child if isinstance(child, Html) else escape(child) for child in children if child)
    return Html(f"<{name}{opening}>{content}</{name}>")


def block(*children: str | None, style: str = "") -> Html:
    """Keeps its line breaks, and tells Jupyter that a $ in it starts no formula. It is empty if its children are."""
    if not any(children):
        return Html()
    attributes = {"class": "tex2jax_ignore mathjax_ignore", "style": f"white-space:pre-wrap;{style}"}
    return tag("div", *children, **attributes)


def code(text: str) -> Html:
    return block(text, style="font-family:var(--jp-code-font-family,monospace);text-align:left")


def note(text: str) -> Html:
    return block(text, style="opacity:0.75")


def details(summary: str, *children: str | None) -> Html:
    """Shows its children after a click."""
    return tag("details", tag("summary", summary, style="cursor:pointer"), *children)


def image(png: bytes, description: str) -> Html:
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return tag("img", src=source, alt=description, style="max-width:100%")


def table(rows: Iterable[Iterable[str]]) -> Html:
    """The first cell of each row is its heading."""
    style = "padding:2px 12px 2px 0;text-align:left;vertical-align:top"
    lines = []
    for heading, *cells in rows:
        first = tag("th", heading, style=f"{style};white-space:nowrap")
        others = [tag("td", cell, style=style) for cell in cells]
        lines.append(tag("tr", first, *others, style="background:none"))
    return tag("table", *lines, style="margin:6px 0;table-layout:auto;font-size:inherit")


def card(colour: str, kind: str, title: str, *parts: str | None) -> Html:
    """A tinted box with a heading, and then its parts one below the other."""
    heading = block(tag("b", kind, style=f"color:{colour}"), "  ", tag("b", title))
    body = [block(part, style="margin-top:4px") for part in parts]
    return block(heading, *body, style=f"border-left:4px solid {colour};background:{colour}18;padding:8px 12px")


def report(kind: str, summary: str, rows: list[tuple[str, str, str, str]], more: str, hint: str, severe: bool) -> Html:
    """A finding. Each row has some ranks, what they did, where, and that line's source."""
    sites = table((ranks, doing, location, code(source)) for ranks, doing, location, source in rows)
    return card("#D55E00" if severe else "#E69F00", kind, summary, sites, code(more), hint)


def values_by_rank(values: dict[int, Any], footnote: str) -> Html:
    rows = [(f"rank {rank}", code(short_repr(value))) for rank, value in values.items() if value is not None]
    return block(table(rows), note(footnote))


def short_repr(value: Any) -> str:
    try:
        text = repr(value)
    except Exception:
        return object.__repr__(value)
    return text if len(text) < _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]} ..."
