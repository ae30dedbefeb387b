import json

import pytest
from layouts import build_layout, write_image, write_text

from noisy_det import load
from noisy_det.utils.errors import UsageError

FORMAT_WORDS = ["caption", "shapes", "segments_info", "imagePath", "file_name", "result", "classTitle", "coordinates"]


@pytest.mark.parametrize("word", FORMAT_WORDS)
@pytest.mark.parametrize(
    ("layout", "expected"), [("roboflow_coco", "coco"), ("label_studio", "label-studio"), ("labelme", "labelme")]
)
def test_class_and_field_names_do_not_affect_detection(layout, expected, word, tmp_path):
    build_layout(layout, tmp_path)
    for path in tmp_path.rglob("*.json"):
        content = path.read_text("utf-8").replace('"cat"', f'"{word}"')
        write_text(path, content.replace("{", f'{{"meta": {{"{word}": [1]}},', 1))
    dataset = load(tmp_path)
    assert (dataset.reader.name, len(dataset)) == (expected, 6)
    assert word in dataset.classes
    assert dataset.reader.notes == []


def test_signature_is_found_after_long_metadata(tmp_path):
    write_image(tmp_path / "a.jpg")
    content = dict(
        info=dict(description='"shapes": [' * 20_000),
        categories=[dict(id=1, name="cat")],
        images=[dict(id=1, file_name="a.jpg")],
        annotations=[dict(id=1, image_id=1, category_id=1, bbox=[1, 1, 9, 9])],
    )
    write_text(tmp_path / "a.json", json.dumps(content))
    assert load(tmp_path).reader.name == "coco"


def test_audit_directory_points_to_its_dataset(tmp_path):
    build_layout("voc", tmp_path / "dataset")
    write_text(tmp_path / "state/audit.json", "{}")
    with pytest.raises(UsageError, match=r"audit directory.*dataset\.$"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[{"image": "a.jpg", "annotations": [{"coordinates": {}}]}]', "Create ML"),
        ("a.json", '{"a.jpg1": {"regions": [{"shape_attributes": {}}]}}', "VGG Image Annotator"),
        ("a.json", '[{"image_id": 1, "bbox": [], "score": 1}]', "COCO results"),
        ("a.json", '{"images": [], "annotations": []}', "the field 'categories' is missing"),
        ("a.json", "[" * 200_000, "nested too deeply"),
        ("a.xml", '<annotations><track id="0"/></annotations>', "CVAT for video"),
        ("a.zip", "PK", "Unpack it first"),
        ("a.xlsx", "PK", "Save it as CSV"),
        ("label_2/1.txt", "Car" + " 0.5" * 14, "KITTI"),
    ],
    ids=lambda value: value[:20],
)
def test_unsupported_format_is_named(name, content, message, tmp_path):
    path = write_text(tmp_path / name, content)
    with pytest.raises(UsageError, match=message):
        load(tmp_path if "/" in name else path)


@pytest.mark.parametrize(("last_flag", "expected"), [("True", ("label-csv", 2)), ("False", ("folders", 3))])
def test_table_with_held_out_split_outranks_class_directories(last_flag, expected, tmp_path):
    for name in ("cat/a.png", "dog/b.png", "dog/c.png"):
        write_image(tmp_path / name)
    rows = ["path,label,is_valid", "cat/a.png,cat,False", "dog/b.png,dog,False", f"dog/c.png,dog,{last_flag}"]
    write_text(tmp_path / "labels.csv", "\n".join(rows))
    dataset = load(tmp_path)
    assert (dataset.reader.name, len(dataset)) == expected
