"""Data sets with true masks, as COCO documents, and a noise model that shares no code with the package's."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFilter
from pycocotools import mask as rle

Document = dict[str, Any]

SCENE_SIDE = 256
SCENE_COUNT = 120
MIN_VISIBLE_AREA = 60
COLOURS = {"pebble": (200, 170, 120), "star": (225, 80, 70), "ring": (80, 130, 225), "twins": (90, 190, 110)}
ERROR_KINDS = "smear", "notch", "scale", "shift", "coarse polygon", "merge", "neighbour"


def load_coco(data_root: Path, image_directory: Path) -> Document:
    """Concatenate both splits of ``coco-100``, and link their images into ``image_directory``."""
    splits = [json.loads(path.read_text()) for path in sorted(data_root.glob("coco-100/annotations/instances_*.json"))]
    for path in data_root.glob("coco-100/*2017/*.jpg"):
        if not (image_directory / path.name).exists():
            (image_directory / path.name).symlink_to(path.resolve())
    return splits[0] | {key: [record for split in splits for record in split[key]] for key in ("images", "annotations")}


def generate_scenes(data_root: Path, image_directory: Path) -> Document:
    """Draw textured objects that occlude one another, some with a hole and some in two parts."""
    rng = np.random.default_rng(0)
    images = []
    annotations: list[Document] = []
    for index in range(SCENE_COUNT):
        image, instance_map, labels = _draw_scene(rng)
        image.filter(ImageFilter.GaussianBlur(0.6)).save(image_directory / f"{index}.jpg", quality=90)
        images.append({"id": index, "file_name": f"{index}.jpg", "width": SCENE_SIDE, "height": SCENE_SIDE})
        for instance, label in enumerate(labels):
            if (mask := instance_map == instance).sum() > MIN_VISIBLE_AREA:
                fields = {"id": len(annotations) + 1, "image_id": index, "category_id": label + 1, "iscrowd": 0}
                annotations.append(fields | encode_mask(mask))
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(COLOURS)]
    return {"info": {}, "images": images, "annotations": annotations, "categories": categories}


def _draw_scene(rng: Generator) -> tuple[Image.Image, np.ndarray, list[int]]:
    """Return an image, the index of the instance at each pixel or -1, and the instances' classes."""
    image = _draw_texture(rng, rng.integers(50, 110, 3), 40)
    instance_map = np.full((SCENE_SIDE, SCENE_SIDE), -1)
    labels = []
    for instance in range(rng.integers(3, 7)):
        labels.append(int(rng.integers(len(COLOURS))))
        name = list(COLOURS)[labels[-1]]
        shape = _draw_shape(name, rng)
        image.paste(_draw_texture(rng, COLOURS[name] + rng.integers(-30, 30, 3), 30), mask=shape)
        instance_map[np.asarray(shape) > 0] = instance
    return image, instance_map, labels


def _draw_texture(rng: Generator, colour: np.ndarray, contrast: int) -> Image.Image:
    cells = colour + rng.normal(0, contrast / 2, (14, 14, 1)) + rng.normal(0, contrast / 4, (14, 14, 3))
    return Image.fromarray(cells.clip(0, 255).astype(np.uint8)).resize((SCENE_SIDE, SCENE_SIDE))


def _draw_shape(name: str, rng: Generator) -> Image.Image:
    centre = rng.uniform(20, SCENE_SIDE - 20, 2)
    radii = rng.uniform(14, 36) * rng.uniform(0.8, 1.25, 2)
    phase = 7 * rng.random()
    lobe_count, lobe_depth = (5, 0.3) if name == "star" else (rng.integers(2, 4), 0.12)
    angles = np.linspace(0, 2 * np.pi, 60, endpoint=False)
    distances = 1 + lobe_depth * np.cos(lobe_count * angles + phase)
    contour = np.column_stack([np.cos(angles), np.sin(angles)]) * distances[:, None]
    shape = Image.new("L", (SCENE_SIDE, SCENE_SIDE))
    draw = ImageDraw.Draw(shape)
    parts = [((-0.65, 0), 0.6), ((0.65, 0), 0.6)] if name == "twins" else [((0, 0), 1)]
    for offset, scale in parts:
        draw.polygon((centre + radii * (offset + scale * contour)).ravel().tolist(), 255)
    if name == "ring":
        draw.polygon((centre + 0.45 * radii * contour).ravel().tolist(), 0)
    return shape


