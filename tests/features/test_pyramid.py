import numpy as np
import pytest
import torch
from torch.nn.functional import avg_pool2d, grid_sample

from noisy_det.corrector.boxes.networks.config import FeatureConfig
from noisy_det.corrector.boxes.networks.tiles import ImageTiles
from noisy_det.corrector.structures import Boxes
from noisy_det.data.records import ImageBoxes
from noisy_det.demo.review import PixelPatches
from noisy_det.features.backbone import Features, pad_to_multiple, pool_cells
from noisy_det.features.pyramid import Pyramid
from noisy_det.features.windows import extract_windows
from noisy_det.utils.progress import hide_progress


class MeanColors(PixelPatches):
    """A cell's features are its mean colour."""

    def extract_features(self, images, blocks=None):
        maps = avg_pool2d(pad_to_multiple(images / 32, self.stride), self.stride)
        return Features(maps.permute(0, 2, 3, 1), pool_cells(maps))


def draw_image(size, *boxes):
    pixels = np.random.default_rng(0).integers(0, 20, (*size[::-1], 3), np.uint8)
    for left, top, right, bottom in boxes:
        pixels[top:bottom, left:right] = 255
    return ImageBoxes.from_rows("a", size, [(box, 0, False) for box in boxes], pixels=pixels)


@pytest.mark.parametrize(
    ("size", "box", "level"),
    [
        ((300, 200), (100, 50, 180, 150), 0),
        ((1800, 500), (880, 200, 920, 240), 1),
        ((4000, 260), (3000, 80, 3010, 90), 4),
    ],
)
def test_object_of_any_size_is_centred_in_window(size, box, level):
    pyramid = Pyramid([draw_image(size, box)], MeanColors(), 448)
    pyramid.fit_projection([0], hide_progress)
    image = torch.tensor(next(pyramid.iterate_batches([[0]])))
    windows = extract_windows(pyramid, image, torch.tensor([box]).float())
    assert pyramid.base_levels == [level]
    assert (windows.pixels[0, 9:27, 9:27] == 255).all() and (windows.pixels == 255).sum() == 3 * 18 * 18
    centre = torch.tensor(box).view(2, 2).float().mean(0)
    points = centre + torch.cartesian_prod(*[torch.linspace(-1, 1, 41) * (box[2] - box[0])] * 2)
    strength = pyramid.sample_features(image, torch.tensor([level]), points[None])[0].float().square().sum(1)
    assert (points[strength > strength.max() / 3].mean(0) - centre).abs().max() < 0.2 * (box[2] - box[0])


def test_tiny_box_gets_finer_level():
    large = [(x, 0, x + 200, 200) for x in range(0, 1600, 200)]
    pyramid = Pyramid(
        [draw_image((1792, 400), *large, (0, 300, 12, 312)), draw_image((1792, 400), *large)], PixelPatches(), 448
    )
    assert pyramid.choose_levels(torch.tensor([0, 0, 1, 1]), torch.tensor([200, 12.0] * 2)).tolist() == [0, 2, 0, 0]


def test_tile_coordinates_round_trip():
    image = draw_image((1900, 700), *[(x, x // 4, x + 24, x // 4 + 30) for x in range(20, 1850, 93)])
    (pyramid := Pyramid([image], PixelPatches(), 448)).fit_projection([0], hide_progress)
    tiles = ImageTiles(pyramid, [0], FeatureConfig())
    boxes = torch.tensor(image.boxes).float()
    assigned, rows = tiles.assign_boxes(Boxes(torch.zeros(len(boxes)).long(), boxes, torch.tensor(image.labels)))
    is_whole = ~assigned.is_clipped.any(1)
    assert len(assigned.tile.unique()) > 3 and is_whole.sum() > 15
    torch.testing.assert_close(tiles.convert_to_pixels(assigned.tile, assigned.boxes)[is_whole], boxes[rows][is_whole])
    for tile, size in enumerate(tiles.sizes):
        assert tiles.load_features([tile]).shape[1:3] == tuple(size.ceil().flip(0).tolist())


def test_mixed_images_and_levels_match_bilinear_interpolation():
    images = [draw_image((900, 500), (5, 5, 200, 300)), draw_image((330, 1000), (100, 400, 110, 410))]
    pyramid = Pyramid(images, PixelPatches(), 448)
    pyramid.fit_projection([0, 1], hide_progress)
    indices = torch.tensor([1, 0, 1, 0, 1])
    levels = torch.tensor([0, 1, 2, 0, 1])
    grid = 2.2 * torch.rand(5, 60, 2, generator=torch.Generator().manual_seed(0)) - 1.1
    points = (grid + 1) / 2 * pyramid.image_sizes[indices, None]
    sampled = pyramid.sample_features(indices, levels, points).float()
    for index, level, positions, features in zip(indices.tolist(), levels.tolist(), grid, sampled, strict=True):
        extent = torch.tensor(pyramid.get_extent(index, level))
        columns, rows = map(range, extent.ceil().long().tolist())
        whole = pyramid.stitch_tiles(pyramid.list_tiles(index, level, rows, columns)).float().permute(2, 0, 1)
        positions = (positions + 1) * extent / extent.ceil() - 1
        expected = grid_sample(whole[None], positions[None, None], padding_mode="border", align_corners=False)
        torch.testing.assert_close(features, expected[0, :, 0].T, atol=0.01 * float(whole.abs().max()), rtol=0)


def test_pixel_sampling_separates_images():
    images = [draw_image(size, (5, 5, 20, 20)) for size in ((40, 30), (64, 50), (30, 70))]
    pyramid = Pyramid(images, PixelPatches(), 112)
    pyramid.fit_projection([0], hide_progress)
    coordinates = torch.tensor([-3, 7.9, 25.2, 999]).expand(2, -1)
    for batch in pyramid.iterate_batches([[0, 1], [2, 1]]):
        sampled = pyramid.sample_pixels(torch.tensor(batch), coordinates, coordinates)
        for index, pixels in zip(batch, sampled, strict=True):
            assert (pixels.numpy() == images[index].pixels[[0, 7, 25, -1]][:, [0, 7, 25, -1]]).all()
