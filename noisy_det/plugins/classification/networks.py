"""The P-LC paper's two small networks."""

from mmengine.registry import MODELS
from torch import Tensor, nn


@MODELS.register_module()
class CNN4(nn.Sequential):
    """The student without its last layer: a backbone with 500 outputs."""

    def __init__(self, in_channels: int = 1, side: int = 28) -> None:
        super().__init__(
            # Pooling before the ReLU gives the same values for a quarter of its work.
            *(nn.Conv2d(in_channels, 20, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(20, 50, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(50 * _compute_output_side(side) ** 2, 500), nn.ReLU()),
        )

    def forward(self, images: Tensor) -> tuple[Tensor]:
        return (super().forward(images),)


@MODELS.register_module()
class Siamese5(nn.Sequential):
    """The teacher's encoder. Its embedding is not normalised."""

    def __init__(self, in_channels: int = 1, side: int = 28, embedding: int = 2) -> None:
        super().__init__(
            *(nn.Conv2d(in_channels, 32, 5), nn.PReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(32, 64, 5), nn.PReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(64 * _compute_output_side(side) ** 2, 256), nn.PReLU()),
            *(nn.Linear(256, 256), nn.PReLU(), nn.Linear(256, embedding)),
        )


def _compute_output_side(side: int) -> int:
    return ((side - 4) // 2 - 4) // 2
