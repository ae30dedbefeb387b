"""Backbones from timm's models and from plain modules. Their strides and widths are measured, never assumed."""

import copy
import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, layer_norm

from ..utils.batching import copy_to_device
from ..utils.devices import Device, choose_device
from ..utils.errors import UsageError
from ..utils.messages import logger
from .backbone import IMAGENET_MEAN, IMAGENET_STD, Backbone, Features, Spec, pad_to_multiple, pool_cells
from .cache import FeatureCache, get_cache_directory
from .precision import autocast_to_half, prepare_network

DEFAULT_MODEL = "vit_small_patch14_dinov2.lvd142m"
PROBE_SIDE = 224
MAX_STRIDE = 32
BackboneLike = str | Path | nn.Module | Backbone | None


def load_backbone(source: BackboneLike = None, device: Device = None) -> Backbone:
    """Build a backbone from ``source``, or raise a ``UsageError`` that says why it is unsuitable.

    Args:
        source: A timm name; a file with the default model's weights; ``NAME=FILE`` for another model's; a module, as
            :class:`ModuleBackbone` takes it; or a :class:`Backbone`. By default DINOv2-small.
        device: By default CUDA, MPS or the CPU, whichever is there first.
    """
    device = choose_device(device)
    if isinstance(source, nn.Module):
        source = ModuleBackbone(source)
    elif isinstance(source, str | Path | None):
        source = TimmBackbone(*_parse_name_and_file(source or DEFAULT_MODEL))
    elif not isinstance(source, Backbone):
        raise UsageError(f"A backbone is a timm name, a weights file or a torch module, not a {type(source).__name__}.")
    _ = source.spec  # Raises before any image is read.
    return source.to(device)


def _parse_name_and_file(source: str | Path) -> tuple[str, str | None]:
    path = Path(source).expanduser()
    name, separator, file = str(source).partition("=")
    if separator and not path.is_file():
        return name, str(Path(file).expanduser())
    is_file = path.is_file() or path.suffix in (".safetensors", ".pth", ".pt", ".bin")
    return (DEFAULT_MODEL, str(path)) if is_file else (str(source), None)


class _Block(NamedTuple):
    stride: int
    width: int


