"""Faults of several shapes, written apart from the corrector's own idea of them."""

import numpy as np

from noisy_det.data.records import Array, ImageBoxes

WRONG_CLASS = 0.10
LOOSE = 0.10
MISSING = 0.15
SPURIOUS = 0.05


def inject_faults(images: list[ImageBoxes], seed: int) -> tuple[list[ImageBoxes], int]:
    """Return a faulty copy, in which no object has two faults, and the number of faults."""
    rng = np.random.default_rng(seed)
    boxes = np.concatenate([image.boxes[~image.is_ignored] for image in images])
    labels = np.concatenate([image.labels[~image.is_ignored] for image in images])
    similar, sizes = pair_similar_classes(boxes, labels), np.sort(_compute_sides(boxes).prod(1))
    result = []
    count = 0
    for image in images:
        rows = []
        for box, label, is_ignored in zip(image.boxes, image.labels, image.is_ignored, strict=True):
            if is_ignored:
                rows.append((box, label, True))
                continue
            if rng.random() < SPURIOUS:
                rows.append((clip_box(draw_spurious_box(rng, box, image.size), image.size), label, False))
                count += 1
            draw = rng.random()
            if draw < WRONG_CLASS:
                label = similar[label] if rng.random() < 0.5 else rng.choice([c for c in similar if c != label])
            elif draw < WRONG_CLASS + LOOSE:
                box = clip_box(draw_loose_box(rng, box), image.size)
            elif draw > 1 - MISSING * _compute_omission_weight(box, image, sizes):
                count += 1
                continue
            count += draw < WRONG_CLASS + LOOSE
            rows.append((box, label, False))
        shuffled = [rows[index] for index in rng.permutation(len(rows))]
        result.append(ImageBoxes.from_rows(image.name, image.size, shuffled, file=image.file))
    return result, int(count)


def _compute_sides(boxes: Array) -> Array:
    return boxes[..., 2:] - boxes[..., :2]


def clip_box(box: Array, size: tuple[float, float]) -> Array:
    low = np.minimum(box[:2], box[2:]).clip(0, np.subtract(size, 2))
    return np.hstack([low, np.maximum(box[:2], box[2:]).clip(low + 2, size)])


def pair_similar_classes(boxes: Array, labels: Array) -> dict[int, int]:
    """Pair each class with the one whose boxes are nearest in width and height."""
    classes = np.unique(labels)
    shapes = np.stack([np.log(_compute_sides(boxes[labels == label]).clip(1)).mean(0) for label in classes])
    distances = np.linalg.norm(shapes[:, None] - shapes, axis=-1)
    return dict(zip(classes.tolist(), classes[distances.argsort(1)[:, 1]].tolist(), strict=True))


def _compute_omission_weight(box: Array, image: ImageBoxes, sizes: Array) -> float:
    """Return a factor, near 1 on average, by which small and crowded objects are skipped more often."""
    touching = (np.minimum(box[2:], image.boxes[:, 2:]) > np.maximum(box[:2], image.boxes[:, :2])).all(1).sum() > 1
    return (1.5 - np.searchsorted(sizes, _compute_sides(box).prod()) / len(sizes)) * (1.2 if touching else 0.8)


def draw_loose_box(rng: np.random.Generator, box: Array) -> Array:
    """Move the edges uniformly, by a bell curve, all outwards, or on one side only."""
    outward = np.array([-1, -1, 1, 1])
    shifts = [
        rng.uniform(-0.4, 0.4, 4),
        rng.normal(0, 0.2, 4),
        outward * rng.uniform(0.05, 0.35, 4),
        outward * np.eye(4)[rng.integers(4)] * rng.choice([-0.5, 1.0]) * rng.uniform(0.6, 1),
    ]
    return box + shifts[rng.integers(len(shifts))] * np.tile(_compute_sides(box), 2)


def draw_spurious_box(rng: np.random.Generator, box: Array, size: tuple[float, float]) -> Array:
    """Draw a near-duplicate of the box, a part of it, or a box of its size anywhere."""
    sides, kind = _compute_sides(box), rng.integers(3)
    if kind == 0:
        return box + rng.normal(0, 0.08, 4) * np.tile(sides, 2)
    part = sides * rng.uniform(0.35, 0.7, 2) if kind == 1 else sides
    corner = box[:2] + rng.random(2) * (sides - part) if kind == 1 else rng.random(2) * (size - part)
    return np.hstack([corner, corner + part])
