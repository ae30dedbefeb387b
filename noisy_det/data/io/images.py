"""Decode image files, so that validation, the corrector, the review page and training all get the same pixels."""

import base64
import io
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ...utils.errors import UsageError
from .files import compute_sample_checksum

# Pillow only identifies these, or passes them to another program.
_UNSUPPORTED_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
_SUFFIXES = Image.registered_extensions()
_FORMATS = sorted(
    set(Image.OPEN) - _UNSUPPORTED_FORMATS, key=lambda name: (name not in ("JPEG", "PNG"), Image.ID.index(name))
)
# The last few need a Pillow plugin. Without one they count as unreadable images, and not as unrelated files.
IMAGE_SUFFIXES = {suffix for suffix, name in _SUFFIXES.items() if name in _FORMATS}
IMAGE_SUFFIXES |= {".mpo", ".avif", ".dng", ".heic", ".heif", ".jxl"}

ORIENTATION_TAG = 0x0112
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
MAX_DARK_MEAN = 200  # A transparent image that is brighter than this gets a black background.
END_MARKERS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82", "GIF": b";"}
EMBEDDED_IMAGE = re.compile(rb'"imageData"\s*:\s*"([^"]+)"')
DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)


class Header(NamedTuple):
    """An image's width and height as stored, and its EXIF orientation, which is 1 for an upright image."""

    stored: tuple[int, int]
    orientation: int = 1
    sample: tuple[int, int] = (0, 0)
    """Equal for files with the same bytes."""

    @property
    def upright(self) -> tuple[int, int]:
        return self.stored[::-1] if self.orientation in TRANSPOSING_ORIENTATIONS else self.stored


def is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def read_header(path: Path | str | bytes, decode_all: bool = False) -> Header | None:
    """Return ``None`` for a file that is missing, truncated, too large or not an image.

    Only a file that lacks its format's end marker is decoded, unless ``decode_all`` is set.
    """
    try:
        with _open_image_file(path) as file, Image.open(file, formats=_FORMATS) as image:
            header = _get_header(image)._replace(sample=compute_sample_checksum(file))
            if decode_all or not _has_end_marker(file, image):
                image.draft(None, (1, 1))
                image.load()
            return header
    except DECODE_ERRORS:
        return None


def decode_image(path: Path | bytes, size: Sequence[float] | None = None) -> NDArray[np.uint8]:
    """Return an image as ``(H, W, 3)`` RGB.

    It is upright, unless only the stored orientation has the annotated ``size``.
    """
    return np.array(_open_as_rgb(path, size))


def convert_to_rgb(pixels: NDArray[Any]) -> NDArray[np.uint8]:
    """Convert grey, RGB or RGBA values of any type to ``(H, W, 3)`` bytes, by the same rules as a file's."""
    pixels = np.atleast_3d(pixels)
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        raise UsageError(f"An image must have the shape (H, W), (H, W, 3) or (H, W, 4), not {pixels.shape}.")
    colours = _convert_to_uint8(pixels[..., :3])
    if pixels.shape[2] == 4:
        return np.array(
            _composite_on_background(Image.fromarray(np.dstack([colours, _convert_to_uint8(pixels[..., 3])])))
        )
    return colours if colours.shape[2] == 3 else colours.repeat(3, 2)


def encode_plain_jpeg(source: Path | NDArray[Any], size: Sequence[float] | None, longest: int) -> bytes:
    """Return what :func:`decode_image` or :func:`convert_to_rgb` gives, as a JPEG without camera data."""
    if isinstance(source, Path):
        with _open_image_file(source) as file, Image.open(file, formats=_FORMATS) as stored:
            is_plain = stored.format == "JPEG" and stored.mode in ("RGB", "L") and max(stored.size) <= longest
            if is_plain and all(segment == "APP0" for segment, _ in getattr(stored, "applist", ())):
                file.seek(0)
                return file.read()
    image = _open_as_rgb(source, size) if isinstance(source, Path) else Image.fromarray(convert_to_rgb(source))
    image.thumbnail((longest, longest))
    image.save(content := io.BytesIO(), "JPEG", quality=85, comment=b"")
    return content.getvalue()