class _NetworkBackbone(Backbone):
    """Runs ``network``, whose blocks are timm's intermediates or else the maps that it returns."""

    network: Any
    blocks: Sequence[int] | None

    @property
    def _architecture(self) -> Any:
        return self.network

    @cached_property
    def _device_networks(self) -> dict[torch.device, nn.Module]:
        return {}

    @cached_property
    def _layout(self) -> tuple[list[_Block], Sequence[float], Sequence[float]]:
        network = self._architecture
        try:
            blocks = _measure_blocks(network)
        except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise UsageError(
                f"{self.name} cannot serve as a backbone, which maps RGB images of any size to (N, C, h, w) features: "
                f"{_get_first_line(error)}"
            ) from error
        defaults = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD} | dict(getattr(network, "pretrained_cfg", {}))
        mean, std = (
            torch.as_tensor(getattr(network, key, defaults[key])).flatten().tolist() for key in ("mean", "std")
        )
        return blocks, mean, std

    @cached_property
    def spec(self) -> Spec:
        layout, mean, std = self._layout
        selected = self._resolve_blocks(_choose_default_blocks(layout) if self.blocks is None else self.blocks)
        stride = min(layout[block].stride for block in selected)
        width = sum(layout[block].width for block in selected)
        if stride > MAX_STRIDE:
            raise UsageError(f"{self.name} cannot serve as a backbone: its stride, {stride}, is too coarse for boxes.")
        return Spec(stride, width, len(layout), tuple(selected), mean, std)

    def _resolve_blocks(self, blocks: Sequence[int]) -> list[int]:
        depth = len(self._layout[0])
        if not blocks or not all(-depth <= block < depth for block in blocks):
            raise UsageError(f"{self.name} has the blocks 0 to {depth - 1}, so it cannot give {list(blocks)}.")
        return sorted({block % depth for block in blocks})

    @torch.no_grad()
    def extract_features(self, images: Tensor, blocks: Sequence[int] | None = None) -> Features:
        selected = self._resolve_blocks(self.spec.blocks if blocks is None else blocks)
        strides = [self._layout[0][block].stride for block in selected]
        mean, std = (
            copy_to_device(torch.tensor(values)[:, None, None], self.device)
            for values in (self.spec.mean, self.spec.std)
        )
        pixels = pad_to_multiple((copy_to_device(images, self.device) / 255 - mean) / std, max(strides))
        if self.device not in self._device_networks:
            self._device_networks[self.device] = prepare_network(self.network, self.device)
        with autocast_to_half(self.device):
            maps, class_token = _run_network(self._device_networks[self.device], pixels, selected)
        height, width = (-(-side // min(strides)) for side in images.shape[2:])
        return Features(_concatenate_maps(maps)[:, :height, :width], pool_cells(maps[-1], class_token))


class TimmBackbone(_NetworkBackbone):
    """A timm model whose features are cached on disk. Its weights download only when an image is not in the cache.

    Args:
        model_name: timm's name for a vision transformer or a ConvNet.
        checkpoint: A file with the weights, to use in place of the download from the Hugging Face hub.
        blocks: Those whose outputs are joined, counted from 0. By default a transformer's middle and last block, and
            a ConvNet's last two stages.
        cache: Whether to store features. Turn it off with random augmentation, which never repeats an image.
        cache_dir: Where to store them. Defaults to ``$NOISY_DET_CACHE`` or ``~/.cache/noisy_det``.
    """

    def __init__(
        self,
        model_name: str = DEFAULT_MODEL,
        checkpoint: str | None = None,
        blocks: Sequence[int] | None = None,
        cache: bool = True,
        cache_dir: str | None = None,
    ) -> None:
        if checkpoint and not Path(checkpoint).is_file():
            raise UsageError(f"The backbone's checkpoint '{checkpoint}' does not exist.")
        self.name = model_name
        self.checkpoint = checkpoint
        self.blocks = blocks
        self._cache_root = (Path(cache_dir).expanduser() if cache_dir else get_cache_directory()) if cache else None

    @cached_property
    def identity(self) -> str:
        weights = hashlib.sha256(Path(self.checkpoint).read_bytes()).hexdigest() if self.checkpoint else "hub"
        return f"{self.name} {weights} {list(self.blocks or self.spec.blocks)}"

    @cached_property
    def cache(self) -> FeatureCache | None:
        return FeatureCache(self._cache_root, self.identity) if self._cache_root else None

    @cached_property
    def network(self) -> Any:
        if not self.checkpoint:
            logger.info(f"Loading {self.name} from the Hugging Face hub or its local copy.")
        overlay = {"file": self.checkpoint, "custom_load": False} if self.checkpoint else None
        try:
            return self._create_model(pretrained=True, pretrained_cfg_overlay=overlay)
        except Exception as error:  # Unpickling a file that is something else can raise anything.
            advice = (
                f"Is {self.checkpoint} another model's? Then give that model's timm name too, as in NAME=FILE."
                if self.checkpoint
                else "Without access to the Hugging Face hub, fetch its model.safetensors elsewhere and name that file."
            )
            raise UsageError(f"Cannot load the backbone {self.name} ({_get_first_line(error)}). {advice}") from error

    @property
    def _architecture(self) -> Any:
        if self.checkpoint or "network" in vars(self):
            return self.network
        try:
            return self._create_model(pretrained=False)
        except (OSError, RuntimeError, ValueError) as error:
            raise UsageError(
                f"Cannot load the backbone {self.name}, which is neither a file nor a timm name: "
                f"{_get_first_line(error)}"
            ) from error

    def _create_model(self, **settings: Any) -> Any:
        import timm  # Takes seconds, and training on a full cache never needs it.

        # timm draws initial weights before it loads. A run must not depend on whether that happened.
        with torch.random.fork_rng(devices=[]):
            with suppress(TypeError):  # Only transformers know the setting.
                return timm.create_model(self.name, dynamic_img_size=True, **settings).eval().requires_grad_(False)
            return timm.create_model(self.name, **settings).eval().requires_grad_(False)


class ModuleBackbone(_NetworkBackbone):
    """A frozen copy of a module. Its features are not cached, since its code may change between runs.

    Args:
        module: A timm model, or any module that maps normalised ``(N, 3, H, W)`` RGB images to a ``(N, C, h, w)`` map
            or to a list of them. Its attributes ``mean`` and ``std`` give the normalisation, by default ImageNet's.
        blocks: As for :class:`TimmBackbone`.
    """

    def __init__(self, module: nn.Module, blocks: Sequence[int] | None = None) -> None:
        self.name = getattr(module, "pretrained_cfg", {}).get("architecture", type(module).__name__)
        self.network = copy.deepcopy(module).cpu().float().requires_grad_(False)
        self.blocks = blocks
        self.network.eval()  # mmdet's backbones return nothing from this call.
        if getattr(self.network, "dynamic_img_size", None) is False:  # A timm transformer, built for one image size.
            self.network.dynamic_img_size = True
            vars(self.network.patch_embed).update(strict_img_size=False, flatten=False, output_fmt="NHWC")

    @cached_property
    def identity(self) -> str:
        digest = hashlib.sha256(f"{self.network!r} {self.spec}".encode())
        for tensor in self.network.state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())
        return f"{self.name} {digest.hexdigest()}"


def _run_network(network: Any, pixels: Tensor, blocks: Sequence[int] | None) -> tuple[list[Tensor], Tensor | None]:
    """Return the ``(N, C, h, w)`` maps of some blocks or of all, and the last one's class token if it has one."""
    if not hasattr(network, "forward_intermediates"):
        output = network(pixels)
        maps = [output] if isinstance(output, Tensor) else list(output.values() if isinstance(output, dict) else output)
        return [maps[block].float() for block in blocks or range(len(maps))], None
    settings = {"indices": blocks, "norm": True, "stop_early": True, "intermediates_only": True}
    if getattr(network, "cls_token", None) is None:
        return [features.float() for features in network.forward_intermediates(pixels, **settings)], None
    pairs = network.forward_intermediates(pixels, return_prefix_tokens=True, **settings)
    return [maps.float() for maps, _ in pairs], pairs[-1][1][:, 0].float()


@torch.no_grad()
def _measure_blocks(network: Any) -> list[_Block]:
    """Find each block's stride and width on one image, and check that they hold for an image of another shape."""
    device = next(network.parameters(), torch.empty(0)).device

    def measure_shapes(height: int, width: int) -> list[torch.Size]:
        maps, _ = _run_network(network, torch.zeros(1, 3, height, width, device=device), None)
        if not maps or any(features.dim() != 4 for features in maps):
            raise ValueError(f"it gives {[tuple(features.shape) for features in maps]}.")
        if not all(features.isfinite().all() for features in maps):
            raise ValueError("its features are not finite.")
        return [features.shape[1:] for features in maps]

    blocks = [
        _Block(round(PROBE_SIDE / rows), channels) for channels, rows, _ in measure_shapes(PROBE_SIDE, PROBE_SIDE)
    ]
    step = max(block.stride for block in blocks)
    if measure_shapes(2 * step, 3 * step) != [
        (width, 2 * step / stride, 3 * step / stride) for stride, width in blocks
    ]:
        raise ValueError("its maps do not grow with the image at a fixed stride.")
    return blocks


def _choose_default_blocks(layout: Sequence[_Block]) -> list[int]:
    if len({block.stride for block in layout}) == 1:
        return [len(layout) // 2, len(layout) - 1]
    return [index for index, block in enumerate(layout) if block.stride <= MAX_STRIDE][-2:] or [0]


def _concatenate_maps(maps: Sequence[Tensor]) -> Tensor:
    """Concatenate maps as ``(N, h, w, C)``. A pyramid's levels are first upsampled and normalised."""
    if len({features.shape[2:] for features in maps}) == 1:
        return torch.cat(list(maps), 1).permute(0, 2, 3, 1)
    finest = max(features.shape[2:] for features in maps)
    levels = (interpolate(features, finest, mode="bilinear").permute(0, 2, 3, 1) for features in maps)
    return torch.cat([layer_norm(level, level.shape[-1:]) for level in levels], -1)


def _get_first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
