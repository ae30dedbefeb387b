"""Descriptors of whole images: an embedding, a thumbnail, a digest and camera statistics.

Shapes: N images, D channels.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate, normalize, pad

from ..data.records import Array
from ..utils.batching import copy_to_host, prefetch_results
from ..utils.distributed import SINGLE_PROCESS, ProcessGroup
from ..utils.progress import ProgressTracker, hide_progress
from .backbone import Backbone, get_batch_pixels, map_image_batches
from .cache import compute_cache_key
from .resize import enlarge_image

# Backbones are pretrained at this size. Small images are enlarged to it, since accuracy follows the token count.
DEFAULT_SIDE = 224
MAX_TINY_IMAGE_SIDE = 32
SCENE_SIDE = 112  # Enough to find the duplicates of a detection set, with a quarter of the tokens.
THUMBNAIL_SIDE = 32
MIN_BATCH_SIZE = 16
MIN_ANGULAR_WIDTH = 16
MAX_WIDTH = 2048
MIN_CONTRAST = 3.0  # The deviation between the blocks of a 4 x 4 grid, in 8-bit levels.


class ImageDescriptors(NamedTuple):
    """Descriptors of N images, on the CPU.

    Attributes:
        embeddings: ``(N, parts, D)``: a backbone's class token and mean patch token, or the user's one.
        thumbnails: ``(N, 32, 32)`` grey bytes, or empty ones.
        digests: ``(N,)`` equal for equal pixels.
        camera_statistics: ``(N, 6)`` from :func:`compute_camera_statistics`, or ``(N, 0)``.
    """

    embeddings: Tensor
    thumbnails: Tensor
    digests: Tensor
    camera_statistics: Tensor


def extract_image_descriptors(
    read_image: Callable[[int], Array],
    image_count: int,
    backbone: Backbone,
    side: int | None = None,
    track: ProgressTracker = hide_progress,
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> ImageDescriptors:
    """Describe the RGB images that ``read_image`` returns by index, resized to a square of about ``side`` pixels."""
    square_side = choose_image_side(backbone, side)
    batch_size = max(get_batch_pixels(backbone.device) // square_side**2, MIN_BATCH_SIZE)

    def load_image(index: int) -> tuple[str, tuple[Tensor, ...]]:
        pixels = read_image(index)
        square = _resize_to_square(pixels, square_side)
        key = compute_cache_key(square.numpy()[None])  # The extra axis separates it from the keys of feature maps.
        return key, (square, _make_thumbnail(pixels), _compute_digest(pixels), compute_camera_statistics(pixels))

    def describe_batches(starts: Sequence[int]) -> Iterator[ImageDescriptors]:
        indices = (index for start in starts for index in range(image_count)[start : start + batch_size])
        loaded = prefetch_results(load_image, indices, lookahead=batch_size)
        for _ in track(starts, "Embedding the images"):
            keys, rows = zip(*islice(loaded, batch_size), strict=True)
            squares, *columns = zip(*rows, strict=True)
            yield ImageDescriptors(_embed_squares(keys, squares, backbone), *map(torch.stack, columns))

    batches = process_group.map_sharded(describe_batches, range(0, image_count, batch_size))
    return ImageDescriptors(*map(torch.cat, zip(*batches, strict=True)))


def choose_image_side(backbone: Backbone, requested_side: int | None) -> int:
    return max(round((requested_side or DEFAULT_SIDE) / backbone.stride), 1) * backbone.stride


def wrap_embeddings(embeddings: Array) -> ImageDescriptors:
    """Return descriptors for precomputed ``(N, D)`` embeddings, whose images are never read."""
    digests = torch.stack([_compute_digest(row) for row in embeddings])
    empty = torch.empty(len(digests), 0)
    return ImageDescriptors(torch.as_tensor(embeddings).float()[:, None], empty[..., None], digests, empty)


def compute_camera_statistics(pixels: Array) -> Tensor:
    """Return what a camera imposes on an RGB image: its median colour, log pixel noise, log height and log width.

    A uniform image gets zeros. Its colour is its whole content, so the colour cannot be a nuisance that hides it.
    """
    height, width, _ = pixels.shape
    if np.asarray(Image.fromarray(pixels).resize((4, 4), Image.Resampling.BOX)).std((0, 1)).max() < MIN_CONTRAST:
        return torch.zeros(6)
    sampled_rows = pixels[:: max(height // THUMBNAIL_SIDE, 1)].astype(np.float32)
    noise = np.median(np.abs(np.diff(sampled_rows, axis=1, prepend=sampled_rows[:, :1])))
    return torch.tensor([*np.median(sampled_rows, (0, 1)), *np.log1p([noise, height, width])], dtype=torch.float)


def _make_thumbnail(pixels: Array) -> Tensor:
    small = Image.fromarray(pixels).convert("L").resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(small))


def _compute_digest(values: Array) -> Tensor:
    hashed = hashlib.sha256(str(values.shape).encode() + values.tobytes()).digest()
    return torch.tensor(int.from_bytes(hashed[:8], "little", signed=True))


def normalize_embeddings(embeddings: Tensor, population: Tensor | None = None) -> Tensor:
    """Concatenate ``(N, parts, D)`` embeddings into unit rows. The class token, which is first, has double weight.

    They are centred on the ``population``, by default themselves.
    """
    population = embeddings if population is None else population
    mean = population.mean(0)
    centred = embeddings - mean
    width = embeddings.shape[2]
    if width < MIN_ANGULAR_WIDTH:  # In few dimensions the norm matters. A constant coordinate turns it into an angle.
        centred = pad(centred, (0, 1), value=float((population - mean).norm(dim=-1).mean()))
    elif width > MAX_WIDTH:  # Regression is cubic in the width, and a random projection keeps the distances.
        centred = centred @ torch.randn(width, MAX_WIDTH, generator=torch.Generator().manual_seed(0))
    parts = normalize(centred, dim=-1)
    parts[:, 0] *= 2
    return normalize(parts.flatten(1))


def _resize_to_square(pixels: Array, side: int) -> Tensor:
    if max(pixels.shape[:2]) <= MAX_TINY_IMAGE_SIDE < side < DEFAULT_SIDE:  # With fewer tokens, blur costs more.
        return torch.from_numpy(enlarge_image(pixels, side))
    image = torch.from_numpy(pixels.copy()).permute(2, 0, 1)[None]
    return interpolate(image, (side, side), mode="bicubic", antialias=max(pixels.shape[:2]) > side)[0]


def _embed_squares(keys: Sequence[str], squares: Sequence[Tensor], backbone: Backbone) -> Tensor:
    """Each image has its cache entry, so that adding or removing one does not affect the others."""

    def run_backbone(indices: Sequence[int]) -> list[Tensor]:
        return copy_to_host(map_image_batches(backbone.embed, [squares[index] for index in indices], backbone.device))

    cache = backbone.cache
    return torch.stack(cache.load_or_compute(keys, run_backbone) if cache else run_backbone(range(len(squares))))
