"""Serialize JSON in the style of the file that it was read from."""

import json
import re
from typing import Any

from ..io.files import detect_newline

STYLE_SAMPLE_LENGTH = 4096


def dump_in_original_style(document: Any, original: bytes) -> bytes:
    """Keep the encoding, indent, separators, line ends and escapes, so that a diff shows only the edits."""
    encoding = json.detect_encoding(original)
    text = original.decode(encoding, "surrogatepass")
    head = text[:STYLE_SAMPLE_LENGTH].lstrip()
    indent = re.match(r"[\[{]\r?\n([ \t]*)", head)
    colon = re.search(r'"( ?: ?)', head)
    comma = ", " if not indent and re.search(r'[\d"\]}], ["\d\[{]', head) else ","
    serialized = json.dumps(
        document,
        indent=indent and indent[1],
        separators=(comma, colon[1] if colon else ": "),
        ensure_ascii=text.isascii(),
    )
    ending = text[-STYLE_SAMPLE_LENGTH:].removeprefix(text[-STYLE_SAMPLE_LENGTH:].rstrip())
    return (serialized.replace("\n", detect_newline(head)) + ending).encode(encoding, "surrogatepass")


def omit_keys(record: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in record.items() if key not in keys}


def remove_by_identity(records: list[Any], object_ids: set[int]) -> None:
    """Remove the records whose ``id()`` is in ``object_ids``. Equal records remain."""
    records[:] = [record for record in records if id(record) not in object_ids]
