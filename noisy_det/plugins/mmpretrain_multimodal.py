"""Keep ``mmpretrain.models`` importable beside transformers 5. ``mmdet.models`` imports it too.

mmpretrain imports its multimodal models whenever transformers is installed, and they need functions that
transformers 5 has removed.
"""

from importlib.util import find_spec


def disable_incompatible_models() -> None:
    """Make mmpretrain register placeholders for those models. Must run before ``mmpretrain.models`` is imported."""
    if find_spec("mmpretrain") and find_spec("transformers"):
        from mmpretrain.utils import dependency

        if dependency.satisfy_requirement("transformers>=5"):
            dependency.WITH_MULTIMODAL = False
