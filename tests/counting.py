from collections import Counter

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from noisy_det.demo.review import PixelPatches
from noisy_det.features.cache import FeatureCache

# On an accelerator, these wait for a value or for the size of a result.
SYNCHRONISING_OPERATORS = {
    *("item", "_local_scalar_dense", "equal", "is_nonzero", "nonzero", "masked_select", "bincount"),
    *("_unique2", "unique_dim", "unique_consecutive"),
}
HOST_READS = {"cpu", "tolist"}


class Counting(PixelPatches):
    """Counts the images that it processes, and has a cache if it is given a directory."""

    def __init__(self, directory=None):
        self.image_count = 0
        self._cache = directory and FeatureCache(directory, "counting")

    @property
    def cache(self):
        return self._cache

    def extract_features(self, images, blocks=None):
        self.image_count += len(images)
        return super().extract_features(images, blocks)


class OperatorCounter(TorchDispatchMode):
    """Counts this thread's ATen calls, and the calls that would make it wait if its tensors were on an accelerator."""

    def __init__(self):
        super().__init__()
        self.operators = Counter()
        self.syncs = Counter()
        self._host_reads = _HostReadCounter(self.syncs)

    @property
    def operator_count(self):
        return self.operators.total()

    @property
    def sync_count(self):
        return self.syncs.total()

    def __enter__(self):
        self._host_reads.__enter__()
        return super().__enter__()

    def __exit__(self, *exception):
        super().__exit__(*exception)
        self._host_reads.__exit__(*exception)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        self.operators[name] += 1
        has_mask = name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1])
        if has_mask or name in SYNCHRONISING_OPERATORS:
            self.syncs[name] += 1
        return function(*args, **kwargs or {})


class _HostReadCounter(TorchFunctionMode):
    """These calls reach no operator for a tensor that is on the CPU already."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if (name := getattr(function, "__name__", "")) in HOST_READS:
            self.counts[name] += 1
        return function(*args, **kwargs or {})
