import pytest
from format_edits import ALL_EDITS, can_add, get_class_names, get_patched_content, list_allowed_edits
from layouts import append_box, make_identity_edits, write_image, write_text

from noisy_det import load

BOX = '<box label="cat" xtl="50" ytl="20" xbr="90" ybr="30" {}/>'
CUBOID = " ".join(
    f'x{corner}{face}="{x}" y{corner}{face}="{y}"'
    for face in "12"
    for corner, x, y in (("tl", 1, 2), ("bl", 1, 40), ("tr", 30, 2), ("br", 30, 40))
)


def write_export(directory, *image_contents, label_types=None, subset="default"):
    labels = "".join(
        f"<label><name>{name}</name><type>{kind}</type></label>" for name, kind in (label_types or {}).items()
    )
    content = f"<meta><task><subset>{subset}</subset><labels>{labels}</labels></task></meta>"
    for index, shapes in enumerate(image_contents):
        write_image(directory / f"images/{index}.jpg")
        content += f'<image name="{index}.jpg" width="200" height="100">{shapes}</image>'
    return write_text(directory / "annotations.xml", f"<annotations>{content}</annotations>")


def test_box_rotates_about_centre(tmp_path):
    dataset = load(write_export(tmp_path, '<tag label="day"/>' + BOX.format('rotation="90"')))
    assert dataset.images[0].boxes.tolist() == [[65, 5, 75, 45]]
    assert list_allowed_edits(dataset, 0) == {"wrong class", "spurious"}


def test_rotated_ellipse_is_never_edited(tmp_path):
    dataset = load(write_export(tmp_path, '<ellipse label="cat" cx="50" cy="50" rx="20" ry="5" rotation="90"/>'))
    assert dataset.images[0].boxes.tolist() == [[45, 30, 55, 70]]
    assert not list_allowed_edits(dataset, 0)


@pytest.mark.parametrize(
    "shape",
    [
        '<polyline label="other" points="1,2;30,40"/>',
        '<points label="other" points="1,2;30,40"/>',
        f'<cuboid label="other" {CUBOID}/>',
        '<skeleton label="other"><points points="1,2"/><points points="30,40"/>'
        '<points outside="1" points="99,99"/></skeleton>',
    ],
    ids=["polyline", "points", "cuboid", "skeleton"],
)
def test_other_shapes_are_ignored_regions(shape, tmp_path):
    dataset = load(write_export(tmp_path, shape + BOX.format("")))
    assert dataset.classes == ["cat"]
    assert not can_add(dataset, "cat", [1, 2, 30, 40])
    assert can_add(dataset, "cat")


@pytest.mark.parametrize(
    ("partner", "expected"),
    [
        ("", ALL_EDITS),
        ('<points label="nose" points="60,25" group_id="1"/>', set()),
        ('<polygon label="cat" points="50,20;90,20;90,30" group_id="1"/>', set()),
    ],
)
def test_group_locks_only_parts_of_one_object(partner, expected, tmp_path):
    assert list_allowed_edits(load(write_export(tmp_path, BOX.format('group_id="1"') + partner)), 0) == expected


def test_box_never_gets_label_of_another_type(tmp_path):
    dataset = load(write_export(tmp_path, BOX.format(""), label_types=dict(cat="rectangle", dog="any", road="polygon")))
    assert [can_add(dataset, name) for name in ("dog", "road")] == [True, False]
    assert ["wrong class" in list_allowed_edits(dataset, 0, name) for name in ("dog", "road")] == [True, False]


def test_task_subset_is_split(tmp_path):
    write_export(tmp_path / "first", BOX.format(""), BOX.format(""), subset="Train")
    write_export(tmp_path / "second", BOX.format(""), subset="Test")
    dataset = load(tmp_path)
    assert [image.split for image in dataset.images + dataset.others] == ["Train", "Train", "Test"]
    assert len(dataset) == 2


def test_tags_are_classification(tmp_path):
    cat, dog = (f'<tag label="{name}"/>' for name in ("cat", "dog"))
    path = write_export(tmp_path, cat, dog, cat + dog, "", label_types=dict(dog="tag", cat="any", car="rectangle"))
    dataset = load(tmp_path)
    assert (dataset.task, dataset.classes) == ("classification", ["dog", "cat"])
    assert get_class_names(dataset) == [["cat"], ["dog"], ["cat"]]
    assert not list_allowed_edits(dataset, 0, image_index=2)
    edits = make_identity_edits(dataset)
    edits[0].labels[0] = 0
    assert get_patched_content(dataset, edits).decode() == path.read_text().replace(cat, dog, 1)


def test_boxes_are_added_to_empty_element(tmp_path):
    path = write_export(tmp_path, BOX.format(""), "")
    write_text(path, path.read_text().replace('"100"></image>', '"100" note="a>b"/>'))
    dataset = load(path)
    edits = make_identity_edits(dataset)
    edits[1] = append_box(append_box(edits[1], [1, 1, 5, 5], 0), [7, 7, 9, 9], 0)
    path.write_bytes(get_patched_content(dataset, edits))
    assert load(tmp_path).images[1].boxes.tolist() == [[1, 1, 5, 5], [7, 7, 9, 9]]
