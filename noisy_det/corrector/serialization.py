"""Store fitted models as safetensors. A model is a tree of named tuples, dataclasses, containers and tensors.

The tree is rebuilt from the type annotations of its root class, so a file never names code to run.
"""

import json
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from ..utils.errors import check_version

Model = TypeVar("Model")

_get_field_types = cache(get_type_hints)


def serialize(model: object, version: int = 1) -> bytes:
    """Return a safetensors file with the tensors of ``model``, its structure as JSON, and the format ``version``."""
    tensors = {"version": torch.tensor([version])}

    def add_tensor(tensor: Tensor) -> str:
        name = str(len(tensors))
        tensors[name] = tensor.cpu().clone(memory_format=torch.contiguous_format)
        return name

    structure = json.dumps(_encode(model, add_tensor)).encode()
    return safetensors.torch.save(tensors | {"structure": torch.frombuffer(bytearray(structure), dtype=torch.uint8)})


def deserialize(content: bytes, model_type: type[Model], version: int = 1) -> Model:
    """Invert :func:`serialize`, onto the CPU. A damaged file or a format newer than ``version`` raises."""
    try:
        tensors = safetensors.torch.load(content)
    except SafetensorError as error:
        raise ValueError(str(error)) from error
    check_version(int(tensors["version"]), version)
    return _decode(json.loads(tensors["structure"].numpy().tobytes()), model_type, tensors.__getitem__)


def move_model(model: Model, device: torch.device) -> Model:
    """Return a copy of ``model`` whose tensors are on ``device``."""

    def copy_tensor(tensor: Tensor) -> Tensor:
        # Rounding depends on the memory layout, which must be the same for a fitted and a loaded model.
        return tensor.to(device).clone(memory_format=torch.contiguous_format)

    return _decode(_encode(model, lambda tensor: tensor), type(model), copy_tensor)


def _encode(value: Any, encode_tensor: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, Tensor):
        return encode_tensor(value)
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {name: _encode(child, encode_tensor) for name, child in value.items()}
    return [_encode(child, encode_tensor) for child in value] if isinstance(value, list | tuple) else value


def _decode(node: Any, annotation: Any, decode_tensor: Callable[[Any], Tensor]) -> Any:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if node is None:
        return None
    if annotation is Tensor:
        return decode_tensor(node)
    if origin in (Union, UnionType):  # Only ``X | None``.
        return _decode(node, arguments[0], decode_tensor)
    if origin in (list, tuple):  # Only those with one element type.
        return origin(_decode(child, arguments[0], decode_tensor) for child in node)
    if origin is dict:
        return {name: _decode(child, arguments[1], decode_tensor) for name, child in node.items()}
    if isinstance(node, dict):
        types = _get_field_types(annotation)
        return annotation(**{name: _decode(child, types[name], decode_tensor) for name, child in node.items()})
    return node
