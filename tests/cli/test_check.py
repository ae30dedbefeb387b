import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from layouts import (
    LAYOUTS,
    Scene,
    build_layout,
    get_defect_locations,
    make_coco_json,
    make_voc_xml,
    write_image,
    write_text,
)
from PIL import Image

from noisy_det import load
from noisy_det.api.usable_subset import require_usable
from noisy_det.cli import main
from noisy_det.data.io import files
from noisy_det.data.validation.inspection import find_defects
from noisy_det.utils.errors import UsageError

COMMAND = [sys.executable, "-c", "import sys; sys.argv[0] = 'noisy-det'; from noisy_det.cli import main; main()"]


def write_coco_file(root, *boxes, **fields):
    document = make_coco_json([Scene("", "a", [[10, 10, 50, 50, 0], *boxes])])
    document["annotations"][-1] |= fields
    write_image(root / "a.jpg")
    return write_text(root / "a.json", json.dumps(document))


@pytest.mark.parametrize(
    ("box", "fields", "kind"),
    [
        ([10, 10, 50, 50, 0], {}, "duplicate box"),
        ([10, 10, 50, 50, 0], dict(track_id=2), "near-identical boxes"),
        ([10, 10, 50, 51, 0], {}, "near-identical boxes"),
        ([9.5, 10, 50, 50, 1], {}, "two classes on one box"),
        ([90, 90, 70, 70, 0], {}, "reversed corners"),
        ([90, 10, 90, 70, 0], {}, "zero-area box"),
        ([190, 10, 210, 70, 0], {}, "box outside its image"),
        ([12, 12, 50, 50, 0], {}, None),
    ],
)
def test_box_defect_kinds(box, fields, kind, tmp_path):
    expected = {kind: f"{tmp_path}/a.jpg, annotation 2\n"} if kind else {}
    assert get_defect_locations(write_coco_file(tmp_path, box, **fields)) == expected


@pytest.mark.parametrize(
    ("boxes", "cause"),
    [
        ([[0.1, 0.1, 0.3, 0.3]], "fractions of the image's size"),
        ([[8000, 6000, 30000, 20000]], "beyond 4 times"),
        ([[x, 70, 2 * x + 30, 160] for x in range(100, 160, 10)], "lie mostly outside"),
    ],
)
def test_implausible_units_defect(boxes, cause, tmp_path):
    path = write_coco_file(tmp_path, *([*box, 0] for box in boxes))
    assert cause in get_defect_locations(path)["implausible units"]
    dataset = load(path)
    with pytest.raises(UsageError, match="implausible units"):
        require_usable(dataset, find_defects(dataset))


def test_percentages_defect(tmp_path):
    write_image(tmp_path / "a.jpg", (640, 480))
    rows = [f"a.jpg,{start},{start},{start + 20},{start + 20},cat" for start in range(0, 80, 4)]
    assert "percentages" in get_defect_locations(write_text(tmp_path / "a.csv", "\n".join(rows)))["implausible units"]


def test_mixed_units_defect_names_minority(tmp_path):
    cells = {"a.jpg": ".1,.1,.3,.3", "b.jpg": "10,10,30,30", "c.jpg": ".2,.2,.3,.3"}
    rows = [f"{write_image(tmp_path / name).name},{box},cat" for name, box in cells.items()]
    (location,) = get_defect_locations(write_text(tmp_path / "a.csv", "\n".join(rows)))[
        "implausible units"
    ].splitlines()
    assert "b.jpg" in location


def test_voc_equal_corners_span_one_pixel(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_text(tmp_path / "a.xml", make_voc_xml(Scene("", "a", [[40, 5, 40, 44, 0], [7, 7, 7, 7, 0]])))
    assert get_defect_locations(tmp_path) == {"one-pixel box": f"{tmp_path}/a.jpg, annotation 2\n"}


@pytest.mark.parametrize(
    ("size", "orientation", "kinds"),
    [
        ((200, 100), 3, ["ambiguous rotation tag"]),
        ((200, 100), 6, []),
        ((100, 200), 6, []),
        ((100, 200), 1, ["wrong image size"]),
    ],
)
def test_coordinate_frame_defects(size, orientation, kinds, tmp_path):
    path = write_coco_file(tmp_path)
    tags = Image.Exif()
    tags[0x0112] = orientation
    write_image(tmp_path / "a.jpg", size, exif=tags)
    assert list(get_defect_locations(path)) == kinds


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strict_fails_on_damaged_validation_image(layout, tmp_path, capsys):
    named = str(build_layout(layout, tmp_path)[0])
    main(["check", named, "--strict"])
    assert "No defects." in capsys.readouterr().out
    damaged = max(tmp_path.rglob("*.jpg"))
    damaged.write_bytes(damaged.read_bytes()[:-200])
    main(["check", named, "--json"])
    summary = json.loads(capsys.readouterr().out)
    assert summary["defects"] == [dict(kind="unreadable image", where=str(damaged))]
    assert [(split["images"], split["chosen"]) for split in summary["splits"]] == [(6, True), (3, False)]
    with pytest.raises(SystemExit, match="1"):
        main(["check", named, "--strict"])


def test_unrelated_file_does_not_decide_format(tmp_path, capsys):
    build_layout("darknet", tmp_path)
    write_text(tmp_path / "obj_train_data/im 0.xml", make_voc_xml(Scene("", "im 0", [[1, 1, 9, 9, 0]])))
    main(["check", str(tmp_path)])
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("6 images", "Format: YOLO", "--format voc", "no image uses: 1"))


def test_identical_images_are_reported(tmp_path, capsys):
    for name in ("train/a/1.bmp", "train/b/2.bmp"):
        write_image(tmp_path / name)
    shutil.copy(tmp_path / "train/a/1.bmp", write_image(tmp_path / "val/b/3.bmp"))
    main(["check", str(tmp_path), "--json"])
    expected = [[str(tmp_path / "train/a/1.bmp"), str(tmp_path / "val/b/3.bmp")]]
    assert json.loads(capsys.readouterr().out)["identical_images"] == expected


def test_closed_pipe_and_no_torch_import(tmp_path):
    path = write_coco_file(tmp_path, *([x, 1, x, 9, 0] for x in np.linspace(60, 190, 3000)))
    command = [COMMAND[0], "-X", "importtime", *COMMAND[1:], "check", path, "--all"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.close()
        errors = process.stderr.read()
    assert process.returncode == 0 and "BrokenPipe" not in errors and " torch" not in errors


@pytest.mark.parametrize(("size", "message"), [(5 * 10**9, "the limit is 4 GB"), (10**9, "too much for 2.0 GB")])
def test_oversized_file_is_refused(size, message, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_get_memory_limit", lambda: 2e9)
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(size)
    with pytest.raises(SystemExit, match=message):
        main(["check", str(tmp_path / "huge.json")])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("command", [["clean"], ["corrupt", "--label-noise", "0.5"]])
def test_output_inside_input_is_refused(layout, command, tmp_path):
    named = build_layout(layout, tmp_path / "in")[0]
    (tmp_path / "shortcut").symlink_to(max(tmp_path.rglob("*.jpg")).parent)
    output_directories = [tmp_path / "shortcut/out"]
    if named.suffix in ("", ".yaml"):
        output_directories.append(tmp_path / "in/out")
    for out in output_directories:
        with pytest.raises(SystemExit, match="--out is inside"):
            main([*command, str(named), "--out", str(out)])
