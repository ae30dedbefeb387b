"""Embeddings of arbitrary boxes, from the feature pyramid that the corrector has cached."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...data.records import ImageBoxes
from ...features.backbone import Backbone
from ...features.maps import RESOLUTIONS
from ...features.pyramid import PCAProjection, Pyramid
from ...features.windows import pool_box_features
from ...utils.devices import fork_seeded_rng
from ...utils.distributed import SINGLE_PROCESS, ProcessGroup
from ...utils.progress import ProgressTracker, hide_progress
from ..box_ops import clip_boxes
from ..structures import HasBoxes, group_rows_by_image


def embed_boxes(
    images: Sequence[ImageBoxes],
    backbone: Backbone,
    boxes: HasBoxes,
    *,
    resolution: int | None = None,
    projection: PCAProjection | None = None,
    small_box_scale: float | None = None,
    seed: int = 0,
    track: ProgressTracker = hide_progress,
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> Tensor:
    """Return :func:`pool_box_features` for N ``boxes`` on ``images``, in float32 on the CPU. No network is trained.

    Without a ``projection`` each call fits a PCA, and only the rows of one call are comparable. ``small_box_scale`` is
    as for :class:`Pyramid`. The other arguments are as for
    :func:`~noisy_det.corrector.boxes.pipeline.fit_box_corrector`, whose cache entries equal values reuse.
    """
    pyramid = Pyramid(images, backbone, resolution or RESOLUTIONS[0], small_box_scale)
    groups = group_rows_by_image(boxes.image.cpu())
    if not groups:
        return torch.zeros(0, 2 * min(pyramid.config.channels, backbone.width))
    with fork_seeded_rng(seed, pyramid.device):
        indices = [index for index, _ in groups]
        pyramid.projection = projection or process_group.run_on_rank_zero(
            lambda: pyramid.fit_projection(indices, track)
        )
    rows_by_image = dict(groups)

    def embed_shard(shard: Sequence[list[int]]) -> Iterator[Tensor]:
        for batch, _ in zip(track(shard, "Embedding boxes"), pyramid.iterate_batches(shard), strict=True):
            rows = torch.cat([rows_by_image[index] for index in batch])
            image = boxes.image[rows].to(pyramid.device)
            clipped = clip_boxes(boxes.boxes[rows].float().to(pyramid.device), pyramid.image_sizes[image])
            yield pool_box_features(pyramid, image, clipped).cpu()
            for index in batch:
                pyramid.evict_image(index)

    embeddings = torch.cat(process_group.map_sharded(embed_shard, pyramid.split_batches(indices)))
    return embeddings[torch.cat([rows for _, rows in groups]).argsort()].float()
