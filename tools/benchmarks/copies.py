"""Measure the image issues for docs/labels.md: synthetic copies beside CleanVision, video frames, and outliers.

A measurement whose result is stored is skipped.
"""

import argparse
import itertools
import json
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import record
from PIL import Image, ImageOps

from noisy_det import Dataset, load
from noisy_det.api.image_embeddings import ImageEmbeddings
from noisy_det.data.results.image_issues import NO_CLASS, ImageIssue
from noisy_det.features.networks import load_backbone

# The path of each set, and how many of its images are used.
SETS = {"cifar10n": ("cifar10n/reference.csv", 500), "voc": ("VOCdevkit/VOC2007", 500), "steel": ("steel", 480)}
SETS["bccd"] = "bccd", 364
TITLES = {"cifar10n": "CIFAR-10, 32 pixels", "voc": "VOC 2007", "steel": "NEU-DET steel", "bccd": "BCCD blood cells"}
CHANGES = "resized", "cropped", "mirrored", "re-encoded"
COPIES_PER_CHANGE = 40
OUTLIER_COUNT = 10
CLEANVISION = """
import json, sys
from cleanvision import Imagelab
lab = Imagelab(data_path=sys.argv[1], verbose=False)
lab.find_issues({"near_duplicates": {}, "exact_duplicates": {}}, n_jobs=1, verbose=False)
print(json.dumps(lab.info["near_duplicates"]["sets"] + lab.info["exact_duplicates"]["sets"]))
"""


def write_copy(image: Image.Image, change: str, stem: Path, generator: np.random.Generator) -> Path:
    """Resize to 50 to 80%, crop a tenth off the width and the height, mirror, or save at JPEG quality 40 to 75."""
    size = np.array(image.size)
    if change == "re-encoded":
        image.save(path := stem.with_suffix(".jpg"), quality=int(generator.integers(40, 76)))
        return path
    if change == "resized":
        width, height = (size * generator.uniform(0.5, 0.8)).round().astype(int).tolist()
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    elif change == "cropped":
        corner = 0.1 * size * generator.random(2)
        image = image.crop(tuple(np.r_[corner, corner + 0.9 * size].round()))
    (ImageOps.mirror(image) if change == "mirrored" else image).save(path := stem.with_suffix(".png"), compress_level=1)
    return path


def find_issues(files: list[Path], labels: list[int] | None) -> list[ImageIssue]:
    """Run the search of ``clean`` on a classification set or, without ``labels``, on a detection set."""
    boxes = None if labels else [[[0, 0, 1, 1]]] * len(files)
    dataset = Dataset.from_arrays(files, labels or [[0]] * len(files), boxes)
    return ImageEmbeddings(dataset, [*range(len(files))], load_backbone(), None).list_issues()


def list_groups(issues: list[ImageIssue]) -> list[list[int]]:
    representatives = {issue.other for issue in issues} - {-1}
    return [
        [representative, *(issue.image for issue in issues if issue.other == representative)]
        for representative in representatives
    ]


def run_cleanvision(python: str, directory: Path) -> list[list[int]]:
    output = subprocess.run(
        [python, "-c", CLEANVISION, str(directory)], check=True, capture_output=True, text=True
    ).stdout
    return [[int(Path(name).stem) for name in group] for group in json.loads(output.splitlines()[-1])]


def score_groups(groups: list[list[int]], true_pairs: list[tuple[int, int]]) -> dict[str, Any]:
    """A pair counts as false unless it is synthetic, even if the data set really repeats itself there."""
    pairs = {pair for group in groups for pair in itertools.combinations(sorted(group), 2)}
    found = np.array([pair in pairs for pair in true_pairs]).reshape(COPIES_PER_CHANGE, -1)
    return {
        "found": dict(zip(CHANGES, (100 * found.mean(0)).round(1).tolist(), strict=True)),
        "recall": round(100 * found.mean(), 1),
        "precision": round(100 * found.sum() / max(len(pairs), 1), 1),
        "other_pairs": sorted(pairs - set(true_pairs)),
    }


def measure_copies(name: str, args: argparse.Namespace, directory: Path) -> dict[str, Any]:
    """Add copies, and some images of another set, to the last images of a set."""
    path, count = SETS[name]
    generator = np.random.default_rng(1)
    dataset = load(args.data / path, "all")
    foreign = load(args.data / SETS["steel" if name in ("cifar10n", "voc") else "voc"][0], "all").images
    images = dataset.images[-count:] + [
        foreign[index] for index in generator.choice(len(foreign), OUTLIER_COUNT, replace=False)
    ]
    files = [
        Path(shutil.copy(image.file, directory / f"{index}{image.file.suffix}")) for index, image in enumerate(images)
    ]
    sources = generator.choice(count, COPIES_PER_CHANGE * len(CHANGES), replace=False).tolist()
    for source, change in zip(sources, itertools.cycle(CHANGES)):
        files.append(
            write_copy(Image.open(files[source]).convert("RGB"), change, directory / str(len(files)), generator)
        )
    rows = [*range(count), *generator.choice(count, OUTLIER_COUNT), *sources]
    issues = find_issues(files, [images[index].labels[0] for index in rows] if dataset.task != "detection" else None)
    pairs = [(source, len(images) + index) for index, source in enumerate(sources)]
    is_foreign = [count <= issue.image < len(images) for issue in issues if issue.kind == NO_CLASS]
    return {
        "images": len(files),
        "ours": score_groups(list_groups(issues), pairs),
        "cleanvision": score_groups(run_cleanvision(args.cleanvision, directory), pairs),
        "no_class": {"planted": OUTLIER_COUNT, "found": sum(is_foreign), "others": len(is_foreign) - sum(is_foreign)},
    }


def measure_video(args: argparse.Namespace) -> dict[str, Any]:
    files = [image.file for image in load(args.data / "aerial-cars", "all").images]
    issues = find_issues(files, None)
    groups = sorted(sorted(files[index].stem for index in group) for group in list_groups(issues))
    return {"images": len(files), "kinds": Counter(issue.kind for issue in issues), "groups": [*map(" ".join, groups)]}


def publish_tables() -> None:
    rows = [["Images", "Method", *map(str.capitalize, CHANGES), "All", "Precision"]]
    outlier_rows = [["Images", f"Outliers found, of {OUTLIER_COUNT}", "Others reported"]]
    for name, title in TITLES.items():
        if result := record.load(f"copies_{name}"):
            for first, method in ((f"[{title}](results/copies_{name}.json)", "Ours"), ("", "CleanVision")):
                scores = result[method.lower()]
                values = *scores["found"].values(), scores["recall"], scores["precision"]
                rows.append([first, method, *(f"{value:.0f}" for value in values)])
            outlier_rows.append([title, *(str(result["no_class"][key]) for key in ("found", "others"))])
    record.publish("copies", rows)
    record.publish("no_class", outlier_rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*SETS, "video"], help=f"out of video, {', '.join(SETS)}")
    parser.add_argument("--data", type=Path, default=Path("data"), help="the directory that holds the data sets")
    parser.add_argument("--cleanvision", default=sys.executable, help="a Python that has it")
    args = parser.parse_args()
    for name in (name for name in args.names if not record.is_current(record.load(f"copies_{name}"))):
        with tempfile.TemporaryDirectory() as directory:
            result = measure_video(args) if name == "video" else measure_copies(name, args, Path(directory))
            record.save(f"copies_{name}", record.describe_origin() | result)
    publish_tables()


if __name__ == "__main__":
    main()
