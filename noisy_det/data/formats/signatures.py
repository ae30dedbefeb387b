"""Identify the format of a JSON file by the paths of its keys, without parsing all of it."""

import re
from collections.abc import Iterator
from pathlib import Path

from ..io.directory_index import HEAD_BYTES, DirectoryIndex, read_head

MAX_SCAN_BYTES = 2**22
COCO = "COCO JSON"
COCO_RESULTS = "COCO results"
LABEL_STUDIO = "Label Studio JSON"
LABELME = "LabelMe JSON"

# A path joins the keys from the root with "/". It omits arrays, except that a root array is a leading "/".
# Keys that users name, such as flags and attributes, are always deeper than these.
SIGNATURES = {
    COCO: rb"images/(file_name|coco_url)|annotations/(image_id|category_id|bbox)",
    LABEL_STUDIO: rb"/?(annotations|completions)/result",
    LABELME: rb"shapes/(points|shape_type)|imagePath|imageData",
    "VGG Image Annotator": rb"_via_\w+|.*/regions/(\d+/)?shape_attributes",
    "Supervisely": rb"objects/classTitle",
    "Datumaro": rb"dm_format_version",
    "GeoJSON": rb"features/geometry",
    "BDD100K": rb"(/|frames/)(labels|objects)/box2d",
    "Create ML": rb"/annotations?/coordinates",
    COCO_RESULTS: rb"/bbox",
    "Label Studio's JSON-MIN. Export JSON instead": rb"/annotation_id",
}
_FORMAT_NAMES = {f"format{index}": name for index, name in enumerate(SIGNATURES)}
_SIGNATURE = re.compile(b"|".join(b"(?P<format%d>%s)" % pair for pair in enumerate(SIGNATURES.values())))
_TOKEN = re.compile(rb'"([^"\\]*(?:\\.[^"\\]*)*)(?:"(\s*:)?|\\?\Z)|[\[\]{}]', re.DOTALL)


def identify_json(directory_index: DirectoryIndex, path: Path) -> str | None:
    """Return the key of ``SIGNATURES`` that the file matches first. Values, such as class names, have no effect."""
    if path not in directory_index.json_formats:
        head = directory_index.read_head(path)
        name = _match_signature(head)
        if name is None and len(head) == HEAD_BYTES:
            name = _match_signature(read_head(path, MAX_SCAN_BYTES))
        directory_index.json_formats[path] = name
    return directory_index.json_formats[path]


def _match_signature(content: bytes) -> str | None:
    # Without its zero bytes, the ASCII text of UTF-16 is that of UTF-8.
    match = next(filter(None, map(_SIGNATURE.fullmatch, _iterate_key_paths(content.replace(b"\0", b"")))), None)
    return _FORMAT_NAMES[str(match.lastgroup)] if match else None


def _iterate_key_paths(content: bytes) -> Iterator[bytes]:
    """Yield the path of each key in JSON text, which may be truncated."""
    prefixes: list[bytes] = []
    path = b""
    for token in _TOKEN.finditer(content):
        if token[2] and prefixes:
            path = prefixes[-1] + token[1]
            yield path
        elif token[0] == b"{":
            prefixes.append(path + b"/" if prefixes else b"")
        elif token[0] == b"[":
            prefixes.append(path + b"/")
        elif token[0] in (b"}", b"]") and prefixes:
            path = prefixes.pop()[:-1]
