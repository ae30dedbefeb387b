"""A device without float64, simulated on the CPU."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_map
from torch.utils.weak import WeakIdKeyDictionary

MPS = torch.device("mps")
CPU = torch.device("cpu")
MIXED_DEVICE_OPERATIONS = {
    "__getitem__",
    "__setitem__",
    "copy_",
    "to",
    "new_tensor",
    "__set__",
    "_has_compatible_shallow_copy_type",
}


class SimulatedMPS(TorchFunctionMode):
    """Tensors that are sent to ``mps`` stay on the CPU, but report that device and obey its restrictions.

    They cannot be float64, be turned into NumPy arrays, or be mixed with the CPU's.
    """

    def __init__(self):
        super().__init__()
        self.device_tensors = WeakIdKeyDictionary()
        self.operations = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        flat = tree_flatten((args, kwargs))[0]
        tensors = [value for value in flat if isinstance(value, Tensor)]
        on_device = [value for value in tensors if value in self.device_tensors]
        if name == "_parse_to" or function is torch.device:
            return function(*args, **kwargs or {})
        if on_device and function == Tensor.device.__get__:
            return MPS
        devices = [
            str(value) for value in flat if isinstance(value, torch.device | str) and str(value) in ("mps", "cpu")
        ]
        if not on_device and "mps" not in devices:
            return function(*args, **kwargs or {})
        self._check_devices(name, tensors, on_device)
        if name in ("to", "new_tensor"):
            devices = devices or ["mps" if tensors[-1 if name == "to" else 0] in self.device_tensors else "cpu"]
        moves_to_cpu = name == "cpu" or devices == ["cpu"]
        args, kwargs = tree_map(_replace_device, (args, kwargs or {}))
        result = function(*args, **kwargs)
        if (
            any(result is value and (value in self.device_tensors) == moves_to_cpu for value in tensors)
            and name != "copy_"
        ):
            result = result.clone()
        outputs = (
            [] if moves_to_cpu or (name == "copy_" and args[0] not in self.device_tensors) else tree_flatten(result)[0]
        )
        for tensor in [args[0]] if name == "__set__" else outputs:
            if isinstance(tensor, Tensor):
                assert tensor.dtype != torch.float64, f"{name} created float64 on the device"
                self.device_tensors[tensor] = True
                self.operations += 1
        return result

    def _check_devices(self, name, tensors, on_device):
        assert name not in ("numpy", "__array__"), "a tensor on the device was turned into an array"
        if name in ("__getitem__", "__setitem__"):
            assert tensors[0] in self.device_tensors or not on_device[0].dim(), (
                "a CPU tensor was indexed from the device"
            )
        elif on_device and name not in MIXED_DEVICE_OPERATIONS:
            assert all(value in self.device_tensors or not value.dim() for value in tensors), (
                f"{name} mixed the CPU and the device"
            )


def _replace_device(value):
    return CPU if isinstance(value, torch.device | str) and str(value) == "mps" else value
