"""XML that is edited in its text, so that comments, layout and encoding are preserved."""

import json
import re
from functools import cached_property
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from xml.parsers import expat
from xml.sax.saxutils import escape, quoteattr

from ...utils.errors import UsageError

ENCODING_DECLARATION = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""")
TAG = re.compile(rb"""<(?:[^>"']|"[^"]*"|'[^']*')*>""")
ATTRIBUTE = re.compile(rb"""([^\s=]+)\s*=\s*("[^"]*"|'[^']*')""")
# Files that declare GB2312 are nearly always in its superset.
SUPERSET_ENCODINGS = {"gb2312": "gb18030", "gbk": "gb18030"}
MAX_INDENT_BYTES = 200


class Span(NamedTuple):
    """The offsets of an element and of its content, in bytes of UTF-8."""

    start: int
    inner: int
    inner_end: int
    end: int


class XmlText:
    """``root`` is the document as it was read. Edits name its elements, and appear in :meth:`dump`."""

    def __init__(self, content: bytes) -> None:
        declared = ENCODING_DECLARATION.match(content)
        # JSON's rule for byte order marks is also XML's.
        self._encoding = declared[1].decode().lower() if declared else json.detect_encoding(content)
        self._encoding = SUPERSET_ENCODINGS.get(self._encoding, self._encoding)
        try:
            self._text = content.decode(self._encoding).lstrip()
        except LookupError as error:
            raise UsageError(str(error)) from error
        self.root = ElementTree.fromstring(self._text)
        self._edits: list[tuple[int, int, str]] = []

    def set_text(self, element: Element, text: str) -> None:
        span = self._spans[element]
        self._edits.append((span.inner, span.inner_end, escape(text)))

    def set_attribute(self, element: Element, name: str, value: str) -> None:
        span = self._spans[element]
        matches = ATTRIBUTE.finditer(self._bytes, span.start, span.inner)
        start, end = next(match for match in matches if match[1] == name.encode()).span(2)
        self._edits.append((start, end, quoteattr(value)))

    def remove(self, element: Element) -> None:
        span = self._spans[element]
        self._edits.append((span.start - len(self._get_preceding_whitespace(span.start)), span.end, ""))

    def append(self, parent: Element, new: Element) -> None:
        """Add a last child, indented as the parent's other children are."""
        span = self._spans[parent]
        outer = self._get_preceding_whitespace(span.inner_end)
        if len(parent):
            inner = self._get_preceding_whitespace(self._spans[parent[-1]].start)
        else:
            inner = f"{outer}  " if "\n" in outer else outer
        if "\n" in inner:
            ElementTree.indent(new, inner.removeprefix(outer))
        text = inner + ElementTree.tostring(new, "unicode").replace("\n", inner)
        if span.inner == span.end:  # <parent/> has to be opened first, and only once.
            opening = [(span.end - 2, span.end - 1, ""), (span.end, span.end, f"</{parent.tag}>")]
            self._edits += [edit for edit in opening if edit not in self._edits]
        offset = span.inner_end - len(outer)
        self._edits.append((offset, offset, text))

    def dump(self) -> bytes:
        pieces = []
        offset = 0
        for start, end, text in sorted(self._edits, key=lambda edit: (*edit[:2], edit[2].startswith("</"))):
            pieces += [self._bytes[offset:start].decode(), text]
            offset = end
        return "".join([*pieces, self._bytes[offset:].decode()]).encode(self._encoding, "xmlcharrefreplace")

    @cached_property
    def _bytes(self) -> bytes:
        return self._text.encode()

    @cached_property
    def _spans(self) -> dict[Element, Span]:
        parser = expat.ParserCreate("utf-8")
        elements = self.root.iter()
        spans = {}
        unclosed: list[tuple[Element, int]] = []

        def close_element(_: str) -> None:
            element, start = unclosed.pop()
            inner = self._find_tag_end(start)
            if self._bytes[inner - 2 : inner] == b"/>":
                spans[element] = Span(start, inner, inner, inner)
            else:
                spans[element] = Span(
                    start, inner, parser.CurrentByteIndex, self._find_tag_end(parser.CurrentByteIndex)
                )

        parser.StartElementHandler = lambda *_: unclosed.append((next(elements), parser.CurrentByteIndex))
        parser.EndElementHandler = close_element
        parser.Parse(self._bytes, True)
        return spans

    def _find_tag_end(self, start: int) -> int:
        if not (match := TAG.match(self._bytes, start)):
            raise UsageError("it builds elements from entities, so it cannot be edited")
        return match.end()

    def _get_preceding_whitespace(self, offset: int) -> str:
        before = self._bytes[max(offset - MAX_INDENT_BYTES, 0) : offset]
        return before[len(before.rstrip()) :].decode()


def list_element_contents(element: Element) -> list[object]:
    """Return the tags, attributes and text of an element and its descendants, for comparison."""
    return [(node.tag, node.attrib, (node.text or "").strip()) for node in element.iter()]
