"""One small random data set, written out as each tool would write it."""

import csv
import json
from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import escape, quoteattr

import numpy as np
from PIL import Image

from noisy_det import check
from noisy_det.data.records import EditedBoxes

WIDTH = 200
HEIGHT = 100
CLASSES = ["a & b", "cat", "größe"]


class Scene(NamedTuple):
    split: str
    name: str
    boxes: list  # x1, y1, x2, y2, label


def write_image(path, size=(WIDTH, HEIGHT), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    colour = tuple(np.random.default_rng(list(str(path).encode())).integers(256, size=3).tolist())
    Image.new("RGB", size, colour).save(path, **options)
    return path


def write_text(path, content, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode(encoding))
    return path


def read_tree(root):
    """Every file's bytes and every directory, by relative path."""
    return {path.relative_to(root).as_posix(): path.is_file() and path.read_bytes() for path in root.rglob("*")}


def make_identity_edits(dataset):
    return [
        EditedBoxes(image.boxes.copy(), image.labels.copy(), np.arange(len(image.labels))) for image in dataset.images
    ]


def append_box(edit, box, label):
    return EditedBoxes(np.vstack([edit.boxes, box]), np.append(edit.labels, label), np.append(edit.source, -1))


def get_defect_locations(path, **options):
    """Return the locations of each kind of defect, one on each line."""
    locations = {}
    for defect in check(path, **options).to_dict()["defects"]:
        locations[defect["kind"]] = locations.get(defect["kind"], "") + defect["where"] + "\n"
    return locations


def replace_in_file(path, old, new):
    content = path.read_bytes()
    assert old.encode() in content
    path.write_bytes(content.replace(old.encode(), new.encode(), 1))


def make_random_box(rng):
    x, y = rng.integers(2, 60, 2).tolist()
    return [x, y, x + int(rng.integers(5, 100)), y + int(rng.integers(5, 35))]


def make_scenes(rng):
    """The splits' images have the same names, and each split has every class."""
    return [
        Scene(split, f"im {index}", [[*make_random_box(rng), (index + row) % 3] for row in range(rng.integers(1, 4))])
        for split, count in (("train", 6), ("val", 3))
        for index in range(count)
    ]


def select_split(all_scenes, split):
    return [scene for scene in all_scenes if scene.split == split]


def make_coco_json(split_scenes, prefix=""):
    rows = [(index, box) for index, scene in enumerate(split_scenes) for box in scene.boxes]
    return dict(
        info=dict(note="é"),
        images=[
            dict(id=index, file_name=f"{prefix}{scene.name}.jpg", width=WIDTH, height=HEIGHT)
            for index, scene in enumerate(split_scenes)
        ],
        categories=[dict(id=index + 5, name=name) for index, name in enumerate(CLASSES)],
        annotations=[
            dict(
                id=n + 1,
                image_id=index,
                category_id=c + 5,
                bbox=[x, y, u - x, v - y],
                area=(u - x) * (v - y),
                iscrowd=0,
            )
            for n, (index, (x, y, u, v, c)) in enumerate(rows)
        ],
    )


def make_voc_xml(scene):
    objects = "".join(
        f"\t<object>\n\t\t<name>{escape(CLASSES[c])}</name><!-- seen -->\n\t\t<pose>Left</pose>\n"
        f"\t\t<truncated>0</truncated>\n\t\t<difficult>0</difficult>\n\t\t"
        f"<bndbox><xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{u + 1}</xmax>"
        f"<ymax>{v + 1}</ymax>"
        "</bndbox>\n\t</object>\n"
        for x, y, u, v, c in scene.boxes
    )
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height><depth>3</depth></size>"
    return f"<annotation>\n\t<filename>{scene.name}.jpg</filename>\n\t{size}\n{objects}</annotation>\n"


def make_yolo_rows(scene):
    return "".join(
        f"{c} {(x + u) / 2 / WIDTH} {(y + v) / 2 / HEIGHT} {(u - x) / WIDTH} {(v - y) / HEIGHT}\n"
        for x, y, u, v, c in scene.boxes
    )


def write_table(path, rows, **style):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, **style).writerows(rows)
    return path


def write_scene_images(root, all_scenes, pattern):
    for scene in all_scenes:
        write_image(root / pattern.format(split=scene.split, name=scene.name))


def coco_directory(root, all_scenes):
    write_scene_images(root, all_scenes, "images/{split}2017/{name}.jpg")
    for split in ("train", "val"):
        write_text(
            root / f"annotations/instances_{split}2017.json",
            json.dumps(make_coco_json(select_split(all_scenes, split))),
        )
    return root


def roboflow_coco(root, all_scenes):
    write_scene_images(root, all_scenes, "{split}/{name}.jpg")
    for split in ("train", "val"):
        content = json.dumps(make_coco_json(select_split(all_scenes, split)), indent=4, ensure_ascii=False)
        write_text(root / split / "_annotations.coco.json", content.replace("\n", "\r\n"))
    return root


def voc(root, all_scenes):
    all_scenes = [scene._replace(name=f"{scene.split}_{scene.name[-1]}") for scene in all_scenes]
    write_scene_images(root, all_scenes, "JPEGImages/{name}.jpg")
    for scene in all_scenes:
        write_text(root / f"Annotations/{scene.name}.xml", make_voc_xml(scene))
    write_text(root / "labelmap.txt", "".join(f"{name}:{index},9,9::\n" for index, name in enumerate(CLASSES)))
    for split in ("train", "val"):
        write_text(
            root / f"ImageSets/Main/{split}.txt",
            "".join(scene.name + "\n" for scene in select_split(all_scenes, split)),
        )
    return root


