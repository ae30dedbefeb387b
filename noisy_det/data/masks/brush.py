"""Label Studio's brush masks: bit-packed run-length encoding of an image's RGBA bytes."""

import io
from collections.abc import Iterator, Sequence

CHANNEL_COUNT = 4
ALPHA_CHANNEL = 3


def compute_brush_box(rle: Sequence[int], width: int) -> tuple[int, int, int, int] | None:
    """Return x1, y1, x2, y2 of the pixels that are not transparent, or ``None`` if there are none."""
    xs: list[int] = []
    ys: list[int] = []
    for start, stop in _iterate_nonzero_runs(rle):
        first_pixel = start // CHANNEL_COUNT
        last_pixel = (stop - 1 - ALPHA_CHANNEL) // CHANNEL_COUNT
        if first_pixel <= last_pixel:
            first_y, first_x = divmod(first_pixel, width)
            last_y, last_x = divmod(last_pixel, width)
            xs += (first_x, last_x) if first_y == last_y else (0, width - 1)
            ys += (first_y, last_y)
    return (min(xs), min(ys), max(xs) + 1, max(ys) + 1) if xs else None


def _iterate_nonzero_runs(rle: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yield the start and stop index of each run of a nonzero value."""
    bits = io.StringIO("".join(f"{byte:08b}" for byte in rle))

    def read_integer(bit_count: int) -> int:
        if len(digits := bits.read(bit_count)) < bit_count:
            raise ValueError(f"its brush RLE ends early, after {len(rle)} bytes")
        return int(digits, 2)

    value_count = read_integer(32)
    value_bits = read_integer(5) + 1
    length_bits = [read_integer(4) + 1 for _ in range(4)]
    start = 0
    while start < value_count:
        is_repeated = read_integer(1)
        stop = start + 1 + read_integer(length_bits[read_integer(2)])
        if not is_repeated:
            yield from ((index, index + 1) for index in range(start, stop) if read_integer(value_bits))
        elif read_integer(value_bits):
            yield start, stop
        start = stop
