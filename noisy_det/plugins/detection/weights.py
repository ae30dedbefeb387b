"""Two more URL schemes for a config's ``checkpoint=``."""

from huggingface_hub import hf_hub_download
from mmengine.runner import CheckpointLoader
from safetensors.torch import load_file
from torch import Tensor

from ...utils.errors import UsageError


@CheckpointLoader.register_scheme(prefixes="hf-hub://")
def load_from_hub(filename: str, map_location: object = None) -> dict[str, Tensor]:
    """Load ``hf-hub://OWNER/MODEL`` from the Hugging Face hub."""
    try:
        return load_file(hf_hub_download(filename.removeprefix("hf-hub://"), "model.safetensors"))
    except (OSError, RuntimeError, ValueError) as error:
        raise UsageError(
            f"Cannot download {filename}. Without access to the Hugging Face hub, fetch its model.safetensors "
            "elsewhere and name it as safetensors://FILE."
        ) from error


@CheckpointLoader.register_scheme(prefixes="safetensors://")
def load_safetensors(filename: str, map_location: object = None) -> dict[str, Tensor]:
    """Load ``safetensors://PATH`` from disk."""
    return load_file(filename.removeprefix("safetensors://"))
