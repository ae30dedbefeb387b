"""The part of a data set that a model can process, and the estimates that its defects determine without one."""

from collections.abc import Sequence

import numpy as np

from ..data import Dataset
from ..data.box_ops import sort_corners
from ..data.records import CLASSIFICATION, ImageBoxes, concatenate_annotations
from ..data.results.estimates import UNKNOWN, Estimates
from ..data.validation.defects import DUPLICATE, NEAR_IDENTICAL, REVERSED, UNUSABLE, ZERO_AREA, Defect
from ..data.validation.inspection import describe_defect
from ..utils.errors import UsageError
from ..utils.messages import logger

REMOVABLE = (ZERO_AREA, DUPLICATE)


def list_usable_indices(dataset: Dataset, defects: Sequence[Defect]) -> list[int]:
    """Return the indices of the images that can be read and, in a classification set, have a label."""
    excluded = {defect.image for defect in _list_unusable_defects(dataset, defects)}
    if dataset.task == CLASSIFICATION:
        excluded |= {index for index, image in enumerate(dataset.images) if not len(image.labels)}
    return [index for index in range(len(dataset)) if index not in excluded]


def require_usable(dataset: Dataset, defects: Sequence[Defect]) -> None:
    """Refuse a data set without annotations or usable images. For any other, warn about what is left unchanged."""
    file_defects = [defect for defect in defects if defect.image < 0]
    if not any(len(image.labels) for image in dataset.images):
        cause = f" One defect is: {file_defects[0].kind}, {file_defects[0].where}." if file_defects else ""
        raise UsageError(f"The data set has no annotations.{cause}")
    dataset.require_images()
    if image_defects := _list_unusable_defects(dataset, defects):
        usable = list_usable_indices(dataset, defects)
        unusable_count = len({defect.image for defect in image_defects})
        example = f"{describe_defect(image_defects[0], dataset.images)}: {image_defects[0].kind}"
        if not any(len(dataset.images[index].labels) for index in usable):
            raise UsageError(f"None of the images can be used. For example, {example}.")
        logger.warning(f"{unusable_count} of {len(dataset)} images are left as they are. For example, {example}.")
    if file_defects:
        logger.warning(
            f"`noisy-det check` lists {len(file_defects)} defects that stay as they are, such as "
            f"{file_defects[0].kind}: {file_defects[0].where}"
        )


class UsableSubset:
    """The corrector's input: readable images, with corners in order, and with other defective boxes ignored.

    Attributes:
        indices: The images' indices among all images.
        images: The images.
        rows: A Boolean mask of their annotations among all annotations.
    """

    def __init__(self, images: Sequence[ImageBoxes], indices: list[int], defects: Sequence[Defect]) -> None:
        self.indices = indices
        self._all_images = images
        prepared = {index: images[index] for index in indices}
        self._box_defects = [defect for defect in defects if defect.row >= 0 and defect.image in prepared]
        for kind, index, row, _ in self._box_defects:
            image = prepared[index]
            if kind == REVERSED:
                prepared[index] = image._replace(boxes=sort_corners(image.boxes))
            elif kind in (*REMOVABLE, NEAR_IDENTICAL):
                prepared[index] = image._replace(is_ignored=image.is_ignored | (np.arange(len(image.labels)) == row))
        self.images = list(prepared.values())
        self.rows = np.isin(concatenate_annotations(images)[0], indices)

    def expand_estimates(self, subset_estimates: Estimates) -> Estimates:
        """Extend the estimates of the subset to all images, and add those that the defects make certain."""
        estimates = Estimates.unjudged(self._all_images)
        annotation_fields = set(Estimates.per_annotation())
        for name, values in vars(subset_estimates).items():
            if name in annotation_fields:
                getattr(estimates, name)[self.rows] = values
            else:
                setattr(estimates, name, values)
        estimates.found_image = np.array(self.indices)[subset_estimates.found_image]
        if not subset_estimates.judged.any():  # The defects alone give no error rate.
            estimates.bounds[:] = UNKNOWN
        self._apply_box_defects(estimates)
        return estimates

    def _apply_box_defects(self, estimates: Estimates) -> None:
        offsets = np.cumsum([0] + [len(image.labels) for image in self._all_images])
        for kind, image_index, row, _ in self._box_defects:
            index = offsets[image_index] + row
            image = self._all_images[image_index]
            if row in image.locked_rows:
                continue
            if kind in REMOVABLE and row not in image.masked:
                estimates.judged[index] = True
                estimates.spurious[index] = 1
            elif kind == REVERSED:  # Only the order is certain, so the box is neither moved further nor deleted.
                estimates.judged[index] = True
                estimates.boxes[index] = sort_corners(image.boxes)[row]
                estimates.is_review_only[index] = False
                estimates.better_box[index] = 1
                estimates.loose[index] = 1
                estimates.spurious[index] = 0
                estimates.masks[index] = None
                estimates.better_mask[index] = 0


def _list_unusable_defects(dataset: Dataset, defects: Sequence[Defect]) -> list[Defect]:
    """Return the defects that exclude one of the data set's images. With embeddings, no image is read."""
    if dataset.embeddings is not None:
        return []
    return [defect for defect in defects if defect.kind in UNUSABLE and 0 <= defect.image < len(dataset)]
