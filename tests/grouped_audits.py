"""A COCO set whose annotations name their annotator, and its audit."""

import json
from dataclasses import replace

import numpy as np
from reviews import CAT, CLASSES, DOG, FREE, LEFT, RIGHT, TRUCK, write_image

from noisy_det.audit.audit import Audit
from noisy_det.audit.findings import list_findings
from noisy_det.data import load
from noisy_det.data.results.estimates import Estimates

FORMULA_NAME = '=1+1,"x"\n</script><b>'
IMAGE_COUNT = 12


def write_grouped_audit(root, out, file_name="{}.png"):
    """In each image, Ann drew the truck and ``FORMULA_NAME`` the dog. The first 6 dogs are cats, and 1 is missing.

    The last image has no annotator.
    """
    images = [dict(id=index, file_name=file_name.format(index), width=120, height=90) for index in range(IMAGE_COUNT)]
    annotations = []
    for image in images:
        write_image(root / image["file_name"], image["id"])
        for label, (x, y, _, _), annotator in ((TRUCK, LEFT, "Ann"), (DOG, RIGHT, FORMULA_NAME)):
            fields = {} if image is images[-1] else {"annotator": annotator}
            annotations.append(
                dict(id=len(annotations), image_id=image["id"], category_id=label, bbox=[x, y, 40, 40], **fields)
            )
    categories = [dict(id=label, name=name) for label, name in enumerate(CLASSES)]
    (root / "set.json").write_text(json.dumps(dict(images=images, annotations=annotations, categories=categories)))

    dataset = load(root)
    estimates = Estimates.unjudged(dataset.images)
    wrong_dogs = slice(1, 12, 2)
    estimates.judged[:] = True
    estimates.wrong_class[wrong_dogs] = 0.9
    estimates.top_classes[wrong_dogs, 0] = CAT
    estimates.top_probabilities[wrong_dogs, :2] = 0.9, 0.1
    estimates = replace(
        estimates,
        found_image=np.array([7]),
        found_boxes=np.array([FREE], np.float32),
        found_labels=np.array([DOG]),
        found_probability=np.array([0.5]),
        found_similarity=np.zeros(1),
    )
    audit = Audit(dataset, estimates, list_findings(dataset.images, estimates, 0.8), settings={"group_by": "annotator"})
    audit.write(out)
    return audit