def roboflow_voc(root, all_scenes):
    write_scene_images(root, all_scenes, "{split}/{name}.jpg")
    for scene in all_scenes:
        content = make_voc_xml(scene).replace("<size>", "<source><database>roboflow.ai</database></source><size>")
        write_text(root / f"{scene.split}/{scene.name}.xml", content.replace("\n", "\r\n"))
    return root


def ultralytics(root, all_scenes):
    write_scene_images(root, all_scenes, "images/{split}/{name}.jpg")
    for scene in all_scenes:
        write_text(root / f"labels/{scene.split}/{scene.name}.txt", make_yolo_rows(scene))
    return write_text(root / "data.yaml", f"# Ours\ntrain: images/train\nval: images/val\nnames: {CLASSES}\n")


def darknet(root, all_scenes):
    write_scene_images(root, all_scenes, "obj_{split}_data/{name}.jpg")
    for scene in all_scenes:
        write_text(root / f"obj_{scene.split}_data/{scene.name}.txt", make_yolo_rows(scene).rstrip())
    for split in ("train", "val"):
        write_text(
            root / f"{split}.txt",
            "".join(f"data/obj_{split}_data/{scene.name}.jpg\n" for scene in select_split(all_scenes, split)),
        )
    write_text(root / "obj.names", "\n".join(CLASSES))
    write_text(root / "obj.data", "classes = 3\ntrain = data/train.txt\nvalid = data/val.txt\nnames = data/obj.names\n")
    return root


def cvat(root, all_scenes):
    write_scene_images(root, all_scenes, "images/{split}/{name}.jpg")
    images = "".join(
        f'  <image id="{index}" name="{scene.name}.jpg" subset="{scene.split}" width="{WIDTH}" height="{HEIGHT}">\n'
        + "".join(
            f'    <box label={quoteattr(CLASSES[c])} xtl="{x}" ytl="{y}" xbr="{u}" ybr="{v}">\n    </box>\n'
            for x, y, u, v, c in scene.boxes
        )
        + "  </image>\n"
        for index, scene in enumerate(all_scenes)
    )
    labels = "".join(f"<label><name>{escape(name)}</name></label>" for name in CLASSES)
    tasks = "".join(f"<task><subset>{split}</subset></task>" for split in ("train", "val"))
    meta = f"<meta><project><tasks>{tasks}</tasks><labels>{labels}</labels></project></meta>"
    head = '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n  <version>1.1</version>\n'
    return write_text(root / "annotations.xml", f"{head}  {meta}\n{images}</annotations>\n")


def label_studio(root, all_scenes):
    def make_result(row, x, y, u, v, c):
        value = dict(x=x / 2, y=y, width=(u - x) / 2, height=v - y, rotation=0, rectanglelabels=[CLASSES[c]])
        kind = dict(type="rectanglelabels", from_name="what", to_name="photo")
        return dict(id=f"r{row}", original_width=WIDTH, original_height=HEIGHT, value=value, **kind)

    write_scene_images(root, all_scenes, "{split}/images/{name}.jpg")
    for split in ("train", "val"):
        tasks = [
            dict(
                annotations=[dict(result=[make_result(row, *box) for row, box in enumerate(scene.boxes)])],
                data=dict(image=f"/data/upload/3/0a1b2c3d-{scene.name.replace(' ', '%20')}.jpg"),
            )
            for scene in select_split(all_scenes, split)
        ]
        write_text(root / split / "export.json", json.dumps(tasks, separators=(",", ":")))
    return root


def labelme(root, all_scenes):
    write_scene_images(root, all_scenes, "{split}/{name}.jpg")
    for scene in all_scenes:
        shapes = [
            dict(label=CLASSES[c], points=[[u, y], [x, v]], shape_type="rectangle") for x, y, u, v, c in scene.boxes
        ]
        document = dict(shapes=shapes, imagePath=f"{scene.name}.jpg", imageHeight=HEIGHT, imageWidth=WIDTH)
        write_text(root / f"{scene.split}/{scene.name}.json", json.dumps(document, indent=2))
    return root


def box_csv(root, all_scenes):
    write_scene_images(root, all_scenes, "{split}/{name}.jpg")
    header = "filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax", "split"
    rows = [
        (f"{scene.split}/{scene.name}.jpg", WIDTH, HEIGHT, CLASSES[box[4]], *box[:4], scene.split)
        for scene in all_scenes
        for box in scene.boxes
    ]
    return write_table(root / "boxes.csv", [header, *rows], delimiter=";", quoting=csv.QUOTE_NONNUMERIC)


def label_csv(root, all_scenes):
    write_scene_images(root, all_scenes, "{split}/{name}.jpg")
    rows = [
        (f"{scene.split}\\{scene.name}.jpg", CLASSES[scene.boxes[0][4]], scene.split, "a,\nb") for scene in all_scenes
    ]
    return write_table(root / "labels.csv", [("Image Path", "Label", "Split", "Note"), *rows])


def folders(root, all_scenes):
    for index, scene in enumerate(all_scenes):
        write_image(root / scene.split / CLASSES[scene.boxes[0][4]] / f"{index // 3}.jpg")
    return root


BOXES = coco_directory, roboflow_coco, voc, roboflow_voc, ultralytics, darknet, cvat, label_studio, labelme, box_csv
LAYOUTS = {layout.__name__: layout for layout in (*BOXES, label_csv, folders)}


def build_layout(name, root: Path, seed=0):
    """Return the path that loads the data set, and its scenes. The directory also has unrelated files."""
    all_scenes = make_scenes(np.random.default_rng(seed))
    entry_path = LAYOUTS[name](root, all_scenes)
    write_text(root / "README.txt", "My data\r\n")
    write_text(root / ".DS_Store", "x")
    write_text(root / "notes/to do.md", "later")
    (root / "nothing/here").mkdir(parents=True)
    return entry_path, all_scenes
