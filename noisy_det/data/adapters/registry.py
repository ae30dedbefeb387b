"""Select the adapter for an object, by the names of its class and base classes."""

from typing import Any

from ...utils.errors import UsageError
from ..objects import get_type_name, is_instance
from .base import Adapter
from .fiftyone import FiftyOneAdapter
from .huggingface import HuggingFaceAdapter
from .supervision import SupervisionAdapter
from .torchvision import CocoDetectionAdapter, ImageFolderAdapter, VocDetectionAdapter

ADAPTERS: dict[str, Any] = {
    "datasets.Dataset": HuggingFaceAdapter,
    "datasets.DatasetDict": HuggingFaceAdapter,
    "torchvision.ImageFolder": ImageFolderAdapter,
    "torchvision.CocoDetection": CocoDetectionAdapter,
    "torchvision.VOCDetection": VocDetectionAdapter,
    "supervision.DetectionDataset": SupervisionAdapter,
    "fiftyone.Dataset": FiftyOneAdapter,
    "fiftyone.DatasetView": FiftyOneAdapter,
}
# These are rejected even if they derive from a supported type.
REJECTED = {
    "torchvision.VisionDatasetTVTensorWrapper": "Pass the data set that wrap_dataset_for_transforms_v2 was given.",
    "torch.Subset": "Pass its `dataset` attribute.",
    "pandas.DataFrame": "Use Dataset.from_pandas.",
    "datasets.IterableDataset": "Load it without streaming.",
    "datasets.IterableDatasetDict": "Load it without streaming.",
}
SUPPORTED = f"Pass a path, or one of: {', '.join(ADAPTERS)}. For arrays, use Dataset.from_arrays."


def read_object(original: Any, **options: Any) -> Adapter:
    """Read another library's data set. ``options`` are the keywords of ``load``, and ``None`` if not given."""
    type_name = get_type_name(original)
    adapter = next((adapter for name, adapter in ADAPTERS.items() if is_instance(original, name)), None)
    advice = next((advice for name, advice in REJECTED.items() if is_instance(original, name)), None)
    if advice or adapter is None:
        raise UsageError(f"noisy-det does not read an object of the type {type_name}. {advice or SUPPORTED}")
    given = {name: value for name, value in options.items() if value is not None}
    if unsupported := sorted(given.keys() - adapter.options):
        raise UsageError(f"The keyword {unsupported[0]} does not apply to a {type_name}.")
    return adapter(original, **given)
