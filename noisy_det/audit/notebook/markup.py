"""Build HTML that a notebook can store. It has inline styles and no script, since untrusted notebooks drop the rest."""

import html

from ...utils.output import escape_undecodable
from ..findings import KINDS

KIND_COLOURS = dict(zip(KINDS, ("#8b5cf6", "#d98a06", "#e1467c", "#0e9aa7", "#5a9e1f"), strict=True))
PANEL_STYLE = "border:1px solid rgba(128,128,128,.35);border-radius:10px;overflow:hidden;box-sizing:border-box"
MUTED_STYLE = "opacity:.7"
ONE_LINE_STYLE = "overflow:hidden;text-overflow:ellipsis;white-space:nowrap"


class Markup(str):
    """HTML source. Any other string is text, which :func:`create_element` escapes."""


def create_element(tag: str, style: str, *children: str, **attributes: str) -> Markup:
    pairs = "".join(f' {name}="{_escape(value)}"' for name, value in {"style": style, **attributes}.items() if value)
    content = "".join(child if isinstance(child, Markup) else _escape(child) for child in children)
    return Markup(f"<{tag}{pairs}>" if tag == "img" else f"<{tag}{pairs}>{content}</{tag}>")


def create_root(*children: str) -> Markup:
    # Without these classes, MathJax typesets the text between two dollar signs in a name.
    classes = {"class": "tex2jax_ignore mathjax_ignore"}
    return create_element("div", "font:13px/1.5 system-ui,sans-serif;max-width:1100px", *children, **classes)


def create_flow(*children: str) -> Markup:
    """Return a row of panels that wraps."""
    return create_element("div", "display:flex;flex-wrap:wrap;gap:10px;margin:10px 0", *children)


def create_kind_label(kind: str) -> Markup:
    dot = create_element("span", f"color:{KIND_COLOURS[kind]}", "\N{BLACK CIRCLE} ")
    return create_element("b", "", dot, kind)


def _escape(text: str) -> str:
    return html.escape(escape_undecodable(text))
