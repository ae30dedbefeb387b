"""Find, correct and train on partly wrong annotations.

Importing this package registers its components with mmdet and mmpretrain.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api.applying import apply
    from .api.cleaning import clean
    from .api.evaluating import evaluate
    from .api.finding import find
    from .api.merging import merge
    from .api.training import train
    from .audit.audit import Audit
    from .audit.opening import open_audit
    from .audit.sample_files import sample
    from .data import Dataset, load
    from .data.validation.inspection import check

__version__ = "0.1.0"
__all__ = [
    "Audit",
    "Dataset",
    "apply",
    "check",
    "clean",
    "evaluate",
    "find",
    "load",
    "merge",
    "open_audit",
    "sample",
    "train",
]
_PUBLIC_MODULES = {
    "Audit": ".audit.audit",
    "Dataset": ".data",
    "apply": ".api.applying",
    "check": ".data.validation.inspection",
    "clean": ".api.cleaning",
    "evaluate": ".api.evaluating",
    "find": ".api.finding",
    "load": ".data",
    "merge": ".api.merging",
    "open_audit": ".audit.opening",
    "sample": ".audit.sample_files",
    "train": ".api.training",
}

# Importing mmdet takes seconds, so the ``noisy-det`` command leaves that to the subcommands that need it.
if Path(sys.argv[0]).stem != "noisy-det":
    import_module(".plugins.stacks", __name__).check_one_stack()
    for _host, _components in (
        ("mmcv", ".plugins.mmcv_pooling"),
        ("mmdet", ".plugins.detection"),
        ("mmpretrain", ".plugins.classification"),
    ):
        if find_spec(_host):
            import_module(_components, __name__)


def __getattr__(name: str) -> Any:
    """Import a public name on first use."""
    if name not in _PUBLIC_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_PUBLIC_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
