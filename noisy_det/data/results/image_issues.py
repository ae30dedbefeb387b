"""Issues of whole images. They are only reported: removing an image is a reviewer's decision."""

from typing import NamedTuple

DUPLICATE = "duplicate"
NEAR_DUPLICATE = "near duplicate"
SEQUENCE = "sequence"
LEAK = "leak"
CONFLICT = "conflicting copy"
NO_CLASS = "no class"
IMAGE_KINDS = LEAK, CONFLICT, DUPLICATE, NEAR_DUPLICATE, SEQUENCE, NO_CLASS


class ImageIssue(NamedTuple):
    """One suspected issue of an image. Indices count the chosen splits' images first, and then the other splits'.

    Attributes:
        kind: A *duplicate* has the pixels of ``other``, and a *near duplicate* is a resized, cropped, mirrored or
            re-encoded copy of it. A *sequence* holds frames of one scene. A *leak* is any of these across two splits,
            and a *conflicting copy* is labelled otherwise than ``other``. An image of *no class* resembles none.
        image: The suspect.
        other: The image that it repeats, or -1. All members of a group name the same one, which has no row itself.
        confidence: From 0 to 1.
    """

    kind: str
    image: int
    other: int
    confidence: float