def _open_image_file(path: Path | str | bytes) -> IO[bytes]:
    """Open an image file, its content, or the image that a LabelMe JSON file embeds in Base64."""
    if isinstance(path, bytes):
        return io.BytesIO(path)
    if not str(path).lower().endswith(".json"):
        return open(path, "rb")  # noqa: PTH123
    match = EMBEDDED_IMAGE.search(Path(path).read_bytes())
    return io.BytesIO(base64.b64decode(match[1].replace(rb"\n", b"")) if match else b"")


def _get_header(image: Image.Image) -> Header:
    if image.format == "TIFF":  # Pillow rotates these itself.
        return Header(image.size)
    # Asking a PNG for a tag that it lacks would decode it.
    orientation = image.getexif().get(ORIENTATION_TAG, 1) if "exif" in image.info else 1
    return Header(image.size, orientation if orientation in range(1, 9) else 1)


def _has_end_marker(file: IO[bytes], image: Image.Image) -> bool:
    marker = END_MARKERS.get(image.format or "", b"")
    file.seek(-len(marker), os.SEEK_END)
    return file.read() == marker


def _open_as_rgb(path: Path | bytes, size: Sequence[float] | None) -> Image.Image:
    try:
        # Given a name, Pillow 12 maps the file, and then scrambles a TIFF that has a rotation tag.
        with _open_image_file(path) as file, Image.open(file, formats=_FORMATS) as image:
            header = _get_header(image)
            has_low_bytes = re.search("RGBA?;16[BLN]", str(image.tile[:1]))
            needs_rotation = header.orientation > 1 and not tuple(size or ()) == header.stored != header.upright

            def orient_image(stored: Image.Image) -> Image.Image:
                return ImageOps.exif_transpose(stored) if needs_rotation else stored  # type: ignore[return-value]

            if has_low_bytes:
                with _open_image_file(path) as second_file, Image.open(second_file, formats=_FORMATS) as second:
                    low = np.array(orient_image(_select_low_bytes(second)))
                return Image.fromarray(convert_to_rgb(np.array(orient_image(image), np.uint16) << 8 | low))
            if image.mode.startswith(("I", "F")):
                return Image.fromarray(convert_to_rgb(np.array(orient_image(image))))
            if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
                return _composite_on_background(orient_image(image).convert("RGBA"))
            return orient_image(image).convert("RGB")
    except DECODE_ERRORS as error:
        raise UsageError(f"Cannot read {'the data' if isinstance(path, bytes) else path} as an image.") from error


def _select_low_bytes(image: Any) -> Image.Image:
    """Pillow keeps only the high bytes of 16-bit colour. Given the other byte order, it keeps the low ones."""

    def swap_byte_order(mode: str) -> str:
        return mode[:-1] + {"B": "L", "L": "B", "N": "BL"[sys.byteorder == "big"]}[mode[-1]]

    def swap_tile(tile: Any) -> Any:
        args = swap_byte_order(tile[3]) if isinstance(tile[3], str) else (swap_byte_order(tile[3][0]), *tile[3][1:])
        return tile._replace(args=args) if hasattr(tile, "args") else (*tile[:3], args)

    image.tile = [swap_tile(tile) for tile in image.tile]
    return image


def _convert_to_uint8(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Scale values by the bit depth that they use, or stretch their range if they are negative or of low contrast."""
    if values.dtype == np.uint8:
        return values
    is_integer = values.dtype.kind in "iu"
    values = values.astype(np.float32)
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    full = 1 if high <= 1 and not is_integer else 2 ** max(int(high).bit_length(), 8) - 1
    is_stretched = low < high and (low < 0 or high - low < full / 4)
    start, span = (low, high - low) if is_stretched else (0, full)
    return (np.nan_to_num((values - start) / span).clip(0, 1) * 255).round().astype(np.uint8)


def _composite_on_background(image: Image.Image) -> Image.Image:
    """Composite an RGBA image on white, or on black if it is itself nearly white."""
    grey, alpha = np.array(image.convert("LA"), np.float32).reshape(-1, 2).T
    background = Image.new("RGB", image.size, "black" if grey @ alpha > MAX_DARK_MEAN * alpha.sum() else "white")
    background.paste(image, mask=image)
    return background


def read_image_size(path: Path) -> tuple[int, int] | None:
    return header.upright if (header := read_header(path)) else None
