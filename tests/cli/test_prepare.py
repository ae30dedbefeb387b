import gzip
import hashlib
import io
import os
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from noisy_det.cli import main
from noisy_det.data.io import download as public_data

# One member of each real archive.
MEMBERS = {
    "VOCtrainval_06-Nov-2007.tar": "VOCdevkit/VOC2007/ImageSets/Main/trainval.txt",
    "VOCtest_06-Nov-2007.tar": "VOCdevkit/VOC2007/ImageSets/Main/test.txt",
    "VOCtrainval_11-May-2012.tar": "VOCdevkit/VOC2012/ImageSets/Main/trainval.txt",
    "train2017.zip": "train2017/1.jpg",
    "val2017.zip": "val2017/1.jpg",
    "annotations_trainval2017.zip": "annotations/instances_val2017.json",
}
EXPECTED = {
    "voc": list(MEMBERS.values())[:3],
    "coco": [f"coco/{member}" for member in list(MEMBERS.values())[3:]],
    "mnist": ["mnist/train-images-idx3-ubyte", "mnist/t10k-labels-idx1-ubyte"],
    "fashion-mnist": ["fashion-mnist/train-labels-idx1-ubyte", "fashion-mnist/t10k-images-idx3-ubyte"],
    "svhn": ["svhn/train_32x32.mat", "svhn/test_32x32.mat"],
}


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "served").mkdir()
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def write_fake_download(download, directory):
    """Write a fake file for ``download``, and return ``download`` with that file's checksum."""
    path = directory / download.url.rpartition("/")[2]
    if path.suffix == ".tar":
        with tarfile.open(path, "w") as archive:
            member = tarfile.TarInfo(MEMBERS[path.name])
            member.size = 4
            archive.addfile(member, io.BytesIO(b"data"))
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(MEMBERS[path.name], "data")
    else:
        path.write_bytes(gzip.compress(b"data") if path.suffix == ".gz" else b"data")
    return download._replace(md5=download.md5 and hashlib.md5(path.read_bytes()).hexdigest())


@pytest.mark.parametrize("name", EXPECTED)
def test_prepare_downloads_once_and_extracts(name, mirror, tmp_path, monkeypatch):
    directory, downloads = public_data.SETS[name]
    monkeypatch.setitem(
        public_data.SETS,
        name,
        (directory, [write_fake_download(download, tmp_path / "served") for download in downloads]),
    )
    for url in (mirror, mirror + "/gone"):
        main(["prepare", name, "--out", str(tmp_path / "data"), "--mirror", url])
        assert [(tmp_path / "data" / path).read_text() for path in EXPECTED[name]] == ["data"] * len(EXPECTED[name])


@pytest.fixture
def prepare_coco(mirror, tmp_path, monkeypatch):
    subdirectory, downloads = public_data.SETS["coco"]
    downloads = [write_fake_download(download, tmp_path / "served") for download in downloads]
    monkeypatch.setitem(public_data.SETS, "coco", (subdirectory, downloads))
    (tmp_path / "outside").mkdir()
    return lambda: main(["prepare", "coco", "--out", str(tmp_path / "data"), "--mirror", mirror])


@pytest.mark.parametrize("create_link", [os.link, os.symlink])
def test_prepare_replaces_linked_file(prepare_coco, tmp_path, create_link):
    original = tmp_path / "outside/1.jpg"
    original.write_text("original")
    (tmp_path / "data/coco/val2017").mkdir(parents=True)
    create_link(original, tmp_path / "data/coco/val2017/1.jpg")
    prepare_coco()
    assert original.read_text() == "original"
    assert (tmp_path / "data/coco/val2017/1.jpg").read_text() == "data"


@pytest.mark.parametrize("link", ["data/coco", "data/coco/val2017"])
def test_prepare_rejects_linked_directory(prepare_coco, tmp_path, link):
    (tmp_path / link).parent.mkdir(parents=True)
    (tmp_path / link).symlink_to(tmp_path / "outside")
    with pytest.raises(SystemExit, match="is a symbolic link"):
        prepare_coco()
    assert not any((tmp_path / "outside").iterdir())


def test_prepare_rejects_wrong_checksum(mirror, tmp_path):
    write_fake_download(public_data.SETS["svhn"][1][0], tmp_path / "served")
    with pytest.raises(SystemExit, match=r"Cannot download .*train_32x32\.mat"):
        main(["prepare", "svhn", "--out", str(tmp_path / "data"), "--mirror", mirror])
    assert not (tmp_path / "data/svhn/train_32x32.mat").exists()
