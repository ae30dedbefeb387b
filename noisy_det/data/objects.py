"""Identify and convert other libraries' objects without importing those libraries."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray


def get_type_name(value: object) -> str:
    """Return a name such as ``torchvision.MNIST``: the top-level package and the class."""
    return _get_class_name(type(value))


def is_instance(value: object, *type_names: str) -> bool:
    """Return whether the class of ``value``, or a base class, has one of ``type_names``. See :func:`get_type_name`."""
    return not _list_base_names(value.__class__).isdisjoint(type_names)  # type: ignore[arg-type]


def convert_to_array(values: Any) -> NDArray[Any]:
    """Tensors may be on a device, or of a type that NumPy lacks."""
    if hasattr(values, "detach"):
        values = (values.float() if values.is_floating_point() else values).detach().cpu().numpy()
    return np.asarray(values)


def _get_class_name(cls: type) -> str:
    return f"{cls.__module__.partition('.')[0]}.{cls.__name__}".removeprefix("builtins.")


@cache
def _list_base_names(cls: type) -> frozenset[str]:
    return frozenset(map(_get_class_name, cls.__mro__))
