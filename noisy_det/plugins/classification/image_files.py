"""An mmengine data set of class directories or a CSV file."""

from pathlib import Path
from typing import Any

from mmengine.dataset import BaseDataset
from mmengine.registry import DATASETS

from ...data import load
from ...data.records import CLASSIFICATION
from ...data.splits import HELD_OUT, get_split_role
from ...data.validation.defects import BAD_ROW, LOOKALIKE_CLASSES, UNUSABLE
from ...data.validation.inspection import describe_defect, find_defects
from ...utils.errors import UsageError
from ..engine.loading import replace_image_loader


@DATASETS.register_module()
class LabelledImages(BaseDataset):
    """Read whatever ``noisy-det clean`` reads for classification. A CSV's ``trusted`` column marks the trusted images.

    Args:
        data: Class directories, or a CSV file.
        split: As ``--split``.
        classes: The names in the model's order. Defaults to those in the data, sorted.
        **kwargs: For mmengine's ``BaseDataset``, such as ``pipeline``, whose loader becomes ``LoadImageAsJudged``.
    """

    def __init__(self, data: str, split: str | None = None, classes: list[str] | None = None, **kwargs: Any) -> None:
        self._source = load(Path(data), split)
        if self._source.task != CLASSIFICATION:
            raise UsageError(f"{data} has boxes. LabelledImages reads class directories or a CSV.")
        kwargs["pipeline"] = replace_image_loader(kwargs.get("pipeline", ()))
        training_images = [image for image in self._source.others if get_split_role(image.split) not in HELD_OUT]
        used_classes = [
            self._source.classes[label]
            for label in sorted({image.labels[0] for image in self._source.images + training_images})
        ]
        super().__init__(metainfo={"classes": list(map(str, classes or used_classes))}, **kwargs)

    def load_data_list(self) -> list[dict[str, Any]]:
        images = self._source.images
        label_by_name = {name: label for label, name in enumerate(self._metainfo["classes"])}
        for defect in find_defects(self._source):
            if defect.kind in (*UNUSABLE, BAD_ROW, LOOKALIKE_CLASSES) and defect.image < len(images):
                raise UsageError(f"Cannot train with {describe_defect(defect, images)}: {defect.kind}.")
        records = []
        for image, trusted in zip(images, self._source.trusted.tolist(), strict=True):
            if (name := self._source.classes[image.labels[0]]) not in label_by_name:
                raise UsageError(f"{image.file} has the label '{name}', which is not in the class list.")
            records.append({"img_path": str(image.file), "gt_label": label_by_name[name], "trusted": trusted})
        return records
