import csv
import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from noisy_det import Dataset, find
from noisy_det.audit import THRESHOLD
from noisy_det.demo.review import PixelPatches

CLASS_COUNT = 5  # With fewer clusters of embeddings, label noise is not identifiable and changes are only suggested.


def make_texture(seed, size=(96, 72)):
    pixels = np.random.default_rng(seed).integers(256, size=(size[1] // 6, size[0] // 6, 1)).repeat(3, 2)
    return Image.fromarray(pixels.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def compress_jpeg(image):
    image.save(file := io.BytesIO(), "JPEG", quality=40)
    return Image.open(file).convert("RGB")


def get_issues(audit):
    return {(issue.kind, issue.image, issue.other) for issue in audit.image_faults}


def find_issues(images, labels=None, **columns):
    return get_issues(
        find(Dataset.from_arrays(images, labels or [0] * len(images), **columns), backbone=PixelPatches())
    )


def get_edited_labels(audit):
    return [edit.labels[0] for edit in audit.edits()]


def test_transformed_copies_are_found():
    images = [make_texture(seed) for seed in range(5)]
    images += [images[0].copy(), images[1].resize((48, 36)), images[2].crop((7, 2, 93, 67))]
    images += [ImageOps.mirror(images[3]), compress_jpeg(images[4])]
    assert find_issues(images) == {("duplicate", 5, 0), *(("near duplicate", 5 + row, row) for row in range(1, 5))}


def test_similar_low_rank_images_are_not_copies():
    images = np.zeros((12, 28, 28), np.uint8)
    for index, image in enumerate(images):
        image[3 + index % 4 : 20 + index % 5, 8 + index : 10 + index + index % 3] = 255
        image += np.random.default_rng(index).integers(90, size=image.shape, dtype=np.uint8) * (image == 0)
    assert not find_issues(list(images))


def test_video_frames_form_one_group():
    scene = make_texture(0, (240, 72))
    frames = [scene.crop((3 * index, 0, 3 * index + 96, 72)) for index in range(12)]
    expected = {("sequence", index, 0) for index in range(1, 12)}
    assert find_issues([*frames, make_texture(1), make_texture(2)]) == expected


def test_leaks_and_conflicts_name_the_kept_image(tmp_path):
    images = [*map(make_texture, (0, 1, 1, 2)), ImageOps.mirror(make_texture(0)), make_texture(2)]
    dataset = Dataset.from_arrays(images, [0, 0, 1, 1, 0, 1], splits=["train"] * 3 + ["val", "val", "test"])
    audit = find(dataset, backbone=PixelPatches())
    output_directory = audit.write(tmp_path / "out")
    rows = csv.DictReader((output_directory / "images.csv").read_text("utf-8-sig").splitlines())
    assert [row["kind"] for row in rows] == ["leak", "leak", "conflicting copy"]
    assert len((output_directory / "dataset/labels.csv").read_bytes().splitlines()) == 1 + 6
    assert get_issues(audit) == {("leak", 0, 4), ("leak", 3, 5), ("conflicting copy", 2, 1)}


def test_copies_with_different_boxes_conflict():
    boxes = [[[1, 1, 9, 9]], [[1, 1, 9, 9], [20, 20, 40, 40]]]
    assert find_issues([make_texture(0)] * 2, [[0], [0, 0]], boxes=boxes) == {("conflicting copy", 1, 0)}


@pytest.fixture
def clusters():
    truth = np.arange(250) % CLASS_COUNT
    return np.eye(40)[truth] + 0.1 * np.random.default_rng(0).standard_normal((250, 40)), truth


def test_outlier_is_reported_and_not_relabelled(clusters):
    embeddings, truth = clusters
    embeddings[:2] = 4 * np.eye(40)[[20, 30]] + 0.3 * np.eye(40)[2]
    audit = find(Dataset.from_arrays(None, np.where(np.arange(250) > 220, 0, truth), embeddings=embeddings))
    assert get_issues(audit) == {("no class", 0, -1), ("no class", 1, -1)}
    assert get_edited_labels(audit) == list(truth)


def test_copies_do_not_confirm_a_wrong_label(clusters):
    embeddings, truth = clusters
    rows = np.r_[:250, [0] * 20]
    labels = np.where(np.arange(250) < 20, (truth + 1) % CLASS_COUNT, truth)
    audit = find(Dataset.from_arrays(None, labels[rows], embeddings=embeddings[rows]))
    assert get_edited_labels(audit) == list(truth[rows])


def test_uninformative_embeddings_give_a_warning(clusters, caplog):
    embeddings, truth = clusters
    audit = find(Dataset.from_arrays(None, truth, embeddings=embeddings[:, CLASS_COUNT:]))
    assert "do not separate the classes" in caplog.text
    assert not audit.findings
    assert audit.summary()["noise"]["wrong class"] is None


@pytest.mark.parametrize("width", [1, 2, 700])
def test_embeddings_of_any_width_are_accepted(width, monkeypatch):
    monkeypatch.setattr("noisy_det.features.embeddings.MAX_WIDTH", 256)
    truth = np.arange(240) % 3
    noise = 0.1 * np.random.default_rng(0).standard_normal((240, width))
    embeddings = 50 + (truth[:, None] + np.arange(width)) % 3 + noise
    labels = np.where(np.arange(240) < 30, (truth + 1) % 3, truth)
    findings = find(Dataset.from_arrays(None, labels, embeddings=embeddings)).findings
    proposed = {finding.image: finding.label for finding in findings if finding.confidence >= THRESHOLD}
    assert proposed == dict(enumerate(truth[:30]))
