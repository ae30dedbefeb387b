"""From estimates to findings, a corrected data set and a page to review them on."""

THRESHOLD = 0.8
"""The confidence from which a correction is made in a user's files, by default."""

MERGE_THRESHOLD = 0.5
"""The same for a merge, in which the more probable answer wins whichever labelling gave it."""

SHORTLIST_CONFIDENCE = 0.3
"""The confidence from which a finding that is not applied is worth reviewing."""

SAMPLE_SIZE = 20
"""The number of images to correct by hand as a reference, by default."""
