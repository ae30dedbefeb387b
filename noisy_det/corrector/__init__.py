"""The adaptive method: from images and annotations to estimates of the truth, independent of any detector."""

from pathlib import Path

from .version import compute_source_version

_PACKAGE_DIRECTORY = Path(__file__).parents[1]

ALGORITHM_VERSION = compute_source_version(_PACKAGE_DIRECTORY, ["corrector/**/*.py", "features/*.py"])
"""Changes with the code and the default configuration, so that stored estimates are recomputed."""

NETWORK_VERSION = compute_source_version(
    _PACKAGE_DIRECTORY,
    [
        "corrector/boxes/networks/*.py",
        "corrector/box_ops.py",
        "features/layout.py",
        "features/pyramid.py",
        "features/windows.py",
    ],
)
"""Changes with the code of the box networks alone, so that a change to the scoring keeps their cached results."""

SOURCE_VERSION = compute_source_version(_PACKAGE_DIRECTORY, ["corrector/evidence/sources/*.py", "features/detector.py"])
"""Changes with the code of the evidence sources alone, whose detections are cached."""
