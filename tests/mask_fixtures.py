"""Flat scenes with masks, a segmenter that segments by colour, and small sets in each format that has masks."""

import json

import numpy as np
import torch
from layouts import write_image, write_text
from PIL import Image

from noisy_det.audit.audit import Audit
from noisy_det.audit.findings import Finding
from noisy_det.data import load
from noisy_det.data.masks.encoding import Polygons, Region
from noisy_det.data.records import EditedBoxes
from noisy_det.data.results.estimates import Estimates
from noisy_det.demo.scenes import write_scenes
from noisy_det.features.segmenter import MaskPredictions, Segmenter
from noisy_det.noise import BoxNoise

WIDTH = 200
HEIGHT = 100
FIRST = [10, 10, 50, 10, 50, 40, 10, 40]
SECOND = [100, 20, 160, 20, 130, 80]


class ColourSegmenter(Segmenter):
    """Predicts the pixels in and near the prompt that have the colour of its centre."""

    identity = "by colour"

    def encode_image(self, pixels, size):
        def predict_masks(boxes, window):
            x1, y1, x2, y2 = window
            y, x = np.mgrid[y1:y2, x1:x2] + 0.5
            logits = []
            for left, top, right, bottom in boxes:
                colour = pixels[min(int((top + bottom) / 2), y2 - 1), min(int((left + right) / 2), x2 - 1)]
                distance = np.max([left - x, x - right, top - y, y - bottom], 0)
                max_distance = 20 if left == right else 8
                logits.append(np.where((pixels[y1:y2, x1:x2] == colour).all(2) & (distance < max_distance), 6, -6))
            logits = torch.tensor(np.array(logits), dtype=torch.float32)[:, None].expand(-1, 4, -1, -1)
            return MaskPredictions(logits, torch.full((len(boxes), 4), 0.9), window)

        return predict_masks


def write_masked_scenes(root, count, seed=0):
    """Write the demo's scenes with their objects' run-length encoded masks, and return the data set."""
    write_scenes(root, "true", count, seed)
    document = json.loads((root / "true.json").read_text())
    for annotation in document["annotations"]:
        pixels = np.asarray(Image.open(root / "images" / document["images"][annotation["image_id"] - 1]["file_name"]))
        x, y, width, height = map(int, annotation["bbox"])
        inside = (pixels[y : y + height, x : x + width] == pixels[y + height // 2, x + width // 2]).all(2)
        annotation["segmentation"] = Region.from_pixels(inside, x, y).encode_rle((96, 96)).to_coco()
    (root / "true.json").write_text(json.dumps(document))
    return load(root / "true.json")


def write_noisy_copy(dataset, **rates):
    """Return a noisy copy beside it, and the edits that made it."""
    edits = BoxNoise(**rates).apply(dataset.images, len(dataset.classes))
    noisy = dataset.reader.location.path.with_name("noisy.json")
    noisy.write_bytes(next(iter(dataset.get_patched_files(edits).values())))
    return load(noisy), edits


def create_ring_region(left=60, top=0):
    """A ring that touches the image's top, and a second part."""
    y, x = np.mgrid[:60, :90]
    radius = np.hypot(y - 29.5, x - 29.5)
    return Region.from_pixels((radius < 30) & (radius > 14) | (x > 70) & (y > 40), left, top)


def _compute_box(points):
    return min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])


def _rasterize_polygon(points):
    return Polygons([points]).decode_region((WIDTH, HEIGHT))


def _create_coco_writer(form):
    def write(root):
        def build_record(index, points):
            region = _rasterize_polygon(points)
            x1, y1, x2, y2 = _compute_box(points)
            runs = {"size": [HEIGHT, WIDTH], "counts": region.compute_run_lengths((WIDTH, HEIGHT))}
            forms = dict(polygons=[points], lengths=runs, text=region.encode_rle((WIDTH, HEIGHT)).to_coco())
            fields = dict(id=index + 1, image_id=1, category_id=1, iscrowd=0, area=region.area)
            return fields | dict(bbox=[x1, y1, x2 - x1, y2 - y1], segmentation=forms[form])

        images = [dict(id=1, file_name="a.png", width=WIDTH, height=HEIGHT)]
        parts = dict(info={}, images=images, categories=[dict(id=1, name="cat")])
        return write_text(
            root / "set.json", json.dumps(parts | dict(annotations=[build_record(0, FIRST), build_record(1, SECOND)]))
        )

    return write


