"""An image whose file content is in a buffer, such as a memory-mapped Arrow table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .images import decode_image


class EncodedImage:
    """Stands in for the array in ``ImageBoxes.pixels``, and is decoded each time that NumPy converts it.

    ``tobytes`` and ``nbytes`` refer to the encoded content, so a digest needs no decoding.

    Attributes:
        size: The annotated width and height, which select the orientation. See :func:`decode_image`.
    """

    __slots__ = ("_buffer", "size")

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer
        self.size: Sequence[float] = ()

    @property
    def nbytes(self) -> int:
        return len(self._buffer)

    def tobytes(self) -> bytes:
        return bytes(memoryview(self._buffer))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(decode_image(self.tobytes(), self.size), dtype)
