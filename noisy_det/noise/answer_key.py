"""The true annotations of a noisy copy of a data set, as a JSON document."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ..data.masks.encoding import to_coco
from ..data.records import EditedBoxes, ImageBoxes
from .boxes import BoxNoise

FORMAT_VERSION = 1  # Added fields do not change it.


def build_answer_key(
    noise: BoxNoise, classes: Sequence[str], images: Sequence[ImageBoxes], edits: Sequence[EditedBoxes]
) -> dict[str, Any]:
    """List, for each image, the source of each noisy annotation (``None`` if spurious) and the removed ones."""
    entries = []
    for image, edit in zip(images, edits, strict=True):
        rows = zip(image.boxes.round(2).tolist(), image.labels.tolist(), strict=True)
        truths = dict(enumerate({"box": box, "label": classes[label]} for box, label in rows))
        if noise.mask_noise:
            for row, mask in image.masks.items():
                truths[row]["mask"] = to_coco(mask, image.size)
        sources = [truths.pop(source, None) for source in edit.source.tolist()]
        entries.append({"name": image.name, "truth": sources, "missing": list(truths.values())})
    return {"version": FORMAT_VERSION, "noise": asdict(noise), "classes": list(classes), "images": entries}
