"""Give the demo's scenes all four kinds of error, and clean them."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor
from torch.nn.functional import avg_pool2d, unfold

from ..api.cleaning import clean
from ..data import load
from ..features.backbone import Backbone, Features, Spec, pad_to_multiple, pool_cells
from ..features.segmenter import NONE
from ..noise import BoxNoise

RESOLUTION = 168


class PixelPatches(Backbone):
    """Colours in place of learned features. They are enough for flat shapes, and need no download."""

    name = "pixel patches"
    spec = Spec(stride=14, width=3 * 6 * 6, mean=(0, 0, 0), std=(32 / 255,) * 3)

    def extract_features(self, images: Tensor, blocks: Sequence[int] | None = None) -> Features:
        """Each cell has the 6 x 6 mean colours of itself and its neighbours."""
        colours = avg_pool2d(pad_to_multiple(images.to(self.device).flip(1) / 32, self.stride), self.stride // 2)
        feature_maps = unfold(colours, 6, padding=2, stride=2).unflatten(2, [side // 2 for side in colours.shape[2:]])
        return Features(feature_maps.permute(0, 2, 3, 1), pool_cells(feature_maps))


def run_review_demo(directory: Path, seed: int) -> Path:
    """Clean a noisy copy of ``directory/scenes/train.json``, and return the review page."""
    dataset = load(directory / "scenes" / "train.json")
    noise = BoxNoise(label_noise=0.15, box_noise=0.4, loose=0.2, missing=0.1, spurious=0.1, seed=seed)
    (directory / "noisy").mkdir()
    noisy = dataset.write(directory / "noisy", noise.apply(dataset.images, len(dataset.classes))).path
    for image in dataset.images:  # The image directory also has the test scenes, which would count as unannotated.
        shutil.copy(image.file, directory / "noisy")
    output_directory = directory / "cleaned"
    clean(
        noisy,
        output_directory,
        model=False,
        resolution=RESOLUTION,
        backbone=PixelPatches(),
        detector=NONE,
        segmenter=NONE,
        seed=seed,
    )
    return output_directory / "report.html"
