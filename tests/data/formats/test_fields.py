import json

import pytest
from layouts import write_image, write_text

from noisy_det import Dataset, load
from noisy_det.utils.errors import UsageError

CVAT_BOX = '<box label="cat" xtl="1" ytl="1" xbr="9" ybr="9"><attribute name="pose">left</attribute></box>'


def load_file(directory, name, content):
    for image_name in ("a.jpg", "b.jpg", "night/c.jpg"):
        write_image(directory / image_name)
    return load(write_text(directory / name, content if isinstance(content, str) else json.dumps(content)))


def load_cvat(directory, meta, image_attributes):
    images = "".join(
        f'<image name="{name}" width="200" height="100" {attributes}>{CVAT_BOX}</image>'
        for name, attributes in zip(("a.jpg", "b.jpg"), image_attributes, strict=True)
    )
    return load_file(directory, "annotations.xml", f"<annotations><meta>{meta}</meta>{images}</annotations>")


def format_assignee(name):
    return f"<assignee><username>{name}</username><email/></assignee>"


@pytest.mark.parametrize(
    ("user", "expected"), [(3, "3"), (dict(id=3, email="ann@example.com"), "ann@example.com"), (dict(id=3), "3")]
)
def test_label_studio_fields(user, expected, tmp_path):
    value = dict(x=1, y=1, width=9, height=9)
    results = [
        dict(id="r", type="rectanglelabels", from_name="label", value=value | dict(rectanglelabels=["cat"])),
        dict(id="r", type="choices", from_name="pose", value=value | dict(choices=["left"])),
    ]
    tasks = [
        dict(data=dict(image="a.jpg", site="007"), annotations=[dict(completed_by=user, result=results)]),
        dict(data=dict(image="b.jpg"), meta=dict(batch=2), annotations=[dict(result=[])]),
    ]
    dataset = load_file(tmp_path, "export.json", tasks)
    assert dataset.get_field("annotator") == ([expected, None], [[expected], []])
    assert dataset.get_field("site").images == ["007", None]
    assert dataset.get_field("batch").images == [None, "2"]
    assert dataset.get_field("pose").annotations == [["left"], []]


def test_cvat_job_assignee_overrides_task_assignee(tmp_path):
    segments = f"<segment><id>7</id><start>0</start><stop>0</stop>{format_assignee('ann')}</segment>"
    segments += "<segment><id>8</id><start>1</start><stop>5</stop></segment>"
    meta = f"<task><segments>{segments}</segments>{format_assignee('bob')}</task>"
    dataset = load_cvat(tmp_path, meta, ['id="0"', 'id="1"'])
    assert dataset.get_field("annotator").images == ["ann", "bob"]
    assert dataset.get_field("job").images == ["7", "8"]
    assert dataset.get_field("pose").annotations == [["left"], ["left"]]


def test_cvat_project_has_assignee_per_task(tmp_path):
    tasks = f"<task><id>4</id>{format_assignee('ann')}</task><task><id>5</id><assignee/></task>"
    dataset = load_cvat(tmp_path, f"<project><tasks>{tasks}</tasks></project>", ['task_id="5"', 'task_id="4"'])
    assert dataset.get_field("annotator").images == [None, "ann"]


def test_cvat_job_export_has_assignee(tmp_path):
    dataset = load_cvat(tmp_path, f"<job><id>9</id>{format_assignee('ann')}</job>", ["", ""])
    assert dataset.get_field("annotator").images == ["ann", "ann"]


def test_coco_annotation_value_falls_back_to_image(tmp_path):
    box = dict(image_id=1, category_id=1, bbox=[1, 1, 9, 9])
    content = dict(
        images=[dict(id=1, file_name="a.jpg", labeler=7.0, camera=dict(id="x")), dict(id=2, file_name="night/c.jpg")],
        categories=[dict(id=1, name="cat")],
        annotations=[box, box | dict(labeler="bob", attributes=dict(occluded=True))],
    )
    dataset = load_file(tmp_path, "instances.json", content)
    assert dataset.get_field("annotator") == (["7", None], [["7", "bob"], []])
    assert dataset.get_field("occluded") == ([None, None], [[None, "true"], []])
    assert dataset.get_field("camera.id").images == ["x", None]
    assert dataset.get_field("directory").images == [".", "night"]


def test_csv_column_matches_its_title(tmp_path):
    rows = ["a.jpg,1,1,9,9,cat,01", "a.jpg,2,2,9,9,cat,02", "b.jpg,,,,,,03"]
    dataset = load_file(tmp_path, "boxes.csv", "\n".join(["path,xmin,ymin,xmax,ymax,label,Shift Name", *rows]))
    assert dataset.get_field("Shift Name") == ([None, "03"], [["01", "02"], []])


def test_voc_elements(tmp_path):
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    content = f"<owner><name>ann</name></owner><object><name>cat</name><pose>Left</pose>{box}</object>"
    write_image(tmp_path / "a.jpg")
    write_text(tmp_path / "a.xml", f"<annotation><filename>a.jpg</filename>{content}</annotation>")
    dataset = load(tmp_path)
    assert dataset.get_field("owner.name").annotations == [["ann"]]
    assert dataset.get_field("pose").annotations == [["Left"]]


def test_unknown_field_lists_known_fields():
    dataset = Dataset.from_arrays(["x/a.jpg", "y/b.jpg"], ["cat", "dog"])
    assert dataset.list_fields() == ["directory"]
    with pytest.raises(UsageError, match=r"no field 'annotator'\. Its fields are: directory\."):
        dataset.get_field("annotator")
