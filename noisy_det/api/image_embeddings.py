"""The descriptors of a data set's whole images, and the duplicates, outliers and label estimates that follow."""

from functools import cached_property

import numpy as np
import torch

from ..corrector.images.duplicates import DuplicateGroups, find_duplicates
from ..corrector.images.issues import find_outlier_images, list_duplicate_issues
from ..corrector.images.known import KnownImages
from ..corrector.labels.pipeline import (
    ImageLabelEstimates,
    ImageLabelModel,
    build_label_estimates,
    fit_image_label_model,
)
from ..corrector.structures import select_rows
from ..data import Dataset
from ..data.records import DETECTION, Array, ImageBoxes
from ..data.results.estimates import Estimates
from ..data.results.image_issues import IMAGE_KINDS, ImageIssue
from ..features.backbone import Backbone
from ..features.embeddings import SCENE_SIDE, ImageDescriptors, extract_image_descriptors, wrap_embeddings
from ..utils.distributed import SINGLE_PROCESS, ProcessGroup
from ..utils.progress import hide_progress, show_progress
from .held_out import get_split_levels


class ImageEmbeddings:
    """The images at ``indices``, which are embedded on first use. Rows follow the order of ``indices``."""

    def __init__(
        self,
        dataset: Dataset,
        indices: list[int],
        backbone: Backbone | None,
        resolution: int | None,
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self.dataset = dataset
        self.indices = indices
        self.backbone = backbone
        self.process_group = process_group
        self.images = [dataset.images[index] for index in indices]
        self.side = SCENE_SIDE if dataset.task == DETECTION else resolution
        self.split_levels = get_split_levels(dataset)[indices]

    @cached_property
    def descriptors(self) -> ImageDescriptors:
        if self.backbone:
            return extract_image_descriptors(
                lambda row: self.images[row].read_pixels(),
                len(self.images),
                self.backbone,
                self.side,
                hide_progress if self.process_group.rank else show_progress,
                self.process_group,
            )
        assert self.dataset.embeddings is not None
        return wrap_embeddings(self.dataset.embeddings[self.indices])

    @cached_property
    def duplicates(self) -> DuplicateGroups:
        return find_duplicates(self.descriptors)

    @cached_property
    def outliers(self) -> list[ImageIssue]:
        """The images of no class. Held-out images do not influence which training images are among them."""
        is_held_out = self.split_levels > 0
        issues = self._find_outliers(np.flatnonzero(~is_held_out))
        if is_held_out.any():
            issues += [issue for issue in self._find_outliers(np.arange(len(self.images))) if is_held_out[issue.image]]
        return issues

    def _find_outliers(self, rows: Array) -> list[ImageIssue]:
        """Find the outliers among ``rows``. A detection set counts as one class."""
        labels = [0 if self.dataset.task == DETECTION else self.images[row].labels[0] for row in rows]
        class_tokens = self.descriptors.embeddings[rows, 0]
        issues = find_outlier_images(class_tokens, torch.tensor(labels, dtype=torch.long))
        return [issue._replace(image=int(rows[issue.image])) for issue in issues]

    def list_issues(self, with_outliers: bool = True) -> list[ImageIssue]:
        """Return the image issues in order of severity, with the images' indices in the data set."""
        issues = list(list_duplicate_issues(self.images, self.duplicates, self.split_levels.tolist()))
        issues += self.outliers if with_outliers else []
        issues.sort(key=lambda issue: (IMAGE_KINDS.index(issue.kind), issue.other, -issue.confidence))
        indices = [*self.indices, -1]  # An outlier's `other` stays -1.
        return [issue._replace(image=indices[issue.image], other=indices[issue.other]) for issue in issues]

    def build_known_images(self) -> KnownImages:
        names = [self.dataset.names[index] for index in self.indices]
        return KnownImages.build(names, [image.split for image in self.images], self.descriptors, self.duplicates.scene)

    def find_leaked_images(self) -> Array:
        """Return a mask of the training images that are copies of validation or test images."""
        if not self.split_levels.any():
            return np.zeros(len(self.indices), bool)
        groups = self.duplicates.picture.numpy()
        return np.isin(groups, groups[self.split_levels > 0]) & (self.split_levels == 0)

    def fit_label_model(
        self, images: list[ImageBoxes], trusted: Array, device: torch.device
    ) -> tuple[ImageLabelModel | None, Estimates]:
        """Evaluate the labels of ``images``. Held-out images influence neither the model nor the training images."""
        labels = torch.tensor([image.labels[0] for image in images], dtype=torch.long)

        def fit_rows(rows: torch.Tensor | slice) -> tuple[ImageLabelModel | None, ImageLabelEstimates]:
            columns = labels[rows], torch.as_tensor(trusted)[rows], self.duplicates.picture[rows]
            return fit_image_label_model(select_rows(self.descriptors, rows), *columns, self.dataset.classes, device)

        model, (posterior, is_review_only) = fit_rows(slice(None))
        is_training = torch.as_tensor(self.split_levels == 0)
        if is_training.any() and not is_training.all():
            model, (posterior[is_training], is_review_only[is_training]) = fit_rows(is_training)
            model = model and model._replace(training_rows=is_training.nonzero().flatten())
        is_review_only[[issue.image for issue in self.outliers]] = True  # No other class would fit an outlier either.
        estimates = build_label_estimates(images, posterior)
        estimates.is_review_only = is_review_only.numpy()
        return model, estimates
