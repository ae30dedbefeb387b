"""Download public data sets with torchvision, and extract them to the layout that the configs expect."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from torchvision import datasets
from torchvision.datasets.utils import check_integrity, download_url, extract_archive

from ...utils.errors import UsageError
from ...utils.output import create_output_directory


class Download(NamedTuple):
    url: str
    md5: str | None


def _list_idx_downloads(dataset: type[datasets.MNIST]) -> list[Download]:
    mirror = min(dataset.mirrors, key=lambda url: "amazonaws" not in url)
    return [Download(mirror + name, md5) for name, md5 in dataset.resources]


_VOC = datasets.voc.DATASET_YEAR_DICT
_COCO = ("zips/train2017", "zips/val2017", "annotations/annotations_trainval2017")
# Each data set's subdirectory and files. VOC's archives contain their top-level directory, VOCdevkit.
SETS = {
    "voc": ("", [Download(_VOC[year]["url"], _VOC[year]["md5"]) for year in ("2007", "2007-test", "2012")]),
    "coco": ("coco", [Download(f"http://images.cocodataset.org/{name}.zip", None) for name in _COCO]),
    "mnist": ("mnist", _list_idx_downloads(datasets.MNIST)),
    "fashion-mnist": ("fashion-mnist", _list_idx_downloads(datasets.FashionMNIST)),
    "svhn": ("svhn", [Download(*datasets.SVHN.split_list[split][::2]) for split in ("train", "test")]),
}


def prepare(name: str, root: Path, mirror: str | None = None) -> Path:
    """Download a data set's missing files, extract them, and return the directory to use as ``data_root``.

    Args:
        name: A key of ``SETS``.
        root: The parent directory of all data sets.
        mirror: The URL of a directory that holds the same files.
    """
    subdirectory, downloads = SETS[name]
    directory = create_output_directory(root, subdirectory)
    for url, md5 in downloads:
        path = directory / url.rpartition("/")[2]
        if not check_integrity(str(path), md5):
            _download_file(f"{mirror.rstrip('/')}/{path.name}" if mirror else url, path, md5)
        if path.suffix != ".mat":
            _extract_archive(path)
    return directory if subdirectory else root / "VOCdevkit"


def _extract_archive(archive: Path) -> None:
    """Extract ``archive`` beside itself. Files are renamed into place, since extracting over a link would follow it."""
    with tempfile.TemporaryDirectory(dir=archive.parent, prefix=".partial-") as staging_directory:
        extract_archive(str(archive), staging_directory)
        for path in sorted(Path(staging_directory).rglob("*")):
            relative_path = path.relative_to(staging_directory)
            if path.is_dir():
                create_output_directory(archive.parent, relative_path)
            else:
                path.replace(archive.parent / relative_path)


def _download_file(url: str, path: Path, md5: str | None) -> None:
    # Without a checksum, only the name distinguishes a complete file from an interrupted download.
    partial_path = path.with_name(path.name + ".partial")
    partial_path.unlink(missing_ok=True)
    try:
        download_url(url, str(path.parent), partial_path.name, md5)
    except (OSError, RuntimeError) as error:
        raise UsageError(f"Cannot download {url} ({error}). Put the file at {path}, or give --mirror.") from error
    partial_path.replace(path)
