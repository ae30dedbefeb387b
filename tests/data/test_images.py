import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from noisy_det.data.io.images import convert_to_rgb, decode_image, encode_plain_jpeg, is_image, read_header
from noisy_det.utils.errors import UsageError

GREY = np.linspace(0, 255, 24 * 32).round().astype(np.uint8).reshape(24, 32)


def write_16_bit_png(path, values):
    """Pillow cannot write 16-bit colour."""

    def encode_chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + encode_chunk(b"IHDR", header) + encode_chunk(b"IDAT", rows) + encode_chunk(b"IEND", b"")
    )


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("16.png", GREY.astype(np.uint16) * 257),
        ("10.png", GREY.astype(np.uint16) * 4),
        ("thermal.tif", GREY.astype(np.uint16) + 30_000),
        ("signed.tif", GREY.astype(np.int32) * 8 - 1000),
        ("unit.tif", GREY.astype(np.float32) / 255),
        ("bytes.tif", GREY.astype(np.float32)),
        ("colour.png", np.dstack([GREY.astype(np.uint16) * 4] * 3)),
        ("plain.pgm", GREY),
        ("plain.tga", GREY),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bit_depths_decode_to_same_pixels(name, values, tmp_path):
    write_16_bit_png(tmp_path / name, values) if values.ndim == 3 else Image.fromarray(values).save(tmp_path / name)
    shown = Image.open(io.BytesIO(encode_plain_jpeg(tmp_path / name, None, 100)))
    for pixels in (decode_image(tmp_path / name), convert_to_rgb(values), np.array(shown)):
        assert pixels.shape == (24, 32, 3) and np.abs(pixels.astype(int) - GREY[..., None]).max() <= 4
    assert is_image(name)


@pytest.mark.parametrize("ink", [0, 255])
@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_alpha_only_shape_is_visible(ink, mode, tmp_path):
    alpha = np.uint8(GREY > 127) * 255
    Image.fromarray(np.dstack([np.full_like(GREY, ink)] * 3 + [alpha])).convert(mode).save(tmp_path / "a.png")
    assert (decode_image(tmp_path / "a.png")[..., 0] == np.where(alpha, ink, 255 - ink)).all()


@pytest.mark.parametrize("suffix", ["png", "webp", "tif"])
@pytest.mark.parametrize("orientation", [2, 3, 6, 7])
def test_exif_orientation_is_applied(suffix, orientation, tmp_path):
    image = Image.fromarray(GREY)
    image.getexif()[0x0112] = orientation
    image.save(path := tmp_path / f"a.{suffix}", exif=image.getexif(), lossless=True)
    upright = np.array(ImageOps.exif_transpose(image))
    assert (decode_image(path)[..., 0] == upright).all() and read_header(path).upright == upright.shape[::-1]


def test_stored_size_selects_stored_orientation(tmp_path):
    (tags := Image.Exif())[0x0112] = 6
    Image.fromarray(GREY).save(tmp_path / "a.png", exif=tags)
    assert (decode_image(tmp_path / "a.png", (32, 24))[..., 0] == GREY).all()


@pytest.mark.parametrize(("suffix", "decode_all"), [("jpg", False), ("png", False), ("bmp", True)])
def test_truncated_file_is_unreadable_and_padded_file_is_readable(suffix, decode_all, tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64), dtype=np.uint8)).save(
        tmp_path / f"a.{suffix}"
    )
    content = (path := tmp_path / f"a.{suffix}").read_bytes()
    path.write_bytes(content + bytes(100))
    assert read_header(path, decode_all).stored == (64, 64)
    path.write_bytes(content[: len(content) // 2])
    assert read_header(path, decode_all) is None
    with pytest.raises(UsageError, match="Cannot read"):
        decode_image(path)


def test_huge_image_is_rejected_without_decoding(tmp_path):
    (tmp_path / "huge.ppm").write_bytes(b"P6 20000 20000 255 ")
    assert read_header(tmp_path / "huge.ppm") is None
