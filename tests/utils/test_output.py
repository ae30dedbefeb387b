from pathlib import Path

import pytest

from noisy_det.utils.errors import UsageError
from noisy_det.utils.output import create_output_directory, stage_output


def write_output(target, fail=False):
    with stage_output(target) as directory:
        (directory / "inner").mkdir(parents=True)
        (directory / "inner/a.txt").write_text("a")
        if fail:
            raise KeyboardInterrupt


def test_stage_output_fills_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(".DS_Store").touch()
    with pytest.raises(KeyboardInterrupt):
        write_output(Path(), fail=True)
    assert [entry.name for entry in Path().iterdir()] == [".DS_Store"]
    write_output(Path())
    assert Path("inner/a.txt").read_text() == "a" and len(list(Path().iterdir())) == 2
    with pytest.raises(UsageError, match="already exists"):
        write_output(Path())


def test_stage_output_rejects_file_for_directory(tmp_path):
    with pytest.raises(UsageError, match="is a directory"), stage_output(tmp_path) as path:
        path.touch()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("relative_path", ["link", "link/inner", "../external", "inner/../../external"])
def test_create_output_directory_stays_inside_root(tmp_path, relative_path):
    for name in ("root", "external"):
        (tmp_path / name).mkdir()
    (tmp_path / "root/link").symlink_to(tmp_path / "external")
    with pytest.raises(UsageError, match=r"symbolic link|outside the output directory"):
        create_output_directory(tmp_path / "root", relative_path)
    assert not list((tmp_path / "external").iterdir())
