from xml.etree import ElementTree

import pytest
from format_edits import list_allowed_edits
from layouts import (
    Scene,
    append_box,
    build_layout,
    get_defect_locations,
    make_identity_edits,
    make_voc_xml,
    read_tree,
    replace_in_file,
    write_image,
    write_text,
)

from noisy_det import load

XML = make_voc_xml(Scene("", "a", [[10, 10, 50, 50, 1], [60, 10, 90, 50, 2]]))


def write_single_image(root, content=XML, encoding="utf-8"):
    write_image(root / "JPEGImages/a.jpg")
    return write_text(root / "Annotations/a.xml", content, encoding).parents[1]


def get_patched_files(dataset, edits):
    return {path.as_posix(): content for path, content in dataset.get_patched_files(edits).items()}


@pytest.mark.parametrize(
    ("images", "annotations"),
    [("IMAGES", "ANNOTATIONS"), ("JPEGImages/yard", "Annotations/yard"), ("pics", "xml"), (".", "."), ("img", ".")],
)
def test_images_are_found_in_conventional_directories(images, annotations, tmp_path):
    write_image(tmp_path / images / "A.PNG")
    write_text(tmp_path / annotations / "a.XML", XML)
    assert load(tmp_path).images[0].file.name == "A.PNG" and not get_defect_locations(tmp_path)


@pytest.mark.parametrize(
    ("head", "encoding"),
    [
        ('<?xml version="1.0" encoding="GB2312"?>\n', "gbk"),
        ("<?xml version='1.0' encoding='Shift_JIS'?><!-- by us -->", "shift_jis"),
        ("", "utf-8-sig"),
        ('<?xml version="1.0" encoding="UTF-16"?>', "utf-16"),
    ],
)
def test_edit_changes_only_edited_text(head, encoding, tmp_path):
    content = head + XML.replace("größe", "猫").replace("<pose>Left</pose>", "<pose/><![CDATA[<x>]]>").replace(
        "\n", "\r\n"
    )
    dataset = load(write_single_image(tmp_path, content, encoding))
    edits = make_identity_edits(dataset)
    edits[0].labels[0] = 1
    edits[0].boxes[1, 2] = 80
    expected = content.replace("cat<", "猫<").replace("<xmax>91", "<xmax>81")
    assert get_patched_files(dataset, edits) == {"Annotations/a.xml": expected.encode(encoding)}


def test_pose_and_truncated_follow_edit(tmp_path):
    dataset = load(write_single_image(tmp_path))
    edits = [append_box(make_identity_edits(dataset)[0], [150, 60, 199, 80], 0)]
    edits[0].boxes[0, 0] = 0
    objects = ElementTree.fromstring(get_patched_files(dataset, edits)["Annotations/a.xml"]).findall("object")
    actual = [(record.findtext("pose"), record.findtext("truncated")) for record in objects]
    assert actual == [("Left", "1"), ("Left", "0"), ("Unspecified", "1")]


def test_listed_image_without_xml_is_background(tmp_path):
    root = write_single_image(tmp_path / "in")
    write_image(root / "JPEGImages/empty.png")
    write_text(root / "ImageSets/Main/train.txt", "a\nempty\nlost\n../../evil\n")
    write_text(root / "ImageSets/Main/cat_train.txt", "a  1\nempty -1\n")
    dataset = load(root)
    assert [len(image.labels) for image in dataset.images] == [2, 0] and list(dataset.reader.splits) == ["train"]
    assert (
        get_defect_locations(root).keys() == {"missing image"}
        and "'lost'" in get_defect_locations(root)["missing image"]
    )
    edits = make_identity_edits(dataset)
    edits[0].labels[0] = 1
    edits[1] = append_box(edits[1], [5, 5, 20, 20], 0)
    dataset.write(tmp_path / "out", edits)
    assert load(tmp_path / "out").images[1].boxes.tolist() == [[5, 5, 20, 20]]
    assert (tmp_path / "out/ImageSets/Main/cat_train.txt").read_text() == "a -1\nempty  1\n"


def test_trainval_is_selected_without_train(tmp_path):
    build_layout("voc", tmp_path)
    lists = tmp_path / "ImageSets/Main"
    write_text(lists / "trainval.txt", (lists / "val.txt").read_text() + (lists / "train.txt").read_text())
    assert len(load(tmp_path)) == 6
    (lists / "train.txt").unlink()
    assert [image.split for image in load(tmp_path).images] == ["val"] * 3 + ["trainval"] * 6


def test_polygon_and_mask_file_restrict_edits(tmp_path):
    root = write_single_image(tmp_path, XML.replace("</object>", "<polygon><x1>3</x1></polygon></object>", 1))
    assert load(root).images[0].masked == [0] and not load(root).images[0].locked
    write_image(root / "SegmentationObject/a.png")
    assert load(root).images[0].locked and not get_defect_locations(root)


@pytest.mark.parametrize(
    ("old", "new", "kind", "location"),
    [
        ("</annotation>", "", "unreadable annotation file", "no element found"),
        ("<xmin>", "<xmin>x", "unreadable annotation", "train_1.xml, object 1"),
        ("<name>", "<name> </name><name>", "unreadable annotation", "it has no class"),
    ],
)
def test_malformed_file_is_listed_and_copied(old, new, kind, location, tmp_path):
    root = build_layout("voc", tmp_path / "in")[0]
    replace_in_file(root / "Annotations/train_1.xml", old, new)
    assert location in get_defect_locations(root)[kind]
    dataset = load(root)
    dataset.write(tmp_path / "out", make_identity_edits(dataset))
    assert read_tree(tmp_path / "out") == read_tree(root)


def test_empty_file_is_listed(tmp_path):
    write_text(build_layout("voc", tmp_path)[0] / "Annotations/train_1.xml", "")
    assert "train_1.xml" in get_defect_locations(tmp_path)["unreadable annotation file"]


def test_annotation_directory_includes_sibling_images(tmp_path):
    dataset = load(write_single_image(tmp_path / "in") / "Annotations")
    dataset.write(tmp_path / "out", make_identity_edits(dataset))
    assert read_tree(tmp_path / "out") == read_tree(tmp_path / "in")


ROTATED_BOX = "<robndbox><cx>31</cx><cy>51</cy><w>40</w><h>10</h><angle>1.5707963268</angle></robndbox>"
BNDBOX = "<bndbox><xmin>11</xmin><ymin>46</ymin><xmax>51</xmax><ymax>56</ymax></bndbox>"
CVAT_ROTATION = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
POLYGON = "<polygon><x1>26</x1><y1>31</y1><x2>36</x2><y2>31</y2><x3>36</x3><y3>71</y3></polygon>"


@pytest.mark.parametrize(
    ("geometry", "expected_edits"),
    [
        (ROTATED_BOX, {"wrong class", "spurious"}),
        (BNDBOX + CVAT_ROTATION, {"wrong class", "spurious"}),
        (POLYGON, set()),
    ],
    ids=["robndbox", "CVAT rotation", "polygon without bndbox"],
)
def test_other_geometry_has_enclosing_box(geometry, expected_edits, tmp_path):
    dataset = load(
        write_single_image(tmp_path, f"<annotation><object><name>cat</name>{geometry}</object></annotation>")
    )
    assert dataset.images[0].boxes.tolist() == [[25, 30, 35, 70]]
    assert list_allowed_edits(dataset, 0) == expected_edits