def _write_yolo(root):
    write_image(root / "images/a.png")
    rows = [" ".join(map(str, (np.reshape(points, (-1, 2)) / (WIDTH, HEIGHT)).ravel())) for points in (FIRST, SECOND)]
    write_text(root / "labels/a.txt", f"0 {rows[0]}\r\n0 {rows[1]}")
    return write_text(root / "data.yaml", "train: images\nnames: [cat]\n")


def _create_cvat_writer(*shapes):
    image = f'<image id="0" name="a.png" width="{WIDTH}" height="{HEIGHT}">{"".join(shapes)}</image>'
    return lambda root: write_text(root / "annotations.xml", f"<annotations>{image}</annotations>")


def _format_cvat_polygon(points):
    return f'<polygon label="cat" points="{";".join(f"{x},{y}" for x, y in np.reshape(points, (-1, 2)))}"/>'


def _write_labelme(root):
    shapes = [dict(label="cat", points=np.reshape(points, (-1, 2)).tolist()) for points in (FIRST, SECOND)]
    write_text(
        root / "a.json", json.dumps(dict(shapes=shapes, imagePath="a.png", imageWidth=WIDTH, imageHeight=HEIGHT))
    )
    return root


def _write_label_studio(root):
    def build_result(index, points):
        value = dict(points=(np.reshape(points, (-1, 2)) * (0.5, 1)).tolist(), polygonlabels=["cat"])
        names = dict(type="polygonlabels", from_name="shape", to_name="photo")
        return dict(id=str(index), original_width=WIDTH, original_height=HEIGHT, value=value) | names

    task = dict(
        id=1, annotations=[dict(result=[build_result(0, FIRST), build_result(1, SECOND)])], data=dict(image="a.png")
    )
    return write_text(root / "tasks.json", json.dumps([task]))


def _write_voc(root):
    def format_object(points):
        box = "".join(
            f"<{tag}>{value + 1}</{tag}>"
            for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), _compute_box(points), strict=True)
        )
        tags = [f"{'xy'[index % 2]}{index // 2 + 1}" for index in range(len(points))]
        polygon = "".join(f"<{tag}>{value + 1}</{tag}>" for tag, value in zip(tags, points, strict=True))
        return f"\n <object>\n  <name>cat</name>\n  <bndbox>{box}</bndbox>\n  <polygon>{polygon}</polygon>\n </object>"

    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    write_text(
        root / "a.xml",
        f"<annotation><filename>a.png</filename>{size}{format_object(FIRST)}{format_object(SECOND)}\n</annotation>",
    )
    return root


_BRUSH = '<mask label="cat" rle="0, 1200" left="10" top="10" width="40" height="30"/>'
LAYOUTS = {f"coco {form}": _create_coco_writer(form) for form in ("polygons", "lengths", "text")} | {
    "yolo": _write_yolo,
    "cvat polygons": _create_cvat_writer(_format_cvat_polygon(FIRST), _format_cvat_polygon(SECOND)),
    "cvat masks": _create_cvat_writer(_BRUSH, _BRUSH.replace('left="10"', 'left="100"')),
    "labelme": _write_labelme,
    "label studio": _write_label_studio,
    "voc": _write_voc,
}


def write_layout(layout, root):
    """Write one image with two cats, the first a rectangle, and return the path to load."""
    if layout != "yolo":
        write_image(root / "a.png")
    return LAYOUTS[layout](root)


def write_mask_audit(data, out, new=None):
    """Audit one of these sets: the first mask has a finding, and an object seems to be missing."""
    dataset = load(data)
    size = WIDTH, HEIGHT
    new = new or create_ring_region(5, 5)
    found = create_ring_region(108, 38)
    estimates = Estimates.unjudged(dataset.images)
    estimates.loose_mask[0] = 0.8
    estimates.masks[0] = new.encode_rle(size)
    findings = [
        Finding("loose mask", 0, 0, 0.7, new.box, 0, False, new.encode_rle(size)),
        Finding("missing", 0, -1, 0.6, found.box, 0, False, found.encode_rle(size)),
    ]
    (audit := Audit(dataset, estimates, findings)).write(out)
    return audit


def write_redrawn_copy(dataset, out):
    """Redraw the first object, keep the second and add a third."""
    new = [create_ring_region(), create_ring_region(105, 35)]
    image = dataset.images[0]
    size = WIDTH, HEIGHT
    boxes = np.array([new[0].box, image.boxes[1], new[1].box], float)
    edit = EditedBoxes(
        boxes, np.zeros(3, int), np.array([0, 1, -1]), {0: new[0].encode_rle(size), 2: new[1].encode_rle(size)}
    )
    return dataset.write(out, [edit]).path, new
