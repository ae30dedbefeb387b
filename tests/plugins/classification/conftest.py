import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def photos(tmp_path):
    """Class directories of 60 coloured images, 9 of them mislabelled, and a list of 12 trusted ones."""
    rng = np.random.default_rng(0)
    for index in range(60):
        true = index % 3
        directory = tmp_path / "photos" / "rgb"[(true + (index >= 51)) % 3]
        directory.mkdir(parents=True, exist_ok=True)
        colour = rng.integers(60, size=3) + 180 * (np.arange(3) == true)
        Image.new("RGB", (32, 32), tuple(colour.tolist())).save(directory / f"{'rgb'[true]}{index}.png")
    (tmp_path / "trusted.txt").write_text("".join(f"{'rgb'[index % 3]}{index}.png\n" for index in range(12)))
    return tmp_path / "photos"
