"""Detect a mix of OpenMMLab's packages and their onedl forks, which have the same import names."""

import sys
from importlib.metadata import PackageNotFoundError, version

from ..utils.errors import UsageError

CONFLICTING_PACKAGES = (
    ("mmengine", "onedl-mmengine"),
    ("mmcv", "onedl-mmcv"),
    ("mmcv-lite", "onedl-mmcv"),
    ("mmdet", "onedl-mmdetection"),
    ("mmpretrain", "onedl-mmpretrain"),
    ("mmdet", "onedl-mmcv"),  # mmdet rejects this mmcv version.
)


def check_one_stack() -> None:
    for pair in CONFLICTING_PACKAGES:
        if all(map(_is_installed, pair)):
            raise UsageError(
                "{} and {} are both installed, and break each other. Create a new environment with either OpenMMLab's "
                "packages or the onedl ones.".format(*pair)
            )


def format_install_hint(module: str) -> str:
    """Return a sentence that says how to install ``module`` with the ``all`` extra."""
    if module == "mmdet" and sys.version_info >= (3, 15):
        return 'Its dependencies require Python 3.14 or older: with that, run `pip install ".[all]"` in the checkout.'
    return 'In the checkout, run `pip install ".[all]"`.'


def _is_installed(name: str) -> bool:
    try:
        return bool(version(name))
    except PackageNotFoundError:
        return False