def decode_mask(annotation: Document, image: Document) -> np.ndarray:
    code = annotation["segmentation"]
    if isinstance(code, list) or isinstance(code["counts"], list):
        code = rle.frPyObjects(code, image["height"], image["width"])
    return rle.decode(rle.merge(code) if isinstance(code, list) else code) > 0


def encode_mask(mask: np.ndarray) -> Document:
    """Return the fields of a COCO annotation that follow from its mask."""
    code = rle.encode(np.asfortranarray(mask, np.uint8))
    segmentation = {"size": code["size"], "counts": code["counts"].decode()}
    return {"segmentation": segmentation, "bbox": rle.toBbox(code).tolist(), "area": int(mask.sum())}


def add_independent_noise(truth: Document, error_rate: float, missing_rate: float, seed: int) -> Document:
    """Damage masks in each of ``ERROR_KINDS``. The box always follows the mask, so it is no evidence of the error."""
    rng = np.random.default_rng(seed)
    images = {image["id"]: image for image in truth["images"]}
    objects = [annotation for annotation in truth["annotations"] if not annotation["iscrowd"]]
    annotations = [annotation for annotation in truth["annotations"] if annotation["iscrowd"]]
    for annotation, quantile in zip(objects, rng.permutation(len(objects)) / len(objects), strict=True):
        if quantile < error_rate:
            image = images[annotation["image_id"]]
            neighbour = decode_mask(_find_nearest(annotation, objects), image)
            kind = rng.choice(ERROR_KINDS)
            mask = _damage_mask(kind, decode_mask(annotation, image), neighbour, annotation["bbox"], rng)
            annotations.append(annotation | encode_mask(mask) if mask.any() else annotation)
        elif quantile < 1 - missing_rate:
            annotations.append(annotation)
    return truth | {"annotations": annotations}


def _find_nearest(annotation: Document, objects: list[Document]) -> Document:
    others = [other for other in objects if other["image_id"] == annotation["image_id"] and other is not annotation]
    return min(
        others, key=lambda other: np.abs(np.subtract(other["bbox"], annotation["bbox"])).sum(), default=annotation
    )


def _damage_mask(kind: str, mask: np.ndarray, neighbour: np.ndarray, xywh: list[float], rng: Generator) -> np.ndarray:
    sides = np.array(xywh[2:])
    centre = xywh[:2] + sides / 2
    shift = rng.choice([-1, 1], 2) * rng.uniform(0.08, 0.3, 2) * sides
    source = Image.fromarray(mask)
    canvas = Image.new("1", source.size)

    def transform_mask(offset: Any, scale: float = 1) -> np.ndarray:
        x, y = centre - (centre + offset) / scale
        return np.asarray(source.transform(source.size, Image.Transform.AFFINE, (1 / scale, 0, x, 0, 1 / scale, y)))

    if kind == "notch":
        corner = centre + np.sign(shift) * sides / 2
        ImageDraw.Draw(canvas).ellipse([*(corner - 0.7 * sides), *(corner + 0.7 * sides)], 1)
        return mask & ~np.asarray(canvas)
    if kind == "coarse polygon":
        angles = np.arange(5) * 2 * np.pi / 5 + rng.random()
        points = np.argwhere(mask)[:, ::-1]
        extreme_points = points[(points @ np.array([np.cos(angles), np.sin(angles)])).argmax(0)]
        ImageDraw.Draw(canvas).polygon((extreme_points + rng.normal(0, 0.15, (5, 2)) * sides).ravel().tolist(), 1)
        return np.asarray(canvas)
    if kind == "smear":
        return np.any([transform_mask(fraction * shift) for fraction in np.linspace(0, 1.5, 8)], 0)
    if kind == "scale":
        return transform_mask(0, float(rng.choice([0.7, 1.35])))
    return {"shift": transform_mask(shift), "merge": mask | neighbour, "neighbour": neighbour}[kind]
