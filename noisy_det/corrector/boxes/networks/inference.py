"""Train the networks on a bounded subset, then extract the features of every image in one pass.

The networks and each image's features are stored in the backbone's cache. An interrupted pass therefore resumes, and
after a small change to a data set only the changed images are processed.
"""

import hashlib
import io
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ....data.records import Array, ImageBoxes
from ....features.cache import FeatureCache
from ....utils.batching import map_threaded
from ....utils.devices import fork_seeded_rng
from ....utils.messages import logger
from ... import NETWORK_VERSION
from ...config import compute_digest
from ...serialization import Model, deserialize, serialize
from ...structures import select_rows
from .feature_records import assemble_dataset_features, split_into_records
from .features import DatasetFeatures, ImageBatch, extract_batch_features
from .subsets import ImageRecord, list_annotation_rows, select_training_images
from .training import CorrectionContext, FoldModels, FoldState, train_fold_models

CACHE_POINTER_COUNT = 4


class TrainedNetworks(NamedTuple):
    """A :class:`FoldState`, its cache key, and the keys and content keys of its training images."""

    state: FoldState
    key: str
    image_keys: list[str]
    content_keys: list[str]


def build_image_records(context: CorrectionContext) -> list[ImageRecord]:
    pyramid = context.pyramid
    image, boxes, labels = (column.cpu().numpy() for column in context.annotations)
    bounds = np.searchsorted(image, np.arange(len(pyramid.images) + 1)).tolist()
    records = []
    for index, content_key in enumerate(map_threaded(_compute_content_key, pyramid.images)):
        start, stop = bounds[index : index + 2]
        annotations = boxes[start:stop].tolist(), labels[start:stop].tolist()
        key = compute_digest(content_key, pyramid.base_levels[index], pyramid.finest_levels[index], annotations)
        records.append(ImageRecord(range(start, stop), content_key, key))
    return records


def load_or_train_networks(context: CorrectionContext, records: Sequence[ImageRecord]) -> TrainedNetworks | None:
    """Train on a subset, unless the cache has networks for nearly the same one. ``None`` if no box fits a tile."""
    pyramid, annotations, config, steps, seed, _, process_group = context
    cache = pyramid.backbone.cache
    indices = select_training_images(records, pyramid.cell_counts, config)
    image_keys = [records[index].key for index in indices]
    settings = config, pyramid.config, pyramid.resolution, pyramid.dtype, steps, seed, int(annotations.labels.max())
    key = compute_digest(NETWORK_VERSION, settings, image_keys)
    # A few of the images point to the networks, so that a slightly changed data set still finds them.
    pointers = [compute_digest(NETWORK_VERSION, settings, name) for name in sorted(image_keys)[:CACHE_POINTER_COUNT]]

    def load_networks() -> TrainedNetworks | None:
        for stored_key in dict.fromkeys([key, *filter(None, (_load(cache, pointer, str) for pointer in pointers))]):
            stored = _load(cache, stored_key, TrainedNetworks)
            if stored and _compute_overlap(set(image_keys), set(stored.image_keys)) >= config.min_cache_overlap:
                return stored
        return None

    if networks := process_group.run_on_rank_zero(load_networks):
        if networks.key != key:
            logger.info("Using the cached networks of an earlier, nearly identical version of this data set.")
    elif state := train_fold_models(context, indices):
        networks = TrainedNetworks(state, key, image_keys, [records[index].content_key for index in indices])
        _store(cache, key, networks)
        for pointer in pointers:
            _store(cache, pointer, key)
    return networks


def extract_dataset_features(
    context: CorrectionContext,
    records: Sequence[ImageRecord],
    networks: TrainedNetworks,
    indices: Sequence[int] | None = None,
) -> tuple[DatasetFeatures, Tensor] | None:
    """Return the features of the images at the ascending ``indices``, by default all, and every image's fold.

    The result is ``None`` if there is no box and no candidate. An image without either is in fold 0.
    """
    pyramid = context.pyramid
    pyramid.projection = networks.state.projection
    cache = pyramid.backbone.cache
    indices = range(len(records)) if indices is None else indices
    keys = {index: compute_digest(NETWORK_VERSION, networks.key, records[index].key) for index in indices}
    with fork_seeded_rng(context.seed, pyramid.device):  # Building a network draws its initial weights.
        models = FoldModels(networks.state, context.config, pyramid.device)
    training_folds = dict(zip(networks.content_keys, networks.state.folds, strict=True))

    def extract_batch(batch: list[int]) -> list[Array]:
        known_folds = torch.tensor([training_folds.get(records[index].content_key, -1) for index in batch])
        known_folds = known_folds.to(pyramid.device)
        is_training_image = known_folds >= 0
        folds = torch.where(is_training_image, known_folds, models.choose_folds(pyramid, batch))
        rows = list_annotation_rows(records, batch)
        rates = is_training_image * networks.state.synthesis_rate
        with fork_seeded_rng(context.seed + int(records[batch[0]].key[:12], 16), pyramid.device):
            inputs = ImageBatch(batch, folds, rates, select_rows(context.annotations, rows))
            return split_into_records(extract_batch_features(models, pyramid, inputs), batch, folds)

    def extract_shard(shard: Sequence[list[int]]) -> Iterator[list[Array]]:
        stored = {index: _load_array(cache, keys[index]) for batch in shard for index in batch}
        missing = [[index for index in batch if stored[index] is None] for batch in shard]
        loaded = pyramid.iterate_batches([batch for batch in missing if batch])
        for batch, missing_indices in zip(context.track(shard, "Extracting box features"), missing, strict=True):
            if missing_indices:
                for index, array in zip(missing_indices, extract_batch(next(loaded)), strict=True):
                    stored[index] = array
                    _store_array(cache, keys[index], array)
            for index in batch:
                pyramid.evict_image(index)
            yield [cast(Array, stored.pop(index)) for index in batch]

    # The batches depend on neither the cache nor the number of processes, so the synthetic errors do not either.
    results = context.process_group.map_sharded(extract_shard, pyramid.split_batches(indices))
    arrays = dict(zip(indices, chain.from_iterable(results), strict=True))
    return assemble_dataset_features(arrays, len(records), pyramid.device)


def _compute_overlap(first: set[str], second: set[str]) -> float:
    return len(first & second) / max(len(first), len(second))


def _compute_content_key(image: ImageBoxes) -> str:
    content = image.file.read_bytes() if image.pixels is None else image.pixels.tobytes()
    return compute_digest(hashlib.sha256(content).hexdigest(), *map(float, image.size))


def _load(cache: FeatureCache | None, key: str, model_type: type[Model]) -> Model | None:
    content = cache.load(key) if cache else None
    return None if content is None else deserialize(content.numpy().tobytes(), model_type)


def _store(cache: FeatureCache | None, key: str, model: object) -> None:
    if cache:
        cache.store(key, torch.frombuffer(bytearray(serialize(model)), dtype=torch.uint8))


def _load_array(cache: FeatureCache | None, key: str) -> Array | None:
    content = cache.load(key) if cache else None
    return None if content is None else np.load(io.BytesIO(content.numpy().data))


def _store_array(cache: FeatureCache | None, key: str, array: Array) -> None:
    if cache:
        np.save(content := io.BytesIO(), array)
        cache.store(key, torch.frombuffer(bytearray(content.getbuffer()), dtype=torch.uint8))
