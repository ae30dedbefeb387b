import pytest
from reviews import build_yolo_dataset, write_audit


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def audit(tmp_path, out):
    return write_audit(build_yolo_dataset(tmp_path / "in"), out)
