"""``noisy-det sample``, and the recognition of its random part."""

import logging

import pytest
from reviews import (
    DOG,
    LEFT,
    RIGHT,
    TIGHT,
    TRUCK,
    build_class_directories,
    build_yolo_dataset,
    make_completion,
    read_table,
    save_decisions,
    write_audit,
)

from noisy_det.audit.findings import Finding
from noisy_det.audit.review.apply import apply
from noisy_det.audit.sample_files import sample
from noisy_det.audit.sampling import compute_random_order, select_random_part, select_sample
from noisy_det.cli import main
from noisy_det.utils.errors import UsageError

NAMES = [f"{index}.png" for index in range(200)]
ORDER = compute_random_order(NAMES)
OBJECTS = [(TRUCK, LEFT), (DOG, RIGHT)]


@pytest.mark.parametrize("skipped", [(), (0, 4)])
@pytest.mark.parametrize("other_count", [10, 40])
def test_random_part_is_recognised(skipped, other_count):
    random_part = [index for position, index in enumerate(ORDER[:12]) if position not in skipped]
    assert select_random_part(NAMES, [*ORDER[-other_count:], *random_part]) == sorted(random_part)


def test_other_reference_is_taken_as_random(caplog):
    caplog.set_level(logging.INFO)
    assert select_random_part(NAMES, ORDER[1::10]) == sorted(ORDER[1::10])
    assert "taken to be a random sample" in caplog.text


def test_informative_part_covers_kinds_and_avoids_laborious_images(tmp_path, out):
    data = build_yolo_dataset(tmp_path / "in", [OBJECTS] * 10)
    loose, also_loose, spurious, laborious = compute_random_order(NAMES[:10])[:-5:-1]
    (data / f"labels/{laborious}.txt").write_text((data / f"labels/{laborious}.txt").read_text() * 50)
    findings = [
        Finding("loose box", laborious, 0, 0.99, TIGHT, TRUCK, False, habit="wide"),
        Finding("loose box", loose, 0, 0.9, TIGHT, TRUCK, False, habit="wide"),
        Finding("loose box", also_loose, 0, 0.8, TIGHT, TRUCK, False, habit="wide"),
        Finding("spurious", spurious, 1, 0.6, RIGHT, DOG, False),
    ]
    assert select_sample(write_audit(data, out, findings).review, 4)[1] == [loose, spurious]


def test_command_skips_complete_reference_and_unreadable_images(tmp_path, out, capsys):
    data = build_yolo_dataset(tmp_path / "in", [OBJECTS] * 6)
    for directory, suffix in (("images", "png"), ("labels", "txt")):
        (data / f"{directory}/5.{suffix}").rename(data / f"{directory}/=5.{suffix}")
    (data / "images/1.png").write_bytes((data / "images/1.png").read_bytes()[:200])
    audit = write_audit(data, out, [], reference_indices=[2])
    apply(out, save_decisions(tmp_path / "decisions.json", *make_completion(audit, 0)))
    main(["sample", str(out)])
    assert sorted(row["image"] for row in read_table(out / "sample.csv")) == ["'=5.png", "3.png", "4.png"]
    assert "--reference PATH" in capsys.readouterr().out


def test_sampled_random_part_is_recognised_in_classification(tmp_path, out):
    names = write_audit(build_class_directories(tmp_path / "in"), out, []).dataset.names
    indices = [names.index(name) for name in sample(out, 4)]
    assert len(set(indices)) == 4 and set(indices[:2]) <= set(select_random_part(names, indices))
    with pytest.raises(UsageError, match="count must be at least 1"):
        sample(out, 0)
